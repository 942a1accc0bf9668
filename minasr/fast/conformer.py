"""Parakeet's and Granite's layers for inference, with no work spent on padding.

Nearly all of their time goes to matmuls, which take each frame alone. So a batch's real frames go through a layer end
to end, as one long clip. Only attention and the convolution look across frames, and they keep the clips apart.

Shapes: B batch, T frames, N real frames of all the clips, D model width, H heads, V vocabulary size.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from minasr.core.masking import valid_mask
from minasr.fast.int8 import Int8Linear, joined_projections
from minasr.fast.kernels import OneDnnLinear, PackedLinear, conv1d_channels_last, mkl_is_slow, top_indices
from minasr.models import granite
from minasr.models.conformer import PointwiseConv, relative_shift
from minasr.models.parakeet import encoder as parakeet

SHORT_CLIP = 128  # frames, whose distances' keys take 25 MB in Parakeet
TILE_FRAMES = 32
LIKELIEST = 16  # tokens of Granite's first guess that are fed back in int8


def encoder_linear(plain: nn.Linear | PointwiseConv, precision: str) -> nn.Module:
    if precision == "int8":
        return Int8Linear(plain.weight.flatten(1), plain.bias, stepwise=False)
    if precision == "bf16":
        return PackedLinear(plain.weight.flatten(1), plain.bias, precision)
    return OneDnnLinear(plain) if mkl_is_slow() else plain  # packed copies of float32 weights would take gigabytes


class UnpaddedAttention(nn.Module):
    """What the two models' attention shares. A subclass cuts the frames into spans, and has keys for the distances."""

    def __init__(self, plain: parakeet.SelfAttention | granite.BlockAttention, precision: str) -> None:
        super().__init__()
        self.heads, self.scale = plain.heads, plain.scale
        self.projections = nn.ModuleList()
        if precision == "fp32":
            self.projections.extend(encoder_linear(each, "fp32") for each in (plain.q_proj, plain.k_proj, plain.v_proj))
        else:  # as one matmul, so that the input is rounded once and not three times
            self.projections.append(joined_projections(plain, precision, stepwise=False))
        self.o_proj = encoder_linear(plain.o_proj, precision)

    def project(self, x: Tensor) -> list[Tensor]:
        """(1, N, D) -> the queries, keys and values, each (1, H, N, D/H)."""
        parts = [part for projection in self.projections for part in projection(x).split(x.shape[2], dim=2)]
        return [part.unflatten(2, (self.heads, -1)).transpose(1, 2) for part in parts]

    def attend(
        self, projected: list[Tensor], distance_queries: Tensor, distance_keys: Tensor, spans: list[int]
    ) -> Tensor:
        """Attention within each span -> (1, N, D). `distance_keys` are scaled, and (H or 1, 2T - 1, D/H)."""
        zero_distance, mixed = distance_keys.shape[1] // 2, []
        by_span = (each.split(spans, dim=2) for each in (*projected, distance_queries))
        for frames, queries, keys, values, own_distance_queries in zip(spans, *by_span, strict=True):
            own_distance_keys = distance_keys[:, zero_distance - frames + 1 : zero_distance + frames]
            distance_scores = relative_shift(own_distance_queries @ own_distance_keys.mT)
            mixed.append(F.scaled_dot_product_attention(queries, keys, values, distance_scores).transpose(1, 2))
        return self.o_proj(torch.cat(mixed, dim=1).flatten(2))


class ParakeetAttention(UnpaddedAttention):
    def __init__(self, plain: parakeet.SelfAttention, precision: str) -> None:
        super().__init__(plain, precision)
        self.bias_u, self.bias_v = plain.bias_u, plain.bias_v
        self.relative_k_proj = encoder_linear(plain.relative_k_proj, precision)
        # The distances are the same for every clip, and projecting them would add a twelfth to a lone clip's matmuls.
        short_clip = torch.empty(1, SHORT_CLIP, self.bias_u.numel())
        self.short_distance_keys = self.distance_keys(parakeet.relative_positional_encoding(short_clip))

    def distance_keys(self, distances: Tensor) -> Tensor:
        """(1, 2T - 1, D) -> (H, 2T - 1, D/H)."""
        return self.relative_k_proj(distances[0]).unflatten(1, (self.heads, -1)).transpose(0, 1) * self.scale

    def forward(self, x: Tensor, lengths: Tensor, distances: Tensor) -> Tensor:
        queries, keys, values = self.project(x)
        distance_keys = self.short_distance_keys if lengths.max() <= SHORT_CLIP else self.distance_keys(distances)
        projected = [queries + self.bias_u[:, None], keys, values]
        return self.attend(projected, queries + self.bias_v[:, None], distance_keys, lengths.tolist())


class GraniteAttention(UnpaddedAttention):
    def __init__(self, plain: granite.BlockAttention, precision: str) -> None:
        super().__init__(plain, precision)
        self.block_size = plain.block_size
        distances = torch.arange(self.block_size - 1, -self.block_size, -1)
        self.distance_keys = plain.rel_pos_emb(plain.zero_distance + distances)[None] * self.scale

    def forward(self, x: Tensor, lengths: Tensor) -> Tensor:
        size, projected = self.block_size, self.project(x)
        blocks = [min(size, length - first) for length in lengths.tolist() for first in range(0, length, size)]
        return self.attend(projected, projected[0], self.distance_keys, blocks)


class UnpaddedConvolution(nn.Module):
    """Either model's convolution block. Its batch norm is a gain and a bias, which move into the convolution."""

    def __init__(self, plain: parakeet.ConvolutionBlock | granite.ConvolutionBlock, precision: str) -> None:
        super().__init__()
        matmuls: tuple[nn.Linear | PointwiseConv, ...]
        if isinstance(plain, parakeet.ConvolutionBlock):
            matmuls, self.activation = (plain.pointwise_conv1, plain.pointwise_conv2), plain.activation
        else:
            matmuls, self.activation = (plain.pointwise_lin1, plain.pointwise_lin2), nn.SiLU()
        self.first, self.last = (encoder_linear(each, precision) for each in matmuls)
        conv = plain.depthwise_conv
        gain, bias = plain.norm.gain_and_bias()
        self.weight = conv.weight * gain[:, None, None]
        self.bias = bias if conv.bias is None else bias + conv.bias * gain
        self.margin, self.stride = conv.kernel_size[0] // 2, conv.stride[0]

    def forward(self, x: Tensor, lengths: Tensor) -> Tensor:
        """(1, N, D) -> (1, N, D). With a stride, there must be only one clip."""
        gated = F.glu(self.first(x))
        # A margin of zeros goes around each clip, so that none of its neighbours' frames reach it.
        places = torch.arange(x.shape[1]) + self.margin * torch.arange(len(lengths)).repeat_interleave(lengths)
        spaced = gated.new_zeros(1, x.shape[1] + self.margin * (len(lengths) + 1), gated.shape[2])
        spaced[0].index_copy_(0, places + self.margin, gated[0])
        mixed = conv1d_channels_last(spaced.mT, self.weight, self.bias, 1, 0, groups=len(self.weight)).mT
        return self.last(self.activation(mixed[0].index_select(0, places[:: self.stride])))[None]


class UnpaddedLayer(nn.Module):
    """Takes and gives a padded batch. The plain layer inside it runs on (1, N, D), with the blocks above."""

    def __init__(self, layer: parakeet.Layer | granite.Layer, precision: str) -> None:
        super().__init__()
        self.layer = layer
        if isinstance(layer, granite.Layer):
            self.subsampling, self.halves = layer.subsampling, layer.halves
            layer.set_submodule("self_attn", GraniteAttention(layer.self_attn, precision))
        else:
            self.subsampling, self.halves = 1, False
            layer.set_submodule("self_attn", ParakeetAttention(layer.self_attn, precision))
        layer.set_submodule("conv", UnpaddedConvolution(layer.conv, precision))
        for block in (layer.feed_forward1, layer.feed_forward2):
            block.set_submodule("linear1", encoder_linear(block.linear1, precision))
            if isinstance(block.activation, nn.SiLU):
                block.activation.inplace = True
            block.set_submodule("linear2", encoder_linear(block.linear2, precision))

    def forward(self, x: Tensor, lengths: Tensor, *context: object) -> Tensor:
        """(B, T, D) -> (B, T, D), or (B, T/2, D) if it halves the frames."""
        lengths = lengths.clamp(min=self.subsampling * (2 if self.halves else 1))  # an empty clip gets a frame too
        frames = lengths // self.subsampling
        if self.halves:  # clip by clip, since a pair of frames must not straddle two
            halved = x.new_zeros(len(x), x.shape[1] // 2, x.shape[2])
            for clip, count in enumerate(frames.tolist()):
                halved[clip, : count // 2] = self.layer(x[clip, None, :count], lengths[clip, None], *context)[0]
            return halved
        real, rows = valid_mask(frames, x).flatten().nonzero()[:, 0], x.flatten(0, 1)
        output = self.layer(rows.index_select(0, real)[None], lengths, *context)
        return torch.zeros_like(rows).index_copy_(0, real, output[0]).view_as(x)


class TiledSubsampling(nn.Module):
    """Parakeet's convolutions, a few seconds at a time, since the first of them writes 3 MB for each second."""

    def __init__(self, plain: parakeet.Subsampling, precision: str) -> None:
        super().__init__()
        self.factor = 2 ** sum(isinstance(layer, nn.ReLU) for layer in plain.layers)
        self.linear = encoder_linear(plain.linear, precision)
        plain.set_submodule("linear", nn.Identity())
        self.convolutions = plain

    def forward(self, x: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """(B, 8T, bins) -> (B, T, D) and (B,) frame counts."""
        clips = [self.convolve(clip[: max(length, 1)]) for clip, length in zip(x, lengths.tolist(), strict=True)]
        projected = self.linear(torch.cat(clips)).split([len(clip) for clip in clips])
        return pad_sequence(list(projected), batch_first=True), (lengths + self.factor - 1) // self.factor

    def convolve(self, clip: Tensor) -> Tensor:
        size, outputs = TILE_FRAMES * self.factor, []
        for first in range(0, len(clip), size):
            margin = min(first, self.factor)  # a frame also reads the features of the frame before it
            tile = clip[first - margin : first + size]
            output, _ = self.convolutions(tile[None], torch.tensor([len(tile)]))
            outputs.append(output[0, margin // self.factor :])
        return torch.cat(outputs)


class LikeliestTokensLinear(nn.Module):
    """A linear layer on probabilities that are nearly all 0: it adds up the weights of only the likeliest tokens."""

    def __init__(self, plain: nn.Linear) -> None:
        super().__init__()
        self.table, self.bias = plain.weight.bfloat16().T.contiguous(), plain.bias  # (V, D), and (D,)

    def forward(self, probabilities: Tensor) -> Tensor:
        """(B, T, V) -> (B, T, D)."""
        rows = probabilities.flatten(0, 1)
        tokens = top_indices(rows, LIKELIEST)
        mixed = F.embedding_bag(tokens, self.table, mode="sum", per_sample_weights=rows.gather(1, tokens).bfloat16())
        return (self.bias + mixed).unflatten(0, probabilities.shape[:2])
