"""Transducer decoding: greedy search for a batch, and beam search for one clip.

Bataev et al., 2024, "Label-Looping: Highly Efficient Decoding for Transducers". Beam search: Graves, 2012, section 2.6.
Shapes: B clips, T frames, J joint width, V vocabulary size, K durations.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from minasr.core.ctc_decoding import TOKEN_THRESHOLD, Scorer
from minasr.core.seq2seq_decoding import encode
from minasr.core.types import UserError
from minasr.decoding.decoder import SegmentDecoder
from minasr.decoding.recordings import Piece
from minasr.decoding.scorers import scorers_for
from minasr.decoding.scripts import tokens_to_ban, without_tokens
from minasr.decoding.word_times import TimedToken, words_of
from minasr.models.parakeet.transducer import BLANK, TOKEN, Transducer
from minasr.options import DecodeOptions
from minasr.records import Decoded, Word
from minasr.utils import warn_no_effect

DURATION_THRESHOLD = 4.0  # a duration this far below the likeliest is not tried
BEAM_WIDTH = 12.0  # a hypothesis this far below one that has got as far, or further, is dropped


class Emission(NamedTuple):
    token: int
    frame: int
    duration: int
    log_prob: float


@dataclass
class Hypothesis:
    emissions: tuple[Emission, ...] = ()
    log_prob: float = 0.0
    fusion_score: float = 0.0
    states: Sequence[Any] = field(default_factory=list)  # one for each scorer

    @property
    def tokens(self) -> tuple[int, ...]:
        return tuple(emission.token for emission in self.emissions)

    @property
    def score(self) -> float:
        return self.log_prob + self.fusion_score


class TransducerDecoder(SegmentDecoder):
    fusion_beam = 4
    hotword_weight = 0.7  # at 1, it inserts more wrong words than it corrects

    def check(self, options: DecodeOptions) -> None:
        options.refuse("transducer", "prompt", "task")
        if options.long_form == "timestamps":
            raise UserError("--long-form timestamps is Whisper's. A transducer's recordings are cut at pauses.")
        warn_no_effect(options.given("length_penalty"), "on a transducer")
        super().check(options)

    def default_batch_seconds(self) -> float:
        return 2 * super().default_batch_seconds()  # Parakeet has few frames a second, so more audio fits

    def decode_batch(self, batch: Sequence[Piece], options: DecodeOptions) -> list[Decoded]:
        encoded, frames = encode(self.model, [piece.wave for piece in batch])
        results = []
        for row, (piece, hypotheses) in enumerate(zip(batch, self._search(encoded, frames, options), strict=True)):
            banned = tokens_to_ban(self.tokenizer.decode(hypotheses[0].tokens), self.checkpoint, options)
            if banned is not None:
                (hypotheses,) = self._search(encoded[row : row + 1], frames[row : row + 1], options, banned)
            texts = [(self.tokenizer.decode(each.tokens), each.score) for each in hypotheses[: options.nbest]]
            words = self._timed_words(hypotheses[0], piece.seconds) if options.words else []
            results.append(replace(Decoded.best_of(texts), words=words))
        return results

    def _search(
        self, encoded: Tensor, frames: Tensor, options: DecodeOptions, banned: Tensor | None = None
    ) -> list[list[Hypothesis]]:
        """(B, T, J) -> each clip's hypotheses, best first."""
        scorers, greedy = scorers_for(self.checkpoint, options), greedy_search(self.model, encoded, frames, banned)
        if options.beam == 1 and not scorers:
            return [[best] for best in greedy]
        found = []
        for clip, count, best in zip(encoded, frames.tolist(), greedy, strict=True):
            # Speech can be written in many ways, which share its probability, and silence in one. So the likeliest
            # label may be empty even where every step of greedy search is sure that somebody speaks.
            hypotheses = beam_search(self.model, clip[:count], options.beam, scorers, banned)
            found.append([each for each in hypotheses if 2 * len(each.tokens) >= len(best.tokens)] or [best])
        return found

    def _timed_words(self, hypothesis: Hypothesis, seconds: float) -> list[Word]:
        """A token starts at the frame where it is written, and lasts for its duration or until the next."""
        step, tokens = self.checkpoint.frame_seconds, []
        for emission, following in pairwise([*hypothesis.emissions, None]):
            assert emission is not None
            end = min(emission.frame + max(emission.duration, 1), following.frame if following else math.inf)
            piece, prob = self.tokenizer.pieces.get(emission.token, b""), math.exp(emission.log_prob)
            tokens.append(TimedToken(piece, emission.frame * step, min(end * step, seconds), prob))
        return words_of(tokens)


def greedy_search(model: Transducer, encoded: Tensor, frames: Tensor, banned: Tensor | None = None) -> list[Hypothesis]:
    """(B, T, J) -> each clip's likeliest next step, again and again.

    The outer loop is over tokens and not over frames, so the prediction network runs once a token, on a full batch.
    """
    results, ends = [Hypothesis() for _ in encoded], frames.tolist()
    times, symbols = [0] * len(ends), [0] * len(ends)  # each clip's frame, and the tokens that it has written there
    clips, last_tokens = list(range(len(ends))), [model.blank] * len(ends)
    state, predicted = model.decoder.empty_state(len(ends)), encoded.new_zeros(len(ends), encoded.shape[2]).float()

    while clips := [clip for clip in clips if times[clip] < ends[clip]]:
        tokens = torch.tensor([last_tokens[clip] for clip in clips], device=encoded.device)
        predicted[clips], state[clips] = model.decoder.step(tokens, state[clips])
        waiting = clips  # each of these passes over blanks until it writes a token, or ends
        while waiting:
            arcs = _best_arcs(model, encoded[waiting, [times[clip] for clip in waiting]], predicted[waiting], banned)
            for clip, (token, duration, log_prob) in zip(waiting, arcs, strict=True):
                symbols[clip] += 1
                if token == model.blank or symbols[clip] >= model.config.max_symbols_per_step:
                    duration = max(duration, 1)  # or the search could stay on this frame for ever
                if token != model.blank:
                    results[clip].emissions += (Emission(token, times[clip], duration, log_prob),)
                results[clip].log_prob += log_prob
                last_tokens[clip] = token
                times[clip] += duration
                symbols[clip] = 0 if duration else symbols[clip]
            waiting = [clip for clip in waiting if last_tokens[clip] == model.blank and times[clip] < ends[clip]]
    return results


def _log_probs(model: Transducer, encoded: Tensor, predicted: Tensor, banned: Tensor | None) -> tuple[Tensor, Tensor]:
    tokens, durations = model.log_probs(encoded, predicted)
    return tokens if banned is None else without_tokens(tokens, banned, model.blank), durations


def _best_arcs(
    model: Transducer, encoded: Tensor, predicted: Tensor, banned: Tensor | None
) -> list[tuple[int, int, float]]:
    """For each row: the likeliest token, the likeliest duration, and the token's log-probability."""
    tokens, durations = _log_probs(model, encoded, predicted, banned)
    best = tokens.max(dim=1)
    index = durations.argmax(dim=2).gather(1, (best.indices != model.blank).long()[:, None])[:, 0]  # blank's or token's
    found = torch.stack([best.indices, index, best.values], dim=1).tolist()  # one copy to the host
    return [(int(token), model.durations[int(k)], log_prob) for token, k, log_prob in found]


class _PredictionCache:
    """The prediction network's output for each label so far, which is computed once."""

    def __init__(self, model: Transducer, device: torch.device) -> None:
        self.step, self.device = model.decoder.step, device
        predicted, state = self.step(torch.tensor([model.blank], device=device), model.decoder.empty_state(1))
        self.known: dict[tuple[int, ...], tuple[Tensor, Tensor]] = {(): (predicted[0], state[0])}

    def __call__(self, labels: list[tuple[int, ...]]) -> Tensor:
        if new := [label for label in labels if label not in self.known]:
            tokens = torch.tensor([label[-1] for label in new], device=self.device)
            predicted, state = self.step(tokens, torch.stack([self.known[label[:-1]][1] for label in new]))
            self.known.update(zip(new, zip(predicted, state, strict=True), strict=True))
        return torch.stack([self.known[label][0] for label in labels])


def beam_search(
    model: Transducer, encoded: Tensor, beam: int, scorers: Sequence[Scorer] = (), banned: Tensor | None = None
) -> list[Hypothesis]:
    """(T, J) -> up to `beam` hypotheses, best first. Only those that have reached the same frame compete."""
    end, predictions = len(encoded), _PredictionCache(model, encoded.device)
    at_frame: dict[int, dict[tuple[int, ...], Hypothesis]] = defaultdict(dict)  # each by its tokens
    at_frame[0][()] = Hypothesis(states=[scorer.start() for scorer in scorers])

    def arrive(frame: int, tokens: tuple[int, ...], hypothesis: Hypothesis) -> None:
        """Merge alignments of one label: their probabilities add up, and the likelier one's times are kept."""
        if same_label := at_frame[frame].get(tokens):
            likelier = max(hypothesis, same_label, key=lambda each: each.log_prob)
            hypothesis = replace(likelier, log_prob=float(np.logaddexp(hypothesis.log_prob, same_label.log_prob)))
        at_frame[frame][tokens] = hypothesis

    for t in range(end):
        for symbols in range(1, model.config.max_symbols_per_step + 1):  # tokens of duration 0 come back to this frame
            best = max(each.score for waiting in at_frame.values() for each in waiting.values())
            ranked = sorted(at_frame.pop(t, {}).items(), key=lambda item: -item[1].score)[:beam]
            if not (live := {tokens: each for tokens, each in ranked if each.score >= best - BEAM_WIDTH}):
                break
            frame = encoded[t].expand(len(live), -1)
            token_scores, duration_scores = _log_probs(model, frame, predictions(list(live)), banned)
            arcs = _likely_tokens(token_scores, model.blank, 2 * beam)
            for (tokens, before), choices, by_kind in zip(live.items(), arcs, duration_scores.tolist(), strict=True):
                for token, log_prob in choices:
                    is_blank = token == model.blank
                    must_move = is_blank or symbols == model.config.max_symbols_per_step
                    after = before if is_blank else _with_fusion(before, token, scorers)
                    if after.score + log_prob < best - BEAM_WIDTH and not is_blank:
                        continue
                    for duration, duration_score in _likely_durations(model, by_kind[BLANK if is_blank else TOKEN]):
                        duration = max(duration, 1) if must_move else duration
                        written = () if is_blank else (Emission(token, t, duration, log_prob),)
                        total = before.log_prob + log_prob + duration_score
                        longer = Hypothesis(before.emissions + written, total, after.fusion_score, after.states)
                        arrive(min(t + duration, end), tokens if is_blank else (*tokens, token), longer)

    for hypothesis in at_frame[end].values():
        hypothesis.fusion_score += sum(
            each.finish(state) for each, state in zip(scorers, hypothesis.states, strict=True)
        )
    return sorted(at_frame[end].values(), key=lambda hypothesis: -hypothesis.score)[:beam]


def _likely_tokens(scores: Tensor, blank: int, count: int) -> list[list[tuple[int, float]]]:
    """(rows, V) -> each row's best (token, log-probability), and always the blank, so that the search can move on."""
    best = scores.topk(min(count, scores.shape[1]))
    rows = zip(best.indices.tolist(), best.values.tolist(), scores[:, blank].tolist(), strict=True)
    found = []
    for tokens, values, blank_score in rows:
        likely = {
            token: value for token, value in zip(tokens, values, strict=True) if value > values[0] - TOKEN_THRESHOLD
        }
        found.append(list((likely | {blank: blank_score}).items()))
    return found


def _likely_durations(model: Transducer, scores: list[float]) -> list[tuple[int, float]]:
    floor = max(scores) - DURATION_THRESHOLD
    return [(duration, score) for duration, score in zip(model.durations, scores, strict=True) if score >= floor]


def _with_fusion(before: Hypothesis, token: int, scorers: Sequence[Scorer]) -> Hypothesis:
    """The same hypothesis, with the scorers' states and scores after one more token."""
    steps = [scorer.extend(state, token) for scorer, state in zip(scorers, before.states, strict=True)]
    fusion_score = before.fusion_score + sum(score for _, score in steps)
    return Hypothesis(before.emissions, before.log_prob, fusion_score, [state for state, _ in steps])
