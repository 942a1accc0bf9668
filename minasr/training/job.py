"""All that a run has in hand: its settings, data, model, optimiser and folder."""

import math
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from minasr.config import TrainConfig
from minasr.data.batching import Loader, Sampler
from minasr.data.checks import Unusable
from minasr.distributed import World
from minasr.families.checkpoint import Checkpoint
from minasr.families.weights import WEIGHTS
from minasr.models.seq2seq import Seq2Seq
from minasr.models.whisper import Whisper
from minasr.training import lora
from minasr.training.corpora import Data
from minasr.training.interpolation import interpolated, trained_weights
from minasr.training.retain import Retention
from minasr.training.run_folder import TENSORS, RunFolder
from minasr.training.state import RunState
from minasr.types import UserError


@dataclass
class Job:
    config: TrainConfig  # with every default filled in
    given: dict[str, Any]  # the settings as the run's first command gave them
    world: World
    folder: RunFolder
    state: RunState
    total_steps: int
    resumed: bool

    data: Data
    sampler: Sampler
    loader: Loader
    valid_loader: Loader  # of `data.loss_clips`
    found_unusable: Unusable  # what the loaders have met since the last step
    retention: Retention | None

    checkpoint: Checkpoint
    model: nn.Module  # the checkpoint's model, or a faster copy that shares its parameters
    precision: str
    optimizer: torch.optim.Optimizer
    scaler: torch.amp.GradScaler
    start_weights: dict[str, Tensor]  # of the trained parameters; empty without --start-share

    def as_saved(self) -> AbstractContextManager:
        """Inside this, the model has the weights that are validated and saved."""
        return interpolated(self.checkpoint.model, self.start_weights, self.config.start_share or 0.0)

    def snapshot(self) -> Checkpoint:
        """The checkpoint as it would be saved now. It shares the weights."""
        model = lora.merged(self.checkpoint.model)
        meta = replace(self.checkpoint.meta, step=self.state.step, normalizer=self.config.normalizer)
        if self.state.step and isinstance(model, Seq2Seq):
            seconds = self.sampler.examples(0).costs if self.config.packing else self.data.train.seconds
            meta.trained_seconds = [float(np.median(seconds)), float(seconds.max())]
        if isinstance(model, Whisper):
            if self.state.step:
                meta.padding = meta.train_padding
                meta.timestamps = bool(meta.timestamps and self.config.packing)
            model.padded = bool(meta.padding)
        return replace(self.checkpoint, model=model, meta=meta)

    def save(self) -> None:
        split_seconds = self.sampler.split_seconds
        record = {
            "settings": asdict(self.config),
            "given": self.given,
            "corpus": self.data.fingerprint,
            "split_seconds": None if math.isinf(split_seconds) else split_seconds,
        }
        self.world.on_rank_zero(lambda: self.folder.save(self.state, record, self._write_tensors))

    def _write_tensors(self, folder: Path) -> None:
        with self.as_saved():
            snapshot = self.snapshot()
            snapshot.save(folder)
        saved = snapshot.family.export(snapshot)[WEIGHTS]
        # What Transformers has no place for: LoRA's matrices, and an auxiliary CTC head.
        extras = {name: weight.data for name, weight in self.checkpoint.model.named_parameters() if name not in saved}
        extras |= trained_weights(self.checkpoint.model) if self.start_weights else {}  # and the weights before mixing
        state = {"optimizer": self.optimizer.state_dict(), "scaler": self.scaler.state_dict(), "extras": extras}
        torch.save(state | {"start": self.start_weights}, folder / TENSORS)

    def restore_tensors(self) -> None:
        try:
            tensors = torch.load(self.folder.last / TENSORS, "cpu", weights_only=True)
            self.optimizer.load_state_dict(tensors["optimizer"])
        except Exception as error:  # a damaged file fails in many ways
            raise UserError(
                f"{self.folder.last / TENSORS} is missing or damaged ({type(error).__name__}). Restore it, or use "
                f"--init {self.folder.last} with a new --out."
            ) from None
        self.checkpoint.model.load_state_dict(tensors["extras"], strict=False)
        self.start_weights = tensors.get("start", {})
        if tensors["scaler"]:
            self.scaler.load_state_dict(tensors["scaler"])
