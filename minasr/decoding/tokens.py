"""Decoding for encoder-decoders: encode once, then search token by token. Speech2Text uses it as it is."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from minasr.corpus.loader import pad
from minasr.decoding import guards, word_times
from minasr.decoding.base import Decoder, Recording, refuse_options
from minasr.decoding.long_audio import cut_at_pauses
from minasr.decoding.token_search import Filter, Hypothesis, token_search
from minasr.interfaces import SAMPLE_RATE, DecodeOptions, Tokenizer, Transcript, UserError
from minasr.models.encoder_decoder import EncoderDecoder
from minasr.models.transformer import Cache
from minasr.text.normalizers import join_texts
from minasr.text.repetition import is_loop, without_loops

RETRY_TEMPERATURES = (0.2, 0.4, 0.6, 0.8, 1.0)


class TokenDecoder(Decoder):
    one_pass_seconds = 30.0
    batch_seconds = 240.0
    frame_seconds = 0.04
    doubtful_log_prob = -math.inf  # a transcript with a lower mean than this is tried again

    def __init__(self, model: EncoderDecoder, tokenizer: Tokenizer, start: list[int], end: int, max_length: int):
        super().__init__(model)
        self.model, self.tokenizer = model, tokenizer
        self.start, self.end, self.max_length = start, end, max_length
        self.filters: list[Filter] = []
        self.alignment_heads: Sequence[Sequence[int]] = ()  # the (layer, head) pairs that follow the audio
        self.trained_seconds: Sequence[float] | None = None  # of the median and the longest training clip

    def check(self, options: DecodeOptions) -> None:
        refuse_options(options, "Speech2Text", "lm", "hotwords", "prompt", "task")
        if options.long_form == "timestamps":
            raise UserError("Speech2Text writes no timestamps. Use --long-form pauses.")

    def listen(
        self, memory: Tensor, frames: Tensor, languages: list[str | None], options: DecodeOptions
    ) -> tuple[Cache, list[str | None], list[float]]:
        """-> a cache to search with, each clip's language, and the chance that nobody speaks in it."""
        return self.new_cache(memory, frames, options.beam), languages, [0.0] * len(memory)

    def prompt(self, language: str | None, options: DecodeOptions) -> list[int]:
        return self.start

    def new_cache(self, memory: Tensor, frames: Tensor, beam: int) -> Cache:
        return self.model.decoder.start(memory, frames, beam, self.max_length)

    def next_logits(self, tokens: Tensor, cache: Cache) -> Tensor:
        return self.model.head(self.model.decoder(tokens, cache)[:, -1])

    def search(
        self,
        cache: Cache,
        prompts: list[list[int]],
        options: DecodeOptions,
        filters: list[Filter],
        temperature: float = 0.0,
    ) -> list[list[Hypothesis]]:
        return token_search(
            self.next_logits,
            cache,
            torch.tensor(prompts, device=self.device),
            self.end,
            max_tokens=self.max_length - len(prompts[0]),
            beam=1 if temperature else options.beam,
            length_penalty=options.length_penalty,
            filters=filters,
            temperature=temperature,
            generator=torch.Generator(self.device).manual_seed(round(10 * temperature)),  # repeatable
        )

    def guard(
        self,
        found: list[Hypothesis],
        no_speech: float,
        memory: Tensor,
        frames: Tensor,
        prompt: list[int],
        options: DecodeOptions,
        filters: list[Filter],
    ) -> tuple[list[Hypothesis], list[str]]:
        """One clip's result, sampled again at rising temperatures while it loops or is unlikely. And warnings."""

        def unlikely(best: Hypothesis) -> bool:
            return best.log_prob / (len(best.tokens) + 1) < self.doubtful_log_prob

        def loops(best: Hypothesis) -> bool:
            return is_loop(self.tokenizer.decode(best.tokens))

        if no_speech > 0.6 and unlikely(found[0]):
            return [replace(found[0], tokens=[], truncated=False)], []
        attempts = [found]
        for temperature in RETRY_TEMPERATURES:
            if not loops(attempts[-1][0]) and not unlikely(attempts[-1][0]):
                return attempts[-1], []
            attempts += self.search(self.new_cache(memory, frames, 1), [prompt], options, filters, temperature)
        found = max(attempts, key=lambda attempt: (not loops(attempt[0]), attempt[0].score))
        if not loops(found[0]):
            return found, []
        return [replace(found[0], tokens=without_loops(found[0].tokens))], ["a repetition loop was cut short"]

    def decode(self, waves: list[np.ndarray], languages: list[str | None], options: DecodeOptions) -> list[Transcript]:
        transcripts = [Transcript("", language=language) for language in languages]
        heard = [row for row, wave in enumerate(waves) if len(wave) >= 400]  # less is not even one frame
        if options.guards:
            heard = [row for row in heard if guards.holds_speech(guards.spectrogram(waves[row]))]
        if not heard:
            return transcripts
        audio, lengths = pad([waves[row] for row in heard])
        memory, frames = self.model.encode(audio.to(self.device), lengths)
        cache, spoken, no_speech = self.listen(memory, frames, [languages[row] for row in heard], options)
        prompts = [self.prompt(language, options) for language in spoken]
        results = self.search(cache, prompts, options, self.filters)
        del cache

        for at, (row, found) in enumerate(zip(heard, results, strict=True)):
            own, warnings = (memory[at : at + 1, : frames[at]], frames[at : at + 1]), list[str]()
            if options.guards:
                found, warnings = self.guard(found, no_speech[at], *own, prompts[at], options, self.filters)
            if found[0].truncated:
                warnings.append(f"the transcript reached the limit of {self.max_length} tokens")
            texts = [(self.tokenizer.decode(one.tokens), one.score) for one in found[: options.nbest]]
            transcripts[row] = Transcript(texts[0][0], [], spoken[at], texts[0][1], texts, warnings)
            if options.words:
                bels = guards.spectrogram(waves[row])
                transcripts[row].words = word_times.from_attention(self, *own, prompts[at], found[0].tokens, bels)
        return transcripts

    def pass_limit(self, options: DecodeOptions) -> float:
        """With guards on, a model is not given much more at once than it was trained on."""
        if options.guards and self.trained_seconds:
            return min(max(1.5 * self.trained_seconds[1], 2.0), self.one_pass_seconds)
        return self.one_pass_seconds

    def pieces(self, recording: Recording) -> Iterator[tuple[float, np.ndarray]]:
        median, longest = self.trained_seconds or (math.inf, math.inf)
        limit = min(max(2 * longest, 10.0), self.one_pass_seconds)
        return cut_at_pauses(recording.stream(), limit, median / 2 if longest < 20 else None)

    def language_of(self, recording: Recording, options: DecodeOptions) -> str | None:
        return recording.language or options.language

    def decode_long(self, recordings: dict[int, Recording], options: DecodeOptions) -> Iterator[tuple[int, Transcript]]:
        """Cut at pauses. The pieces are independent, so they are batched across recordings."""
        # Pieces are all long, so a full batch of them takes much memory and gains little.
        options = replace(options, guards=True, batch_seconds=options.batch_seconds or self.batch_seconds / 3)
        whole = {index: Transcript("") for index in recordings}
        texts: dict[int, list[str]] = {index: [] for index in recordings}

        def all_pieces() -> Iterator[tuple[int, float, np.ndarray]]:
            for index, recording in recordings.items():
                try:
                    yield from ((index, start, wave) for start, wave in self.pieces(recording))
                except UserError as error:
                    whole[index].error = str(error)

        def finished(index: int) -> tuple[int, Transcript]:
            return index, replace(whole.pop(index), text=join_texts(texts.pop(index)))

        languages: dict[int, str | None] = {}
        for batch in self.batches(all_pieces(), lambda item: item[2], options):
            for index in {index for index, _, _ in batch} - languages.keys():
                languages[index] = whole[index].language = self.language_of(recordings[index], options)
            parts = self.decode([wave for _, _, wave in batch], [languages[item[0]] for item in batch], options)
            for (index, start, wave), part in zip(batch, parts, strict=True):
                texts[index].append(part.text)
                whole[index].words += word_times.shifted(part.words, start)
                whole[index].warnings += [f"at {start:.0f} s, {warning}" for warning in part.warnings]
                self.on_progress(len(wave) / SAMPLE_RATE)
            yield from map(finished, [index for index in whole if index < batch[-1][0]])
        yield from map(finished, list(whole))
