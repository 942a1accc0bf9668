"""The transducer: an encoder hears the audio, a prediction network reads the text so far, and a joint network
combines one frame with one such prediction, to score the next token or a blank. loss.py cites the papers.

Shapes: B batch, S samples, T frames, U label tokens, J joint width, V vocabulary size, K durations, N cells.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from minasr.core.features import HOP
from minasr.core.layers import ACTIVATIONS
from minasr.core.types import Batch, Output
from minasr.models.parakeet.encoder import Encoder, ParakeetConfig, frame_count
from minasr.models.parakeet.loss import IMPOSSIBLE, transducer_loss


@dataclass
class TransducerConfig(ParakeetConfig):
    """Names and defaults are Hugging Face's."""

    model_type: str = "parakeet_tdt"  # or "parakeet_rnnt", which predicts no durations
    vocab_size: int = 8193
    pad_token_id: int = 2
    blank_token_id: int = 8192
    decoder_hidden_size: int = 640
    num_decoder_layers: int = 2
    hidden_act: str = "relu"
    durations: Sequence[int] = (0, 1, 2, 3, 4)
    max_symbols_per_step: int = 10  # tokens on one frame, after which decoding moves on


class PredictionNetwork(nn.Module):
    """A small language model, an LSTM. It never hears the audio, and it starts from the blank."""

    def __init__(self, config: TransducerConfig) -> None:
        super().__init__()
        width, self.depth = config.decoder_hidden_size, config.num_decoder_layers
        self.embedding = nn.Embedding(config.vocab_size, width)
        self.lstm = nn.ParameterDict(dict(nn.LSTM(width, width, self.depth).named_parameters()))  # torch's names
        self.decoder_projector = nn.Linear(width, width)

    def forward(self, tokens: Tensor) -> Tensor:
        """For training: (B, U + 1) -> (B, U + 1, J)."""
        state, outputs = self.empty_state(len(tokens)), []
        with torch.autocast(tokens.device.type, enabled=False):  # a recurrence piles up rounding errors
            for x in self.embedding(tokens).unbind(1):
                hidden, state = self.recur(x, state)
                outputs.append(hidden)
        return self.decoder_projector(torch.stack(outputs, dim=1))

    def step(self, tokens: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """For decoding: (B,) tokens and the state before them -> (B, J) and the state after them."""
        hidden, state = self.recur(self.embedding(tokens), state)
        return self.decoder_projector(hidden).float(), state

    def empty_state(self, rows: int) -> Tensor:
        """(B, layers, 2, J): each layer's hidden state and cell state."""
        return self.embedding.weight.new_zeros(rows, self.depth, 2, self.embedding.embedding_dim)

    def recur(self, x: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """One token's (B, J) goes up through the layers."""
        layers = []
        for layer, before in enumerate(state.unbind(1)):
            hidden, cell = before.unbind(1)
            admit, keep, new, show = self.gates(layer, x, hidden).float().chunk(4, dim=1)
            cell = keep.sigmoid() * cell + admit.sigmoid() * new.tanh()
            x = show.sigmoid() * cell.tanh()
            layers.append(torch.stack([x, cell], dim=1))
        return x, torch.stack(layers, dim=1)

    def gates(self, layer: int, x: Tensor, hidden: Tensor) -> Tensor:
        input_weight, hidden_weight, input_bias, hidden_bias = self.weights_of(layer)
        return F.linear(x, input_weight, input_bias) + F.linear(hidden, hidden_weight, hidden_bias)

    def weights_of(self, layer: int) -> list[Tensor]:
        return [self.lstm[f"{name}_l{layer}"] for name in ("weight_ih", "weight_hh", "bias_ih", "bias_hh")]


class JointNetwork(nn.Module):
    def __init__(self, config: TransducerConfig, outputs: int) -> None:
        super().__init__()
        self.activation = ACTIVATIONS[config.hidden_act]()
        self.head = nn.Linear(config.decoder_hidden_size, outputs)

    def forward(self, encoded: Tensor, predicted: Tensor) -> Tensor:
        return self.head(self.activation(encoded + predicted))


@dataclass
class TransducerOutput(Output):
    """All the cells' logits would not fit in memory, so `logits` has those of one cell for each frame."""

    positions: Tensor | None = None  # (B, T): that cell's u, the likeliest number of tokens written by then


class Transducer(nn.Module):
    def __init__(self, config: TransducerConfig) -> None:
        super().__init__()
        self.config, self.hop, self.blank = config, HOP * config.encoder.subsampling_factor, config.blank_token_id
        self.predicts_durations = config.model_type == "parakeet_tdt"
        self.durations = tuple(config.durations) if self.predicts_durations else (0, 1)
        self.encoder = Encoder(config)
        self.encoder_projector = nn.Linear(config.encoder.hidden_size, config.decoder_hidden_size)
        self.decoder = PredictionNetwork(config)
        self.joint = JointNetwork(config, config.vocab_size + (len(self.durations) if self.predicts_durations else 0))

    def frame_count(self, samples: int) -> int:
        return frame_count(samples, self.hop)

    def encode(self, audio: Tensor, lengths: Tensor, states: list[Tensor] | None = None) -> tuple[Tensor, Tensor]:
        """(B, S) -> (B, T, J) and (B,) frame counts."""
        hidden, frames = self.encoder(audio, lengths, states)
        return self.encoder_projector(hidden), frames

    def log_probs(self, encoded: Tensor, predicted: Tensor) -> tuple[Tensor, Tensor]:
        """Two (N, J) -> (N, V) for the tokens, and (N, 2, K) for the durations of a blank and of a token."""
        logits, vocabulary = self.joint(encoded, predicted).float(), self.config.vocab_size
        if self.predicts_durations:
            durations = logits[:, None, vocabulary:].log_softmax(dim=-1).expand(-1, 2, -1)
        else:  # a blank always moves one frame on, and a token never does
            durations = (IMPOSSIBLE * torch.eye(2, device=logits.device)).expand(len(logits), 2, 2)
        return logits[:, :vocabulary].log_softmax(dim=-1), durations

    def predict(self, targets: Tensor) -> Tensor:
        """(B, U) -> (B, U + 1, J): after each number of tokens, from none to all."""
        return self.decoder(F.pad(targets, (1, 0), value=self.blank))

    def logits_at(self, encoded: Tensor, predicted: Tensor, positions: Tensor) -> Tensor:
        """(B, T) a u for each frame -> (B, T, V + K): the tokens' log-probabilities, and then the durations'."""
        chosen = predicted.take_along_dim(positions[..., None], dim=1)
        tokens, durations = self.log_probs(encoded[:, : positions.shape[1]].flatten(0, 1), chosen.flatten(0, 1))
        logits = torch.cat([tokens, durations[:, 0]], dim=1) if self.predicts_durations else tokens
        return logits.unflatten(0, positions.shape)

    def forward(self, batch: Batch, layer_states: bool = False) -> Output:
        states: list[Tensor] | None = [] if layer_states else None
        encoded, frames = self.encode(batch.audio, batch.audio_lengths, states)  # (B, T, J)
        predicted = self.predict(batch.targets)  # (B, U + 1, J)
        next_tokens = F.pad(batch.targets, (0, 1))

        def score_arcs(cells: Tensor) -> Tensor:
            clip, t, u = cells.unbind(1)
            tokens, durations = self.log_probs(_rows(encoded, clip, t), _rows(predicted, clip, u))
            choices = torch.stack([torch.full_like(u, self.blank), next_tokens[clip, u]], dim=1)  # (N, 2)
            return tokens.gather(1, choices)[..., None] + durations

        loss_sum, positions = transducer_loss(score_arcs, frames, batch.target_lengths, self.durations, encoded.device)
        count = int(batch.target_lengths.clamp(min=1).sum())  # an empty label still has a loss: that of all blanks
        logits = self.logits_at(encoded, predicted, positions)
        return TransducerOutput(loss_sum, count, logits, encoded, frames, layer_states=states, positions=positions)


def _rows(x: Tensor, clips: Tensor, places: Tensor) -> Tensor:
    """`x[clips, places]`, with a backward pass that adds in a fixed order on a CPU, so that resuming is exact."""
    return x.flatten(0, 1).index_select(0, clips * x.shape[1] + places)
