"""What Speech2Text and Whisper share: a text decoder, its cache, and teacher forcing.

Shapes: B batch, S samples, T encoder frames, L tokens, D model width, V vocabulary size.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from minasr.interfaces import Batch, Loss
from minasr.models.ctc_loss import ctc_loss
from minasr.models.masking import attention_mask
from minasr.models.transformer import Cache, DecoderLayer, LayerConfig, LayerStack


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
        raise NotImplementedError

    def start(self, memory: Tensor, frames: Tensor, beam: int = 1, capacity: int = 0) -> Cache:
        """Project the (B, T, D) encoder output once. `capacity` reserves room to decode token by token."""
        audio = []
        for layer in self.layers:
            assert isinstance(layer, DecoderLayer)
            keys, values = layer.encoder_attn.keys_values(memory)
            audio.append((keys.contiguous(), values.contiguous()))
        text = self.room_for_text(audio[0][0], len(memory) * beam, capacity) if capacity else []
        return Cache(audio, attention_mask(frames, memory), text)

    def room_for_text(self, like: Tensor, rows: int, capacity: int) -> list[tuple[Tensor, Tensor]]:
        shape = rows, self.heads, capacity, self.embed_tokens.embedding_dim // self.heads
        return [(like.new_empty(shape), like.new_empty(shape)) for _ in self.layers]

    def forward(self, tokens: Tensor, cache: Cache) -> Tensor:
        """(rows, L) tokens that follow those in the cache -> (rows, L, D)."""
        new, past = tokens.shape[1], cache.length
        causal = None
        if new > 1:  # no position may see a later one
            causal = torch.ones(new, past + new, dtype=torch.bool, device=tokens.device).tril(past)
        x = self.layers(self.dropout(self.embed(tokens, past)), causal, cache)
        if cache.text:
            cache.length += new
        return self.layer_norm(x)


class EncoderDecoder(nn.Module):
    head_name: str  # the output layer's name differs between the families' files

    def __init__(self, config: LayerConfig, encoder: nn.Module, decoder: TextDecoder) -> None:
        super().__init__()
        self.model = nn.ModuleDict({"encoder": encoder, "decoder": decoder})
        self.add_module(self.head_name, nn.Linear(config.d_model, config.vocab_size, bias=False))
        self.tied = config.tie_word_embeddings
        self.tie_weights()
        self.label_smoothing = 0.0
        self.ctc_weight = 0.0
        self.ctc_head: nn.Linear | None = None

    @property
    def decoder(self) -> TextDecoder:
        return self.model["decoder"]  # type: ignore[return-value]

    @property
    def head(self) -> nn.Module:
        return self.get_submodule(self.head_name)

    def tie_weights(self) -> None:
        if self.tied:
            self.head.weight = self.decoder.embed_tokens.weight

    def add_ctc_head(self, weight: float) -> None:
        """A second loss, for training only. It makes the encoder follow the text before attention can."""
        vocabulary, width = self.decoder.embed_tokens.weight.shape
        self.ctc_weight, self.ctc_head = weight, nn.Linear(width, vocabulary + 1)  # the blank comes last

    def features(self, audio: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        raise NotImplementedError

    def encode(self, audio: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """(B, S) -> (B, T, D) and (B,) frame counts."""
        return self.model["encoder"](*self.features(audio, lengths))

    def forward(self, batch: Batch) -> Loss:
        """Teacher forcing. A target is prompt + text + end, and each position predicts the next one."""
        memory, frames = self.encode(batch.audio, batch.audio_lengths)
        inputs, labels, lengths = batch.targets[:, :-1], batch.targets[:, 1:], batch.target_lengths - 1
        hidden = self.decoder(inputs, self.decoder.start(memory, frames))

        # Padding is told by length, never by id: Whisper pads with its end token. It gets no logits at all.
        real = (torch.arange(labels.shape[1]) < lengths[:, None]).flatten().nonzero()[:, 0]
        real = real.to(hidden.device, non_blocking=True)
        logits = self.head(hidden.flatten(0, 1)[real]).float()  # (tokens in the batch, V)
        smoothing = self.label_smoothing if self.training else 0.0
        total = F.cross_entropy(logits, labels.flatten()[real], reduction="sum", label_smoothing=smoothing)

        if self.ctc_head is not None and self.training:
            # A label too long for its frames has no CTC path; the decoder still learns from it.
            blank = self.ctc_head.out_features - 1
            ctc = ctc_loss(self.ctc_head(memory), frames, labels, lengths - 1, blank, skip_impossible=True)
            total = (1 - self.ctc_weight) * total + self.ctc_weight * ctc
        return Loss(total, len(real))
