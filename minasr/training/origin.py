"""Where a run's model comes from: `--init`, or a checkpoint that the caller of `minasr.train` has made."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import torch
from torch import nn

from minasr.config import TrainConfig
from minasr.core.hf import saved_weights
from minasr.core.hf_files import META, ModelFiles
from minasr.core.hf_weights import read_weights
from minasr.core.types import UserError
from minasr.data.corpus import Corpus
from minasr.distributed import World
from minasr.models.checkpoint import Checkpoint, Meta
from minasr.models.loading import adapted, load_trained, starting_checkpoint
from minasr.models.surgery import copy_sharing_weights
from minasr.utils import log, quiet


class FromInit:
    training_only: Sequence[str] = ()

    def start(self, config: TrainConfig, corpus: Corpus, world: World) -> Checkpoint:
        return starting_checkpoint(config, corpus, world)

    def start_again(self, config: TrainConfig, corpus: Corpus) -> Checkpoint:
        """The starting model once more, to compare with or to learn from."""
        with quiet():  # what it has to say was said when the run began
            return starting_checkpoint(config, corpus)

    def resume(self, folder: Path, config: TrainConfig, corpus: Corpus) -> Checkpoint:
        return load_trained(folder, model=config.model)

    def best(self, folder: Path, config: TrainConfig, corpus: Corpus) -> Checkpoint:
        with quiet():  # the summary says so if this is the starting model
            return load_trained(folder, model=config.model)


@contextmanager
def origin_of(checkpoint: Checkpoint | None, config: TrainConfig) -> Iterator[FromInit]:
    trainable = {each: each.requires_grad for each in checkpoint.model.parameters()} if checkpoint else {}
    try:
        yield FromCaller(checkpoint, config) if checkpoint else FromInit()
    finally:
        for parameter, was_trainable in trainable.items():  # --freeze and --lora last only for the run
            parameter.requires_grad_(was_trainable)


class FromCaller(FromInit):
    """The caller's weights are trained in place. Its modules and settings are copied, and so stay as they are."""

    def __init__(self, given: Checkpoint, config: TrainConfig) -> None:
        files = copy.deepcopy(given.files)
        self.checkpoint = replace(given, model=copy_sharing_weights(given.model), files=files, meta=replace(given.meta))
        files.set_config(given.model.config)
        self.training_only = _training_only_parts(self.checkpoint)
        self.untouched = copy.deepcopy(given.model) if config.test or config.retain else None

    def start(self, config: TrainConfig, corpus: Corpus, world: World) -> Checkpoint:
        return adapted(self.checkpoint, corpus, config, world)

    def start_again(self, config: TrainConfig, corpus: Corpus) -> Checkpoint:
        checkpoint = replace(self.checkpoint, model=copy.deepcopy(self.untouched), meta=replace(self.checkpoint.meta))
        with quiet():
            checkpoint.family.adapt(checkpoint, corpus, config)
        return checkpoint

    def resume(self, folder: Path, config: TrainConfig, corpus: Corpus) -> Checkpoint:
        with quiet():
            return self._with_weights(self.start(config, corpus, World()), folder)

    def best(self, folder: Path, config: TrainConfig, corpus: Corpus) -> Checkpoint:
        checkpoint = self._with_weights(self.start_again(config, corpus), folder)
        checkpoint.family.record_training(checkpoint, config, corpus.seconds)
        return checkpoint

    def _with_weights(self, checkpoint: Checkpoint, folder: Path) -> Checkpoint:
        stored, own = read_weights(folder), saved_weights(checkpoint.model, self.training_only)
        if {name: each.shape for name, each in stored.items()} != {name: each.shape for name, each in own.items()}:
            raise UserError(f"The model in {folder} is not like this `checkpoint`. Choose another `out`.")
        checkpoint.model.load_state_dict(stored, strict=False)
        return replace(checkpoint, meta=ModelFiles.read(folder, str(folder)).record(Meta, META))


def _training_only_parts(checkpoint: Checkpoint) -> list[str]:
    """The attributes that the caller has added to the family's model, such as a head for an auxiliary loss."""
    with torch.device("meta"):  # which takes no memory
        plain = checkpoint.family.build(copy.deepcopy(checkpoint.files), None).model

    def parts(model: nn.Module) -> set[str]:
        return {name.partition(".")[0] for name in model.state_dict()}

    added = parts(checkpoint.model) - parts(plain)
    kinds = {name: type(each) for name, each in checkpoint.model.named_modules() if name.partition(".")[0] not in added}
    if kinds == {name: type(each) for name, each in plain.named_modules()}:
        return sorted(added)
    log.warning(
        "This model is not the one that its config describes. It is trained, validated and saved, but minasr.load "
        "can only build it again if you register a family for it: see examples/own_encoder.py."
    )
    return []
