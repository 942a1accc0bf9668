"""Speech recognition in plain PyTorch.

The names in `__all__` are the public API (docs/api.md). Submodules are there to be read, and may change.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from minasr.types import Batch, Output, Segment, TrainingError, UserError, Word

if TYPE_CHECKING:
    from minasr.config import TrainConfig
    from minasr.evaluation import evaluate
    from minasr.families.checkpoint import Checkpoint
    from minasr.families.table import load_checkpoint
    from minasr.recognizer import Recognizer, load
    from minasr.scoring.result import Evaluation, score
    from minasr.training.run import train
    from minasr.training.state import Report
    from minasr.transcript import Transcript

__version__ = "0.1.0"
__all__ = [
    "Batch",
    "Checkpoint",
    "Evaluation",
    "Output",
    "Recognizer",
    "Report",
    "Segment",
    "TrainConfig",
    "TrainingError",
    "Transcript",
    "UserError",
    "Word",
    "evaluate",
    "load",
    "load_checkpoint",
    "score",
    "train",
]

# Imported at first use, so that `--help` does not wait for torch.
_HOMES = {
    "Checkpoint": "families.checkpoint",
    "load_checkpoint": "families.table",
    "Evaluation": "scoring.result",
    "score": "scoring.result",
    "evaluate": "evaluation",
    "Recognizer": "recognizer",
    "load": "recognizer",
    "TrainConfig": "config",
    "train": "training.run",
    "Transcript": "transcript",
    "Report": "training.state",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'minasr' has no attribute {name!r}")
    return getattr(import_module(f"minasr.{_HOMES[name]}"), name)
