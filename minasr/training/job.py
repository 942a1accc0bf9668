"""All that a run has in hand once it is set up."""

import copy
import math
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from minasr.config import TrainConfig
from minasr.distributed import World
from minasr.models import lora
from minasr.models.checkpoint import Checkpoint
from minasr.models.surgery import copy_on_cpu, copy_sharing_weights
from minasr.training.corpora import Data
from minasr.training.folder import TENSORS, RunFolder
from minasr.training.frozen_layers import FrozenLayers
from minasr.training.learner import Learner
from minasr.training.loaders import Feed
from minasr.training.origin import FromInit
from minasr.training.retain import Retention
from minasr.training.state import RunState
from minasr.training.writer import Writer


@dataclass
class Job:
    config: TrainConfig  # with every default filled in
    world: World
    folder: RunFolder
    identity: dict[str, Any]  # what a later command must match to resume: see resume.py
    origin: FromInit
    data: Data
    feed: Feed
    learner: Learner
    retention: Retention | None
    frozen: FrozenLayers | None
    writer: Writer
    state: RunState
    total_steps: int

    @property
    def checkpoint(self) -> Checkpoint:
        return self.learner.checkpoint

    def snapshot(self, model: nn.Module) -> Checkpoint:
        """The checkpoint as it would be saved now, given the model or a copy of it."""
        checkpoint = self.checkpoint
        meta = replace(checkpoint.meta, step=self.state.step, normalizer=self.config.normalizer)
        if self.state.step and self.data.label_style:
            meta.label_style = self.data.label_style
        # A GPU is spared the second copy of each weight that merging LoRA makes.
        model = lora.merged(model) if next(model.parameters()).is_cpu else copy_sharing_weights(model)
        snapshot = replace(checkpoint, model=model, meta=meta)
        if hasattr(config := snapshot.model.config, "apply_spec_augment"):  # --augment is the run's, not the model's
            config.apply_spec_augment = checkpoint.files.config(type(config)).apply_spec_augment
        seconds = self.feed.sampler.examples(0).costs if self.config.packing else self.data.train.seconds
        checkpoint.family.record_training(snapshot, self.config, seconds)
        return snapshot

    def save(self) -> None:
        """With several ranks, it returns once the first has a copy to write: see `Writer`."""
        self.writer.wait()
        split_seconds, state = self.feed.sampler.split_seconds, copy.deepcopy(self.state)
        record = {"settings": asdict(self.config), **self.identity}
        record["split_seconds"] = None if math.isinf(split_seconds) else split_seconds
        with self.learner.as_saved(self.config) as before_mixing:
            tensors = self.learner.state_to_save(before_mixing, copy=self.writer.in_background)
            if self.world.rank:
                return
            model = self.checkpoint.model
            needs_copy = self.writer.in_background or self.world.device.type != "cpu"
            snapshot = self.snapshot(copy_on_cpu(model) if needs_copy else model)

            def write_model(folder: Path) -> None:
                snapshot.save(folder, without=self.learner.training_only)
                torch.save(tensors, folder / TENSORS)

            self.writer.submit(lambda: self.folder.save(state, record, write_model))
