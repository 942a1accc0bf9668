"""MMS: wav2vec2 with a small adapter after each layer. Each language has its own adapters and CTC head.

Pratap et al., 2023, "Scaling Speech Technology to 1,000+ Languages".
"""

from dataclasses import dataclass
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from minasr.core.layers import Attention
from minasr.core.wav2vec2 import Encoder, Layer, Wav2Vec2Config


@dataclass
class MMSConfig(Wav2Vec2Config):
    adapter_attn_dim: int = 16


class Adapter(nn.Module):
    """A bottleneck: (B, T, D) -> (B, T, 16) -> (B, T, D)."""

    def __init__(self, config: MMSConfig) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(config.hidden_size)
        self.linear_1 = nn.Linear(config.hidden_size, config.adapter_attn_dim)
        self.linear_2 = nn.Linear(config.adapter_attn_dim, config.hidden_size)

    def forward(self, x: Tensor) -> Tensor:
        return self.linear_2(F.relu(self.linear_1(self.norm(x))))


class AdapterLayer(Layer):
    def __init__(self, config: MMSConfig) -> None:
        super().__init__(config, Attention(config.hidden_size, config.num_attention_heads, config.attention_dropout))
        self.adapter_layer = Adapter(config)

    def forward(self, x: Tensor, *attention_inputs: Any) -> Tensor:
        x = super().forward(x, *attention_inputs)
        return x + self.adapter_layer(x)


class MMSEncoder(Encoder):
    def make_layer(self, config: MMSConfig, index: int) -> nn.Module:
        return AdapterLayer(config)
