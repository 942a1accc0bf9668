"""Parakeet's encoder: log-mel features, convolutions that leave 12.5 frames a second, and Conformer layers.

Rekesh et al., 2023, "Fast Conformer with Linearly Scalable Attention for Efficient Speech Recognition".
Relative positions: Dai et al., 2019, "Transformer-XL".

Shapes: B batch, S samples, T frames, C convolution channels, D model width, H heads, V vocabulary size.
"""

import math
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from minasr.core.ctc import CTCModel
from minasr.core.features import HOP, WINDOW, slaney_filters
from minasr.core.layers import ACTIVATIONS, LayerStack
from minasr.core.masking import SpecAugmentConfig, has_padding, spec_augment, to_device, valid_mask, zero_padding
from minasr.models.conformer import (
    ConformerConfig,
    Convolution,
    FeedForward,
    FrozenBatchNorm,
    PointwiseConv,
    RelativeAttention,
    relative_shift,
)

FFT_SIZE, PREEMPHASIS = 512, 0.97


@dataclass
class EncoderConfig(ConformerConfig):
    subsampling_factor: int = 8
    subsampling_conv_channels: int = 256
    num_hidden_layers: int = 24
    conv_kernel_size: int = 9
    convolution_bias: bool = True
    scale_input: bool = True
    dropout: float = 0.1
    attention_dropout: float = 0.1
    activation_dropout: float = 0.1
    layerdrop: float = 0.1


@dataclass
class ParakeetConfig(SpecAugmentConfig):
    encoder_config: dict[str, Any] = field(default_factory=dict)
    vocab_size: int = 1025  # the blank included
    pad_token_id: int = 1024  # CTC's blank
    # SpecAugment, in feature frames and mel bins. Hugging Face's model has none, so these are not in its files.
    mask_time_prob: float = 0.1
    mask_time_min_masks: int = 0
    mask_feature_prob: float = 0.2

    @property
    def encoder(self) -> EncoderConfig:
        return EncoderConfig.from_dict(self.encoder_config)


def features(audio: Tensor, lengths: Tensor, bins: int) -> tuple[Tensor, Tensor]:
    """(B, S) -> (B, 100 frames a second, bins), with each bin standardised over its clip, and (B,) frame counts."""
    frames = lengths // HOP
    with torch.autocast(audio.device.type, enabled=False):
        emphasised = audio - PREEMPHASIS * F.pad(audio, (1, 0))[:, :-1]  # lifts the high frequencies
        wave = F.pad(emphasised * valid_mask(lengths, audio), (WINDOW // 2, WINDOW // 2))  # centres the windows
        window = torch.hann_window(WINDOW, periodic=False, device=audio.device)
        spectrum = torch.fft.rfft(wave.unfold(1, WINDOW, HOP)[:, : max(audio.shape[1] // HOP, 1)] * window, FFT_SIZE)
        power = spectrum.real.square() + spectrum.imag.square()
        mel = zero_padding((power @ slaney_filters(bins, audio.device, FFT_SIZE) + 2**-24).log(), frames)
    count = to_device(frames, audio.device)[:, None, None]
    centred = zero_padding(mel - mel.sum(dim=1, keepdim=True) / count.clamp(min=1), frames)
    deviation = (centred.square().sum(dim=1, keepdim=True) / (count - 1).clamp(min=1)).sqrt()
    return centred / (deviation + 1e-5), frames


class Subsampling(nn.Module):
    """The features as an image, whose two sides are halved three times. Fewer frames are what makes the model fast."""

    def __init__(self, config: EncoderConfig) -> None:
        super().__init__()
        channels = config.subsampling_conv_channels
        self.layers = nn.ModuleList([nn.Conv2d(1, channels, 3, stride=2, padding=1), nn.ReLU()])
        for _ in range(int(math.log2(config.subsampling_factor)) - 1):
            depthwise = nn.Conv2d(channels, channels, 3, stride=2, padding=1, groups=channels)
            self.layers.extend([depthwise, nn.Conv2d(channels, channels, 1), nn.ReLU()])
        self.linear = nn.Linear(channels * (config.num_mel_bins // config.subsampling_factor), config.hidden_size)

    def forward(self, x: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """(B, 8T, bins) -> (B, T, D) and (B,) frame counts."""
        x = x[..., None].permute(0, 3, 1, 2)  # (B, 1, frames, bins), with the channels last in memory
        for layer in self.layers:
            x = layer(x)
            if isinstance(layer, nn.ReLU):  # the end of one halving
                lengths = (lengths + 1) // 2
                if has_padding(lengths, x.shape[2]):
                    x = x * valid_mask(lengths, x.transpose(1, 2))[:, None, :, None]
        return self.linear(x.transpose(1, 2).flatten(2)), lengths


def relative_positional_encoding(x: Tensor) -> Tensor:
    """(B, T, D) -> (1, 2T - 1, D): sinusoids for each distance from a key to a query, from T - 1 down to 1 - T."""
    _, frames, width = x.shape
    distances = torch.arange(frames - 1, -frames, -1, device=x.device)
    angles = distances[:, None] * 10_000 ** (-torch.arange(0, width, 2, device=x.device) / width)
    return torch.stack([angles.sin(), angles.cos()], dim=2).flatten(1)[None]


class SelfAttention(RelativeAttention):
    def __init__(self, config: EncoderConfig) -> None:
        width, heads, bias = config.hidden_size, config.num_attention_heads, config.attention_bias
        super().__init__(width, heads, config.attention_dropout)
        self.q_proj = nn.Linear(width, width, bias=bias)
        self.k_proj = nn.Linear(width, width, bias=bias)
        self.v_proj = nn.Linear(width, width, bias=bias)
        self.o_proj = nn.Linear(width, width, bias=bias)
        self.relative_k_proj = nn.Linear(width, width, bias=False)
        self.bias_u = nn.Parameter(torch.zeros(heads, width // heads))  # what every query looks for in a key
        self.bias_v = nn.Parameter(torch.zeros(heads, width // heads))  # and in a distance

    def project(self, x: Tensor) -> tuple[Tensor, ...]:
        return tuple(self.split_heads(projection(x)) for projection in (self.q_proj, self.k_proj, self.v_proj))

    def forward(self, x: Tensor, lengths: Tensor, distances: Tensor) -> Tensor:
        queries, keys, values = self.project(x)  # each (B, H, T, D/H)
        distance_keys = self.split_heads(self.relative_k_proj(distances))  # (1, H, 2T - 1, D/H)
        distance_scores = relative_shift((queries + self.bias_v[:, None]) * self.scale @ distance_keys.mT)
        return self.o_proj(self.attend(queries + self.bias_u[:, None], keys, values, distance_scores, lengths))


class ConvolutionBlock(Convolution):
    def __init__(self, config: EncoderConfig) -> None:
        super().__init__(config.hidden_size, config.conv_kernel_size, config.convolution_bias, causal=False)
        self.norm = FrozenBatchNorm(config.hidden_size)
        self.activation = ACTIVATIONS[config.hidden_act]()

    def forward(self, x: Tensor, lengths: Tensor) -> Tensor:
        return self.pointwise_conv2(self.activation(self.norm(self.mix_neighbours(x, lengths))))


class Layer(nn.Module):
    def __init__(self, config: EncoderConfig) -> None:
        super().__init__()
        self.norm_feed_forward1, self.feed_forward1 = nn.LayerNorm(config.hidden_size), FeedForward(config)
        self.norm_self_att, self.self_attn = nn.LayerNorm(config.hidden_size), SelfAttention(config)
        self.norm_conv, self.conv = nn.LayerNorm(config.hidden_size), ConvolutionBlock(config)
        self.norm_feed_forward2, self.feed_forward2 = nn.LayerNorm(config.hidden_size), FeedForward(config)
        self.norm_out = nn.LayerNorm(config.hidden_size)

    def forward(self, x: Tensor, lengths: Tensor, distances: Tensor) -> Tensor:
        x = x.add(self.feed_forward1(self.norm_feed_forward1(x)), alpha=0.5)
        x = x + self.self_attn(self.norm_self_att(x), lengths, distances)
        x = x + self.conv(self.norm_conv(x), lengths)
        x = x.add(self.feed_forward2(self.norm_feed_forward2(x)), alpha=0.5)
        return self.norm_out(x)


def layer_inputs(x: Tensor, lengths: Tensor) -> tuple[Tensor, ...]:
    return lengths, relative_positional_encoding(x)


class Encoder(nn.Module):
    def __init__(self, config: ParakeetConfig) -> None:
        super().__init__()
        self.config, sizes = config, config.encoder
        self.bins, self.input_scale = sizes.num_mel_bins, math.sqrt(sizes.hidden_size) if sizes.scale_input else 1.0
        self.subsampling = Subsampling(sizes)
        self.dropout = nn.Dropout(sizes.dropout)
        self.layers = LayerStack((Layer(sizes) for _ in range(sizes.num_hidden_layers)), sizes.layerdrop)

    def forward(self, audio: Tensor, lengths: Tensor, states: list[Tensor] | None = None) -> tuple[Tensor, Tensor]:
        """(B, S) -> (B, T, D) and (B,) frame counts."""
        x, lengths = features(audio, lengths, self.bins)
        if self.training and self.config.apply_spec_augment:
            x = spec_augment(x, lengths, self.config)
        x, lengths = self.subsampling(x, lengths)
        x = self.dropout(x.float() * self.input_scale)
        return self.layers(x, *layer_inputs(x, lengths), states=states), lengths


def frame_count(samples: int, hop: int) -> int:
    """Each halving rounds up."""
    return math.ceil(samples // HOP * HOP / hop)


class ParakeetForCTC(CTCModel):
    def __init__(self, config: ParakeetConfig) -> None:
        super().__init__()
        self.config, self.hop = config, HOP * config.encoder.subsampling_factor
        self.encoder = Encoder(config)
        self.ctc_head = PointwiseConv(config.encoder.hidden_size, config.vocab_size)

    def encode(self, audio: Tensor, lengths: Tensor, states: list[Tensor] | None = None) -> tuple[Tensor, Tensor]:
        return self.encoder(audio, lengths, states)

    def frame_count(self, samples: int) -> int:
        return frame_count(samples, self.hop)

    def classify(self, hidden: Tensor) -> Tensor:
        return self.ctc_head(hidden)
