"""The model as a run trains it: frozen, adapted and made faster, with its optimiser."""

import re
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from minasr import devices
from minasr.config import TrainConfig
from minasr.core.hf import saved_weights
from minasr.core.layers import LayerStack
from minasr.core.loop import make_optimizer, make_scaler
from minasr.core.types import Batch, Output, UserError
from minasr.families import lora
from minasr.families.checkpoint import Checkpoint
from minasr.fast.training import for_training
from minasr.run.folder import TENSORS
from minasr.run.interpolation import interpolated, trained_weights

Loss = Callable[[Any, Batch], Output]  # a model and a batch -> an Output whose `loss_sum` is to be minimised


class WithLoss(nn.Module):
    """A model whose forward pass is the caller's own loss."""

    def __init__(self, model: nn.Module, loss: Loss) -> None:
        super().__init__()
        self.model, self.loss = model, loss

    def forward(self, batch: Batch) -> Output:
        output = self.loss(self.model, batch)
        if not isinstance(output, Output):
            raise UserError("`loss` must return an Output, such as dataclasses.replace(model(batch), loss_sum=...).")
        return output


@dataclass
class Learner:
    checkpoint: Checkpoint
    model: nn.Module  # takes a batch to its loss. It shares the parameters of the checkpoint's model.
    precision: str
    optimizer: torch.optim.Optimizer
    scaler: torch.amp.GradScaler
    start_weights: dict[str, Tensor]  # of the trained parameters; empty without --start-share
    training_only: Sequence[str]  # attributes that the caller added to the model, for which its folder has no place

    def as_saved(self, config: TrainConfig) -> AbstractContextManager:
        """Inside this, the model has the weights that are validated and saved."""
        return interpolated(self.checkpoint.model, self.start_weights, config.start_share or 0.0)

    def save_state(self, folder: Path, snapshot: Checkpoint) -> None:
        """Write what resuming needs besides the snapshot's model folder."""
        model, saved = self.checkpoint.model, saved_weights(snapshot.model, self.training_only)
        # What Transformers has no place for, such as LoRA's matrices and an auxiliary CTC head.
        unsaved = dict(model.named_parameters()) | dict(model.named_buffers())
        extras = {name: weight.data for name, weight in unsaved.items() if name not in saved}
        extras |= trained_weights(model) if self.start_weights else {}  # and the weights before mixing
        state = {"optimizer": self.optimizer.state_dict(), "scaler": self.scaler.state_dict(), "extras": extras}
        torch.save(state | {"start": self.start_weights}, folder / TENSORS)

    def restore_state(self, folder: Path) -> None:
        try:
            tensors = torch.load(folder / TENSORS, "cpu", weights_only=True)
            self.optimizer.load_state_dict(tensors["optimizer"])
        except Exception as error:  # a damaged file fails in many ways
            raise UserError(
                f"{folder / TENSORS} is missing or damaged ({type(error).__name__}). Restore it, or use "
                f"--init {folder} with a new --out."
            ) from None
        self.checkpoint.model.load_state_dict(tensors["extras"], strict=False)
        self.start_weights = tensors.get("start", {})
        if tensors["scaler"]:
            self.scaler.load_state_dict(tensors["scaler"])


def make_learner(
    config: TrainConfig, checkpoint: Checkpoint, device: torch.device, loss: Loss | None, training_only: Sequence[str]
) -> Learner:
    torch.manual_seed(config.seed)
    _regularise(checkpoint.model, config)
    checkpoint.family.configure(checkpoint, config)
    _freeze(checkpoint, config, spared=training_only)
    if config.lora:
        lora.add_lora(checkpoint.model, config.lora, (*checkpoint.family.heads, *training_only))

    model, precision = checkpoint.model.to(device), devices.training_precision(config.precision, device)
    fast_model = for_training(model, device, precision, config.fast, config.compile, exact=config.precision != "auto")
    return Learner(
        checkpoint,
        (WithLoss(fast_model, loss) if loss else fast_model).train(),
        precision,
        make_optimizer(model, config.weight_decay or 0.0),
        make_scaler(device, precision),
        start_weights=trained_weights(model) if config.start_share else {},
        training_only=training_only,
    )


def _regularise(model: Any, config: TrainConfig) -> None:
    if hasattr(model.config, "apply_spec_augment"):
        model.config.apply_spec_augment = bool(config.augment)
    for module in model.modules():
        if isinstance(module, nn.Dropout) and config.dropout is not None:
            module.p = config.dropout
        if isinstance(module, LayerStack):
            module.layerdrop = module.layerdrop if config.layerdrop is None else config.layerdrop
            module.checkpointing = config.checkpointing


def _freeze(checkpoint: Checkpoint, config: TrainConfig, spared: Sequence[str]) -> None:
    if config.freeze in (None, "none"):
        return
    if not (pattern := checkpoint.family.freezable.get(config.freeze or "")):
        raise UserError(f"--freeze {config.freeze} does not apply to this model. Leave it out.")
    for name, parameter in checkpoint.model.named_parameters():
        if re.match(pattern, name) and name.partition(".")[0] not in spared:
            parameter.requires_grad_(False)
