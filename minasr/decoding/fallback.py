"""Temperature fallback: sample a transcript again while it loops or is unlikely.

Radford et al., 2022, "Robust Speech Recognition via Large-Scale Weak Supervision", section 4.5.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor

from minasr.decoding import seq2seq
from minasr.decoding.prompts import detect_language
from minasr.decoding.token_search import Hypothesis, LogitFilter
from minasr.families.checkpoint import Checkpoint
from minasr.text.repetition import is_loop, outside_loops
from minasr.text.whisper_bpe import WhisperTokenizer
from minasr.types import DecodeOptions

TEMPERATURES = (0.2, 0.4, 0.6, 0.8, 1.0)
LOGPROB_THRESHOLD, NO_SPEECH_THRESHOLD = -1.0, 0.6  # Whisper's values, which say nothing of other models


def decode_with_fallback(
    checkpoint: Checkpoint,
    first_attempt: list[Hypothesis],
    memory: Tensor,
    frames: Tensor,
    prompt: list[int],
    filters: Sequence[LogitFilter],
    options: DecodeOptions,
) -> tuple[list[Hypothesis], list[str]]:
    """One clip's hypotheses and warnings, from its (1, T, D) encoder output."""
    model, tokenizer = checkpoint.model, checkpoint.tokenizer
    logprob_threshold = LOGPROB_THRESHOLD if isinstance(tokenizer, WhisperTokenizer) else -math.inf

    def unlikely(attempt: list[Hypothesis]) -> bool:
        return attempt[0].log_prob / (len(attempt[0].tokens) + 1) < logprob_threshold

    def loops(attempt: list[Hypothesis]) -> bool:
        return is_loop(tokenizer.decode(attempt[0].tokens))

    # Whisper's own guess that nobody speaks is often wrong for one short word, so voice activity detection outranks it.
    if unlikely(first_attempt) and not options.vad:
        _, (no_speech_prob,) = detect_language(checkpoint, memory, frames)
        if no_speech_prob > NO_SPEECH_THRESHOLD:
            return [replace(first_attempt[0].keeping([]), truncated=False)], []

    attempts = [first_attempt]
    for temperature in TEMPERATURES:
        if not loops(attempts[-1]) and not unlikely(attempts[-1]):
            return attempts[-1], []
        attempts += seq2seq.search(model, tokenizer, memory, frames, [prompt], filters, options, temperature)
    best = max(attempts, key=lambda attempt: (not loops(attempt), attempt[0].score))
    if not loops(best):
        return best, []
    return [best[0].keeping(outside_loops(best[0].tokens))], ["a repetition loop was cut short"]
