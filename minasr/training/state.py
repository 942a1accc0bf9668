"""Where a run has got to, and what it tells its caller."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

HOPELESS_WER = 0.9  # from here up, a WER says next to nothing, and the CER leads


@dataclass
class RunState:
    """With the weights and the optimiser, this is all that resuming needs: randomness is seeded by the step."""

    step: int = 0
    epoch: int = 0
    # How much of this epoch is done, as [batch seconds, micro-batches]. A new batch size adds an entry.
    position: list[list[float]] = field(default_factory=list)
    metric: str = (
        "wer"  # what makes a checkpoint the best: the lowest "wer", "cer" or "loss", or the highest "agreement"
    )
    history: list[dict[str, Any]] = field(default_factory=list)  # the lines of metrics.jsonl
    examples: list[list[str]] = field(default_factory=list)  # [reference, at step 0, at the best step]
    loss_sum: float = 0.0  # of the steps since the last validation
    loss_count: float = 0.0
    skipped_steps: list[int] = field(default_factory=list)
    steps_file_size: int = 0
    last_examples: list[list[str]] = field(default_factory=list)  # [reference, text] of the newest worst clips
    # A run that was stored without these goes on without them.
    shares_layerdrop: bool = False  # whether all of a step's batches skip the same layers
    doubts_small_gaps: bool = False  # whether best/ is chosen as `choose` says, and not by `metric` alone
    lowest_errors: list[list[int]] = field(default_factory=list)  # each clip's [words, characters] at `lowest`

    @property
    def ranked_by(self) -> str:
        """The capped error rate, which one looping clip cannot swamp. A history begun without it stays without."""
        capped = f"capped_{self.metric}"
        return capped if capped in self.history[0] else self.metric

    def rank_of(self, line: dict[str, Any]) -> tuple[float, ...]:
        """Lower is better. The plain figure breaks a tie; and between trained checkpoints, so does the loss."""
        if line.get(self.metric) is None or line.get("fault"):
            return math.inf, math.inf
        if self.metric == "agreement":
            return (-line["agreement"],)
        if self.doubts_small_gaps and self.metric == "wer":
            rates = min(line["capped_wer"], HOPELESS_WER), line["capped_cer"], line["wer"]
            return (*rates, math.inf if line["loss"] is None else line["loss"]) if line["step"] else rates
        if self.ranked_by == self.metric or not line["step"]:
            return line[self.ranked_by], line[self.metric]
        return line[self.ranked_by], line[self.metric], math.inf if line["loss"] is None else line["loss"]

    @property
    def lowest(self) -> dict[str, Any]:
        """The earliest of the lowest, so that a tie never displaces the starting model."""
        return min(self.history, key=self.rank_of)

    @property
    def best(self) -> dict[str, Any]:
        """The line of the checkpoint in best/."""
        return next((line for line in reversed(self.history) if line.get("chosen")), self.lowest)

    def choose(self, errors: list[list[int]]) -> None:
        """Decide whether the newest checkpoint becomes best/, given each clip's capped word and character errors.

        A small validation set often cannot tell two checkpoints apart, and then the one that has trained longer is
        usually the better on other speech. It must still beat the starting model.
        """
        line, lowest = self.history[-1], self.lowest
        if line is lowest:
            line["chosen"], self.lowest_errors = True, errors
        elif self.rank_of(line) < self.rank_of(self.history[0]) and len(errors) == len(self.lowest_errors):
            by_words = self.metric == "wer" and lowest["capped_wer"] < HOPELESS_WER
            gaps = (np.array(errors) - np.array(self.lowest_errors))[:, 0 if by_words else 1]
            standard_error = np.sqrt(len(gaps) * gaps.var())  # of their sum, since the same clips are on both sides
            line["chosen"] = bool(gaps.sum() <= 1.96 * standard_error)
        else:
            line["chosen"] = False

    @property
    def validated(self) -> bool:
        return bool(self.history) and self.history[-1]["step"] == self.step

    def out_of_patience(self, patience: int | None) -> bool:
        return bool(patience and self.history) and self.history[::-1].index(self.lowest) >= (patience or 0)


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
