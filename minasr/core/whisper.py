"""Whisper: an encoder-decoder whose input is always 30 s of log-mel frames, and whose task is set by a prompt.

Radford et al., 2022, "Robust Speech Recognition via Large-Scale Weak Supervision".
Shapes: B batch, S samples, T encoder frames, D model width.
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from minasr.core.features import HOP, whisper_features
from minasr.core.layers import LayerConfig, encoder_layers, sinusoids
from minasr.core.masking import SpecAugmentConfig, attention_mask, spec_augment, zero_padding
from minasr.core.seq2seq import Seq2Seq, TextDecoder

# A model trained without the 30 s padding still gets some silence after a clip, and more after a very short one:
# on a shorter input than it was trained on, it loops. A position is 20 ms.
TRAILING_POSITIONS, FEWEST_POSITIONS = 64, 256


@dataclass
class WhisperConfig(LayerConfig, SpecAugmentConfig):
    """Names and defaults are Hugging Face's: the defaults describe whisper-tiny."""

    vocab_size: int = 51_865
    d_model: int = 384
    encoder_layers: int = 4
    encoder_attention_heads: int = 6
    encoder_ffn_dim: int = 1536
    decoder_layers: int = 4
    decoder_attention_heads: int = 6
    decoder_ffn_dim: int = 1536
    max_target_positions: int = 448
    activation_function: str = "gelu"
    dropout: float = 0.0
    num_mel_bins: int = 80
    max_source_positions: int = 1500  # one for every two mel frames


class FixedPositions(nn.Module):
    """Sinusoids that the file stores. As a buffer they are saved, but out of the optimiser's reach."""

    weight: Tensor

    def __init__(self, positions: int, width: int) -> None:
        super().__init__()
        self.register_buffer("weight", sinusoids(torch.arange(positions, device="cpu"), width))


class Encoder(nn.Module):
    def __init__(self, config: WhisperConfig) -> None:
        super().__init__()
        self.conv1 = nn.Conv1d(config.num_mel_bins, config.d_model, kernel_size=3, padding=1)
        self.conv2 = nn.Conv1d(config.d_model, config.d_model, kernel_size=3, stride=2, padding=1)
        self.activation = nn.GELU()
        self.embed_positions = FixedPositions(config.max_source_positions, config.d_model)
        self.dropout = nn.Dropout(config.dropout)
        self.layers = encoder_layers(config, key_bias=False)
        self.layer_norm = nn.LayerNorm(config.d_model)

    def convolve(self, features: Tensor, lengths: Tensor) -> Tensor:
        """(B, 2T, bins) -> (B, T, D)."""
        x = features
        for conv in (self.conv1, self.conv2):
            x = self.activation(conv(zero_padding(x, lengths).transpose(1, 2))).transpose(1, 2)
        return x

    def forward(self, features: Tensor, lengths: Tensor, states: list[Tensor] | None = None) -> tuple[Tensor, Tensor]:
        """(B, 2T, bins) -> (B, T, D) and (B,) frame counts. With the usual padding, T is always 1,500."""
        x = self.convolve(features, lengths)
        lengths = lengths // 2
        x = self.dropout(self.embed_positions.weight[: x.shape[1]] + x)
        return self.layer_norm(self.layers(x, attention_mask(lengths, x), states=states)), lengths


class Decoder(TextDecoder):
    def __init__(self, config: WhisperConfig) -> None:
        super().__init__(config, key_bias=False)
        self.embed_positions = nn.Embedding(config.max_target_positions, config.d_model)
        for table in (self.embed_tokens, self.embed_positions):
            nn.init.normal_(table.weight, std=0.02)

    def embed(self, tokens: Tensor, first_position: int) -> Tensor:
        positions = self.embed_positions.weight[first_position : first_position + tokens.shape[1]]
        return self.embed_tokens(tokens) + positions


class Whisper(Seq2Seq):
    head_name = "proj_out"
    frame_seconds = 0.02

    def __init__(self, config: WhisperConfig) -> None:
        super().__init__(config, Encoder(config), Decoder(config))
        self.window_seconds = config.max_source_positions * self.frame_seconds  # 30
        self.padded = True  # a published Whisper needs the whole window; only one fine-tuned without it does not

    def features(self, audio: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """(B, S) -> (B, 100 frames a second, bins) and (B,) frame counts, the added silence included."""
        positions = torch.full_like(lengths, self.config.max_source_positions)
        if not self.padded:
            needed = lengths // (2 * HOP) + TRAILING_POSITIONS
            positions = positions.minimum(needed.clamp(min=FEWEST_POSITIONS))
        features = whisper_features(audio, lengths, self.config.num_mel_bins, 2 * int(positions.max()))
        if self.training and self.config.apply_spec_augment:
            features = spec_augment(features, lengths // HOP, self.config)
        return features, 2 * positions
