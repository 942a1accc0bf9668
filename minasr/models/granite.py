"""Granite Speech 5: a Conformer that attends in blocks, and reads its own first guess halfway up. Its loss is CTC.

The model comes first, from the features up; and then its family, which loads and fine-tunes it.

Saon et al., 2025, "Granite-speech: open-source speech-aware LLMs with strong English ASR capabilities".
Relative positions: Shaw et al., 2018. Self-conditioning: Nozaki and Komatsu, 2021, "Relaxing the Conditional
Independence Assumption of CTC-based ASR by Conditioning on Intermediate Predictions".

Shapes: B batch, S samples, T frames, C frames in a block, D model width, H heads, V vocabulary size.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from minasr.config import TrainConfig
from minasr.core.ctc import CTCModel
from minasr.core.features import HOP, LOG_MEL_FLOOR, WINDOW, whisper_scale
from minasr.core.hf_files import ModelFiles
from minasr.core.hf_weights import Weights, build_model
from minasr.core.layers import LayerStack
from minasr.core.masking import SpecAugmentConfig, spec_augment, to_device, valid_mask, zero_padding
from minasr.core.types import SAMPLE_RATE, UserError
from minasr.data.corpus import Corpus
from minasr.models.checkpoint import Checkpoint
from minasr.models.conformer import ConformerConfig, FeedForward, FrozenBatchNorm, RelativeAttention, relative_shift
from minasr.models.ctc import CTCFamily
from minasr.models.family import UNKNOWN_LANGUAGE, Recipe, scaled_batch_seconds
from minasr.models.frozen import EncoderParts
from minasr.models.subwords import SubwordFamily, as_own_folder, read_subwords
from minasr.text.labels import survey_markup

FFT_SIZE = 512


@dataclass
class EncoderConfig(ConformerConfig):
    num_hidden_layers: int = 16
    subsample_layers: Sequence[int] = (0, 1)  # each of these halves the number of frames
    context_size: int = 128  # the frames in a block
    max_position_embeddings: int = 512
    conv_kernel_size: int = 7
    conv_expansion_factor: int = 2
    attention_dropout: float = 0.0

    def subsampling_before(self, layer: int) -> int:
        """How many frames of features have become one on their way to this layer."""
        return 2 ** sum(index < layer for index in self.subsample_layers)


@dataclass
class GraniteConfig(SpecAugmentConfig):
    encoder_config: dict[str, Any] = field(default_factory=dict)
    vocab_size: int = 16384
    pad_token_id: int = 0  # CTC's blank
    # SpecAugment, in frames of features. Hugging Face's model has none, so these are not in its files.
    mask_time_prob: float = 0.1
    mask_time_length: int = 5
    mask_time_min_masks: int = 0
    mask_feature_prob: float = 0.2

    @property
    def encoder(self) -> EncoderConfig:
        return EncoderConfig.from_dict(self.encoder_config)


@cache
@torch.inference_mode(False)
def htk_filters(bins: int, device: torch.device) -> Tensor:
    """(frequencies, bins) triangles of height 1, evenly spaced on HTK's mel scale."""
    mels = torch.linspace(0, math.log1p(SAMPLE_RATE / 2 / 700), bins + 2, dtype=torch.float64)
    corners = 700 * mels.expm1()
    left, centre, right = corners[:-2], corners[1:-1], corners[2:]
    hertz = torch.linspace(0, SAMPLE_RATE / 2, FFT_SIZE // 2 + 1, dtype=torch.float64)[:, None]
    rising, falling = (hertz - left) / (centre - left), (right - hertz) / (right - centre)
    return torch.minimum(rising, falling).clamp(min=0).float().to(device)


def feature_count(samples: Any) -> Any:
    """A frame of features is a pair of mel frames. An odd one at the end is given a partner."""
    return (samples // HOP + 1) // 2


def features(audio: Tensor, lengths: Tensor, bins: int, frames: int) -> Tensor:
    """(B, S) -> (B, frames, 4 * bins): the log-mel energies and their deltas, for two mel frames side by side."""
    device = audio.device
    mel_counts = 2 * feature_count(lengths)

    # Windows are centred, so they reach past both ends of a clip. There each clip is mirrored, whatever its padding.
    last_sample = to_device(torch.maximum(lengths - 1, (mel_counts - 1) * HOP), device)[:, None]
    positions = (torch.arange((2 * frames - 1) * HOP + WINDOW, device=device) - WINDOW // 2).abs()
    mirrored = (last_sample - (last_sample - positions).abs()).clamp(min=0)
    wave = F.pad(audio * valid_mask(lengths, audio), (0, 1)).gather(1, mirrored)

    with torch.autocast(device.type, enabled=False):
        spectrum = torch.fft.rfft(wave.unfold(1, WINDOW, HOP) * torch.hann_window(WINDOW, device=device), FFT_SIZE)
        power = spectrum.real.square() + spectrum.imag.square()
        mel = (power @ htk_filters(bins, device)).clamp(min=10**LOG_MEL_FLOOR).log10()  # (B, 2 * frames, bins)

    # Past its end, a clip repeats its last mel frame, so that padding changes neither its peak nor its deltas.
    last_frame = to_device(mel_counts - 1, device)[:, None]
    with_margins = torch.minimum(torch.arange(-1, 2 * frames + 1, device=device), last_frame).clamp(min=0)
    mel = mel.gather(1, with_margins[:, :, None].expand(-1, -1, bins))
    mel = whisper_scale(mel, mel.amax(dim=(1, 2), keepdim=True))
    deltas = (mel[:, 2:] - mel[:, :-2]) / 2
    return torch.cat([mel[:, 1:-1], deltas], dim=2).reshape(-1, frames, 4 * bins)


class BlockAttention(RelativeAttention):
    """A frame attends only within its own block, so the cost grows with a clip's length and not with its square."""

    def __init__(self, config: EncoderConfig) -> None:
        width, heads = config.hidden_size, config.num_attention_heads
        super().__init__(width, heads, config.attention_dropout)
        self.block_size, self.zero_distance = config.context_size, config.max_position_embeddings
        self.q_proj = nn.Linear(width, width, bias=False)
        self.k_proj = nn.Linear(width, width, bias=False)
        self.v_proj = nn.Linear(width, width, bias=False)
        self.o_proj = nn.Linear(width, width)
        self.rel_pos_emb = nn.Embedding(2 * self.zero_distance + 1, width // heads)  # a key for each distance

    def project(self, x: Tensor) -> Sequence[Tensor]:
        return self.q_proj(x), self.k_proj(x), self.v_proj(x)

    def forward(self, x: Tensor, lengths: Tensor) -> Tensor:
        _, frames, width = x.shape
        # A graph is traced far sooner if its blocks have one size.
        size = self.block_size if torch.compiler.is_exporting() else min(self.block_size, frames)

        def in_blocks(y: Tensor) -> Tensor:
            """(B, T, D) -> (B * blocks, H, C, D/H)."""
            return self.split_heads(F.pad(y, (0, 0, 0, (size - frames % size) % size)).reshape(-1, size, width))

        queries, keys, values = map(in_blocks, self.project(x))
        block_lengths = (lengths[:, None] - torch.arange(0, frames, size)).clamp(0, self.block_size).flatten()
        distance_keys = self.rel_pos_emb(self.zero_distance + torch.arange(size - 1, -size, -1, device=x.device))
        distance_scores = relative_shift(queries @ (distance_keys * self.scale).T)  # (B * blocks, H, C, C)
        mixed = self.attend(queries, keys, values, distance_scores, block_lengths)
        return self.o_proj(mixed.reshape(x.shape[0], -1, width)[:, :frames])


class ConvolutionBlock(nn.Module):
    """As in conformer.py, but wider inside, and with a stride in the layers that halve the frames."""

    def __init__(self, config: EncoderConfig, stride: int) -> None:
        super().__init__()
        inner, self.margin = config.hidden_size * config.conv_expansion_factor, config.conv_kernel_size // 2
        self.pointwise_lin1 = nn.Linear(config.hidden_size, 2 * inner)
        self.depthwise_conv = nn.Conv1d(inner, inner, config.conv_kernel_size, stride, groups=inner, bias=False)
        self.norm = FrozenBatchNorm(inner)
        self.pointwise_lin2 = nn.Linear(inner, config.hidden_size)

    def forward(self, x: Tensor, lengths: Tensor) -> Tensor:
        gated = zero_padding(F.glu(self.pointwise_lin1(x)), lengths)
        mixed = self.depthwise_conv(F.pad(gated, (0, 0, self.margin, self.margin)).transpose(1, 2)).transpose(1, 2)
        return self.pointwise_lin2(F.silu(self.norm(mixed)))


class Layer(nn.Module):
    def __init__(self, config: EncoderConfig, index: int) -> None:
        super().__init__()
        width, self.halves = config.hidden_size, index in config.subsample_layers
        self.subsampling, self.is_middle = config.subsampling_before(index), index + 1 == config.num_hidden_layers // 2
        self.norm_feed_forward1, self.feed_forward1 = nn.LayerNorm(width), FeedForward(config)
        self.norm_self_att, self.self_attn = nn.LayerNorm(width), BlockAttention(config)
        self.norm_conv, self.conv = nn.LayerNorm(width), ConvolutionBlock(config, stride=2 if self.halves else 1)
        self.norm_feed_forward2, self.feed_forward2 = nn.LayerNorm(width), FeedForward(config)
        self.norm_out = nn.LayerNorm(width)

    def forward(self, x: Tensor, feature_counts: Tensor, self_condition: Callable[[Tensor], Tensor]) -> Tensor:
        """(B, T, D) -> (B, T, D), or (B, T/2, D) if it halves the frames."""
        lengths = feature_counts // self.subsampling
        x = x.add(self.feed_forward1(self.norm_feed_forward1(x)), alpha=0.5)
        x = x + self.self_attn(self.norm_self_att(x), lengths)
        convolved = self.conv(self.norm_conv(x), lengths)
        if self.halves:
            x = (x[:, :-1:2] + x[:, 1::2]) / 2  # an odd frame at the end is dropped
        x = x + convolved[:, : x.shape[1]]
        x = self.norm_out(x.add(self.feed_forward2(self.norm_feed_forward2(x)), alpha=0.5))
        return self_condition(x) if self.is_middle else x


class Encoder(nn.Module):
    def __init__(self, config: GraniteConfig) -> None:
        super().__init__()
        self.config, sizes = config, config.encoder
        self.bins, self.subsampling = sizes.num_mel_bins, sizes.subsampling_before(sizes.num_hidden_layers)
        self.input_linear = nn.Linear(4 * self.bins, sizes.hidden_size)
        # These two come before the layers, so that --train-layers freezes them: the lower layers depend on them.
        self.out = nn.Linear(sizes.hidden_size, config.vocab_size)
        self.out_mid = nn.Linear(config.vocab_size, sizes.hidden_size)
        self.layers = LayerStack((Layer(sizes, index) for index in range(sizes.num_hidden_layers)), layerdrop=0.0)

    def self_condition(self, x: Tensor) -> Tensor:
        """CTC scores each frame on its own. With a first guess added to x, later layers can fit tokens together."""
        return x + self.out_mid(self.out(x).softmax(dim=-1))

    def forward(self, audio: Tensor, lengths: Tensor, states: list[Tensor] | None = None) -> tuple[Tensor, Tensor]:
        """(B, S) -> (B, T, D), and the (B,) counts of feature frames, from which each layer works out its own."""
        feature_counts = feature_count(lengths)
        frames = max(feature_count(audio.shape[1]), self.subsampling)  # so that one is left after the halvings
        x = features(audio, lengths, self.bins, frames)
        if self.training and self.config.apply_spec_augment:
            x = spec_augment(x, feature_counts, self.config)
        x = self.input_linear(x).float()
        return self.layers(x, feature_counts, self.self_condition, states=states), feature_counts


class GraniteForCTC(CTCModel):
    unsaved_parts = ("ctc_head",)  # it is saved once, as encoder.out

    def __init__(self, config: GraniteConfig) -> None:
        super().__init__()
        self.config, self.encoder = config, Encoder(config)
        self.subsampling = self.encoder.subsampling
        self.hop = 2 * HOP * self.subsampling
        self.ctc_head = self.encoder.out  # one head makes the first guess and the last

    def encode(self, audio: Tensor, lengths: Tensor, states: list[Tensor] | None = None) -> tuple[Tensor, Tensor]:
        hidden, feature_counts = self.encoder(audio, lengths, states)
        return hidden, feature_counts // self.subsampling

    def frame_count(self, samples: int) -> int:
        return feature_count(samples) // self.subsampling

    def classify(self, hidden: Tensor) -> Tensor:
        return self.ctc_head(hidden)


class GraniteFamily(SubwordFamily, CTCFamily):
    """Its subwords fall back to bytes, so they spell any label, and the vocabulary stays as it is."""

    model_types = ("granite_speech5_ctc",)
    freezable = {"front-end": r"encoder\.input_linear\."}
    heads = ()  # its head is large, and the lower layers depend on it

    def load(self, files: ModelFiles, weights: Weights | None) -> tuple[Any, Any]:
        config = files.config(GraniteConfig)
        encoder_files = as_own_folder(config.encoder_config, files)
        sizes = encoder_files.config(EncoderConfig)
        encoder_files.require("config.json", num_key_value_heads=sizes.num_attention_heads)
        files.require("config.json", tie_word_embeddings=True)
        files.update("config.json", architectures=["GraniteSpeech5ForCTC"])

        settings = {"num_mel_bins": sizes.num_mel_bins, "n_fft": FFT_SIZE, "win_length": WINDOW, "hop_length": HOP}
        files.require("preprocessor_config.json", **settings, delta_win_length=3, logmel_floor_db=8)
        files.update(
            "preprocessor_config.json", (), **settings, feature_extractor_type="GraniteSpeech5FeatureExtractor"
        )
        tokenizer = read_subwords(files, config.pad_token_id, config.vocab_size)

        if weights is not None:  # the head has two names, and a file holds only one of them
            head = {name: each for name, each in weights.items() if name.startswith("encoder.out.")}
            weights = weights | {name.replace("encoder.out", "ctc_head"): each for name, each in head.items()}
        return build_model(lambda: GraniteForCTC(config), files, weights), tokenizer

    def encoder_parts(self, model: Any) -> EncoderParts:
        """The middle layer calls the head, so it stays in the lower part, and the upper part needs no such call."""
        middle = model.config.encoder.num_hidden_layers // 2
        return EncoderParts("encoder", lambda x, feature_counts: (feature_counts, None), fewest_lower_layers=middle)

    def start(self, files: ModelFiles, weights: Weights | None, corpus: Corpus, config: TrainConfig) -> Checkpoint:
        survey_markup(clip.text for clip in corpus)
        return self.build(files, weights)

    def check(self, checkpoint: Checkpoint, train: Corpus, valid: Corpus, config: TrainConfig) -> None:
        super().check(checkpoint, train, valid, config)
        if config.layerdrop:
            raise UserError("Granite cannot skip layers, since some of them halve the frames. Leave --layerdrop out.")

    def recipe(
        self, checkpoint: Checkpoint, corpus: Corpus, config: TrainConfig, error_rate: Callable[[], float]
    ) -> Recipe:
        chosen = super().recipe(checkpoint, corpus, config, error_rate)
        if not chosen.train_layers:
            return chosen
        if error_rate() >= UNKNOWN_LANGUAGE:
            return replace(chosen, epochs=5, min_steps=400, train_layers=2 * chosen.train_layers)
        return replace(chosen, batch_seconds=scaled_batch_seconds(corpus.seconds, 64, min_clips=4), start_share=0.5)
