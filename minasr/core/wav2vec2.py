"""wav2vec2: convolutions turn the waveform into 50 frames a second, and a transformer gives them context.

Baevski et al., 2020, "wav2vec 2.0: A Framework for Self-Supervised Learning of Speech Representations".
HuBERT (Hsu et al., 2021) is the same network, pre-trained in another way.

Shapes: B batch, S samples, T frames, C convolution channels, D model width, V alphabet size.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from minasr.core.ctc import CTCConfig, CTCModel
from minasr.core.features import standardize
from minasr.core.layers import ACTIVATIONS, Attention, LayerStack
from minasr.core.masking import SpecAugmentConfig, attention_mask, spec_augment, zero_padding


@dataclass
class Wav2Vec2Config(CTCConfig, SpecAugmentConfig):
    """Names and defaults are Hugging Face's: the defaults describe wav2vec2-base."""

    model_type: str = "wav2vec2"
    do_normalize: bool = True
    conv_dim: Sequence[int] = (512,) * 7
    conv_kernel: Sequence[int] = (10, 3, 3, 3, 3, 2, 2)
    conv_stride: Sequence[int] = (5, 2, 2, 2, 2, 2, 2)
    conv_bias: bool = False
    feat_extract_norm: str = "group"
    feat_extract_activation: str = "gelu"
    num_conv_pos_embeddings: int = 128
    num_conv_pos_embedding_groups: int = 16
    hidden_size: int = 768
    num_hidden_layers: int = 12
    num_attention_heads: int = 12
    intermediate_size: int = 3072
    hidden_act: str = "gelu"
    layer_norm_eps: float = 1e-5
    do_stable_layer_norm: bool = False  # true for pre-norm layers
    feat_proj_layer_norm: bool = True  # some HuBERTs have none
    feat_proj_dropout: float = 0.0
    hidden_dropout: float = 0.1
    attention_dropout: float = 0.1
    activation_dropout: float = 0.1
    final_dropout: float = 0.1
    layerdrop: float = 0.1
    apply_spec_augment: bool = True

    @property
    def hop(self) -> int:
        """Samples from one frame to the next: 320."""
        return math.prod(self.conv_stride)

    @property
    def receptive_field(self) -> int:
        """Samples that one frame is computed from: 400."""
        steps = (math.prod(self.conv_stride[:layer]) for layer in range(len(self.conv_kernel)))
        return 1 + sum((kernel - 1) * step for kernel, step in zip(self.conv_kernel, steps, strict=True))

    def frame_count(self, samples: int) -> int:
        return max((samples - self.receptive_field) // self.hop + 1, 0)


class ConvLayer(nn.Module):
    def __init__(self, config: Wav2Vec2Config, index: int) -> None:
        super().__init__()
        inputs = config.conv_dim[index - 1] if index else 1
        channels = config.conv_dim[index]
        self.kernel, self.stride = config.conv_kernel[index], config.conv_stride[index]
        self.conv = nn.Conv1d(inputs, channels, self.kernel, self.stride, bias=config.conv_bias)
        nn.init.kaiming_normal_(self.conv.weight)  # keeps the signal's size through layers with no norm
        self.layer_norm: nn.LayerNorm | nn.GroupNorm | None = None
        if config.feat_extract_norm == "layer":
            self.layer_norm = nn.LayerNorm(channels)
        elif index == 0:
            self.layer_norm = nn.GroupNorm(channels, channels)
        self.activation = ACTIVATIONS[config.feat_extract_activation]()

    def forward(self, x: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        x = self.conv(x.transpose(1, 2)).transpose(1, 2)  # (B, T, C)
        lengths = ((lengths - self.kernel) // self.stride + 1).clamp(min=0)
        norm = self.layer_norm
        if isinstance(norm, nn.GroupNorm):
            # Its statistics run over time. Calling the module would count the padding, and change the result.
            x = torch.addcmul(norm.bias, standardize(x, lengths, norm.eps), norm.weight)
        elif norm is not None:
            x = norm(x)
        return self.activation(x), lengths


class FeatureEncoder(nn.Module):
    """The convolutional front end."""

    def __init__(self, config: Wav2Vec2Config) -> None:
        super().__init__()
        self.config = config
        self.conv_layers = nn.ModuleList(ConvLayer(config, index) for index in range(len(config.conv_dim)))

    def waveform(self, audio: Tensor, lengths: Tensor) -> Tensor:
        """(B, S) -> (B, S, 1), long enough for one frame, and with nothing but zeros in the padding."""
        x = F.pad(audio, (0, max(self.config.receptive_field - audio.shape[1], 0)))[..., None]
        return standardize(x, lengths, 1e-7) if self.config.do_normalize else zero_padding(x, lengths)

    def forward(self, audio: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """(B, S) -> (B, T, C) and (B,) frame counts."""
        x = self.waveform(audio, lengths)
        for layer in self.conv_layers:
            x, lengths = layer(x, lengths)
        return x, lengths


class FeatureProjection(nn.Module):
    def __init__(self, config: Wav2Vec2Config) -> None:
        super().__init__()
        norm = nn.LayerNorm(config.conv_dim[-1], eps=config.layer_norm_eps)
        self.layer_norm = norm if config.feat_proj_layer_norm else nn.Identity()
        self.projection = nn.Linear(config.conv_dim[-1], config.hidden_size)
        self.dropout = nn.Dropout(config.feat_proj_dropout)

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """(B, T, C) -> (B, T, D), and the normalised input, which pre-training quantises."""
        normalized = self.layer_norm(features)
        return self.dropout(self.projection(normalized)), normalized


class WeightNormConv(nn.Module):
    """A grouped convolution whose weight is a direction `v` times a gain `g`, one gain for each tap."""

    def __init__(self, width: int, kernel: int, groups: int) -> None:
        super().__init__()
        self.groups = groups
        self.weight_v = nn.Parameter(torch.empty(width, width // groups, kernel))
        self.weight_g = nn.Parameter(torch.full((1, 1, kernel), 2 * math.sqrt(width / groups / kernel)))
        self.bias = nn.Parameter(torch.zeros(width))
        nn.init.normal_(self.weight_v, std=2 / math.sqrt(kernel * width))

    def weight(self) -> Tensor:
        inverse_norm = self.weight_v.square().sum(dim=(0, 1), keepdim=True).rsqrt()
        return self.weight_v * (self.weight_g * inverse_norm)

    def forward(self, x: Tensor) -> Tensor:
        return F.conv1d(x, self.weight(), self.bias, padding=self.weight_v.shape[2] // 2, groups=self.groups)


class PositionalConv(nn.Module):
    """There is no table of positions: a wide convolution tells each frame about its neighbours."""

    def __init__(self, config: Wav2Vec2Config) -> None:
        super().__init__()
        shape = config.hidden_size, config.num_conv_pos_embeddings, config.num_conv_pos_embedding_groups
        self.conv = WeightNormConv(*shape)
        self.activation = ACTIVATIONS[config.feat_extract_activation]()

    def forward(self, x: Tensor) -> Tensor:
        context = self.conv(x.transpose(1, 2)).transpose(1, 2)
        return self.activation(context[:, : x.shape[1]])  # an even kernel gives one frame too many


class FeedForward(nn.Module):
    def __init__(self, config: Wav2Vec2Config) -> None:
        super().__init__()
        self.intermediate_dense = nn.Linear(config.hidden_size, config.intermediate_size)
        self.activation = ACTIVATIONS[config.hidden_act]()
        self.dropout = nn.Dropout(config.activation_dropout)
        self.output_dense = nn.Linear(config.intermediate_size, config.hidden_size)

    def forward(self, x: Tensor) -> Tensor:
        return self.output_dense(self.dropout(self.activation(self.intermediate_dense(x))))


class Layer(nn.Module):
    def __init__(self, config: Wav2Vec2Config, attention: nn.Module) -> None:
        super().__init__()
        self.pre_norm = config.do_stable_layer_norm
        self.attention = attention
        self.layer_norm = nn.LayerNorm(config.hidden_size, eps=config.layer_norm_eps)
        self.feed_forward = FeedForward(config)
        self.final_layer_norm = nn.LayerNorm(config.hidden_size, eps=config.layer_norm_eps)
        self.dropout = nn.Dropout(config.hidden_dropout)

    def forward(self, x: Tensor, *attention_inputs: Any) -> Tensor:
        if self.pre_norm:
            x = x + self.dropout(self.attention(self.layer_norm(x), *attention_inputs))
            return x + self.dropout(self.feed_forward(self.final_layer_norm(x)))
        x = self.layer_norm(x + self.dropout(self.attention(x, *attention_inputs)))
        return self.final_layer_norm(x + self.dropout(self.feed_forward(x)))


class Encoder(nn.Module):
    """The transformer. A variant of wav2vec2 overrides `make_layer` and `attention_inputs`: see models/wav2vec2/."""

    def __init__(self, config: Wav2Vec2Config) -> None:
        super().__init__()
        self.pre_norm = config.do_stable_layer_norm
        self.pos_conv_embed = PositionalConv(config)
        self.layer_norm = nn.LayerNorm(config.hidden_size, eps=config.layer_norm_eps)
        self.dropout = nn.Dropout(config.hidden_dropout)
        layers = (self.make_layer(config, index) for index in range(config.num_hidden_layers))
        self.layers = LayerStack(layers, config.layerdrop)

    def make_layer(self, config: Any, index: int) -> nn.Module:
        return Layer(config, Attention(config.hidden_size, config.num_attention_heads, config.attention_dropout))

    def attention_inputs(self, x: Tensor, lengths: Tensor) -> tuple[Tensor | None, ...]:
        return (attention_mask(lengths, x),)

    def forward(self, x: Tensor, lengths: Tensor, states: list[Tensor] | None = None) -> Tensor:
        """(B, T, D) -> (B, T, D). The one `layer_norm` comes after pre-norm layers, but before post-norm."""
        x = zero_padding(x, lengths)
        x = x + self.pos_conv_embed(x)
        attention_inputs = self.attention_inputs(x, lengths)
        if self.pre_norm:
            return self.layer_norm(self.layers(self.dropout(x), *attention_inputs, states=states))
        return self.layers(self.dropout(self.layer_norm(x)), *attention_inputs, states=states)


class Wav2Vec2(nn.Module):
    def __init__(self, config: Wav2Vec2Config, encoder: type[Encoder] = Encoder) -> None:
        super().__init__()
        self.config = config
        self.feature_extractor = FeatureEncoder(config)
        self.feature_projection = FeatureProjection(config)
        if config.mask_time_prob > 0 or config.mask_feature_prob > 0:
            self.masked_spec_embed = nn.Parameter(torch.rand(config.hidden_size))  # replaces a masked frame
        self.encoder = encoder(config)

    def forward(self, audio: Tensor, lengths: Tensor, states: list[Tensor] | None = None) -> tuple[Tensor, Tensor]:
        """(B, S) -> (B, T, D) and (B,) frame counts."""
        features, lengths = self.feature_extractor(audio, lengths)
        x, _ = self.feature_projection(features)
        if self.training and self.config.apply_spec_augment:
            x = spec_augment(x, lengths, self.config, fill=getattr(self, "masked_spec_embed", 0.0))
        return self.encoder(x, lengths, states), lengths


class Wav2Vec2ForCTC(CTCModel):
    def __init__(self, config: Wav2Vec2Config, encoder: type[Encoder] = Encoder) -> None:
        super().__init__()
        self.config, self.hop = config, config.hop
        self.add_module(config.model_type, Wav2Vec2(config, encoder))  # Hugging Face names it after the architecture
        self.dropout = nn.Dropout(config.final_dropout)
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size)

    def encode(self, audio: Tensor, lengths: Tensor, states: list[Tensor] | None = None) -> tuple[Tensor, Tensor]:
        return self.get_submodule(self.config.model_type)(audio, lengths, states)

    def frame_count(self, samples: int) -> int:
        return self.config.frame_count(samples)

    def classify(self, hidden: Tensor) -> Tensor:
        return self.lm_head(self.dropout(hidden))
