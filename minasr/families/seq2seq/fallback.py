"""Temperature fallback: sample a transcript again while it loops or is unlikely.

Radford et al., 2022, "Robust Speech Recognition via Large-Scale Weak Supervision", section 4.5.
"""

from collections.abc import Callable
from typing import Any

from minasr.core.seq2seq_decoding import Hypothesis
from minasr.corpus.repetition import is_loop, outside_loops
from minasr.families.seq2seq.search import TracedHypothesis

TEMPERATURES = (0.2, 0.4, 0.6, 0.8, 1.0)


def with_fallback(
    first_attempt: list[TracedHypothesis],
    sample: Callable[[float], list[TracedHypothesis]],
    tokenizer: Any,
    logprob_threshold: float,
) -> tuple[list[TracedHypothesis], list[str]]:
    """One clip's hypotheses and warnings. `sample` decodes the clip again at a temperature."""

    def loops(attempt: list[TracedHypothesis]) -> bool:
        return is_loop(tokenizer.decode(attempt[0].tokens))

    attempts = [first_attempt]
    for temperature in TEMPERATURES:
        if not loops(attempts[-1]) and mean_log_prob(attempts[-1][0]) >= logprob_threshold:
            return attempts[-1], []
        attempts.append(sample(temperature))
    best = max(attempts, key=lambda attempt: (not loops(attempt), attempt[0].score))
    if not loops(best):
        return best, []
    return [best[0].keeping(outside_loops(best[0].tokens))], ["a repetition loop was cut short"]


def mean_log_prob(hypothesis: Hypothesis) -> float:
    return hypothesis.log_prob / (len(hypothesis.tokens) + 1)
