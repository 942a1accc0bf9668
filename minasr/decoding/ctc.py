"""CTC decoding. A model of characters takes a long recording in overlapping windows, which are joined frame by frame.

The searches are the core's. Shapes: T frames, V alphabet size.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from minasr.core.ctc_decoding import frame_log_probs, search
from minasr.core.types import SAMPLE_RATE, UserError, import_torchaudio
from minasr.decoding.decoder import Decoder, SegmentDecoder
from minasr.decoding.recordings import Piece, overlapping_windows
from minasr.decoding.scorers import scorers_for
from minasr.decoding.scripts import tokens_to_ban, without_tokens
from minasr.decoding.word_times import TimedToken, shifted, token_bytes, words_of
from minasr.options import DecodeOptions, refuse_flags
from minasr.records import Decoded, Progress, Recording, Results, Word
from minasr.text.normalizers import join_texts
from minasr.utils import prefetch, return_freed_memory, warn_no_effect

WINDOW_SECONDS, MARGIN_SECONDS = 20, 2  # of a long recording; each margin is computed twice and used once


class CTCDecoder(Decoder):
    fusion_beam = 16

    def check(self, options: DecodeOptions) -> None:
        options.refuse("CTC", "prompt", "task")
        refuse_flags(options.given("long_form"), "a CTC model")
        warn_no_effect(options.given("length_penalty"), "on a CTC model")
        super().check(options)

    def default_batch_seconds(self) -> float:
        has_few_frames = self.checkpoint.frame_seconds >= 0.08  # as in Parakeet, so more audio fits
        on_gpu = self.checkpoint.device.type != "cpu"  # a CPU would gain no speed, and Granite's logits are large
        return super().default_batch_seconds() * (2 if has_few_frames and on_gpu else 1)

    def decode_batch(self, batch: Sequence[Piece], options: DecodeOptions) -> list[Decoded]:
        return [self._search(each, options) for each in frame_log_probs(self.model, [piece.wave for piece in batch])]

    def decode_long(self, recordings: dict[int, Recording], options: DecodeOptions, progress: Progress) -> Results:
        """The frames come in parts that end between words, so that each can be searched and then forgotten."""
        frame_seconds = self.checkpoint.frame_seconds
        for index, recording in recordings.items():
            texts, words, first_frame = [], [], 0
            try:
                for log_probs in _cut_between_words(self._windowed_log_probs(recording, options), self.tokenizer):
                    part = self._search(log_probs, options)
                    texts.append(part.text)
                    words += shifted(part.words, first_frame * frame_seconds)
                    first_frame += len(log_probs)
                    progress(len(log_probs) * frame_seconds)
            except UserError as error:
                yield index, Decoded("", error=str(error))
            else:
                yield index, Decoded(" ".join(join_texts(texts).split()), words)

    def _search(self, log_probs: Tensor, options: DecodeOptions) -> Decoded:
        """(T, V) -> the transcript."""
        blank, scorers = self.tokenizer.blank, scorers_for(self.checkpoint, options)
        labels = search(log_probs, blank, options.beam, scorers)
        banned = tokens_to_ban(self.tokenizer.decode(labels[0][0]), self.checkpoint, options)
        if banned is not None:
            log_probs = without_tokens(log_probs, banned, blank)
            labels = search(log_probs, blank, options.beam, scorers)
        result = Decoded.best_of([(self.tokenizer.decode(tokens), score) for tokens, score in labels[: options.nbest]])
        best_tokens, _ = labels[0]
        if options.words and best_tokens:
            result.words = self._timed_words(log_probs, best_tokens)
        return result

    def _timed_words(self, log_probs: Tensor, tokens: list[int]) -> list[Word]:
        """From each token's frames on the likeliest path that spells `tokens`: a forced alignment."""
        functional, blank = import_torchaudio().functional, self.tokenizer.blank
        path, scores = functional.forced_align(log_probs[None].contiguous(), torch.tensor([tokens]), blank=blank)
        spans = functional.merge_tokens(path[0], scores[0].exp(), blank=blank)
        pieces, step = token_bytes(self.tokenizer, log_probs.shape[1]), self.checkpoint.frame_seconds
        timed = [TimedToken(pieces[span.token], span.start * step, span.end * step, span.score) for span in spans]
        return words_of(timed)

    def _windowed_log_probs(self, recording: Recording, options: DecodeOptions) -> Iterator[Tensor]:
        """A long recording's frames, each exactly once and in order."""
        hop = self.model.hop
        size, margin = (seconds * SAMPLE_RATE // hop * hop for seconds in (WINDOW_SECONDS, MARGIN_SECONDS))
        windows = (
            _Window(0, wave, kept_frames=slice(start // hop, end // hop))
            for wave, start, end in overlapping_windows(recording.stream(), size, margin)
        )
        for batch in prefetch(self.batches(windows, options)):
            return_freed_memory()
            log_probs = frame_log_probs(self.model, [window.wave for window in batch])
            yield from (each[window.kept_frames] for each, window in zip(log_probs, batch, strict=True))


class SubwordCTCDecoder(SegmentDecoder, CTCDecoder):
    """Granite, and Parakeet's CTC models. Like a transducer, they may leave out a whole sentence of a window."""

    def one_pass_seconds(self, options: DecodeOptions) -> float:
        return self.window_seconds if options.guards else CTCDecoder.window_seconds


@dataclass(kw_only=True)
class _Window(Piece):
    kept_frames: slice  # the others are only context


def _cut_between_words(chunks: Iterator[Tensor], tokenizer: Any) -> Iterator[Tensor]:
    """The same frames, regrouped to end between words."""
    pending = next(chunks)
    opens_word = torch.tensor([piece.startswith(b" ") for piece in token_bytes(tokenizer, pending.shape[1])])
    for chunk in chunks:
        best = pending.argmax(dim=-1)
        is_blank = best[1:] == tokenizer.blank
        before_word = opens_word[best[1:]] & (best[1:] != best[:-1])
        places = (before_word if before_word.any() else is_blank).nonzero()
        cut = int(places[-1]) + 1 if len(places) else len(pending)
        yield pending[:cut]
        pending = torch.cat([pending[cut:], chunk])
    yield pending
