"""A new CTC encoder in one file: filterbank features and a stack of gated convolutions.

    minasr train --plugin examples/own_encoder.py --model gated-conv
    minasr eval --plugin examples/own_encoder.py --checkpoint runs/gated-conv-sample

Shapes: B batch, S samples, T frames, D model width.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import minasr
from minasr.core.ctc import CTCConfig, CTCModel
from minasr.core.features import HOP, filterbank_lengths, kaldi_filterbank, standardize
from minasr.core.layers import LayerStack
from minasr.core.masking import zero_padding

BINS = 80


@dataclass
class GatedConvConfig(CTCConfig):
    """These are the keys of config.json. For other sizes, give --init a folder that holds only that file."""

    hidden_size: int = 128
    layers: int = 6
    kernel: int = 9
    dropout: float = 0.1


class GatedConvLayer(nn.Module):
    def __init__(self, config: GatedConvConfig) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(config.hidden_size)
        self.conv = nn.Conv1d(config.hidden_size, 2 * config.hidden_size, config.kernel, padding="same")
        self.dropout = nn.Dropout(config.dropout)

    def forward(self, x: Tensor, frames: Tensor) -> Tensor:
        """(B, T, D) -> (B, T, D). Padding is zeroed first, or a clip's result would depend on its batch."""
        gates = self.conv(zero_padding(self.norm(x), frames).transpose(1, 2)).transpose(1, 2)
        return x + self.dropout(F.glu(gates))


class GatedConvCTC(CTCModel):
    hop = 2 * HOP  # 50 frames a second

    def __init__(self, config: GatedConvConfig) -> None:
        super().__init__()
        self.config = config
        self.subsample = nn.Conv1d(BINS, config.hidden_size, kernel_size=3, stride=2, padding=1)
        # A LayerStack gives --layerdrop, --checkpointing and `layer_states`.
        self.layers = LayerStack((GatedConvLayer(config) for _ in range(config.layers)), layerdrop=0.0)
        self.norm = nn.LayerNorm(config.hidden_size)
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size)

    def encode(self, audio: Tensor, lengths: Tensor, states: list[Tensor] | None = None) -> tuple[Tensor, Tensor]:
        """(B, S) -> (B, T, D) and (B,) frame counts."""
        features, frames = kaldi_filterbank(audio, lengths, BINS)  # (B, 2T, bins)
        features = standardize(features, frames, epsilon=1e-8)
        x = self.subsample(features.transpose(1, 2)).transpose(1, 2)
        frames = (frames + 1) // 2
        return self.norm(self.layers(x, frames, states=states)), frames

    def frame_count(self, samples: int) -> int:
        """So that a label which is too long for its clip is named before step 1."""
        return (int(filterbank_lengths(torch.tensor(samples))) + 1) // 2


class GatedConvFamily(minasr.CTCFamily):
    """The base class brings the alphabet, the recipe, saving, and every kind of decoding."""

    name = "gated-conv"  # for --model
    model_types = ("gated_conv",)  # in config.json
    config_type = GatedConvConfig
    model_class = GatedConvCTC


minasr.register(GatedConvFamily())
