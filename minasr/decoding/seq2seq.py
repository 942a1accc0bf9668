"""Encoder-decoder decoding: the core's token search, with shallow fusion, sampling, guards and word times.

Shapes: B clips, T encoder frames, D model width, V vocabulary size.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from minasr.core.ctc_decoding import TOKEN_THRESHOLD, Scorer
from minasr.core.features import WINDOW
from minasr.core.masking import to_device
from minasr.core.seq2seq_decoding import Chooser, Hypothesis, LogitFilter, encode, suppression, token_search
from minasr.core.types import UserError
from minasr.decoding.decoder import SegmentDecoder
from minasr.decoding.guards import mean_log_prob, with_temperature_fallback
from minasr.decoding.hotwords import HotwordScorer, OnceEach
from minasr.decoding.recordings import Piece, sounding_seconds
from minasr.decoding.scorers import scorers_for
from minasr.decoding.word_times import TokenTrace, TracedHypothesis, from_attention
from minasr.fast.kernels import top_indices
from minasr.models.checkpoint import Checkpoint
from minasr.options import DecodeOptions
from minasr.records import Decoded
from minasr.text.repetition import is_loop, is_runaway
from minasr.utils import warn_no_effect

Hypotheses = list[TracedHypothesis]  # one clip's, best first
FUSED_TOKENS = 24  # shallow fusion scores each hypothesis's likeliest tokens, this many, and rules the others out
LOOP_CHECK_TOKENS = 16  # with guards on, a search looks for a loop each time that it has written so many more


class Seq2SeqDecoder(SegmentDecoder):
    hotword_weight = 0.5  # it is less sure of each token than CTC is, so a full reward would put stray words in
    times_from_attention = True
    turn_pause_seconds = math.inf  # to Whisper, a short segment costs as much as a full one
    unsupported_options: tuple[str, ...] = ("prompt", "task")
    logprob_threshold = -math.inf  # with guards on, a transcript whose tokens are less likely is decoded again

    def check(self, options: DecodeOptions) -> None:
        options.refuse(type(self.model).__name__, *self.unsupported_options)
        if options.long_form == "timestamps" and not self.checkpoint.meta.timestamps:
            raise UserError("This model was trained without timestamps. Use --long-form pauses.")
        super().check(options)
        if options.beam == 1:
            warn_no_effect(options.given("length_penalty"), "without --beam")

    def one_pass_seconds(self, options: DecodeOptions) -> float:
        """With guards on, a model gets little more than it was trained on."""
        if options.guards and self.checkpoint.meta.trained_seconds:
            _, longest = self.checkpoint.meta.trained_seconds
            return min(max(1.5 * longest, 2.0), self.window_seconds)
        return self.window_seconds

    def default_batch_seconds(self) -> float:
        return super().default_batch_seconds() if self.checkpoint.device.type == "cuda" else 240.0

    def languages(self, batch: Sequence[Piece], memory: Tensor, frames: Tensor) -> list[str | None]:
        """The language to decode each piece in."""
        return [None] * len(batch)

    def prompt(self, language: str | None, options: DecodeOptions) -> list[int]:
        """The tokens that the decoder is given before its first word."""
        return [self.tokenizer.start]

    def predicts_no_speech(self, memory: Tensor, frames: Tensor) -> bool:
        return False

    def decode_batch(self, batch: Sequence[Piece], options: DecodeOptions) -> list[Decoded]:
        """A piece that is shorter than one frame gets no text."""
        results = [Decoded("") for _ in batch]
        if not (rows := [row for row, piece in enumerate(batch) if len(piece.wave) >= WINDOW]):
            return results
        waves = [batch[row].wave for row in rows]
        memory, frames = encode(self.model, waves)  # (B, T, D) and (B,)
        languages = self.languages([batch[row] for row in rows], memory, frames)
        prompts = [self.prompt(language, options) for language in languages]

        for at, (hypotheses, warnings) in enumerate(self.guarded_search(waves, memory, frames, prompts, options)):
            wave, own_memory = waves[at], memory[at : at + 1, : frames[at]]
            if hypotheses[0].truncated:
                warnings.append(f"the transcript reached the limit of {self.model.max_length} tokens")
            texts = [(self.tokenizer.decode(each.tokens), each.score) for each in hypotheses[: options.nbest]]
            words = from_attention(self.checkpoint, own_memory, hypotheses[0], wave) if options.words else []
            results[rows[at]] = replace(Decoded.best_of(texts), words=words, language=languages[at], warnings=warnings)
        return results

    def guarded_search(
        self,
        waves: list[np.ndarray],
        memory: Tensor,
        frames: Tensor,
        prompts: list[list[int]],
        options: DecodeOptions,
        filters: Sequence[LogitFilter] = (),
    ) -> list[tuple[Hypotheses, list[str]]]:
        """Each clip's hypotheses and warnings. `memory` is the (B, T, D) encoder output."""
        speech_seconds = list(map(sounding_seconds, waves))

        def search_clips(clips: list[int], temperature: float, how: DecodeOptions = options) -> list[Hypotheses]:
            def runs_away(at: int, tokens: list[int]) -> bool:
                is_due = options.guards and len(tokens) % LOOP_CHECK_TOKENS == 0
                return is_due and is_runaway(self.tokenizer.decode(tokens), speech_seconds[clips[at]])

            encoded = (memory, frames) if len(clips) == len(waves) else (memory[clips], frames[clips])
            own_prompts = [prompts[clip] for clip in clips]
            found = search(self.checkpoint, *encoded, own_prompts, how, filters, temperature, runs_away)
            # A language model or a hotword can lead a search into a loop, or to no text. It is then done greedily.
            for at, clip in enumerate(clips if scorers_for(self.checkpoint, how) else ()):
                if not found[at][0].tokens or is_loop(self.tokenizer.decode(found[at][0].tokens)):
                    (found[at],) = search_clips(
                        [clip], temperature, replace(how, lm=None, hotwords=(), beam=1, nbest=1)
                    )
            return found

        found = search_clips(list(range(len(waves))), 0.0)
        if not options.guards:
            return [(hypotheses, []) for hypotheses in found]
        # A model's own guess that nobody speaks is often wrong for one short word, so the voice detector outranks it.
        for clip, (best, *_) in enumerate(found if not options.vad else ()):
            unlikely = mean_log_prob(best) < self.logprob_threshold
            if unlikely and self.predicts_no_speech(memory[clip : clip + 1], frames[clip : clip + 1]):
                found[clip] = [replace(best.keeping([]), log_prob=0.0, truncated=False)]  # certain, so not retried
        return with_temperature_fallback(found, search_clips, self.tokenizer, self.logprob_threshold, speech_seconds)


def search(
    checkpoint: Checkpoint,
    memory: Tensor,
    frames: Tensor,
    prompts: list[list[int]],
    options: DecodeOptions,
    filters: Sequence[LogitFilter] = (),
    temperature: float = 0.0,
    give_up: Callable[[int, list[int]], bool] = lambda clip, tokens: False,
) -> list[Hypotheses]:
    """Each clip's hypotheses. A temperature above 0 samples one instead, the same at every call and in any batch."""
    model, beam = checkpoint.model, 1 if temperature else options.beam
    cache = model.decoder.new_cache(memory, frames, beam, capacity=model.max_length)
    cache.cross_queries = [] if options.words else None
    scorers = [OnceEach(each) if isinstance(each, HotwordScorer) else each for each in scorers_for(checkpoint, options)]
    # A scorer can draw a stray phrase into the beam, and dividing by the length would then favour a loop of it.
    usual_penalty = 0.0 if scorers else 1.0
    length_penalty = usual_penalty if options.length_penalty is None else options.length_penalty
    fusion = Fusion(scorers, checkpoint.tokenizer.end, beam) if scorers else None
    inputs, max_tokens = to_device(torch.tensor(prompts), memory.device), model.max_length - len(prompts[0])
    found = token_search(
        model.next_logits,
        cache,
        inputs,
        checkpoint.tokenizer.end,
        max_tokens,
        beam=beam,
        length_penalty=length_penalty,
        filters=[suppression(model), *filters, *([fusion] if fusion else [])],
        choose=_sampler(temperature, memory.device) if temperature else top_indices,
        give_up=give_up,
    )
    if fusion:
        found = [list(map(fusion.removed_from, hypotheses)) for hypotheses in found]
    results = [[TracedHypothesis(**vars(hypothesis)) for hypothesis in hypotheses] for hypotheses in found]
    if queries := cache.cross_queries:  # the decoder has appended each layer's, step after step
        layers = len(model.decoder.layers)
        by_step = [torch.stack(queries[at : at + layers], dim=1) for at in range(0, len(queries), layers)]
        for best, *_ in results:
            best.steps = _trace(best, by_step)
    return results


def _sampler(temperature: float, device: torch.device) -> Chooser:
    generator = torch.Generator(device).manual_seed(round(10 * temperature))

    def sample(totals: Tensor, count: int) -> Tensor:
        """The Gumbel-max trick: the best after adding this noise is a sample from the softmax."""
        # Every row gets the same (V,) noise, so that a clip's sample does not depend on its batch.
        noise = -torch.empty_like(totals[0]).exponential_(generator=generator).log()
        return top_indices(totals / temperature + noise, count)

    return sample


def _trace(hypothesis: Hypothesis, queries: list[Tensor]) -> list[TokenTrace]:
    """Follow one hypothesis through each step's (rows, layers, D) queries."""
    steps, log_prob_before = [], 0.0
    for candidate, of_all_rows in zip(hypothesis.path, queries, strict=False):
        steps.append(TokenTrace(math.exp(candidate.log_prob - log_prob_before), of_all_rows[candidate.row]))
        log_prob_before = candidate.log_prob
    if hypothesis.truncated:  # it has no end token, so its last step stands in
        steps += steps[-1:]
    return steps


class Fusion:
    """Shallow fusion, as a filter of the search's log-probabilities."""

    def __init__(self, scorers: Sequence[Scorer], end: int, beam: int) -> None:
        self.scorers, self.end, self.count = scorers, end, max(FUSED_TOKENS, 2 * beam)
        self.states: dict[tuple[int, ...], list[Any]] = {(): [scorer.start() for scorer in scorers]}  # by history

    def __call__(self, log_probs: Tensor, histories: list[list[int]]) -> None:
        """Changes (rows, V) in place."""
        tokens = top_indices(log_probs, min(self.count, log_probs.shape[1]))
        fused = []
        for history, own, values in zip(histories, tokens.tolist(), log_probs.gather(1, tokens).tolist(), strict=True):
            states, floor = self._states_after(tuple(history)), values[0] - TOKEN_THRESHOLD
            pairs = zip(own, values, strict=True)
            fused.append(
                [value + self._score(states, token) if value >= floor else -torch.inf for token, value in pairs]
            )
        log_probs.fill_(-torch.inf).scatter_(1, tokens, torch.tensor(fused, device=log_probs.device))

    def _states_after(self, history: tuple[int, ...]) -> list[Any]:
        if history not in self.states:
            before = zip(self.scorers, self._states_after(history[:-1]), strict=True)
            self.states[history] = [scorer.extend(state, history[-1])[0] for scorer, state in before]
        return self.states[history]

    def _score(self, states: list[Any], token: int) -> float:
        total = 0.0
        for scorer, state in zip(self.scorers, states, strict=True):
            total += scorer.finish(state) if token == self.end else scorer.extend(state, token)[1]
        return total

    def removed_from(self, hypothesis: Hypothesis) -> Hypothesis:
        """The same with the model's own log-probabilities, for confidences and guards. Its score stays fused."""
        path, added = [], 0.0
        for count, candidate in enumerate(hypothesis.path):
            added += self._score(self._states_after(tuple(hypothesis.tokens[:count])), candidate.token)
            path.append(candidate._replace(log_prob=candidate.log_prob - added))
        return replace(hypothesis, log_prob=hypothesis.log_prob - added, path=path)
