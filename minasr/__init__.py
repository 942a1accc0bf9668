"""Speech recognition in plain PyTorch.

The names in `__all__` are the public API (docs/api.md). Submodules are there to be read, and may change.
"""

from collections.abc import Generator
from importlib import import_module
from typing import TYPE_CHECKING, Any

from minasr.core.types import Batch, Output, UserError
from minasr.models.registry import register
from minasr.records import Segment, TrainingError, Word

if TYPE_CHECKING:
    from minasr.auditing.audit import Audit, audit
    from minasr.config import TrainConfig
    from minasr.decoding.recognizer import Recognizer, Transcript, load
    from minasr.exporting.export import export
    from minasr.models.checkpoint import Checkpoint
    from minasr.models.ctc import CTCFamily
    from minasr.models.family import Family, Seq2SeqFamily
    from minasr.models.loading import load_checkpoint
    from minasr.scoring.error_rates import Evaluation, score
    from minasr.scoring.evaluation import evaluate
    from minasr.training.state import Report
    from minasr.training.weights import Loss

__version__ = "0.1.0"
__all__ = [
    "Audit", "Batch", "CTCFamily", "Checkpoint", "Evaluation", "Family", "Output", "Recognizer", "Report",
    "Segment", "Seq2SeqFamily", "TrainConfig", "TrainingError", "Transcript", "UserError", "Word",
    "audit", "evaluate", "export", "load", "load_checkpoint", "register", "score", "train",
]  # fmt: skip

# Imported at first use, so that `--help` does not wait for torch, and the core runs without the other packages.
_HOMES = {
    "Audit": "auditing.audit",
    "audit": "auditing.audit",
    "export": "exporting.export",
    "TrainConfig": "config",
    "Family": "models.family",
    "Checkpoint": "models.checkpoint",
    "CTCFamily": "models.ctc",
    "load_checkpoint": "models.loading",
    "Seq2SeqFamily": "models.family",
    "Report": "training.state",
    "evaluate": "scoring.evaluation",
    "Evaluation": "scoring.error_rates",
    "score": "scoring.error_rates",
    "Recognizer": "decoding.recognizer",
    "load": "decoding.recognizer",
    "Transcript": "decoding.recognizer",
}


def train(
    config: "TrainConfig",
    *,
    train: Any = None,
    valid: Any = None,
    checkpoint: "Checkpoint | None" = None,
    loss: "Loss | None" = None,
) -> Generator["Report", None, None]:
    """Train, yielding a report at the start, after each step and validation, and at the end.

    Nothing happens until it is iterated. If the run folder holds this run already, it is resumed. `train` and `valid`
    are rows in memory, in place of the config's corpora. `checkpoint` takes the place of `init`, and `loss(model,
    batch)` that of the model's own loss.
    """
    from minasr.pseudo_label.rounds import train_with_teacher
    from minasr.training.request import make_request
    from minasr.training.train import train as train_on_labels

    run = train_with_teacher if config.unlabelled else train_on_labels
    yield from run(make_request(config, train, valid, checkpoint, loss))


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'minasr' has no attribute {name!r}")
    return getattr(import_module(f"minasr.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
