"""A copy of a model that computes the same thing faster, for inference. `--no-fast` turns this off."""

from typing import TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from minasr.core import speech2text, wav2vec2, whisper
from minasr.core.batching import fill_batches
from minasr.core.layers import Attention, DecoderLayer, EncoderLayer
from minasr.core.types import SAMPLE_RATE
from minasr.fast.conformer import PackedPredictionNetwork, faster_layer
from minasr.fast.convolutions import FrozenPositionalConv
from minasr.fast.front_end import TiledFrontEnd
from minasr.fast.head import SMALLEST_VOCABULARY, HalfStoredHead, ShortlistHead
from minasr.fast.int8 import cpu_supports, fast_linear
from minasr.fast.kernels import mkl_is_slow, onednn_linear
from minasr.fast.replace import compile_layers, is_all_known, is_known, take_parts
from minasr.fast.whisper import DirectDecoder, SilenceMergingEncoder, SilenceSkippingEncoder
from minasr.models import w2v_bert as w2v_bert
from minasr.models.parakeet import encoder as parakeet
from minasr.models.parakeet import transducer
from minasr.models.surgery import copy_sharing_weights
from minasr.utils import warn_no_effect

M = TypeVar("M", bound=nn.Module)

QUERY_TILE = 512  # queries at a time, so that their scores stay in the cache
# How much input an encoder takes at once, in its own unit: samples or feature frames.
PIECE_SIZES = {wav2vec2.Wav2Vec2: 8 * SAMPLE_RATE, whisper.Encoder: 1500, speech2text.Encoder: 3000}
PIECE_SIZES |= {parakeet.Subsampling: 800, w2v_bert.W2vBert: 8 * SAMPLE_RATE}


class PackedAttention(Attention):
    """Self-attention with packed projections, of which the first three are one matmul."""

    def __init__(self, plain: Attention, precision: str) -> None:
        take_parts(self, plain)
        self.heads = plain.heads
        self.dtype = torch.bfloat16 if precision != "fp32" and cpu_supports("bf16") else torch.float32
        self.by_head = mkl_is_slow()
        parts = plain.q_proj, plain.k_proj, plain.v_proj
        biases: list[Tensor] = [torch.zeros(part.out_features) if part.bias is None else part.bias for part in parts]
        self.qkv_proj = fast_linear(torch.cat([part.weight for part in parts]), torch.cat(biases), precision)
        self.out_proj = fast_linear(plain.out_proj.weight, plain.out_proj.bias, precision)  # type: ignore[assignment]
        del self.q_proj, self.k_proj, self.v_proj

    def project(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return self.qkv_proj(x).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4).unbind()

    def attend(
        self, queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, causal: bool = False
    ) -> Tensor:
        clips, heads, count, width = queries.shape
        hides_keys = causal or (mask is not None and mask.dtype == torch.bool)
        if not self.by_head or hides_keys or clips > 1 or count < 250:
            return super().attend(queries, keys, values, mask, causal)
        # torch's fused attention calls MKL. For a long clip, oneDNN is faster even with a separate softmax.
        key_bias = None if mask is None else mask.view(count).to(self.dtype)  # how merged frames count for more
        mixed = queries.new_empty(count, heads, width)
        for head in range(heads):
            scaled = (queries[0, head] * width**-0.5).to(self.dtype)
            own_keys, own_values = (x[0, head].to(self.dtype).contiguous() for x in (keys, values))
            for first in range(0, count, QUERY_TILE):
                weights = onednn_linear(scaled[first : first + QUERY_TILE], own_keys, key_bias).softmax(dim=-1)
                mixed[first : first + QUERY_TILE, head] = onednn_linear(weights, own_values.T)
        return mixed.view(1, count, -1)


class InPieces(nn.Module):
    """Runs an encoder on one long clip at a time, or a few short ones: no padding, and small temporaries."""

    def __init__(self, encoder: nn.Module, size: int) -> None:
        super().__init__()
        self.encoder, self.size = encoder, size

    def forward(self, x: Tensor, lengths: Tensor, states: list[Tensor] | None = None) -> tuple[Tensor, Tensor]:
        if states is not None:
            return self.encoder(x, lengths, states)
        outputs: Tensor | None = None
        frames = torch.zeros_like(lengths)
        # The longest piece goes first, since its output tells how much room all of them need.
        batches = fill_batches(np.arange(len(x)), lengths.numpy(), self.size)
        for piece in sorted((slice(*ends) for ends in batches.bounds), key=lambda rows: -int(lengths[rows].max())):
            output, frames[piece] = self.encoder(x[piece, : max(int(lengths[piece].max()), 1)], lengths[piece])
            if outputs is None:
                outputs = output.new_zeros(len(x), *output.shape[1:])
            outputs[piece, : output.shape[1]] = output
        assert outputs is not None
        return outputs, frames


def _at_least_16_bits(precision: str) -> str:
    """For the layers where int8 would cost accuracy, or save little."""
    if precision != "int8":
        return precision
    return "bf16" if cpu_supports("bf16") else "fp32"


def _pack_feed_forward(block: nn.Module, first: str, second: str, precision: str) -> None:
    """The activation moves into the first matmul."""
    up, down = getattr(block, first), getattr(block, second)
    activation = block.get_submodule("activation")
    setattr(block, first, fast_linear(up.weight, up.bias, precision, activation))
    setattr(block, second, fast_linear(down.weight, down.bias, precision, after=activation))
    block.activation = nn.Identity()


@torch.no_grad()
def faster(module: nn.Module, precision: str) -> nn.Module:
    """What to call in place of a module, which is taken apart for the purpose. An unknown one is left alone."""
    if not is_all_known(module):
        return _with_faster_parts(module, precision) if is_known(module) else module

    # Modules that are replaced whole.
    if type(module) is nn.Linear:
        is_vocabulary = module.out_features >= SMALLEST_VOCABULARY and module.bias is None
        if is_vocabulary and precision == "int8":
            return ShortlistHead(module)
        if is_vocabulary and precision == "fp32" and HalfStoredHead.suits(module):
            return HalfStoredHead(module)
        return fast_linear(module.weight, module.bias, _at_least_16_bits(precision))
    if type(module) is Attention:
        return PackedAttention(module, precision)
    if type(module) is wav2vec2.WeightNormConv:
        return FrozenPositionalConv(module)
    if type(module) is wav2vec2.FeatureEncoder:
        return TiledFrontEnd(module, precision)
    if type(module) in (parakeet.Layer, w2v_bert.Layer):
        return faster_layer(module, precision)
    if type(module) is transducer.PredictionNetwork:
        return PackedPredictionNetwork(module, _at_least_16_bits(precision))

    # Modules that keep their forward pass, and get faster parts.
    kind = type(module)
    if kind is wav2vec2.FeedForward:
        _pack_feed_forward(module, "intermediate_dense", "output_dense", precision)
    if kind in (EncoderLayer, DecoderLayer):
        _pack_feed_forward(module, "fc1", "fc2", precision)
    _with_faster_parts(module, precision)

    # Wrappers.
    if type(module) is whisper.Decoder:
        return DirectDecoder(module, precision)
    if type(module) is whisper.Encoder:
        module = SilenceMergingEncoder(module) if precision == "int8" else SilenceSkippingEncoder(module)
    return InPieces(module, PIECE_SIZES[kind]) if kind in PIECE_SIZES else module


def _with_faster_parts(module: nn.Module, precision: str) -> nn.Module:
    for name in [name for name, _ in module.named_children()]:  # names alone, so that each old part can be freed
        if name != "encoder_attn":  # cross-attention projects its queries and its keys at different times
            setattr(module, name, faster(module.get_submodule(name), precision))
    return module


def for_inference(
    model: M, device: torch.device, precision: str, fast: bool = True, compiled: bool = False, in_place: bool = False
) -> M:
    """`model` is left as it is, but for its device. `in_place` takes it apart, which frees each weight as it goes."""
    model = model if in_place else copy_sharing_weights(model)
    would_copy = not in_place and not next(model.parameters()).is_cpu  # autocast then converts one weight at a time
    if device.type != "cpu" and precision in ("bf16", "fp16") and not would_copy:  # first, so float32 need not fit
        _to_half(model, torch.bfloat16 if precision == "bf16" else torch.float16)
    model.to(device)
    if compiled:
        compile_layers(model)
    elif device.type == "cpu" and (fast or precision != "fp32"):
        if precision != "fp32" and not is_known(model):
            warn_no_effect(["precision"], "on a model that the fast path does not know")
        model = faster(model, precision)  # type: ignore[assignment]
    return model.eval()


def _to_half(model: nn.Module, dtype: torch.dtype) -> None:
    """Store what autocast would otherwise convert at every call. Norms and features stay in float32."""
    for module in model.modules():
        if isinstance(module, nn.Linear | nn.Conv1d):
            for name, parameter in list(module.named_parameters()):
                setattr(module, name, nn.Parameter(parameter.to(dtype), requires_grad=False))
