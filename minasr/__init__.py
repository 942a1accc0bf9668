"""Speech recognition in plain PyTorch.

The names in `__all__` are the public API (docs/api.md). Submodules are there to be read, and may change.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from minasr.core.types import Batch, Output, UserError
from minasr.families.registry import register
from minasr.records import Segment, TrainingError, Word

if TYPE_CHECKING:
    from minasr.config import TrainConfig
    from minasr.families.base import Family
    from minasr.families.checkpoint import Checkpoint
    from minasr.families.ctc.family import CTCFamily
    from minasr.families.loading import load_checkpoint
    from minasr.families.seq2seq.family import Seq2SeqFamily
    from minasr.run.state import Report
    from minasr.run.train import train
    from minasr.scoring.evaluation import evaluate
    from minasr.scoring.result import Evaluation, score
    from minasr.transcribe.recognizer import Recognizer, load
    from minasr.transcribe.transcript import Transcript

__version__ = "0.1.0"
__all__ = [
    "Batch", "CTCFamily", "Checkpoint", "Evaluation", "Family", "Output", "Recognizer", "Report", "Segment",
    "Seq2SeqFamily", "TrainConfig", "TrainingError", "Transcript", "UserError", "Word",
    "evaluate", "load", "load_checkpoint", "register", "score", "train",
]  # fmt: skip

# Imported at first use, so that `--help` does not wait for torch, and the core runs without the other packages.
_HOMES = {
    "TrainConfig": "config",
    "Family": "families.base",
    "Checkpoint": "families.checkpoint",
    "CTCFamily": "families.ctc.family",
    "load_checkpoint": "families.loading",
    "Seq2SeqFamily": "families.seq2seq.family",
    "Report": "run.state",
    "train": "run.train",
    "evaluate": "scoring.evaluation",
    "Evaluation": "scoring.result",
    "score": "scoring.result",
    "Recognizer": "transcribe.recognizer",
    "load": "transcribe.recognizer",
    "Transcript": "transcribe.transcript",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'minasr' has no attribute {name!r}")
    return getattr(import_module(f"minasr.{_HOMES[name]}"), name)
