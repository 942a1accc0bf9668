"""What the encoder-decoders share: a text decoder, its key-value cache, and the teacher-forced loss.

The auxiliary CTC loss: Kim et al., 2017, "Joint CTC-Attention based End-to-End Speech Recognition".
Shapes: B batch, S samples, T encoder frames, L tokens, D model width, V vocabulary size.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from minasr.core.ctc import ctc_loss
from minasr.core.layers import DecoderLayer, KVCache, LayerConfig, LayerStack
from minasr.core.masking import attention_mask, valid_mask
from minasr.core.types import Batch, Output, UserError

IGNORED = -100  # a label that cross_entropy leaves out


@dataclass
class Generation:
    """Whisper's decoding settings, under their names in generation_config.json."""

    language: str | None = None
    task: str = "transcribe"
    suppress_tokens: Sequence[int] = ()
    begin_suppress_tokens: Sequence[int] = ()
    max_initial_timestamp_index: int = 1500
    alignment_heads: Sequence[Sequence[int]] = ()  # the (layer, head) pairs whose cross-attention follows the audio


class TextDecoder(nn.Module):
    def __init__(self, config: LayerConfig, key_bias: bool) -> None:
        super().__init__()
        self.heads = config.decoder_attention_heads
        self.embed_tokens = nn.Embedding(config.vocab_size, config.d_model)
        self.dropout = nn.Dropout(config.dropout)
        layers = (DecoderLayer(config, index, key_bias) for index in range(config.decoder_layers))
        self.layers = LayerStack(layers, config.decoder_layerdrop)
        self.layer_norm = nn.LayerNorm(config.d_model)

    def embed(self, tokens: Tensor, first_position: int) -> Tensor:
        """(rows, L) -> (rows, L, D): each token's embedding plus its position's."""
        raise NotImplementedError

    def new_cache(self, memory: Tensor, frames: Tensor, beam: int = 1, capacity: int = 0) -> KVCache:
        """Project the (B, T, D) encoder output once. `capacity` reserves room to decode so many tokens one by one."""
        cross_kv = []
        for layer in self.layers:
            assert isinstance(layer, DecoderLayer)
            keys, values = layer.encoder_attn.keys_values(memory)
            cross_kv.append((keys.contiguous(), values.contiguous()))
        self_kv = self.empty_self_kv(cross_kv[0][0], len(memory) * beam, capacity) if capacity else []
        return KVCache(cross_kv, attention_mask(frames, memory), self_kv)

    def empty_self_kv(self, like: Tensor, rows: int, capacity: int) -> list[tuple[Tensor, Tensor]]:
        shape = rows, self.heads, capacity, self.embed_tokens.embedding_dim // self.heads
        return [(like.new_empty(shape), like.new_empty(shape)) for _ in self.layers]

    def forward(self, tokens: Tensor, cache: KVCache) -> Tensor:
        """(rows, L) tokens -> (rows, L, D). The first call may bring any number of tokens, and later calls one."""
        assert cache.length == 0 or tokens.shape[1] == 1
        x = self.dropout(self.embed(tokens, cache.length))
        x = self.layers(x, cache)
        if cache.self_kv:
            cache.length += tokens.shape[1]
        return self.layer_norm(x)


class Seq2Seq(nn.Module):
    config: Any
    head_name: str  # the output layer's name differs between the families' files
    frame_seconds: float  # the time from one encoder frame to the next

    def __init__(self, config: LayerConfig, encoder: nn.Module, decoder: TextDecoder) -> None:
        super().__init__()
        self.config = config
        self.model = nn.ModuleDict({"encoder": encoder, "decoder": decoder})
        self.add_module(self.head_name, nn.Linear(config.d_model, config.vocab_size, bias=False))
        self.tie_weights()
        self.max_length = config.max_target_positions  # the most tokens in decoding, the prompt included
        self.generation = Generation()
        self.label_smoothing = 0.0
        self.ctc_weight = 0.0
        self.ctc_head: nn.Linear | None = None

    @property
    def encoder(self) -> nn.Module:
        return self.model["encoder"]

    @property
    def decoder(self) -> TextDecoder:
        return self.model["decoder"]  # type: ignore[return-value]

    @property
    def head(self) -> nn.Module:
        return self.get_submodule(self.head_name)

    @property
    def unsaved_parts(self) -> tuple[str, ...]:
        """Transformers has no place for the auxiliary CTC head, and stores a tied head only as the embedding."""
        return ("ctc_head", self.head_name) if self.config.tie_word_embeddings else ("ctc_head",)

    def tie_weights(self) -> None:
        if self.config.tie_word_embeddings:
            self.head.weight = self.decoder.embed_tokens.weight

    def add_ctc_head(self, weight: float) -> None:
        """An auxiliary loss, for training only. It teaches the encoder to align before attention has learnt to."""
        self.ctc_weight = weight
        self.ctc_head = nn.Linear(self.config.d_model, self.config.vocab_size + 1)  # the blank comes last

    def check_length(self, targets: list[int]) -> list[int]:
        """The same tokens, if the decoder has positions for them."""
        needed, limit = len(targets) - 1, self.config.max_target_positions
        if needed > limit:
            raise UserError(f"the label needs {needed} decoder positions and there are {limit}; split the clip")
        return targets

    def features(self, audio: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """(B, S) -> (B, 100 frames a second, mel bins) and (B,) frame counts."""
        raise NotImplementedError

    def encode(self, audio: Tensor, lengths: Tensor, states: list[Tensor] | None = None) -> tuple[Tensor, Tensor]:
        """(B, S) -> (B, T, D), which the decoder attends to as its `memory`, and (B,) frame counts."""
        return self.encoder(*self.features(audio, lengths), states)

    def next_logits(self, tokens: Tensor, cache: KVCache) -> Tensor:
        """(rows, L) tokens that follow those in the cache -> (rows, V) scores for the token after them."""
        return self.head(self.decoder(tokens, cache)[:, -1])

    def forward(self, batch: Batch, layer_states: bool = False) -> Output:
        """Teacher forcing. A target is prompt + text + end, and each position predicts the next token."""
        states: list[Tensor] | None = [] if layer_states else None
        memory, frames = self.encode(batch.audio, batch.audio_lengths, states)
        inputs, labels = batch.targets[:, :-1], batch.targets[:, 1:]
        lengths = batch.target_lengths - 1
        hidden = self.decoder(inputs, self.decoder.new_cache(memory, frames))  # (B, L, D)
        logits = self.head(hidden).float()  # (B, L, V)

        # Padding is told by length, never by id: Whisper pads with its end token, which must be learnt.
        supervised = torch.where(valid_mask(lengths, labels), labels, IGNORED)
        count = int(lengths.sum())
        if batch.context_lengths is not None:  # earlier text, and the start token after it, are not to be predicted
            supervised = supervised.masked_fill(valid_mask(batch.context_lengths, labels), IGNORED)
            count -= int(batch.context_lengths.sum())
        smoothing = self.label_smoothing if self.training else 0.0
        loss_sum = F.cross_entropy(
            logits.flatten(0, 1), supervised.flatten(), reduction="sum", label_smoothing=smoothing
        )

        if self.ctc_head is not None and self.training:
            # A label too long for its frames has no CTC alignment; the decoder still learns from it.
            blank = self.config.vocab_size
            auxiliary = ctc_loss(self.ctc_head(memory), frames, labels, lengths - 1, blank, skip_impossible=True)
            loss_sum = (1 - self.ctc_weight) * loss_sum + self.ctc_weight * auxiliary
        return Output(loss_sum, count, logits, hidden, lengths, encoder_states=memory, layer_states=states)
