"""A copy of a model that trains faster on a CPU. It shares the model's parameters.

Shapes: B batch, T frames, D model width.
"""

from typing import Any, TypeVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from minasr.core import wav2vec2, whisper
from minasr.core.layers import Attention, DecoderLayer, LayerStack
from minasr.fast import inference
from minasr.fast.int8 import Int8Linear, cpu_supports
from minasr.fast.kernels import ChannelsLastConv, OneDnnLinear, conv1d_channels_last, mkl_is_slow
from minasr.fast.replace import compile_layers, init_from, is_all_known, is_known
from minasr.models import granite, w2v_bert
from minasr.models.conformer import PointwiseConv
from minasr.models.parakeet import encoder as parakeet
from minasr.models.parakeet.transducer import JointNetwork
from minasr.models.surgery import copy_sharing_weights, replace_modules
from minasr.utils import log

M = TypeVar("M", bound=nn.Module)

CONFORMERS = (parakeet.Encoder, granite.Encoder, w2v_bert.W2vBert)
ENCODERS = (wav2vec2.FeatureEncoder, wav2vec2.Wav2Vec2, whisper.Encoder, *CONFORMERS)
ROUNDED_PARTS = (parakeet.Layer, granite.Layer, JointNetwork, w2v_bert.Layer, w2v_bert.Adapter)
NARROWEST_ROUNDED = 256  # narrower layers do too little arithmetic to repay rounding their inputs to int8 or bf16
ROWS_MULTIPLE = 32  # oneDNN compiles a kernel for each new shape, so there should be few
CACHED_SCORES = 1 << 19  # attention scores to compute at once: 2 MB, which stays in the cache
SHORT_CLIP = 100  # frames: below this, attending clip by clip costs more than the padding does


class Bf16Linear(nn.Module):
    """Multiplies in bf16, as AMP does on a GPU. Its weights, their gradients and its output are float32."""

    def __init__(self, plain: nn.Linear | PointwiseConv) -> None:
        super().__init__()
        self.weight, self.bias = plain.weight, plain.bias

    def forward(self, x: Tensor) -> Tensor:
        rows = x.reshape(-1, x.shape[-1]).bfloat16()
        padded = F.pad(rows, (0, 0, 0, -len(rows) % ROWS_MULTIPLE))
        y = F.linear(padded, self.weight.flatten(1).bfloat16())[: len(rows)].float().view(*x.shape[:-1], -1)
        return y if self.bias is None else y + self.bias


class FrozenInt8Linear(nn.Module):
    """A frozen layer among trained ones. Its input needs a gradient and its weight none, so both passes are in int8."""

    def __init__(self, plain: nn.Linear | PointwiseConv) -> None:
        super().__init__()
        weight = plain.weight.flatten(1)
        self.layer = Int8Linear(weight, plain.bias, stepwise=False)
        self.transposed = Int8Linear(weight.T.contiguous(), None, stepwise=False)

    def forward(self, x: Tensor) -> Tensor:
        return _Int8Matmul.apply(x, self.layer, self.transposed)


class _Int8Matmul(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, layer: Int8Linear, transposed: Int8Linear) -> Tensor:
        context.transposed = transposed
        return layer(x)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:  # type: ignore[override]
        return context.transposed(gradient), None, None


class ChannelsLastPositionalConv(wav2vec2.WeightNormConv):
    def __init__(self, plain: wav2vec2.WeightNormConv) -> None:
        init_from(self, plain)
        self.groups = plain.groups

    def forward(self, x: Tensor) -> Tensor:
        return conv1d_channels_last(x, self.weight(), self.bias, 1, self.weight_v.shape[2] // 2, self.groups)


class FastDropout(nn.Dropout):
    """On a CPU, torch takes longer to draw a mask than to do the matmul before it, and keeps it as floats.

    This takes 16 random bits an element from a faster generator. The masks are as independent as torch's, but they
    are other masks, so a seeded run has other losses than with `--no-fast`.
    """

    def forward(self, x: Tensor) -> Tensor:
        if not self.training or self.p in (0, 1):
            return super().forward(x)
        seed = int(torch.randint(2**62, ()))  # from torch, so that seeding and activation checkpointing still hold
        bits = np.random.SFC64(seed).random_raw(x.numel() // 4 + 1).view(np.uint16)[: x.numel()]
        kept = torch.from_numpy((bits >= min(round(self.p * 2**16), 2**16 - 1)).view(np.uint8)).view(x.shape)
        return (x * kept).mul_(1 / (1 - self.p))


class UnpaddedStack(LayerStack):
    """Encoder layers that spend nothing on padding: the clips' real frames go through end to end, as one long row.

    Only attention looks across frames. So that it knows where each clip ends, it gets their lengths in place of a mask.
    """

    def __init__(self, plain: LayerStack) -> None:
        super().__init__(plain, plain.layerdrop)
        self.checkpointing = plain.checkpointing

    def forward(self, x: Tensor, mask: Tensor | None, states: list[Tensor] | None = None) -> Tensor:  # type: ignore[override]
        if mask is None or x.shape[1] < SHORT_CLIP:
            return super().forward(x, mask, states=states)
        real = mask[:, 0, 0]  # (B, T)

        def padded(joined: Tensor) -> Tensor:
            """(1, all real frames, D) -> (B, T, D)."""
            return torch.zeros_like(x).index_put_((real,), joined[0])

        output = super().forward(x[real][None], real.sum(dim=1).tolist(), states=states)
        if states:
            states[:] = map(padded, states)
        return padded(output)


class BlockwiseAttention(Attention):
    """Attention in blocks: one clip at a time in an `UnpaddedStack`, and a few heads at a time if it has dropout."""

    def __init__(self, plain: Attention) -> None:
        init_from(self, plain)
        self.heads = plain.heads

    def attend(
        self, queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | list[int] | None, causal: bool = False
    ) -> Tensor:
        if not isinstance(mask, list):
            return self.attend_by_heads(queries, keys, values, mask, causal)
        clips = zip(queries.split(mask, dim=2), keys.split(mask, dim=2), values.split(mask, dim=2), strict=True)
        return torch.cat([self.attend_by_heads(*clip, None, causal) for clip in clips], dim=1)

    def attend_by_heads(
        self, queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, causal: bool
    ) -> Tensor:
        if not self.training or self.dropout.p == 0 or causal:
            return super().attend(queries, keys, values, mask, causal)
        # torch has no fused CPU kernel with dropout. A few heads at a time, the scores stay in the cache.
        clips, _, count, width = queries.shape
        step = max(CACHED_SCORES // (clips * count * keys.shape[2]), 1)
        mixed = []
        for q, k, v in zip(*(x.split(step, dim=1) for x in (queries * width**-0.5, keys, values)), strict=True):
            scores = q @ k.transpose(2, 3)
            if mask is not None:
                scores += torch.where(mask, 0.0, -torch.inf)
            mixed.append((self.dropout(scores.softmax(dim=-1)) @ v).transpose(1, 2))
        return torch.cat(mixed, dim=2).flatten(2)


def _can_unpad(stack: LayerStack) -> bool:
    """Not a decoder's layers, whose padding is slight, nor those with another kind of attention."""
    attentions = {type(module) for module in stack.modules() if isinstance(module, Attention)}
    return attentions == {BlockwiseAttention} and not isinstance(stack[0], DecoderLayer)


def _rounded(module: nn.Module) -> nn.Module | None:
    """A wide linear layer in a lower precision, if this CPU has one for it."""
    if not isinstance(module, nn.Linear | PointwiseConv) or min(module.weight.shape[:2]) < NARROWEST_ROUNDED:
        return None
    if not any(parameter.requires_grad for parameter in module.parameters()) and cpu_supports("int8"):
        return FrozenInt8Linear(module)
    return Bf16Linear(module) if cpu_supports("bf16") else None


def _needs_only_inference(module: nn.Module) -> bool:
    """Whether it is frozen, has no dropout, and starts the model, so that no gradient passes through it."""
    frozen = not any(parameter.requires_grad for parameter in module.parameters())
    random = any(getattr(part, "p", 0) or getattr(part, "layerdrop", 0) for part in module.modules())
    return type(module) in ENCODERS and frozen and not random and is_all_known(module)


def frozen_precision(module: nn.Module) -> str:
    """int8 where it can be: a frozen encoder is then much faster, and the layers after it learn just as well."""
    widths = [len(each.weight) for each in module.modules() if isinstance(each, nn.LayerNorm)]
    is_wide = type(module) is not wav2vec2.FeatureEncoder and max(widths, default=0) >= NARROWEST_ROUNDED
    if not (is_wide and is_all_known(module) and cpu_supports("int8")):
        return "fp32"
    log.info("The frozen encoder runs in int8, which is faster. --precision fp32 keeps it in float32.")
    return "int8"


def has_int8(model: nn.Module) -> bool:
    return any(isinstance(module, Int8Linear) for module in model.modules())


def has_bf16_layers(model: nn.Module) -> bool:
    return any(isinstance(module, Bf16Linear) for module in model.modules())


def convert(module: nn.Module, exact: bool) -> nn.Module:
    """What to train in place of a module, which cannot be used afterwards. An unknown one is left alone."""
    if not is_known(module):
        return module
    if _needs_only_inference(module):
        return inference.convert(module, "fp32" if exact else frozen_precision(module))
    all_known = is_all_known(module)
    if type(module) in ROUNDED_PARTS and all_known and not exact:
        replace_modules(module, _rounded)
    if type(module) is granite.GraniteForCTC and is_known(module.ctc_head) and not exact:
        module.set_submodule("ctc_head", _rounded(module.ctc_head) or module.ctc_head)  # it is as large as a layer
    for name, child in list(module.named_children()):
        setattr(module, name, convert(child, exact))

    if type(module) is nn.Linear and mkl_is_slow():
        return OneDnnLinear(module)
    if type(module) is nn.Conv1d and module.dilation == (1,):
        return ChannelsLastConv(module)
    if type(module) is wav2vec2.WeightNormConv:
        return ChannelsLastPositionalConv(module)
    if type(module) is nn.Dropout:
        return FastDropout(module.p)
    if type(module) is Attention:
        return BlockwiseAttention(module)
    return UnpaddedStack(module) if type(module) is LayerStack and all_known and _can_unpad(module) else module


def for_training(model: M, device: torch.device, precision: str, fast: bool, compiled: bool, exact: bool = True) -> M:
    """Unless `exact`, a frozen part may compute in int8, and a Conformer's trained layers in bf16."""
    model = copy_sharing_weights(model)
    if compiled:
        compile_layers(model)
    elif fast and device.type == "cpu" and precision == "fp32":
        convert(model, exact)
    return model.train(model.training)  # new modules start in training mode, whatever the model's is
