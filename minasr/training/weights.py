"""A run's weights: which are trained, the model that trains them, their interpolation, and what resuming needs."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from minasr.core.hf import saved_weights
from minasr.core.layers import LayerStack
from minasr.core.types import Batch, Output, UserError
from minasr.distributed import World
from minasr.fast.training import for_training
from minasr.models import lora
from minasr.models.checkpoint import Checkpoint
from minasr.models.frozen import freeze_below, mask_frozen_output, split
from minasr.training.activation_cache import CachedLayers
from minasr.training.parallel import full_tensor_to_save, shard_like

Loss = Callable[[Any, Batch], Output]  # a model and a batch -> an Output whose `loss_sum` is to be minimised


@dataclass(frozen=True)
class Tuning:
    """What is trained, and how it is regularised."""

    freeze: str
    train_layers: int | None  # None is all of them
    lora: int | None  # None or 0 trains the weights themselves
    start_share: float
    augment: bool
    mask_frozen: bool
    dropout: float | None  # for these two, None keeps the model's own
    layerdrop: float | None
    checkpointing: bool


@dataclass(frozen=True)
class Hardware:
    precision: str
    exact: bool  # whether the user named that precision, so that no layer may run in a lower one
    fast: bool
    compile: bool
    shard: bool  # never with one process
    split_seconds: float | None  # None is as much as fits


def make_trainable(
    checkpoint: Checkpoint, tuning: Tuning, training_only: Sequence[str], device: torch.device
) -> dict[str, nn.Parameter]:
    """Regularise, freeze and add LoRA, in place. Returns the parameters that are left to train."""
    model, family = checkpoint.model, checkpoint.family
    if hasattr(model.config, "apply_spec_augment"):
        model.config.apply_spec_augment = tuning.augment
    for module in model.modules():
        if isinstance(module, nn.Dropout) and tuning.dropout is not None:
            module.p = tuning.dropout
        if isinstance(module, LayerStack):
            module.layerdrop = module.layerdrop if tuning.layerdrop is None else tuning.layerdrop
            module.checkpointing = tuning.checkpointing

    if tuning.train_layers is not None:
        freeze_below(checkpoint, tuning.train_layers)
    if tuning.freeze != "none":
        if not (pattern := family.freezable.get(tuning.freeze)):
            raise UserError(f"--freeze {tuning.freeze} does not apply to this model. Leave it out.")
        for name, parameter in model.named_parameters():
            if re.match(pattern, name) and name.partition(".")[0] not in training_only:
                parameter.requires_grad_(False)
    if tuning.lora:
        lora.add_lora(model, tuning.lora, (*family.heads, *training_only))

    trained = {name: each for name, each in model.to(device).named_parameters() if each.requires_grad}
    if not trained:
        raise UserError("--freeze and --train-layers leave nothing to train. Leave one of them out.")
    return trained


def training_model(
    checkpoint: Checkpoint, tuning: Tuning, hardware: Hardware, frozen: CachedLayers | None
) -> nn.Module:
    """A copy that shares the checkpoint's parameters, with its frozen layers split off and the fast path's modules."""
    model = checkpoint.model
    if frozen:
        model = frozen.attach(checkpoint).model
    elif tuning.train_layers is not None:
        model, _ = split(checkpoint, tuning.train_layers)
    if tuning.mask_frozen:
        mask_frozen_output(model, checkpoint.frame_seconds)
    fast = hardware.fast and not hardware.shard
    return for_training(model, checkpoint.device, hardware.precision, fast, hardware.compile, hardware.exact).train()


class _WithLoss(nn.Module):
    def __init__(self, model: nn.Module, loss: Loss) -> None:
        super().__init__()
        self.model, self.loss = model, loss

    def forward(self, batch: Batch) -> Output:
        output = self.loss(self.model, batch)
        if not isinstance(output, Output):
            raise UserError("`loss` must return an Output, such as dataclasses.replace(model(batch), loss_sum=...).")
        return output


def with_loss(model: nn.Module, loss: Loss | None) -> nn.Module:
    """A model whose forward pass is the caller's own loss, if there is one."""
    return _WithLoss(model, loss) if loss else model


def copy_trainable(model: nn.Module) -> dict[str, Tensor]:
    """Copies, on the CPU, of the weights that are trained."""
    return {name: each.data.to("cpu", copy=True) for name, each in model.named_parameters() if each.requires_grad}


@contextmanager
def interpolated(model: nn.Module, start: dict[str, Tensor], share: float) -> Iterator[dict[str, Tensor]]:
    """Weight interpolation: inside this, each weight is (1 - share) * trained + share * start. Yields the trained ones.

    Such a mean gives up a little of the gain, and gets back much of what was forgotten.
    Wortsman et al., 2022, "Robust Fine-Tuning of Zero-Shot Models".
    """
    trained = copy_trainable(model) if start else {}
    for name, weight in start.items():
        model.get_parameter(name).data.copy_(trained[name].lerp(weight, share))
    try:
        yield trained
    finally:
        for name, weight in trained.items():
            model.get_parameter(name).data.copy_(weight)


def resume_tensors(
    model: nn.Module, optimizer: torch.optim.Optimizer, world: World, training_only: Sequence[str]
) -> dict[str, Any]:
    """The optimiser's state, and the weights that a model folder has no place for, such as LoRA's matrices."""
    state = optimizer.state_dict()
    state["state"] = {
        index: {name: full_tensor_to_save(tensor, world) for name, tensor in moments.items()}
        for index, moments in state["state"].items()
    }
    saved = saved_weights(model, training_only)
    extras = {
        name: full_tensor_to_save(tensor.data, world)
        for name, tensor in (*model.named_parameters(), *model.named_buffers())
        if name not in saved or lora.is_merged(model, name)
    }
    return {"optimizer": state, "extras": extras}


def restore_optimizer(optimizer: torch.optim.Optimizer, scaler: torch.amp.GradScaler, tensors: dict[str, Any]) -> None:
    """The stored state is not sharded, so it suits any number of ranks."""
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    for index, moments in tensors["optimizer"]["state"].items():
        moments |= {name: shard_like(tensor, parameters[index]) for name, tensor in moments.items()}
    optimizer.load_state_dict(tensors["optimizer"])
    if tensors["scaler"]:
        scaler.load_state_dict(tensors["scaler"])
