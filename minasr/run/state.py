"""Where a run has got to, and what it tells its caller."""

import math
from dataclasses import dataclass, field
from typing import Any


@dataclass
class RunState:
    """With the weights and the optimiser, this is all that resuming needs: randomness is seeded by the step."""

    step: int = 0
    epoch: int = 0
    # How much of this epoch is done, as [batch seconds, micro-batches]. A new batch size adds an entry.
    position: list[list[float]] = field(default_factory=list)
    metric: str = "wer"  # what makes a checkpoint the best: the lowest "wer", "cer" or "loss"
    history: list[dict[str, Any]] = field(default_factory=list)  # the lines of metrics.jsonl
    examples: list[list[str]] = field(default_factory=list)  # [reference, at step 0, at the best step]
    loss_sum: float = 0.0  # of the steps since the last validation
    loss_count: float = 0.0
    skipped_steps: list[int] = field(default_factory=list)
    steps_file_size: int = 0
    last_examples: list[list[str]] = field(default_factory=list)  # [reference, text] of the newest worst clips

    @property
    def ranked_by(self) -> str:
        """The capped error rate, which one looping clip cannot swamp. A history begun without it stays without."""
        capped = f"capped_{self.metric}"
        return capped if capped in self.history[0] else self.metric

    def rank_of(self, line: dict[str, Any]) -> tuple[float, ...]:
        """Lower is better. The plain figure breaks a tie; and between trained checkpoints, so does the loss."""
        if line.get(self.metric) is None or line.get("fault"):
            return math.inf, math.inf
        if self.ranked_by == self.metric or not line["step"]:
            return line[self.ranked_by], line[self.metric]
        return line[self.ranked_by], line[self.metric], math.inf if line["loss"] is None else line["loss"]

    @property
    def best(self) -> dict[str, Any]:
        """The earliest of the lowest, so that a tie never displaces the starting model."""
        return min(self.history, key=self.rank_of)

    @property
    def validated(self) -> bool:
        return bool(self.history) and self.history[-1]["step"] == self.step

    def out_of_patience(self, patience: int | None) -> bool:
        return bool(patience and self.history) and self.history[::-1].index(self.best) >= (patience or 0)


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
