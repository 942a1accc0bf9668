"""Speech2Text: filterbank features, two strided convolutions, and a plain encoder-decoder transformer.

Wang et al., 2020, "fairseq S2T: Fast Speech-to-Text Modeling with fairseq".
Shapes: B batch, S samples, T encoder frames, D model width.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from minasr.core.features import kaldi_filterbank, standardize
from minasr.core.layers import LayerConfig, encoder_layers, sinusoids
from minasr.core.masking import SpecAugmentConfig, attention_mask, spec_augment, zero_padding
from minasr.core.seq2seq import Seq2Seq, TextDecoder


@dataclass
class Speech2TextConfig(LayerConfig, SpecAugmentConfig):
    """Names and defaults are Hugging Face's: the defaults describe s2t-small."""

    vocab_size: int = 10_000
    d_model: int = 256
    encoder_layers: int = 12
    encoder_attention_heads: int = 4
    encoder_ffn_dim: int = 2048
    decoder_layers: int = 6
    decoder_attention_heads: int = 4
    decoder_ffn_dim: int = 2048
    max_target_positions: int = 1024
    activation_function: str = "relu"
    dropout: float = 0.1
    scale_embedding: bool = True
    input_feat_per_channel: int = 80
    conv_channels: int = 1024
    conv_kernel_sizes: Sequence[int] = (5, 5)
    do_ceptral_normalize: bool = True  # Hugging Face's spelling
    pad_token_id: int = 1
    eos_token_id: int = 2
    decoder_start_token_id: int = 2  # the end token also starts the text
    # SpecAugment. Hugging Face's model has none, so these are not in its files.
    mask_time_prob: float = 0.1
    mask_time_length: int = 5
    mask_time_min_masks: int = 0
    mask_feature_prob: float = 0.2
    mask_feature_length: int = 8

    @property
    def embedding_scale(self) -> float:
        return math.sqrt(self.d_model) if self.scale_embedding else 1.0


class Subsampler(nn.Module):
    """Each convolution halves the number of frames, and its gate (GLU) halves the channels."""

    def __init__(self, config: Speech2TextConfig) -> None:
        super().__init__()
        inner = len(config.conv_kernel_sizes) - 1
        inputs = [config.input_feat_per_channel] + [config.conv_channels // 2] * inner
        outputs = [config.conv_channels] * inner + [config.d_model * 2]
        self.kernels = config.conv_kernel_sizes
        self.conv_layers = nn.ModuleList(
            nn.Conv1d(inputs[index], outputs[index], kernel, stride=2, padding=kernel // 2)
            for index, kernel in enumerate(self.kernels)
        )

    def forward(self, x: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        for conv, kernel in zip(self.conv_layers, self.kernels, strict=True):
            x = F.glu(conv(zero_padding(x, lengths).transpose(1, 2)), dim=1).transpose(1, 2)
            lengths = (lengths - kernel % 2) // 2 + 1
        return x, lengths


class Encoder(nn.Module):
    def __init__(self, config: Speech2TextConfig) -> None:
        super().__init__()
        self.config = config
        self.conv = Subsampler(config)
        self.dropout = nn.Dropout(config.dropout)
        self.layers = encoder_layers(config, key_bias=True)
        self.layer_norm = nn.LayerNorm(config.d_model)

    def forward(self, features: Tensor, lengths: Tensor, states: list[Tensor] | None = None) -> tuple[Tensor, Tensor]:
        """(B, 4T, bins) -> (B, T, D) and (B,) frame counts."""
        x, lengths = self.conv(features, lengths)
        positions = torch.arange(x.shape[1], device=x.device) + self.config.pad_token_id + 1
        x = self.dropout(x * self.config.embedding_scale + sinusoids(positions, x.shape[2]))
        return self.layer_norm(self.layers(x, attention_mask(lengths, x), states=states)), lengths


class Decoder(TextDecoder):
    def __init__(self, config: Speech2TextConfig) -> None:
        super().__init__(config, key_bias=True)
        self.config = config
        self.embed_tokens.padding_idx = config.pad_token_id
        nn.init.normal_(self.embed_tokens.weight, std=0.02)

    def embed(self, tokens: Tensor, first_position: int) -> Tensor:
        # Positions count from just above the pad id, and a pad token has none.
        real = tokens != self.config.pad_token_id
        positions = real.cumsum(dim=1) + first_position + self.config.pad_token_id
        position_embeddings = sinusoids(positions, self.config.d_model) * real[..., None]
        return self.embed_tokens(tokens) * self.config.embedding_scale + position_embeddings


class Speech2Text(Seq2Seq):
    head_name = "lm_head"

    def __init__(self, config: Speech2TextConfig) -> None:
        super().__init__(config, Encoder(config), Decoder(config))
        self.frame_seconds = 0.01 * 2 ** len(config.conv_kernel_sizes)

    def features(self, audio: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """(B, S) -> (B, 100 frames a second, bins) and (B,) frame counts."""
        features, lengths = kaldi_filterbank(audio, lengths, self.config.input_feat_per_channel)
        if self.config.do_ceptral_normalize:
            features = standardize(features, lengths, epsilon=1e-8)  # silence has no variance to divide by
        if self.training and self.config.apply_spec_augment:
            features = spec_augment(features, lengths, self.config)
        return features, lengths
