"""Whisper for inference. It pads every clip to 30 s with silence, and most of the work on that can be saved.

Shapes: B clips, T encoder frames, L new tokens, D model width, H heads.
"""

import math
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from minasr.core import whisper
from minasr.core.layers import Attention, KVCache
from minasr.core.masking import attention_mask
from minasr.fast.int8 import fast_linear
from minasr.fast.replace import init_from

SILENT_FRAMES = 8  # enough for one position whose receptive field is all silence, with a position on either side
MERGED = 4  # silent encoder frames that merge into one. With 8, whisper-tiny's WER on LibriSpeech rises by 0.6 points.
MARGIN, TAIL = 16, 32  # silent encoder frames that stay unmerged: just after the speech, and at the very end
MAX_ATTENDED_FRAMES = 1024  # of the 1,500, in int8. With 768, the decoder's output moves several times as far.


def _frames_before_silence(features: Tensor) -> int:
    """The encoder frames up to the last one that differs from the added silence."""
    differs = (features != features[:, -1:]).any(dim=2).any(dim=0).nonzero()
    return (int(differs.max()) if len(differs) else 0) // 2 + 1


class SilenceSkippingEncoder(whisper.Encoder):
    """Every frame of added silence is the same, so the convolutions need see only a few of them."""

    def __init__(self, plain: whisper.Encoder) -> None:
        init_from(self, plain)

    def convolve(self, features: Tensor, lengths: Tensor) -> Tensor:
        # Rounded up, since torch builds and keeps a kernel for each length that it meets.
        kept = math.ceil((2 * _frames_before_silence(features) + SILENT_FRAMES) / 100) * 100
        if kept >= features.shape[1] or int(lengths.min()) < features.shape[1]:
            return super().convolve(features, lengths)
        x = super().convolve(features[:, :kept], lengths.clamp(max=kept))
        silence = x[:, -2:-1].expand(-1, (features.shape[1] - kept) // 2, -1)
        return torch.cat([x[:, :-1], silence, x[:, -1:]], dim=1)  # the last position also sees the zeros past the end


class SilenceMergingEncoder(SilenceSkippingEncoder):
    """An approximation: the layers see the mean of each 4 frames of added silence, which attention counts 4 times.

    Those frames differ only in their position. Dropping them would make Whisper loop.
    Bolya et al., 2023, "Token Merging: Your ViT But Faster".
    """

    def forward(self, features: Tensor, lengths: Tensor, states: list[Tensor] | None = None) -> tuple[Tensor, Tensor]:
        end = features.shape[1] // 2 - TAIL
        silent = end - _frames_before_silence(features) - MARGIN
        groups = silent // (8 * MERGED) * 8  # a multiple of 8, so that oneDNN meets few shapes
        is_padded = int(lengths.min()) >= len(self.embed_positions.weight) * 2  # some checkpoints decode unpadded
        if groups < 1 or not is_padded or states is not None:
            return super().forward(features, lengths, states)
        start = end - groups * MERGED
        x = self.convolve(features, lengths) + self.embed_positions.weight
        x = torch.cat([x[:, :start], x[:, start:end].unflatten(1, (groups, MERGED)).mean(dim=2), x[:, end:]], dim=1)
        counts = torch.tensor([1] * start + [MERGED] * groups + [1] * TAIL)
        x = self.layer_norm(self.layers(x, counts.log()[None, None, None]))  # the mask is added to attention's scores
        return x.index_select(1, torch.repeat_interleave(counts)), lengths // 2


def merge_similar_frames(memory: Tensor, most: int) -> tuple[Tensor, Tensor]:
    """(B, T, D) -> the means of up to `most` runs of frames, and the mask that counts each mean once for each frame.

    Runs end where the frames change most. Equal ones, which merged silence leaves, merge at no cost to accuracy.
    """
    change = torch.stack([clip.diff(dim=0).norm(dim=1) for clip in memory])  # (B, T - 1)
    runs = min(int(change.count_nonzero(dim=1).max()) + 1, most)
    starts = torch.zeros(memory.shape[:2], dtype=torch.long).scatter_(1, change.topk(runs - 1).indices + 1, 1)
    run_of_frame = starts.cumsum(dim=1)
    counts = torch.stack([row.bincount() for row in run_of_frame])  # (B, runs)
    rows = (run_of_frame + runs * torch.arange(len(memory))[:, None]).flatten()
    sums = memory.new_zeros(counts.numel(), memory.shape[2]).index_add_(0, rows, memory.flatten(0, 1))
    return sums.view(*counts.shape, -1).div_(counts[:, :, None]), counts.log()[:, None, None]


class SharedKVCache(KVCache):
    """Every layer's keys and values are one (B, 1, T, D) tensor: the encoder's output itself."""

    def reorder(self, rows: list[int], clips: list[int]) -> None:
        layers, self.cross_kv = len(self.cross_kv), self.cross_kv[:1]
        super().reorder(rows, clips)
        self.cross_kv *= layers


class DirectAttention(Attention):
    """Cross-attention that can do without keys and values of its own.

    With key and value weights K and V, the score of a frame m is q . (K m), which equals (K' q) . m. And a mean of the
    values V m is V times the mean of the frames. So a layer can project its few queries, in place of 1,500 frames.
    """

    def __init__(self, plain: Attention, precision: str) -> None:
        nn.Module.__init__(self)
        self.heads, self.dropout = plain.heads, plain.dropout
        keys, values = (part.weight.detach().unflatten(0, (self.heads, -1)) for part in (plain.k_proj, plain.v_proj))
        self.key_weight, self.value_weight = keys, values.mT.contiguous()  # (H, D/H, D) and (H, D, D/H)
        self.value_bias = plain.v_proj.bias.detach()  # a key's bias would shift every score alike
        for name, part in plain.named_children():
            if isinstance(part, nn.Linear):
                self.add_module(name, fast_linear(part.weight, part.bias, precision))

    def keys_values(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """A long clip at a time, straight into the cache's layout, with no batch-sized temporary."""
        clips, frames, width = x.shape
        keys, values = (x.new_empty(clips, self.heads, frames, width // self.heads) for _ in range(2))
        step = max(1500 // frames, 1)
        for first in range(0, clips, step):
            some = slice(first, first + step)
            keys[some], values[some] = super().keys_values(x[some])
        return keys, values

    def attend(
        self, queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, causal: bool = False
    ) -> Tensor:
        if keys.shape[1] == self.heads:  # an ordinary cache, and not a `SharedKVCache`
            return super().attend(queries, keys, values, mask)
        clips, heads, count, head_width = queries.shape
        if count > head_width:  # a long prompt has so many queries that the frames are cheaper after all
            return super().attend(queries, *self.keys_values(keys[:, 0]), mask)
        projected = _each_head_times(queries, self.key_weight)  # (B, H, L, D)
        projected = projected.reshape(clips, 1, heads * count, -1)  # all heads now have the same keys
        means = F.scaled_dot_product_attention(projected, keys, keys, mask, scale=head_width**-0.5)
        mixed = _each_head_times(means.view(clips, heads, count, -1), self.value_weight)  # (B, H, L, D/H)
        return mixed.transpose(1, 2).flatten(2) + self.value_bias


def _each_head_times(x: Tensor, weights: Tensor) -> Tensor:
    """(B, H, L, I) and (H, I, O) -> (B, H, L, O)."""
    return torch.bmm(x.transpose(0, 1).flatten(1, 2), weights).unflatten(1, (len(x), -1)).transpose(0, 1)


class DirectDecoder(whisper.Decoder):
    """A greedy search of several clips attends straight to the encoder's output.

    Each step costs a little more, and the cache is smaller by twice the number of layers. With beams, or with one
    clip that leaves cores idle, the steps would cost more than is saved.
    """

    def __init__(self, plain: whisper.Decoder, precision: str) -> None:
        init_from(self, plain)
        self.heads, self.merging = plain.heads, precision == "int8"
        for layer in self.layers:
            layer.encoder_attn = DirectAttention(layer.get_submodule("encoder_attn"), precision)  # type: ignore[arg-type]

    def new_cache(self, memory: Tensor, frames: Tensor, beam: int = 1, capacity: int = 0) -> KVCache:
        mask = attention_mask(frames, memory)
        if self.merging and mask is None:
            memory, mask = merge_similar_frames(memory, MAX_ATTENDED_FRAMES)
        teacher_forcing = capacity == 0
        if beam > 1 or len(memory) == 1 or teacher_forcing or self.heads == 1:
            return replace(super().new_cache(memory, frames, beam, capacity), cross_mask=mask)
        shared = memory[:, None].clone()  # the search reorders it in place
        self_kv = self.empty_self_kv(shared, len(memory), capacity)
        return SharedKVCache([(shared, shared)] * len(self.layers), mask, self_kv)
