"""w2v-BERT 2.0: a Conformer that was pre-trained without labels, on 4.5 million hours of speech in over 140 languages.

Chung et al., 2021, "W2v-BERT". Seamless Communication, 2023, "Seamless: Multilingual Expressive and Streaming Speech
Translation". Relative positions: Shaw et al., 2018, "Self-Attention with Relative Position Representations".

Shapes: B batch, S samples, T frames, D model width, H heads, V alphabet size.

Each frame is two filterbank frames side by side. An odd one that is left over makes half a frame, which nothing attends
to but which the adapter's convolutions do see. So up to the adapter, lengths are counted in `halves`.
"""

from collections import OrderedDict
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from minasr.core.ctc import CTCConfig, CTCModel
from minasr.core.features import HOP, filterbank_lengths, kaldi_filterbank, standardize
from minasr.core.layers import ACTIVATIONS, LayerStack
from minasr.core.masking import SpecAugmentConfig, spec_augment, to_device, zero_padding
from minasr.core.wav2vec2 import FeedForward
from minasr.families.conformer import Convolution, RelativeAttention


@dataclass
class W2vBertConfig(CTCConfig, SpecAugmentConfig):
    """Names and defaults are Hugging Face's: the defaults describe w2v-bert-2.0."""

    feature_projection_input_dim: int = 160
    hidden_size: int = 1024
    num_hidden_layers: int = 24
    num_attention_heads: int = 16
    intermediate_size: int = 4096
    conv_depthwise_kernel_size: int = 31
    left_max_position_embeddings: int = 64
    right_max_position_embeddings: int = 8
    hidden_act: str = "swish"
    layer_norm_eps: float = 1e-5
    add_adapter: bool = False
    use_intermediate_ffn_before_adapter: bool = False
    num_adapter_layers: int = 1
    output_hidden_size: int = 0  # the adapter's width; 0 means the encoder's
    adapter_kernel_size: int = 3
    adapter_stride: int = 2
    adapter_act: str = "relu"
    feat_proj_dropout: float = 0.0
    hidden_dropout: float = 0.0
    attention_dropout: float = 0.0
    activation_dropout: float = 0.0
    conformer_conv_dropout: float = 0.1
    final_dropout: float = 0.1
    layerdrop: float = 0.1
    apply_spec_augment: bool = True

    @property
    def output_width(self) -> int:
        return (self.output_hidden_size if self.add_adapter else 0) or self.hidden_size


def features(audio: Tensor, lengths: Tensor, bins: int) -> tuple[Tensor, Tensor]:
    """(B, S) -> (B, T, 2 * bins), with each bin standardised over its clip, and (B,) halves."""
    # Telephone audio has next to nothing in its upper bins, and float32's rounding would show in their logarithms.
    energies, halves = kaldi_filterbank(audio if audio.is_mps else audio.double(), lengths, bins)
    count = to_device(halves, audio.device).clamp(min=1)[:, None, None]
    x = standardize(energies, halves, epsilon=1e-7) * ((count - 1) / count).sqrt()  # its variance divides by count - 1
    return F.pad(x, (0, 0, 0, x.shape[1] % 2)).reshape(len(x), -1, 2 * bins), halves


def layer_norm(config: W2vBertConfig) -> nn.LayerNorm:
    return nn.LayerNorm(config.hidden_size, eps=config.layer_norm_eps)


def feed_forward(config: Any) -> FeedForward:
    """The same block as wav2vec2's, whose settings have the same names."""
    return FeedForward(config)


class SelfAttention(RelativeAttention):
    """Each distance up to 64 frames back and 8 ahead has a vector, which is added to the key."""

    def __init__(self, config: W2vBertConfig, knows_distances: bool = True) -> None:
        width = config.hidden_size
        super().__init__(width, config.num_attention_heads, config.attention_dropout)
        self.linear_q = nn.Linear(width, width)
        self.linear_k = nn.Linear(width, width)
        self.linear_v = nn.Linear(width, width)
        self.linear_out = nn.Linear(width, width)
        self.back, self.ahead = config.left_max_position_embeddings, config.right_max_position_embeddings
        table = nn.Embedding(self.back + self.ahead + 1, width // self.heads)
        self.distance_embedding = table if knows_distances else None

    def project(self, x: Tensor) -> tuple[Tensor, ...]:
        return tuple(self.split_heads(projection(x)) for projection in (self.linear_q, self.linear_k, self.linear_v))

    def distance_scores(self, queries: Tensor) -> Tensor | None:
        """(B, H, T, D/H) -> (B, H, T, T). Each query scores the few vectors once, and each key picks its own."""
        if self.distance_embedding is None:
            return None
        scores = queries * self.scale @ self.distance_embedding.weight.T  # (B, H, T, distances)
        return scores.gather(3, self.distances(queries).expand(*queries.shape[:2], -1, -1))

    def distances(self, queries: Tensor) -> Tensor:
        """(T, T): the row of the table for each query and key."""
        frames = torch.arange(queries.shape[2], device=queries.device)
        return (frames[None, :] - frames[:, None]).clamp(-self.back, self.ahead) + self.back

    def forward(self, x: Tensor, lengths: Tensor) -> Tensor:
        queries, keys, values = self.project(x)
        return self.linear_out(self.attend(queries, keys, values, self.distance_scores(queries), lengths))


class ConvolutionBlock(Convolution):
    def __init__(self, config: W2vBertConfig) -> None:
        super().__init__(config.hidden_size, config.conv_depthwise_kernel_size, bias=False, causal=True)
        self.layer_norm, self.depthwise_layer_norm = layer_norm(config), layer_norm(config)
        self.activation = ACTIVATIONS[config.hidden_act]()
        self.dropout = nn.Dropout(config.conformer_conv_dropout)

    def forward(self, x: Tensor, lengths: Tensor) -> Tensor:
        mixed = self.depthwise_layer_norm(self.mix_neighbours(self.layer_norm(x), lengths))
        return self.dropout(self.pointwise_conv2(self.activation(mixed)))


class Layer(nn.Module):
    def __init__(self, config: W2vBertConfig) -> None:
        super().__init__()
        self.ffn1_layer_norm, self.ffn1 = layer_norm(config), feed_forward(config)
        self.self_attn_layer_norm, self.self_attn = layer_norm(config), SelfAttention(config)
        self.conv_module = ConvolutionBlock(config)
        self.ffn2_layer_norm, self.ffn2 = layer_norm(config), feed_forward(config)
        self.final_layer_norm = layer_norm(config)
        self.dropout, self.attention_dropout = nn.Dropout(config.hidden_dropout), nn.Dropout(config.attention_dropout)

    def forward(self, x: Tensor, lengths: Tensor) -> Tensor:
        x = x.add(self.dropout(self.ffn1(self.ffn1_layer_norm(x))), alpha=0.5)
        x = x + self.attention_dropout(self.self_attn(self.self_attn_layer_norm(x), lengths))
        x = x + self.conv_module(x, lengths)
        x = x.add(self.dropout(self.ffn2(self.ffn2_layer_norm(x))), alpha=0.5)
        return self.final_layer_norm(x)


def layer_inputs(x: Tensor, halves: Tensor) -> tuple[Tensor, ...]:
    return (halves // 2,)


class AdapterLayer(nn.Module):
    """A transformer layer whose two paths each begin with a strided convolution, which leaves fewer frames."""

    def __init__(self, config: W2vBertConfig) -> None:
        super().__init__()
        width, self.kernel, self.stride = config.hidden_size, config.adapter_kernel_size, config.adapter_stride
        shape = width, 2 * width, self.kernel, self.stride, self.stride // 2
        self.residual_layer_norm, self.residual_conv = layer_norm(config), nn.Conv1d(*shape)
        self.self_attn_layer_norm, self.self_attn_conv = layer_norm(config), nn.Conv1d(*shape)
        self.self_attn = SelfAttention(config, knows_distances=False)
        self.ffn_layer_norm, self.ffn = layer_norm(config), feed_forward(config)
        self.dropout, self.attention_dropout = (
            nn.Dropout(config.hidden_dropout),
            nn.Dropout(config.conformer_conv_dropout),
        )

    def forward(self, x: Tensor, seen: Tensor, lengths: Tensor) -> Tensor:
        """`seen` counts the frames of x that the convolutions see, and `lengths` the frames that come out."""

        def pooled(norm: nn.Module, conv: nn.Module) -> Tensor:
            padded = F.pad(zero_padding(norm(x), seen), (0, 0, 0, max(self.kernel - x.shape[1], 0)))
            return F.glu(conv(padded.transpose(1, 2)).transpose(1, 2))

        attended = self.self_attn(pooled(self.self_attn_layer_norm, self.self_attn_conv), lengths)
        x = pooled(self.residual_layer_norm, self.residual_conv) + self.attention_dropout(attended)
        return x + self.dropout(self.ffn(self.ffn_layer_norm(x)))


def adapter_lengths(config: W2vBertConfig, halves: Tensor) -> list[tuple[Tensor, Tensor]]:
    """Before each of the adapter's layers and after the last: the frames that there are, and those that count."""
    kernel, stride = config.adapter_kernel_size, config.adapter_stride
    counts = [((halves + 1) // 2, halves // 2)]
    for _ in range(config.num_adapter_layers if config.add_adapter else 0):
        seen, lengths = counts[-1]
        seen = ((seen + stride // 2 * 2 - kernel) // stride + 1).clamp(min=0)
        counts.append((seen, seen.minimum((lengths + kernel // 2 * 2 - kernel) // stride + 1).clamp(min=0)))
    return counts


class Adapter(nn.Module):
    """New layers between the pre-trained encoder and the CTC head."""

    def __init__(self, config: W2vBertConfig) -> None:
        super().__init__()
        self.config = replace(config, hidden_size=config.output_width, hidden_act=config.adapter_act)
        narrower = config.output_width != config.hidden_size
        self.dropout = nn.Dropout(config.hidden_dropout)
        self.proj = nn.Linear(config.hidden_size, config.output_width) if narrower else nn.Identity()
        self.proj_layer_norm = layer_norm(self.config) if narrower else nn.Identity()
        self.layers = nn.ModuleList(AdapterLayer(self.config) for _ in range(config.num_adapter_layers))

    def forward(self, x: Tensor, halves: Tensor) -> Tensor:
        """(B, T, D) -> (B, fewer frames, its own width)."""
        x, counts = self.proj_layer_norm(self.proj(self.dropout(x))), adapter_lengths(self.config, halves)
        for layer, (seen, _), (_, lengths) in zip(self.layers, counts, counts[1:], strict=False):
            x = layer(x, seen, lengths)
        return x


class W2vBert(nn.Module):
    def __init__(self, config: W2vBertConfig) -> None:
        super().__init__()
        self.config, inputs = config, config.feature_projection_input_dim
        norm, projection = nn.LayerNorm(inputs, eps=config.layer_norm_eps), nn.Linear(inputs, config.hidden_size)
        parts = {"layer_norm": norm, "projection": projection, "dropout": nn.Dropout(config.feat_proj_dropout)}
        self.feature_projection = nn.Sequential(OrderedDict(parts))
        if config.mask_time_prob > 0 or config.mask_feature_prob > 0:
            self.masked_spec_embed = nn.Parameter(torch.rand(config.hidden_size))  # replaces a masked frame
        layers = LayerStack((Layer(config) for _ in range(config.num_hidden_layers)), config.layerdrop)
        self.encoder = nn.ModuleDict({"layers": layers})
        self.dropout = nn.Dropout(config.hidden_dropout)
        has_extra_block = config.use_intermediate_ffn_before_adapter
        self.intermediate_ffn = feed_forward(replace(config, hidden_act="relu")) if has_extra_block else None
        self.adapter = Adapter(config) if config.add_adapter else None

    def forward(self, audio: Tensor, lengths: Tensor, states: list[Tensor] | None = None) -> tuple[Tensor, Tensor]:
        """(B, S) -> (B, frames, width) and (B,) halves."""
        x, halves = features(audio, lengths, self.config.feature_projection_input_dim // 2)
        x = self.feature_projection(x).float()
        if self.training and self.config.apply_spec_augment:
            x = spec_augment(x, halves // 2, self.config, fill=getattr(self, "masked_spec_embed", 0.0))
        x = self.dropout(zero_padding(x, halves // 2))
        x = self.encoder["layers"](x, *layer_inputs(x, halves), states=states)
        if self.intermediate_ffn:
            x = x.add(self.dropout(self.intermediate_ffn(x)), alpha=0.5)
        return self.adapter(x, halves) if self.adapter else x, halves


class W2vBertForCTC(CTCModel):
    def __init__(self, config: W2vBertConfig) -> None:
        super().__init__()
        self.config = config
        self.hop = 2 * HOP * (config.adapter_stride**config.num_adapter_layers if config.add_adapter else 1)
        self.wav2vec2_bert = W2vBert(config)
        self.dropout = nn.Dropout(config.final_dropout)
        self.lm_head = nn.Linear(config.output_width, config.vocab_size)

    def encode(self, audio: Tensor, lengths: Tensor, states: list[Tensor] | None = None) -> tuple[Tensor, Tensor]:
        hidden, halves = self.wav2vec2_bert(audio, lengths, states)
        return hidden, adapter_lengths(self.config, halves)[-1][1]

    def frame_count(self, samples: int) -> int:
        return int(adapter_lengths(self.config, filterbank_lengths(torch.tensor(samples)))[-1][1])

    def classify(self, hidden: Tensor) -> Tensor:
        return self.lm_head(self.dropout(hidden))
