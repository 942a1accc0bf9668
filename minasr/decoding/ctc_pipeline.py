"""What a CTC model adds to ctc.py in use: language models, word times and long recordings.

seq2seq_pipeline.py has the same public functions, and the recogniser calls those of one of the two.
"""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from minasr.decoding import ctc, word_times
from minasr.decoding.recordings import Piece, Progress, Recording, in_batches
from minasr.decoding.segmentation import overlapping_windows
from minasr.decoding.shallow_fusion import scorers_for
from minasr.families.checkpoint import Checkpoint
from minasr.text.characters import CharacterTokenizer
from minasr.types import SAMPLE_RATE, DecodeOptions, Transcript, UserError
from minasr.utils import prefetch

WINDOW_SECONDS, MARGIN_SECONDS = 20, 2  # of a long recording; each margin is computed twice and used once


def check_options(checkpoint: Checkpoint, options: DecodeOptions) -> None:
    """Refuse what this model cannot do, before any work is done."""
    options.refuse("CTC", "prompt", "task")
    if options.long_form != "auto":
        raise UserError("--long-form does not apply to a CTC model, which joins windows by frame.")
    options.warn_unused("on a CTC model", "length_penalty")
    if not options.lm:
        options.warn_unused("without --lm", "lm_weight")
    if not options.hotwords:
        options.warn_unused("without --hotwords", "hotword_weight")
    scorers_for(checkpoint.tokenizer, options)


def one_pass_seconds(checkpoint: Checkpoint, options: DecodeOptions) -> float:
    """A longer recording goes to `decode_long`."""
    return 60.0


def default_batch_seconds(checkpoint: Checkpoint) -> float:
    return 60.0 if checkpoint.device.type == "cpu" else 240.0


def batches(checkpoint: Checkpoint, pieces: Iterator[Piece], options: DecodeOptions) -> Iterator[list[Piece]]:
    return in_batches(pieces, lambda seconds: seconds, options.batch_seconds or default_batch_seconds(checkpoint))


def decode_batch(
    checkpoint: Checkpoint, waves: list[np.ndarray], languages: list[str | None], options: DecodeOptions
) -> list[Transcript]:
    tokenizer, scorers = checkpoint.tokenizer, scorers_for(checkpoint.tokenizer, options)
    if not options.words:
        return ctc.decode(checkpoint.model, tokenizer, waves, options, scorers)
    transcripts = []
    for log_probs in ctc.frame_log_probs(checkpoint.model, waves):
        labels = ctc.search(log_probs, tokenizer.blank, options.beam, scorers)
        transcripts.append(ctc.to_transcript(tokenizer, labels, options.nbest))
        transcripts[-1].words = word_times.from_ctc(log_probs, labels[0][0], tokenizer, _frame_seconds(checkpoint))
    return transcripts


def decode_long(
    checkpoint: Checkpoint, recordings: dict[int, Recording], options: DecodeOptions, progress: Progress
) -> Iterator[tuple[int, Transcript]]:
    tokenizer, frame_seconds = checkpoint.tokenizer, _frame_seconds(checkpoint)
    scorers = scorers_for(tokenizer, options)
    for index, recording in recordings.items():
        tokens, words, first_frame = [], [], 0
        try:
            for log_probs in _cut_between_words(_long_log_probs(checkpoint, recording, options), tokenizer):
                best, _ = ctc.search(log_probs, tokenizer.blank, options.beam, scorers)[0]
                tokens += best
                if options.words:
                    words += word_times.from_ctc(log_probs, best, tokenizer, frame_seconds, first_frame)
                first_frame += len(log_probs)
                progress(len(log_probs) * frame_seconds)
        except UserError as error:
            yield index, Transcript("", error=str(error))
        else:
            yield index, Transcript(" ".join(tokenizer.decode(tokens).split()), words)


def _frame_seconds(checkpoint: Checkpoint) -> float:
    return checkpoint.model.config.hop / SAMPLE_RATE


def _long_log_probs(checkpoint: Checkpoint, recording: Recording, options: DecodeOptions) -> Iterator[Tensor]:
    """A long recording's frames, each exactly once and in order."""
    hop = checkpoint.model.config.hop
    size, margin = (seconds * SAMPLE_RATE // hop * hop for seconds in (WINDOW_SECONDS, MARGIN_SECONDS))
    kept_frames: list[slice] = []  # of each window; the rest is only context

    def windows() -> Iterator[Piece]:
        for window, start, end in overlapping_windows(recording.stream(), size, margin):
            kept_frames.append(slice(start // hop, end // hop))
            yield Piece(0, window)

    for batch in prefetch(batches(checkpoint, windows(), options)):
        for log_probs in ctc.frame_log_probs(checkpoint.model, [piece.wave for piece in batch]):
            yield log_probs[kept_frames.pop(0)]


def _cut_between_words(chunks: Iterator[Tensor], tokenizer: CharacterTokenizer) -> Iterator[Tensor]:
    """The same frames, regrouped to end between words, so that each part can be searched and forgotten."""
    pending = next(chunks)
    for chunk in chunks:
        best = pending.argmax(dim=-1)
        is_blank = best[1:] == tokenizer.blank
        after_word = is_blank if tokenizer.space is None else is_blank & (best[:-1] == tokenizer.space)
        places = (after_word if after_word.any() else is_blank).nonzero()
        cut = int(places[-1]) + 1 if len(places) else len(pending)
        yield pending[:cut]
        pending = torch.cat([pending[cut:], chunk])
    yield pending
