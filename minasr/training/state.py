"""Where a run has got to, which of its checkpoints is the best, and what it tells its caller."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

HOPELESS_WER = 0.9  # from here up, a WER says next to nothing, and the CER leads
FEWEST_CLIPS = 6  # if fewer differ, even a clean sweep happens by chance more than one time in twenty
ENOUGH_CLIPS = 100  # to trust the lowest error rate, even if it is lowest by little
WORST = 1e30  # stands for a missing metric. JSON has no infinity.


@dataclass
class RunState:
    """With the weights and the optimiser, this is all that resuming needs: randomness is seeded by the step."""

    step: int = 0
    epoch: int = 0
    # How much of this epoch is done, as [batch seconds, micro-batches]. A new batch size adds an entry.
    position: list[list[float]] = field(default_factory=list)
    loss_sum: float = 0.0  # of the steps since the last validation
    loss_count: float = 0.0
    skipped_steps: list[int] = field(default_factory=list)
    steps_file_size: int = 0
    split_by_row: bool = False  # how its validation clips were held out: see `read_corpora`

    metric: str = "wer"  # the best checkpoint has the lowest "wer", "cer" or "loss", or the highest "agreement"
    history: list[dict[str, Any]] = field(default_factory=list)  # the lines of metrics.jsonl
    ranks: list[list[float]] = field(default_factory=list)  # each line's sort key, where lower is better
    best_step: int = 0  # that of the checkpoint in best/
    best_loops: list[int] = field(default_factory=list)  # the validation clips that it loops on
    # Each validation clip's capped [word errors, character errors]: at step 0, at the lowest key, and in best/.
    start_errors: list[list[int]] = field(default_factory=list)
    lowest_errors: list[list[int]] = field(default_factory=list)
    best_errors: list[list[int]] = field(default_factory=list)
    examples: list[list[str]] = field(default_factory=list)  # [reference, at step 0, at the best step]
    last_examples: list[list[str]] = field(default_factory=list)  # [reference, text] of the newest worst clips

    def add(
        self, line: dict[str, Any], errors: Sequence[list[int]] = (), loops: Sequence[int] = (), outright: bool = False
    ) -> None:
        """Add a validation to the history, and decide whether its checkpoint becomes best/.

        With `outright`, or with no `errors` to compare clip by clip, the lowest sort key does.
        """
        compares = bool(errors) and not outright
        key = self._sort_key(line, cer_may_lead=compares)
        is_lowest = not self.ranks or key < min(self.ranks)  # a tie never displaces the starting model
        by_characters = self.metric == "cer" or (self.metric == "wer" and min([key, *self.ranks])[0] >= HOPELESS_WER)

        if not compares or len(errors) != len(self.best_errors):
            line["chosen"] = is_lowest
        elif set(loops) - set(self.best_loops):  # the key caps a loop's errors, and a user gets them all
            line["chosen"] = is_lowest and _compare(errors, self.best_errors, by_characters) < 0
        elif len(errors) >= ENOUGH_CLIPS:
            line["chosen"] = is_lowest
        else:
            # A small validation set often cannot tell two checkpoints apart, and the one that has trained longer is
            # then usually better on other speech.
            is_near_lowest = key < self.ranks[0] and _compare(errors, self.lowest_errors, by_characters) <= 0
            line["chosen"] = is_lowest or is_near_lowest
        if errors and len(errors) == len(self.start_errors):
            is_lower = self.metric == "agreement" or (line[self.metric] or 0) <= self.history[0][self.metric]
            line["clear_gain"] = is_lower and _compare(errors, self.start_errors, by_characters, FEWEST_CLIPS) < 0

        if not self.history:
            self.start_errors = list(errors)
        if is_lowest:
            self.lowest_errors = list(errors)
        if line["chosen"]:
            self.best_step, self.best_errors, self.best_loops = line["step"], list(errors), list(loops)
        self.history.append(line)
        self.ranks.append(key)
        self.loss_sum = self.loss_count = 0.0

    def _sort_key(self, line: dict[str, Any], cer_may_lead: bool) -> list[float]:
        """Error rates are capped, so that one looping clip cannot swamp them. The loss breaks a tie."""
        if line.get(self.metric) is None or line.get("fault"):
            return [WORST]
        if self.metric in ("agreement", "loss"):
            return [-line["agreement"] if self.metric == "agreement" else line["loss"]]
        rates = [line[f"capped_{self.metric}"], line[self.metric]]
        if self.metric == "wer" and cer_may_lead:
            rates = [min(line["capped_wer"], HOPELESS_WER), line["capped_cer"], line["wer"]]
        if not line["step"]:
            return rates  # with no loss, step 0 wins a tie, since a shorter list sorts first
        return [*rates, WORST if line["loss"] is None else line["loss"]]

    @property
    def best(self) -> dict[str, Any]:
        """The line of the checkpoint in best/."""
        return next(line for line in self.history if line["step"] == self.best_step)

    @property
    def validated(self) -> bool:
        return bool(self.history) and self.history[-1]["step"] == self.step

    def out_of_patience(self, patience: int | None) -> bool:
        if not (patience and self.ranks):
            return False
        return len(self.ranks) - 1 - self.ranks.index(min(self.ranks)) >= patience


def _compare(errors: Sequence[list[int]], others: list[list[int]], by_characters: bool, fewest: int = 1) -> int:
    """A paired test: -1 if the clips have fewer errors than in `others`, 1 if more, and 0 if that may be noise."""
    if len(errors) != len(others):
        return 1
    gaps = (np.array(errors) - np.array(others))[:, int(by_characters)]
    standard_error = np.sqrt(len(gaps) * gaps.var())  # of their sum, since the same clips are on both sides
    is_clear = abs(gaps.sum()) > 1.96 * standard_error and np.count_nonzero(gaps) >= fewest
    return int(np.sign(gaps.sum())) if is_clear else 0


@dataclass(frozen=True)
class Report:
    """What `minasr.train` yields. docs/api.md lists the metrics of each kind."""

    kind: str  # "start", "step", "validation" or "end"
    step: int
    total_steps: int
    out: str
    metrics: dict[str, Any]

    @property
    def wer(self) -> float | None:
        return self.metrics.get("wer")

    @property
    def cer(self) -> float | None:
        return self.metrics.get("cer")

    @property
    def loss(self) -> float | None:
        return self.metrics.get("loss")

    @property
    def finished(self) -> bool:
        """Whether this is the start of a resumed run that has no step left to take."""
        return self.kind == "start" and self.step > 0 and not self.metrics["expected_seconds"]
