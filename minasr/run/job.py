"""All that a run has in hand once it is set up."""

import math
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from minasr.config import TrainConfig
from minasr.distributed import World
from minasr.families import lora
from minasr.families.checkpoint import Checkpoint
from minasr.run.corpora import Data
from minasr.run.folder import RunFolder
from minasr.run.learner import Learner
from minasr.run.loaders import Feed
from minasr.run.origin import FromInit
from minasr.run.retain import Retention
from minasr.run.state import RunState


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
    state: RunState
    total_steps: int

    @property
    def checkpoint(self) -> Checkpoint:
        return self.learner.checkpoint

    def snapshot(self) -> Checkpoint:
        """The checkpoint as it would be saved now. It shares the weights."""
        checkpoint = self.checkpoint
        meta = replace(checkpoint.meta, step=self.state.step, normalizer=self.config.normalizer)
        snapshot = replace(checkpoint, model=lora.merged(checkpoint.model), meta=meta)
        if hasattr(config := snapshot.model.config, "apply_spec_augment"):  # --augment is the run's, not the model's
            config.apply_spec_augment = checkpoint.files.config(type(config)).apply_spec_augment
        seconds = self.feed.sampler.examples(0).costs if self.config.packing else self.data.train.seconds
        checkpoint.family.record_training(snapshot, self.config, seconds)
        return snapshot

    def save(self) -> None:
        def write_model(folder: Path) -> None:
            with self.learner.as_saved(self.config):
                snapshot = self.snapshot()
                snapshot.save(folder, without=self.learner.training_only)
            self.learner.save_state(folder, snapshot)

        split_seconds = self.feed.sampler.split_seconds
        record = {"settings": asdict(self.config), **self.identity}
        record["split_seconds"] = None if math.isinf(split_seconds) else split_seconds
        self.world.on_rank_zero(lambda: self.folder.save(self.state, record, write_model))
