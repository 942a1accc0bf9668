"""A copy of a model that computes the same thing faster, for inference. `--no-fast` turns this off."""

from typing import TypeVar, cast

import numpy as np
import torch
from torch import Tensor, nn

from minasr.corpus.plan import fill_batches
from minasr.interfaces import SAMPLE_RATE
from minasr.models import speech2text, wav2vec2, whisper
from minasr.models.transformer import Attention, EncoderLayer, LayerStack
from minasr.speed.convolutions import FourierConv, PackedConv
from minasr.speed.front_end import TiledFrontEnd
from minasr.speed.kernels import PackedLinear, cpu_supports, mkl_is_slow, onednn_linear
from minasr.speed.twin import swap, twin
from minasr.speed.unpadded import ClipByClip, skip_padding
from minasr.speed.whisper import DirectAttention, DirectDecoder, QuietEncoder

M = TypeVar("M", bound=nn.Module)

QUERY_TILE = 512  # queries at a time, so that their scores stay in the cache
# How much input an encoder takes at once, in its own unit: samples or feature frames.
PIECE_SIZES = {wav2vec2.Wav2Vec2: 8 * SAMPLE_RATE, whisper.Encoder: 1500, speech2text.Encoder: 3000}


class FusedAttention(ClipByClip):
    """Self-attention with one product for queries, keys and values."""

    def __init__(self, plain: Attention, precision: str) -> None:
        nn.Module.__init__(self)
        self.heads, self.dropout = plain.heads, plain.dropout
        self.dtype = torch.bfloat16 if precision != "fp32" and cpu_supports("bf16") else torch.float32
        self.by_head = mkl_is_slow()
        parts = plain.q_proj, plain.k_proj, plain.v_proj
        biases = [torch.zeros(part.out_features) if part.bias is None else part.bias.data for part in parts]
        self.qkv = PackedLinear(torch.cat([part.weight.data for part in parts]), torch.cat(biases), precision)
        self.out_proj = PackedLinear(plain.out_proj.weight, plain.out_proj.bias, precision)  # type: ignore[assignment]

    def project(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        queries, keys, values = self.qkv(x).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        return queries, keys, values

    def mix(self, queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None) -> Tensor:
        _, heads, count, width = queries.shape
        if not self.by_head or mask is not None or len(queries) > 1 or count < 250:
            return super().mix(queries, keys, values, mask)
        # torch's fused attention calls MKL. For a long clip, oneDNN is faster even with a separate softmax.
        mixed = queries.new_empty(count, heads, width)
        for head in range(heads):
            scaled = (queries[0, head] * width**-0.5).to(self.dtype)
            own_keys, own_values = (x[0, head].to(self.dtype).contiguous() for x in (keys, values))
            for first in range(0, count, QUERY_TILE):
                weights = onednn_linear(scaled[first : first + QUERY_TILE], own_keys).softmax(dim=-1)
                mixed[first : first + QUERY_TILE, head] = onednn_linear(weights, own_values.T)
        return mixed.view(1, count, -1)


class InPieces(nn.Module):
    """Runs an encoder on one long clip at a time, or a few short ones: no padding, and small temporaries."""

    def __init__(self, encoder: nn.Module, size: int) -> None:
        super().__init__()
        self.encoder, self.size = encoder, size

    def forward(self, x: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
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


@torch.no_grad()
def optimised(part: nn.Module, precision: str) -> nn.Module:
    """What to call in place of a twin, or of a part of one. It is taken apart for the purpose."""
    # int8 costs accuracy in the convolutions, and after a feed-forward's activation, whose outliers are large.
    gentle = precision if precision != "int8" else "bf16" if cpu_supports("bf16") else "fp32"

    def fuse_feed_forward(block: nn.Module, first: str, second: str) -> None:
        up, down = getattr(block, first), getattr(block, second)
        setattr(block, first, PackedLinear(up.weight, up.bias, precision, block.activation))  # type: ignore[arg-type]
        setattr(block, second, PackedLinear(down.weight, down.bias, gentle))
        block.activation = nn.Identity()

    def faster(module: nn.Module) -> nn.Module | None:
        if size := PIECE_SIZES.get(type(module)):
            swap(module, faster)
            if isinstance(module, whisper.Encoder):
                module.__class__ = QuietEncoder
            return InPieces(module, size)
        if isinstance(module, wav2vec2.FrontEnd):
            return TiledFrontEnd(module, gentle)
        if isinstance(module, wav2vec2.WeightNormConv):
            return FourierConv(module)
        if isinstance(module, wav2vec2.FeedForward):
            fuse_feed_forward(module, "intermediate_dense", "output_dense")
        elif isinstance(module, wav2vec2.Layer):
            module.attention = FusedAttention(module.attention, precision)
        elif isinstance(module, EncoderLayer):
            module.self_attn = FusedAttention(module.self_attn, precision)
            fuse_feed_forward(module, "fc1", "fc2")
        elif type(module) is Attention:  # what is left once self-attention has been replaced
            return DirectAttention(module, gentle)
        elif isinstance(module, LayerStack):
            skip_padding(module)
        elif isinstance(module, whisper.Decoder):
            module.__class__ = DirectDecoder
        elif isinstance(module, nn.Conv1d):
            return PackedConv(module, gentle)
        elif isinstance(module, nn.Linear):
            return PackedLinear(module.weight, module.bias, gentle)
        return None

    holder = nn.ModuleList([part])
    swap(holder, faster)
    return holder[0].eval()  # new modules start out in training mode


def for_inference(model: M, device: torch.device, precision: str, fast: bool = True, compiled: bool = False) -> M:
    """`model` must be on `device`. It is left as it is."""
    model = twin(model).eval()
    if device.type != "cpu" and precision in ("bf16", "fp16"):
        _to_half(model, torch.bfloat16 if precision == "bf16" else torch.float16)
    if compiled:
        compile_layers(model)
    elif device.type == "cpu" and (fast or precision != "fp32"):
        model = cast(M, optimised(model, precision))
    return model


def _to_half(model: nn.Module, dtype: torch.dtype) -> None:
    """Store what autocast would otherwise convert at every call. Norms and features stay in float32."""
    for module in model.modules():
        if isinstance(module, nn.Linear | nn.Conv1d):
            for name, parameter in list(module.named_parameters()):
                setattr(module, name, nn.Parameter(parameter.to(dtype), requires_grad=False))


def compile_layers(model: nn.Module) -> None:
    """Compile one encoder layer for any batch and length. The others share its graph, so it is soon done."""
    for module in model.modules():
        if type(module) in (wav2vec2.Layer, EncoderLayer):
            module.compile(dynamic=True)
