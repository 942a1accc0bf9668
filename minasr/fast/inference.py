"""A copy of a model that computes the same thing faster, for inference. `--no-fast` turns this off."""

from typing import TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from minasr.core import speech2text, wav2vec2, whisper
from minasr.core.batching import fill_batches
from minasr.core.layers import Attention, DecoderLayer, EncoderLayer, LayerStack
from minasr.core.types import SAMPLE_RATE
from minasr.fast.conformer import LikeliestTokensLinear, TiledSubsampling, UnpaddedLayer, encoder_linear
from minasr.fast.int8 import ShortlistHead, cpu_supports, fast_linear, joined_projections
from minasr.fast.kernels import ChannelsLastConv, mkl_is_slow, onednn_linear
from minasr.fast.replace import compile_layers, init_from, is_all_known, is_known
from minasr.fast.wav2vec2 import FrozenPositionalConv, TiledFrontEnd
from minasr.fast.whisper import DirectDecoder, SilenceMergingEncoder, SilenceSkippingEncoder
from minasr.models import granite, w2v_bert
from minasr.models.conformer import PointwiseConv
from minasr.models.lazy_weights import read_remaining
from minasr.models.lora import merged
from minasr.models.parakeet import encoder as parakeet
from minasr.models.parakeet.transducer import PredictionNetwork
from minasr.models.surgery import copy_sharing_weights, replace_modules
from minasr.utils import return_freed_memory, warn_no_effect

M = TypeVar("M", bound=nn.Module)

LARGE_VOCABULARY = 20_000  # tokens: from here on, a shortlist pays
LONG_CLIP = 250  # frames: from here on, attention on oneDNN pays
QUERY_TILE = 512  # queries at a time, so that their scores stay in the cache
# How much input an encoder takes at once, in its own unit: samples or feature frames.
MICRO_BATCH_SIZES = {wav2vec2.Wav2Vec2: 8 * SAMPLE_RATE, whisper.Encoder: 1500, speech2text.Encoder: 3000}
MICRO_BATCH_SIZES |= {w2v_bert.W2vBert: 8 * SAMPLE_RATE}
MICRO_BATCH_SIZES |= {parakeet.Encoder: 64 * SAMPLE_RATE, granite.Encoder: 64 * SAMPLE_RATE}


class PackedAttention(Attention):
    """Self-attention whose queries, keys and values come from one packed matmul."""

    def __init__(self, plain: Attention, precision: str) -> None:
        init_from(self, plain)
        self.heads = plain.heads
        self.dtype = torch.bfloat16 if precision != "fp32" and cpu_supports("bf16") else torch.float32
        self.on_onednn = mkl_is_slow()
        self.qkv_proj = joined_projections(plain, precision)
        self.out_proj = fast_linear(plain.out_proj.weight, plain.out_proj.bias, precision)  # type: ignore[assignment]
        del self.q_proj, self.k_proj, self.v_proj

    def project(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return self.qkv_proj(x).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4).unbind()

    def attend(
        self, queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, causal: bool = False
    ) -> Tensor:
        clips, heads, count, width = queries.shape
        hides_keys = causal or (mask is not None and mask.dtype == torch.bool)
        if not self.on_onednn or hides_keys or clips > 1 or count < LONG_CLIP:
            return super().attend(queries, keys, values, mask, causal)
        # torch's fused attention calls MKL. For a long clip, oneDNN is faster even with a separate softmax.
        key_bias = None if mask is None else mask.view(count).to(self.dtype)  # a merged frame's log count
        mixed = queries.new_empty(count, heads, width)
        for head in range(heads):
            scaled = (queries[0, head] * width**-0.5).to(self.dtype)
            own_keys, own_values = (x[0, head].to(self.dtype).contiguous() for x in (keys, values))
            for first in range(0, count, QUERY_TILE):
                weights = onednn_linear(scaled[first : first + QUERY_TILE], own_keys, key_bias).softmax(dim=-1)
                mixed[first : first + QUERY_TILE, head] = onednn_linear(weights, own_values.T)
        return mixed.view(1, count, -1)


class PackedPredictionNetwork(PredictionNetwork):
    """Each layer of the LSTM as one packed matmul. A step of the search reads all its weights for a few rows."""

    def __init__(self, plain: PredictionNetwork, precision: str) -> None:
        init_from(self, plain)
        self.depth = plain.depth
        self.matmuls = nn.ModuleList(
            fast_linear(torch.cat([input_weight, hidden_weight], dim=1), input_bias + hidden_bias, precision)
            for input_weight, hidden_weight, input_bias, hidden_bias in map(plain.weights_of, range(plain.depth))
        )
        del self.lstm

    def gates(self, layer: int, x: Tensor, hidden: Tensor) -> Tensor:
        return self.matmuls[layer](torch.cat([x, hidden], dim=1))


class MicroBatched(nn.Module):
    """Runs an encoder on one long clip at a time, or a few short ones: no padding, and small temporaries."""

    def __init__(self, encoder: nn.Module, size: int) -> None:
        super().__init__()
        self.encoder, self.size = encoder, size

    def forward(self, x: Tensor, lengths: Tensor, states: list[Tensor] | None = None) -> tuple[Tensor, Tensor]:
        if states is not None:
            return self.encoder(x, lengths, states)
        outputs: Tensor | None = None
        frames = torch.zeros_like(lengths)
        # The longest micro-batch goes first, since its output tells how much room all of them need.
        batches = fill_batches(np.arange(len(x)), lengths.numpy(), self.size)
        for rows in sorted((slice(*ends) for ends in batches.bounds), key=lambda rows: -int(lengths[rows].max())):
            output, frames[rows] = self.encoder(x[rows, : max(int(lengths[rows].max()), 1)], lengths[rows])
            if outputs is None:
                outputs = output.new_zeros(len(x), *output.shape[1:])
            outputs[rows, : output.shape[1]] = output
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


def conformer_part(module: nn.Module, precision: str) -> nn.Module | None:
    """What replaces a module inside a Conformer layer that keeps its padding, if anything does."""
    if type(module) is nn.Conv1d:
        return ChannelsLastConv(module)
    return encoder_linear(module, precision) if isinstance(module, nn.Linear | PointwiseConv) else None


@torch.no_grad()
def convert(module: nn.Module, precision: str) -> nn.Module:
    """What to call in place of a module, which cannot be used afterwards. An unknown one is left alone."""
    if not is_all_known(module):
        return _convert_children(module, precision) if is_known(module) else module

    # Modules that are replaced whole.
    if type(module) is nn.Linear:
        if precision == "int8" and module.out_features >= LARGE_VOCABULARY and module.bias is None:
            return ShortlistHead(module)
        return fast_linear(module.weight, module.bias, _at_least_16_bits(precision))
    if type(module) is Attention:
        return PackedAttention(module, precision)
    if type(module) is wav2vec2.WeightNormConv:
        return FrozenPositionalConv(module)
    if type(module) is wav2vec2.FeatureEncoder:
        return TiledFrontEnd(module, precision)
    if type(module) is PredictionNetwork:
        return PackedPredictionNetwork(module, _at_least_16_bits(precision))
    if type(module) is parakeet.Subsampling:
        return TiledSubsampling(module, precision)
    if type(module) is parakeet.Layer or type(module) is granite.Layer:
        return UnpaddedLayer(merged(module), precision)  # it reads each linear layer's weight, so LoRA's must be in it

    # Modules that keep their forward pass, and get faster parts.
    kind = type(module)
    if type(module) is granite.GraniteForCTC and type(module.encoder) is granite.Encoder:
        encoder = module.encoder
        module.set_submodule("encoder", convert(encoder, precision))
        module.ctc_head = encoder.out  # the two are one head, which is converted only once
        return module
    if type(module) is granite.Encoder and precision == "int8":  # its head is large, and runs twice
        module.set_submodule("out", encoder_linear(module.out, precision))
        module.set_submodule("out_mid", LikeliestTokensLinear(module.out_mid))
    if kind is w2v_bert.Layer:
        replace_modules(module, lambda part: conformer_part(part, precision))
        return module
    if kind is wav2vec2.FeedForward:
        _pack_feed_forward(module, "intermediate_dense", "output_dense", precision)
    if kind in (EncoderLayer, DecoderLayer):
        _pack_feed_forward(module, "fc1", "fc2", precision)
    _convert_children(module, precision)

    # Whole encoders and decoders, which then also get a new forward pass.
    if type(module) is whisper.Decoder:
        return DirectDecoder(module, precision)
    if type(module) is whisper.Encoder:
        module = SilenceMergingEncoder(module) if precision == "int8" else SilenceSkippingEncoder(module)
    return MicroBatched(module, MICRO_BATCH_SIZES[kind]) if kind in MICRO_BATCH_SIZES else module


def _convert_children(module: nn.Module, precision: str) -> nn.Module:
    for name in [name for name, _ in module.named_children()]:  # names alone, so that each old part can be freed
        if name != "encoder_attn":  # cross-attention projects its queries and its keys at different times
            setattr(module, name, convert(module.get_submodule(name), precision))
            if isinstance(module, LayerStack):
                return_freed_memory()  # the next layer's float32 weights do not always fit where this one's were
    return module


def for_inference(
    model: M, device: torch.device, precision: str, fast: bool = True, compiled: bool = False, in_place: bool = False
) -> M:
    """`model` is unchanged but for its device, unless `in_place`, which frees each weight as it is replaced."""
    model = model if in_place else copy_sharing_weights(model)
    # Weights that must also stay on the GPU in float32 get no second copy: autocast converts them one at a time.
    stays_on_gpu = not in_place and not next(model.parameters()).is_cpu
    if device.type != "cpu" and precision in ("bf16", "fp16") and not stays_on_gpu:  # first, so float32 need not fit
        _to_half(model, torch.bfloat16 if precision == "bf16" else torch.float16)
    model.to(device)
    if compiled:
        compile_layers(model)
    elif device.type == "cpu" and (fast or precision != "fp32"):
        if precision != "fp32" and not is_known(model):
            warn_no_effect(["precision"], "on a model that the fast path does not know")
        model = convert(model, precision)  # type: ignore[assignment]
    read_remaining(model)
    return model.eval()


def _to_half(model: nn.Module, dtype: torch.dtype) -> None:
    """Store what autocast would otherwise convert at every call. Norms and features stay in float32."""
    for module in model.modules():
        if isinstance(module, nn.Linear | nn.Conv1d):
            for name, parameter in list(module.named_parameters()):
                setattr(module, name, nn.Parameter(parameter.to(dtype), requires_grad=False))
