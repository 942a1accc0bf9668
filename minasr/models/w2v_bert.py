"""w2v-BERT 2.0: a Conformer that was pre-trained without labels, on 4.5 million hours of speech in over 140 languages.

The model comes first, from the features up; and then its family, which loads and fine-tunes it.

Chung et al., 2021, "W2v-BERT". Seamless Communication, 2023, "Seamless: Multilingual Expressive and Streaming Speech
Translation". Relative positions: Shaw et al., 2018, "Self-Attention with Relative Position Representations".

Shapes: B batch, S samples, T frames, D model width, H heads, V alphabet size.

Each frame is two filterbank frames side by side. An odd one that is left over makes half a frame, which nothing attends
to but which the adapter's convolutions do see. So up to the adapter, lengths count filterbank frames: `mel_lengths`.
"""

import math
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from minasr.config import TrainConfig
from minasr.core.ctc import CTCConfig, CTCModel
from minasr.core.features import HOP, filterbank_lengths, kaldi_filterbank, standardize
from minasr.core.hf import read_ctc_tokenizer
from minasr.core.hf_files import ModelFiles
from minasr.core.hf_weights import Weights, build_model
from minasr.core.layers import ACTIVATIONS, LayerStack
from minasr.core.masking import SpecAugmentConfig, spec_augment, to_device, zero_padding
from minasr.core.types import UserError
from minasr.core.wav2vec2 import FeedForward
from minasr.data.corpus import Corpus
from minasr.models.checkpoint import Checkpoint
from minasr.models.conformer import Convolution, RelativeAttention
from minasr.models.ctc import CTCFamily
from minasr.models.family import Recipe, scaled_batch_seconds, with_prefix
from minasr.models.frozen import EncoderParts
from minasr.utils import log, warn_no_effect

PREFIX = "wav2vec2_bert"  # of the encoder's parameters
ADAPTER_WIDTH = 256  # of an adapter that fine-tuning adds


class Tier(NamedTuple):
    """How much of the encoder to keep and to train, by the size of the corpus."""

    hours: float  # for a corpus below this size
    kept: float  # the share of the layers to keep. The top ones serve the pre-training task, and say less about sounds.
    trained: float  # the share of those to train
    lr: float
    epochs: int


TIERS = [Tier(2, 16 / 24, 2 / 16, 4e-4, 5), Tier(20, 18 / 24, 6 / 18, 2e-4, 8), Tier(math.inf, 1.0, 1.0, 5e-5, 10)]
FROZEN_ENCODER = Tier(math.inf, 14 / 24, 0.0, 1.5e-3, 12)  # with an adapter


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
    """(B, S) -> (B, T, 2 * bins), with each bin standardised over its clip, and (B,) mel_lengths."""
    # Telephone audio has next to nothing in its upper bins, and float32's rounding would show in their logarithms.
    energies, mel_lengths = kaldi_filterbank(audio if audio.is_mps else audio.double(), lengths, bins)
    count = to_device(mel_lengths, audio.device).clamp(min=1)[:, None, None]
    x = standardize(energies, mel_lengths, epsilon=1e-7)
    x = x * ((count - 1) / count).sqrt()  # Hugging Face's variance divides by count - 1
    return F.pad(x, (0, 0, 0, x.shape[1] % 2)).reshape(len(x), -1, 2 * bins), mel_lengths


def layer_norm(config: W2vBertConfig) -> nn.LayerNorm:
    return nn.LayerNorm(config.hidden_size, eps=config.layer_norm_eps)


def feed_forward(config: Any) -> FeedForward:
    """The same block as wav2vec2's, whose settings have the same names."""
    return FeedForward(config)


class SelfAttention(RelativeAttention):
    """Each distance up to 64 frames back and 8 ahead has a vector, which is added to the key."""

    def __init__(self, config: W2vBertConfig, relative_positions: bool = True) -> None:
        width = config.hidden_size
        super().__init__(width, config.num_attention_heads, config.attention_dropout)
        self.linear_q = nn.Linear(width, width)
        self.linear_k = nn.Linear(width, width)
        self.linear_v = nn.Linear(width, width)
        self.linear_out = nn.Linear(width, width)
        self.back, self.ahead = config.left_max_position_embeddings, config.right_max_position_embeddings
        table = nn.Embedding(self.back + self.ahead + 1, width // self.heads)
        self.distance_embedding = table if relative_positions else None

    def project(self, x: Tensor) -> tuple[Tensor, ...]:
        return tuple(self.split_heads(projection(x)) for projection in (self.linear_q, self.linear_k, self.linear_v))

    def distance_scores(self, queries: Tensor) -> Tensor | None:
        """(B, H, T, D/H) -> (B, H, T, T). Each query scores the few vectors once, and each key picks its own."""
        if self.distance_embedding is None:
            return None
        scores = queries * self.scale @ self.distance_embedding.weight.T  # (B, H, T, distances)
        frames = torch.arange(queries.shape[2], device=queries.device)
        distances = (frames[None, :] - frames[:, None]).clamp(-self.back, self.ahead) + self.back  # (T, T) table rows
        return scores.gather(3, distances.expand(*queries.shape[:2], -1, -1))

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


def layer_inputs(x: Tensor, mel_lengths: Tensor) -> tuple[Tensor, ...]:
    return (mel_lengths // 2,)


class AdapterLayer(nn.Module):
    """A transformer layer whose two paths each begin with a strided convolution, which leaves fewer frames."""

    def __init__(self, config: W2vBertConfig) -> None:
        super().__init__()
        width, self.kernel, self.stride = config.hidden_size, config.adapter_kernel_size, config.adapter_stride
        shape = width, 2 * width, self.kernel, self.stride, self.stride // 2
        self.residual_layer_norm, self.residual_conv = layer_norm(config), nn.Conv1d(*shape)
        self.self_attn_layer_norm, self.self_attn_conv = layer_norm(config), nn.Conv1d(*shape)
        self.self_attn = SelfAttention(config, relative_positions=False)
        self.ffn_layer_norm, self.ffn = layer_norm(config), feed_forward(config)
        self.dropout = nn.Dropout(config.hidden_dropout)
        self.attention_dropout = nn.Dropout(config.conformer_conv_dropout)

    def forward(self, x: Tensor, conv_lengths: Tensor, lengths: Tensor) -> Tensor:
        """`conv_lengths` counts the frames of x that the convolutions see, and `lengths` the frames that come out."""

        def pooled(norm: nn.Module, conv: nn.Module) -> Tensor:
            padded = F.pad(zero_padding(norm(x), conv_lengths), (0, 0, 0, max(self.kernel - x.shape[1], 0)))
            return F.glu(conv(padded.transpose(1, 2)).transpose(1, 2))

        attended = self.self_attn(pooled(self.self_attn_layer_norm, self.self_attn_conv), lengths)
        x = pooled(self.residual_layer_norm, self.residual_conv) + self.attention_dropout(attended)
        return x + self.dropout(self.ffn(self.ffn_layer_norm(x)))


def adapter_lengths(config: W2vBertConfig, mel_lengths: Tensor) -> list[tuple[Tensor, Tensor]]:
    """Before each adapter layer and after the last: how many frames a convolution sees, and attention sees."""
    kernel, stride = config.adapter_kernel_size, config.adapter_stride
    counts = [((mel_lengths + 1) // 2, mel_lengths // 2)]
    for _ in range(config.num_adapter_layers if config.add_adapter else 0):
        conv_lengths, lengths = counts[-1]
        conv_lengths = ((conv_lengths + stride // 2 * 2 - kernel) // stride + 1).clamp(min=0)
        lengths = conv_lengths.minimum((lengths + kernel // 2 * 2 - kernel) // stride + 1).clamp(min=0)
        counts.append((conv_lengths, lengths))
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

    def forward(self, x: Tensor, mel_lengths: Tensor) -> Tensor:
        """(B, T, D) -> (B, fewer frames, its own width)."""
        x, counts = self.proj_layer_norm(self.proj(self.dropout(x))), adapter_lengths(self.config, mel_lengths)
        for layer, (conv_lengths, _), (_, lengths) in zip(self.layers, counts, counts[1:], strict=False):
            x = layer(x, conv_lengths, lengths)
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
        """(B, S) -> (B, frames, width) and (B,) mel_lengths."""
        x, mel_lengths = features(audio, lengths, self.config.feature_projection_input_dim // 2)
        return self.from_features(x, mel_lengths, states), mel_lengths

    def from_features(self, x: Tensor, mel_lengths: Tensor, states: list[Tensor] | None = None) -> Tensor:
        """(B, T, 2 * bins) -> (B, frames, width)."""
        x = self.feature_projection(x).float()
        if self.training and self.config.apply_spec_augment:
            x = spec_augment(x, mel_lengths // 2, self.config, fill=getattr(self, "masked_spec_embed", 0.0))
        x = self.dropout(zero_padding(x, mel_lengths // 2))
        x = self.encoder["layers"](x, *layer_inputs(x, mel_lengths), states=states)
        if self.intermediate_ffn:
            x = x.add(self.dropout(self.intermediate_ffn(x)), alpha=0.5)
        return self.adapter(x, mel_lengths) if self.adapter else x


class W2vBertForCTC(CTCModel):
    def __init__(self, config: W2vBertConfig) -> None:
        super().__init__()
        self.config = config
        self.hop = 2 * HOP * (config.adapter_stride**config.num_adapter_layers if config.add_adapter else 1)
        self.wav2vec2_bert = W2vBert(config)
        self.dropout = nn.Dropout(config.final_dropout)
        self.lm_head = nn.Linear(config.output_width, config.vocab_size)

    def encode(self, audio: Tensor, lengths: Tensor, states: list[Tensor] | None = None) -> tuple[Tensor, Tensor]:
        hidden, mel_lengths = self.wav2vec2_bert(audio, lengths, states)
        return hidden, adapter_lengths(self.config, mel_lengths)[-1][1]

    def frame_count(self, samples: int) -> int:
        return int(adapter_lengths(self.config, filterbank_lengths(torch.tensor(samples)))[-1][1])

    def classify(self, hidden: Tensor) -> Tensor:
        return self.lm_head(self.dropout(hidden))


def tier_of(corpus: Corpus, config: TrainConfig) -> Tier:
    if config.train_layers == 0 or config.freeze == "encoder":
        return FROZEN_ENCODER
    return next(tier for tier in TIERS if corpus.seconds.sum() / 3600 < tier.hours)


class W2vBertFamily(CTCFamily):
    model_types = ("wav2vec2-bert",)
    options = ("keep_layers",)
    freezable = {"front-end": rf"{PREFIX}\.feature_projection\.", "encoder": rf"{PREFIX}\.(?!adapter\.)"}
    heads = ("lm_head", f"{PREFIX}.adapter")
    space = {"dropout": {"low": 0.0, "high": 0.3}}

    def load(self, files: ModelFiles, weights: Weights | None) -> tuple[Any, Any]:
        files.require("config.json", position_embeddings_type="relative_key", adapter_act=tuple(ACTIVATIONS))
        files.update("config.json", architectures=["Wav2Vec2BertForCTC"])
        tokenizer = read_ctc_tokenizer(files)
        config = files.config(W2vBertConfig)
        settings = dict.fromkeys(("feature_size", "num_mel_bins"), config.feature_projection_input_dim // 2)
        files.require("preprocessor_config.json", **settings, stride=2)
        kinds = {"feature_extractor_type": "SeamlessM4TFeatureExtractor", "processor_class": "Wav2Vec2BertProcessor"}
        files.update("preprocessor_config.json", (), **settings, **kinds)
        if weights is not None:  # only SpecAugment uses it, and a fine-tune without SpecAugment has none
            weights = {f"{PREFIX}.masked_spec_embed": torch.zeros(config.hidden_size)} | weights
        return build_model(lambda: W2vBertForCTC(config), files, weights, ignore=("*.masked_spec_embed",)), tokenizer

    def encoder_parts(self, model: Any) -> EncoderParts | None:
        if model.config.use_intermediate_ffn_before_adapter:
            return None
        return EncoderParts(PREFIX, layer_inputs, adapter="adapter" if model.config.add_adapter else None)

    def start(self, files: ModelFiles, weights: Weights | None, corpus: Corpus, config: TrainConfig) -> Checkpoint:
        if weights is not None and "lm_head.weight" not in weights:
            weights = with_prefix(weights, PREFIX)
            _drop_top_layers(files, weights, config, tier_of(corpus, config).kept)
            files.update("config.json", hidden_dropout=0.1)
            if tier_of(corpus, config) is FROZEN_ENCODER:
                _add_adapter(files, weights)
        elif config.keep_layers:
            warn_no_effect(["keep_layers"], "on a model that has a head already, or no weights")
        return super().start(files, weights, corpus, config)

    def recipe(
        self, checkpoint: Checkpoint, corpus: Corpus, config: TrainConfig, error_rate: Callable[[], float]
    ) -> Recipe:
        if checkpoint.random_weights == "all":
            return super().recipe(checkpoint, corpus, config, error_rate)
        tier, layers = tier_of(corpus, config), checkpoint.model.config.num_hidden_layers
        chosen = Recipe(tier.lr, scaled_batch_seconds(corpus.seconds, 8, min_clips=1), tier.epochs, min_steps=400)
        asked = layers if config.freeze in ("none", "front-end") else config.train_layers or 0
        if asked > math.ceil(tier.trained * layers):  # more layers need a lower learning rate
            rates = (each.lr for each in TIERS if asked <= math.ceil(each.trained * layers))
            chosen.lr = min(tier.lr, next(rates, TIERS[-1].lr))
        if checkpoint.random_weights == "none":
            chosen.epochs, chosen.min_steps = chosen.epochs // 2, 100
            if not config.unlabelled:  # a first round on a few labels leaves much to learn
                chosen.lr /= 2
        if tier.trained == 1:
            return replace(chosen, augment=True)
        return replace(chosen, train_layers=math.ceil(round(tier.trained * layers, 6)), layerdrop=0.0)


def _drop_top_layers(files: ModelFiles, weights: Weights, config: TrainConfig, share: float) -> None:
    layers, asked = files.config(W2vBertConfig).num_hidden_layers, config.keep_layers
    if (asked or 0) > layers:
        raise UserError(f"--keep-layers is {asked}, and {files.source} has only {layers} layers.")
    kept = asked or max(math.ceil(round(share * layers, 6)), min(config.train_layers or 0, layers))
    if kept < layers:
        log.info("Keeping the lowest %d of the encoder's %d layers. --keep-layers chooses.", kept, layers)
    dropped = tuple(f"{PREFIX}.encoder.layers.{index}." for index in range(kept, layers))
    for name in [name for name in weights if name.startswith(dropped)]:
        del weights[name]
    files.update("config.json", num_hidden_layers=kept)


def _add_adapter(files: ModelFiles, weights: Weights) -> None:
    """A linear head sees one frame. With a frozen encoder, the adapter gives it context."""
    config = files.config(W2vBertConfig)
    if config.add_adapter:
        return
    width = min(config.hidden_size, ADAPTER_WIDTH)
    shape = {"output_hidden_size": width, "num_adapter_layers": 1, "adapter_kernel_size": 3, "adapter_stride": 2}
    files.update("config.json", (), add_adapter=True, **shape)
    adapter = Adapter(files.config(W2vBertConfig))
    weights |= {f"{PREFIX}.adapter.{name}": tensor for name, tensor in adapter.state_dict().items()}
