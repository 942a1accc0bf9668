"""Where a run has got to, which of its checkpoints is the best, and what it tells its caller."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

HOPELESS_WER = 0.9  # from here up, a WER says next to nothing, and the CER leads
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

    metric: str = "wer"  # the best checkpoint has the lowest "wer", "cer" or "loss", or the highest "agreement"
    history: list[dict[str, Any]] = field(default_factory=list)  # the lines of metrics.jsonl
    ranks: list[list[float]] = field(default_factory=list)  # each line's sort key, where lower is better
    lowest_errors: list[list[int]] = field(default_factory=list)  # each clip's [words, characters] at the lowest key
    best_step: int = 0  # that of the checkpoint in best/
    examples: list[list[str]] = field(default_factory=list)  # [reference, at step 0, at the best step]
    last_examples: list[list[str]] = field(default_factory=list)  # [reference, text] of the newest worst clips

    def add(self, line: dict[str, Any], errors: list[list[int]] | None = None) -> None:
        """Add a validation to the history, and decide whether its checkpoint becomes best/.

        The lowest sort key always does. A small validation set often cannot tell two checkpoints apart, and the one
        that has trained longer is then usually better on other speech. So given each clip's capped word and
        character `errors`, one that beats the starting model and is within noise of the lowest becomes best/ too.
        """
        key = self._sort_key(line, cer_may_lead=errors is not None)
        if not self.ranks or key < min(self.ranks):  # a tie never displaces the starting model
            line["chosen"], self.lowest_errors = True, errors or []
        else:
            line["chosen"] = key < self.ranks[0] and errors is not None and self._is_near_lowest(errors)
        self.history.append(line)
        self.ranks.append(key)
        self.best_step = line["step"] if line["chosen"] else self.best_step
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

    def _is_near_lowest(self, errors: list[list[int]]) -> bool:
        if len(errors) != len(self.lowest_errors):
            return False
        by_words = self.metric == "wer" and min(self.ranks)[0] < HOPELESS_WER
        gaps = (np.array(errors) - np.array(self.lowest_errors))[:, 0 if by_words else 1]
        standard_error = np.sqrt(len(gaps) * gaps.var())  # of their sum, since the same clips are on both sides
        return bool(gaps.sum() <= 1.96 * standard_error)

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
