"""A run's initial checkpoint: the one that `--init` names, or one that the caller of `minasr.train` has made."""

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
from minasr.models.checkpoint import Checkpoint, Meta
from minasr.models.loading import adapted, load_trained, starting_checkpoint
from minasr.models.surgery import copy_sharing_weights
from minasr.utils import log, quiet

CPU = torch.device("cpu")


class InitialModel:
    """Loads the model that `--init` names. `corpus` is the training corpus, to which its vocabulary is fitted."""

    training_only: Sequence[str] = ()  # attributes of the model that its folder has no place for
    description: str | None = None  # for the model card, if `config.init` does not say what the run starts from

    def load(self, config: TrainConfig, corpus: Corpus, device: torch.device = CPU) -> Checkpoint:
        """The model to train, at step 0."""
        return starting_checkpoint(config, corpus, device)

    def resume(self, folder: Path, config: TrainConfig, corpus: Corpus) -> Checkpoint:
        """The model to train, with the weights that the run has saved."""
        return load_trained(folder, model=config.model)

    def load_copy(self, config: TrainConfig, corpus: Corpus, folder: Path | None = None) -> Checkpoint:
        """Another model, to score or to learn from: as it was at step 0, or as the run has saved it in `folder`."""
        with quiet():  # its warnings were given when the run began
            return self.resume(folder, config, corpus) if folder else self.load(config, corpus)

    @contextmanager
    def restoring_requires_grad(self) -> Iterator[None]:
        """A run takes place inside this. A model that it loads for itself has nothing to restore."""
        yield


class CallersModel(InitialModel):
    """The caller's weights are trained in place. Its modules and settings are copied, and so stay as they are."""

    def __init__(self, given: Checkpoint, config: TrainConfig) -> None:
        files = copy.deepcopy(given.files)
        self.checkpoint = replace(given, model=copy_sharing_weights(given.model), files=files, meta=replace(given.meta))
        files.set_config(given.model.config)
        self.training_only = _training_only_parts(self.checkpoint)
        self.initial_copy = copy.deepcopy(given.model) if config.test or config.retain else None

    def load(self, config: TrainConfig, corpus: Corpus, device: torch.device = CPU) -> Checkpoint:
        return adapted(self.checkpoint, corpus, config, device)

    def resume(self, folder: Path, config: TrainConfig, corpus: Corpus) -> Checkpoint:
        with quiet():
            return self._with_weights(self.load(config, corpus), folder)

    def load_copy(self, config: TrainConfig, corpus: Corpus, folder: Path | None = None) -> Checkpoint:
        checkpoint = replace(
            self.checkpoint, model=copy.deepcopy(self.initial_copy), meta=replace(self.checkpoint.meta)
        )
        with quiet():
            checkpoint.family.adapt(checkpoint, corpus, config)
        return self._with_weights(checkpoint, folder) if folder else checkpoint

    @contextmanager
    def restoring_requires_grad(self) -> Iterator[None]:
        """--freeze and --lora last only for the run."""
        was_trainable = {parameter: parameter.requires_grad for parameter in self.checkpoint.model.parameters()}
        try:
            yield
        finally:
            for parameter, requires_grad in was_trainable.items():
                parameter.requires_grad_(requires_grad)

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
