"""Temperature fallback: sample a transcript again while it loops or is unlikely.

Radford et al., 2022, "Robust Speech Recognition via Large-Scale Weak Supervision", section 4.5.
"""

from collections.abc import Callable
from typing import Any

from minasr.core.seq2seq_decoding import Hypothesis
from minasr.decoding.seq2seq import TracedHypothesis
from minasr.text.repetition import is_loop, is_runaway, outside_loops

TEMPERATURES = (0.2, 0.4, 0.6, 0.8, 1.0)
# A retry must have this share of the first attempt's text, or of the characters that so much speech usually has.
LEAST_COVERAGE, USUAL_SPEECH = 0.8, 10


def with_fallback(
    first_attempt: list[TracedHypothesis],
    sample: Callable[[float], list[TracedHypothesis]],
    tokenizer: Any,
    logprob_threshold: float,
    speech_seconds: float,
) -> tuple[list[TracedHypothesis], list[str]]:
    """One clip's hypotheses and warnings. `sample` decodes the clip again at a temperature."""

    def text_of(hypothesis: Hypothesis) -> str:
        return tokenizer.decode(hypothesis.tokens)

    def loops(hypothesis: Hypothesis) -> bool:
        text = text_of(hypothesis)
        return is_runaway(text, speech_seconds) or (hypothesis.truncated and is_loop(text))

    best, warnings, to_beat = first_attempt, [], mean_log_prob(first_attempt[0])
    if loops(best[0]):
        # Every repeat makes the next one likelier, so a loop's likelihood says nothing. The threshold stands for it.
        best, warnings = [best[0].keeping(outside_loops(best[0].tokens))], ["a repetition loop was cut short"]
        to_beat = logprob_threshold
    least_text = LEAST_COVERAGE * min(len(text_of(best[0])), USUAL_SPEECH * speech_seconds)
    for temperature in TEMPERATURES:
        if not warnings and to_beat >= logprob_threshold:
            break
        retry = sample(temperature)
        if not loops(retry[0]) and mean_log_prob(retry[0]) > to_beat and len(text_of(retry[0])) >= least_text:
            best, warnings, to_beat = retry, [], mean_log_prob(retry[0])
    return best, warnings


def mean_log_prob(hypothesis: Hypothesis) -> float:
    return hypothesis.log_prob / (len(hypothesis.tokens) + 1)
