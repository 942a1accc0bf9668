"""The memory that a rank needs to train a large model, counted on tensors with no storage: nothing is run on a GPU.

    python benchmarks/rank_memory.py

Weights, gradients and AdamW's two moments are float32. Activations are what autograd keeps for one clip of 30 s, with
16 bits for each number, and without attention's scores where a fused kernel would not keep them.
"""

import torch
from torch import nn

from minasr.core import whisper
from minasr.core.layers import LayerStack
from minasr.models.parakeet import encoder as parakeet
from minasr.models.parakeet.transducer import Transducer, TransducerConfig

from harness import print_table

LARGE_V3 = {"d_model": 1280, "num_mel_bins": 128, "vocab_size": 51866}
for side in ("encoder", "decoder"):
    LARGE_V3 |= {f"{side}_layers": 32, f"{side}_attention_heads": 20, f"{side}_ffn_dim": 5120}
TDT = {"num_mel_bins": 128, "attention_bias": False, "convolution_bias": False, "layerdrop": 0.0}


def kept_by(layer: nn.Module, x: torch.Tensor, *others: object, fused_attention: bool) -> int:
    """The numbers that one layer's backward pass needs, besides its weights."""
    kept, weights = {}, {id(each) for each in layer.parameters()}

    def note(tensor: torch.Tensor) -> torch.Tensor:
        base = tensor if tensor._base is None else tensor._base
        is_scores = base.dim() > 2 and base.shape[-1] == base.shape[-2] == x.shape[1]
        if id(base) not in weights and not (is_scores and fused_attention):
            kept[id(base)] = base
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        layer(x, *others)
    return sum(each.numel() for each in kept.values())


def rows(name: str, model: nn.Module, layers: LayerStack, x: torch.Tensor, one_layer: int) -> list[list[str]]:
    weights = 4 * sum(each.numel() for each in model.parameters())
    stacked = [layer for stack in model.modules() if isinstance(stack, LayerStack) for layer in stack]
    sizes = [4 * sum(each.numel() for each in layer.parameters()) for layer in stacked]
    gathered = 2 * (weights - sum(sizes) + 2 * max(sizes))  # what is in no layer, and two layers; with their gradients
    activations = 2 * one_layer * len(layers), 2 * (one_layer + x.numel() * len(layers))
    ways = {"1 GPU, or each of 8": 4 * weights, "each of 8, --shard": 4 * weights / 8 + gathered}
    return [[name, way, *(f"{each / 1e9:.1f}" for each in (held, *activations))] for way, held in ways.items()]


def main() -> None:
    with torch.device("meta"):
        large, tdt = (
            whisper.Whisper(whisper.WhisperConfig(**LARGE_V3)),
            Transducer(TransducerConfig(encoder_config=TDT)),
        )
        heard, frames = torch.empty(1, 1500, 1280, requires_grad=True), torch.empty(1, 375, 1024, requires_grad=True)
    one = kept_by(large.encoder.layers[0], heard, None, fused_attention=True)
    table = rows("whisper-large-v3", large, large.encoder.layers, heard, one)
    one = kept_by(
        tdt.encoder.layers[0], frames, *parakeet.layer_inputs(frames, torch.tensor([375])), fused_attention=False
    )
    table += rows("parakeet-tdt-0.6b-v3", tdt, tdt.encoder.layers, frames, one)
    print_table(
        ["GB, counted", "", "weights and their state", "the encoder's activations", "with --checkpointing"], table
    )


if __name__ == "__main__":
    main()
