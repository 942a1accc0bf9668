"""Send a run's reports to an experiment tracker: python examples/log_to_tracker.py CONFIG.toml

The file holds `TrainConfig`'s settings. The tracker here is TensorBoard; `wandb.log(figures, step=report.step)` or
`mlflow.log_metrics(figures, step=report.step)` goes in the same place.
"""

import sys
import tomllib
from pathlib import Path

from torch.utils.tensorboard import SummaryWriter

import minasr


def main(path: str) -> None:
    config = minasr.TrainConfig(**tomllib.loads(Path(path).read_text(encoding="utf-8")))
    with SummaryWriter("tracker") as tracker:
        for report in minasr.train(config):
            if report.kind in ("step", "validation"):
                numbers = {name: value for name, value in report.metrics.items() if isinstance(value, float)}
                figures = {f"{report.kind}/{name}": value for name, value in numbers.items()}
                for name, value in figures.items():
                    tracker.add_scalar(name, value, report.step)
    print(f"The best model, from step {report.metrics['best']['step']}, is in {report.out}/best.")


if __name__ == "__main__":
    main(*sys.argv[1:])
