"""The transducer: an encoder reads the audio, a prediction network reads the text so far, and a joint network
combines one frame with one such prediction, to score the next token or a blank.

Its loss is minus the log-probability of a label, summed over all of its alignments to the frames.

An alignment is a path through a lattice, whose cell (t, u) means "at frame t, with u tokens written". From a cell, the
model writes either the next token or a blank, and then moves on by some frames: the arc's duration. In an RNN-T a token
has the duration 0, and a blank 1. A token-and-duration transducer (TDT) predicts the duration too.

Graves, 2012, "Sequence Transduction with Recurrent Neural Networks". Xu et al., 2023, "Efficient Sequence Transduction
by Jointly Predicting Tokens and Durations". Gradients for a part of the lattice: Kuang et al., 2022, "Pruned RNN-T".

Shapes: B batch, S samples, T frames, U label tokens, J joint width, V vocabulary size, K durations, N cells.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from minasr.core.features import HOP
from minasr.core.layers import ACTIVATIONS
from minasr.core.masking import to_device
from minasr.core.types import Batch, Output
from minasr.models.parakeet.encoder import Encoder, ParakeetConfig, frame_count

BLANK, TOKEN = 0, 1  # the two kinds of arc
LOG_ZERO = -1e9  # stands for log(0), which would make gradients NaN
CHUNK_CELLS = 2048  # their logits take 67 MB for Parakeet, where all those of one 30 s clip would take 1.5 GB
NEGLIGIBLE = 1e-8  # a cell that alignments pass with less than this probability has no gradient to speak of

# (N, 3) cells, each as (clip, t, u) -> (N, 2, K) log-probabilities of the arcs that leave them
ArcScorer = Callable[[Tensor], Tensor]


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
    """A small language model, an LSTM. It is never given the audio, and it starts from the blank."""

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
                hidden, state = self.lstm_step(x, state)
                outputs.append(hidden)
        return self.decoder_projector(torch.stack(outputs, dim=1))

    def step(self, tokens: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """For decoding: (B,) tokens and the state before them -> (B, J) and the state after them."""
        hidden, state = self.lstm_step(self.embedding(tokens), state)
        return self.decoder_projector(hidden).float(), state

    def empty_state(self, rows: int) -> Tensor:
        """(B, layers, 2, J): each layer's hidden state and cell state."""
        return self.embedding.weight.new_zeros(rows, self.depth, 2, self.embedding.embedding_dim)

    def lstm_step(self, x: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """One step of the LSTM: a token's (B, J) embedding goes up through the layers."""
        layers = []
        for layer, before in enumerate(state.unbind(1)):
            hidden, cell = before.unbind(1)
            input_gate, forget_gate, cell_gate, output_gate = self.gates(layer, x, hidden).float().chunk(4, dim=1)
            cell = forget_gate.sigmoid() * cell + input_gate.sigmoid() * cell_gate.tanh()
            x = output_gate.sigmoid() * cell.tanh()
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
            durations = (LOG_ZERO * torch.eye(2, device=logits.device)).expand(len(logits), 2, 2)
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


def transducer_loss(
    score_arcs: ArcScorer, frames: Tensor, lengths: Tensor, durations: Sequence[int], device: torch.device
) -> tuple[Tensor, Tensor]:
    """From (B,) frame and token counts -> the loss summed over the clips, and (B, T) for each frame its likeliest u.

    Only a cell's 2K arcs are kept, and never its V logits.
    """
    shape = len(frames), max(int(frames.max()), 1), int(lengths.max()) + 1
    in_time = torch.arange(shape[1])[None, :, None] < frames[:, None, None]
    in_label = torch.arange(shape[2])[None, None, :] <= lengths[:, None, None]
    cells = to_device((in_time & in_label).nonzero(), device)

    # 1. Score every cell, with no gradient. The lattice is in float64, since it subtracts long sums from each other.
    lattice_device = torch.device("cpu") if device.type == "mps" else device  # Apple's GPUs have no float64
    arcs = torch.zeros(*shape, 2, len(durations), dtype=torch.float64, device=lattice_device)
    with torch.no_grad():
        arcs = _with_scores(arcs, cells, score_arcs)

    if torch.is_grad_enabled():
        # 2. The gradient of an arc is the probability that an alignment takes it. For most cells that is about 0.
        log_likelihood, _ = forward_algorithm(arcs.requires_grad_(), frames, lengths, durations)
        (taken,) = torch.autograd.grad(log_likelihood.sum(), arcs)
        visited = (taken.sum(dim=(3, 4)) > NEGLIGIBLE).nonzero().to(device)
        # 3. Score again, with gradients, only the cells that alignments do visit.
        arcs = _with_scores(arcs.detach(), visited, score_arcs)

    log_likelihood, alpha = forward_algorithm(arcs, frames, lengths, durations)
    positions = alpha.masked_fill(~to_device(in_label, alpha.device), -torch.inf).argmax(dim=2)
    return -log_likelihood.sum().float().to(device), positions.to(device)


def _with_scores(arcs: Tensor, cells: Tensor, score_arcs: ArcScorer) -> Tensor:
    """A copy of (B, T, U + 1, 2, K) with these cells scored. The backward pass computes each part's logits anew."""
    scores = [checkpoint(score_arcs, part, use_reentrant=False) for part in cells.split(CHUNK_CELLS)]
    return arcs.index_put(cells.to(arcs.device).unbind(1), torch.cat(scores).to(arcs.device).double())


def forward_algorithm(arcs: Tensor, frames: Tensor, lengths: Tensor, durations: Sequence[int]) -> tuple[Tensor, Tensor]:
    """(B, T, U + 1, 2, K) -> each label's (B,) log-probability, and (B, T, U + 1) alpha: that of reaching each cell."""
    moving = [(k, duration) for k, duration in enumerate(durations) if duration]
    alphas: list[Tensor] = []
    departures: list[Tensor] = []  # for each frame so far: (B, U + 1, K), by the u that is reached and the duration
    for t, frame in enumerate(arcs.unbind(1)):
        blank, token = frame.unbind(2)  # each (B, U + 1, K)
        alpha = torch.full_like(blank[..., 0], LOG_ZERO)
        if t == 0:
            alpha[:, 0] = 0.0  # every path starts here
        if arrivals := [departures[t - duration][..., k] for k, duration in moving if duration <= t]:
            alpha = torch.stack(arrivals).logsumexp(dim=0)
        if 0 in durations:
            # Tokens that take no time lead on from any v to u, and score the sum of the arcs between: run[u] - run[v].
            run = F.pad(token[:, :-1, durations.index(0)].cumsum(dim=1), (1, 0))
            alpha = run + (alpha - run).logcumsumexp(dim=1)
        by_token = F.pad((alpha[..., None] + token)[:, :-1], (0, 0, 1, 0), value=LOG_ZERO)  # from u to u + 1
        departures.append(torch.logaddexp(alpha[..., None] + blank, by_token))
        alphas.append(alpha)

    # A path ends when the whole label is written, with a blank that reaches the end of the clip exactly.
    alpha = torch.stack(alphas, dim=1)
    clips, ends, written = (to_device(each, arcs.device) for each in (torch.arange(len(arcs)), frames, lengths))
    endings = []
    for k, duration in moving:
        last = clips, (ends - duration).clamp(min=0), written
        endings.append(torch.where(ends >= duration, alpha[last] + arcs[..., BLANK, k][last], LOG_ZERO))
    return torch.stack(endings).logsumexp(dim=0), alpha
