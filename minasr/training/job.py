"""What the loop works on: the model, its data, its optimiser and its run folder."""

import copy
import math
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from minasr.distributed import World
from minasr.hf.bundle import Bundle
from minasr.recognizer import Recognizer
from minasr.speed import lora
from minasr.training.config import TrainConfig
from minasr.training.data import Data
from minasr.training.feed import Feed
from minasr.training.run_folder import TENSORS, RunFolder
from minasr.training.state import RunState


@dataclass
class Job:
    config: TrainConfig  # with every default filled in
    world: World
    folder: RunFolder
    data: Data
    feed: Feed
    bundle: Bundle
    model: nn.Module  # the bundle's model, or a faster twin that shares its parameters
    precision: str
    optimizer: torch.optim.Optimizer
    scaler: torch.amp.GradScaler
    gradient: Tensor  # one flat buffer; each trained parameter's .grad is a view of it
    state: RunState
    total_steps: int
    given: dict[str, Any]  # the settings as the run's first command gave them
    resumed: bool

    def snapshot(self) -> Bundle:
        """The model as it would be saved now. It shares the weights."""
        bundle = copy.copy(self.bundle)
        bundle.model = lora.merged(self.bundle.model)
        bundle.notes = bundle.notes | {"normalizer": self.config.normalizer, "step": self.state.step}
        if self.state.step:
            bundle.notes |= bundle.training_notes(self.data.train.seconds)
        return bundle

    def recognizer(self) -> Recognizer:
        """Exactly what `minasr.load` would make of the saved model, so the two give the same WER."""
        return Recognizer(self.snapshot(), self.world.device, fast=self.config.fast)

    def save(self) -> None:
        def write_model(folder: Path) -> None:
            snapshot = self.snapshot()
            snapshot.save(folder)
            saved = snapshot.weights()
            ours = (name for name, _ in self.bundle.model.named_parameters() if name not in saved)
            extras = {name: self.bundle.model.get_parameter(name).data for name in ours}  # LoRA, the CTC head
            state = {"optimizer": self.optimizer.state_dict(), "scaler": self.scaler.state_dict()}
            torch.save({**state, "extras": extras}, folder / TENSORS)

        split = None if math.isinf(self.feed.split_seconds) else self.feed.split_seconds
        record = {"settings": asdict(self.config), "given": self.given, "corpus": self.data.fingerprint}
        self.world.on_first(lambda: self.folder.save(self.state, {**record, "split_seconds": split}, write_model))
