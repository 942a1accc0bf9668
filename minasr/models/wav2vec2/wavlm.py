"""WavLM: wav2vec2 whose attention scores get a relative position bias, scaled by a gate that each frame sets.

Chen et al., 2021, "WavLM: Large-Scale Self-Supervised Pre-Training for Full Stack Speech Processing".
Shapes: B batch, T frames, D model width, H heads.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from minasr.core.layers import Attention
from minasr.core.masking import attention_mask
from minasr.core.wav2vec2 import Encoder, Layer, Wav2Vec2Config


@dataclass
class WavLMConfig(Wav2Vec2Config):
    model_type: str = "wavlm"
    num_buckets: int = 320
    max_bucket_distance: int = 800


def relative_buckets(frames: int, config: WavLMConfig, device: torch.device) -> Tensor:
    """(T, T): each key's bucket, seen from each query. Near offsets have one each; far ones share, on a log scale."""
    positions = torch.arange(frames, device=device)
    offsets = positions[None, :] - positions[:, None]
    each_way = config.num_buckets // 2  # half of the buckets look back, and half ahead
    exact = each_way // 2
    distances = offsets.abs()
    log_share = torch.log(distances.clamp(min=1) / exact) / math.log(config.max_bucket_distance / exact)
    far = (exact + log_share * (each_way - exact)).long().clamp(max=each_way - 1)
    return torch.where(distances < exact, distances, far) + each_way * (offsets > 0)


class GatedRelativeAttention(Attention):
    def __init__(self, config: WavLMConfig, has_table: bool) -> None:
        super().__init__(config.hidden_size, config.num_attention_heads, config.attention_dropout)
        self.gru_rel_pos_const = nn.Parameter(torch.ones(1, self.heads, 1, 1))
        self.gru_rel_pos_linear = nn.Linear(config.hidden_size // self.heads, 8)
        if has_table:  # all layers share one, which the file keeps in the first
            self.rel_attn_embed = nn.Embedding(config.num_buckets, self.heads)

    def forward(self, x: Tensor, mask: Tensor | None, position_bias: Tensor) -> Tensor:  # type: ignore[override]
        gates = self.gru_rel_pos_linear(self.split_heads(x)).unflatten(3, (2, 4)).sum(dim=4).sigmoid()
        first_gate, second_gate = gates.chunk(2, dim=3)  # each (B, H, T, 1)
        scale = first_gate * (second_gate * self.gru_rel_pos_const - 1) + 2
        bias = scale * position_bias  # (B, H, T, T), added to the attention scores
        if mask is not None:
            bias = bias.masked_fill(~mask, -torch.inf)
        queries, keys, values = self.project(x)
        return self.out_proj(self.attend(queries, keys, values, bias.to(queries.dtype)))


class WavLMEncoder(Encoder):
    def __init__(self, config: WavLMConfig) -> None:
        super().__init__(config)
        self.config = config

    def make_layer(self, config: WavLMConfig, index: int) -> nn.Module:
        return Layer(config, GatedRelativeAttention(config, has_table=index == 0))

    def attention_inputs(self, x: Tensor, lengths: Tensor) -> tuple[Tensor | None, ...]:
        table = self.get_submodule("layers.0.attention.rel_attn_embed")
        position_bias = table(relative_buckets(x.shape[1], self.config, x.device)).permute(2, 0, 1)  # (H, T, T)
        return attention_mask(lengths, x), position_bias
