"""The model as a run trains it: frozen, adapted and made faster, with its optimiser."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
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
from minasr.distributed import World
from minasr.fast.training import for_training
from minasr.models import lora
from minasr.models.checkpoint import Checkpoint
from minasr.models.frozen import freeze_below, mask_frozen_output, split
from minasr.training.folder import TENSORS
from minasr.training.frozen_layers import FrozenLayers
from minasr.training.interpolation import interpolated, trained_weights
from minasr.training.parallel import Engine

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
    model: nn.Module  # takes a batch to its loss, on one rank. It shares the parameters of the checkpoint's model.
    engine: Engine  # the same for the loop, on all the ranks
    precision: str
    optimizer: torch.optim.Optimizer
    scaler: torch.amp.GradScaler
    start_weights: dict[str, Tensor]  # of the trained parameters; empty without --start-share
    training_only: Sequence[str]  # attributes that the caller added to the model, for which its folder has no place

    @contextmanager
    def as_saved(self, config: TrainConfig) -> Iterator[dict[str, Tensor]]:
        """Inside this, the model has the weights that are validated and saved. It gives those that they stand for."""
        with self.engine.whole_model():
            start = {name: self.engine.whole(weight).cpu() for name, weight in self.start_weights.items()}
            with interpolated(self.checkpoint.model, start, config.start_share or 0.0) as before_mixing:
                yield before_mixing

    def state_to_save(self, before_mixing: dict[str, Tensor], copy: bool) -> dict[str, Any]:
        """What resuming needs besides the model folder. Every rank must ask, and only the first gets the tensors."""

        def on_cpu(tensor: Tensor) -> Tensor:
            whole = self.engine.whole(tensor)
            return torch.empty(0) if self.engine.world.rank else whole.to("cpu", copy=copy)

        model, optimizer = self.checkpoint.model, self.optimizer.state_dict()
        optimizer["state"] = {
            index: {name: on_cpu(tensor) for name, tensor in state.items()}
            for index, state in optimizer["state"].items()
        }
        # What Transformers has no place for, such as LoRA's matrices and an auxiliary CTC head.
        saved = saved_weights(model, self.training_only)
        unsaved = dict(model.named_parameters()) | dict(model.named_buffers())
        extras = {
            name: on_cpu(each.data)
            for name, each in unsaved.items()
            if name not in saved or lora.is_merged(model, name)
        }
        start = {name: on_cpu(weight) for name, weight in self.start_weights.items()}
        return {
            "optimizer": optimizer,
            "scaler": self.scaler.state_dict(),
            "extras": extras | before_mixing,
            "start": start,
        }


def make_learner(
    config: TrainConfig,
    checkpoint: Checkpoint,
    world: World,
    training_only: Sequence[str],
    saved: Path | None,
    loss: Loss | None,
    frozen: FrozenLayers | None,
    make_engine: Callable[[nn.Module], Engine],
) -> Learner:
    """`saved` is the folder to resume from."""
    torch.manual_seed(config.seed)
    _regularise(checkpoint.model, config)
    checkpoint.family.configure(checkpoint, config)
    _freeze(checkpoint, config, spared=training_only)
    if config.lora:
        lora.add_lora(checkpoint.model, config.lora, (*checkpoint.family.heads, *training_only))
    plain, precision = checkpoint.model.to(world.device), devices.training_precision(config.precision, world.device)
    if not (trained := {name: each for name, each in plain.named_parameters() if each.requires_grad}):
        raise UserError("--freeze and --train-layers leave nothing to train. Leave one of them out.")

    state = _read_state(saved) if saved else {}
    plain.load_state_dict(state.get("extras", {}), strict=False)
    world.broadcast(plain.parameters())
    start = state.get("start", {}) if saved or not config.start_share else trained_weights(plain)

    model = plain
    if frozen:
        model = frozen.within(checkpoint).model
    elif config.train_layers is not None:
        model, _ = split(checkpoint, config.train_layers)
    if config.mask_frozen:
        mask_frozen_output(model, checkpoint.family.frame_seconds(checkpoint))
    is_sharded, exact = config.shard and world.size > 1, config.precision != "auto"
    model = for_training(model, world.device, precision, config.fast and not is_sharded, config.compile, exact)
    model = (WithLoss(model, loss) if loss else model).train()
    engine = make_engine(model)
    if is_sharded:  # the engine has taken that model's weights apart, so validation needs another
        model = WithLoss(plain, loss) if loss else plain

    parameters = {name: engine.trained_in_place_of(each) for name, each in trained.items()}
    optimizer = make_optimizer(nn.ParameterList(parameters.values()), config.weight_decay or 0.0)
    scaler = make_scaler(world.device, precision)
    if saved:
        _restore(optimizer, scaler, state, engine, saved)
    start = {name: engine.own_part(weight, parameters[name]) for name, weight in start.items()}
    return Learner(checkpoint, model, engine, precision, optimizer, scaler, start, training_only)


@contextmanager
def _reading_state(folder: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # a damaged file fails in many ways
        if devices.is_out_of_memory(error):
            raise
        raise UserError(
            f"{folder / TENSORS} is missing or damaged ({type(error).__name__}). Restore it, or use "
            f"--init {folder} with a new --out."
        ) from None


def _read_state(folder: Path) -> dict[str, Any]:
    with _reading_state(folder):
        return dict(torch.load(folder / TENSORS, "cpu", weights_only=True))


def _restore(
    optimizer: torch.optim.Optimizer, scaler: torch.amp.GradScaler, state: dict[str, Any], engine: Engine, folder: Path
) -> None:
    """The stored state is whole, so it suits any number of ranks."""
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    with _reading_state(folder):
        for index, own in state["optimizer"]["state"].items():
            own |= {name: engine.own_part(tensor, parameters[index]) for name, tensor in own.items()}
        optimizer.load_state_dict(state["optimizer"])
    if state["scaler"]:
        scaler.load_state_dict(state["scaler"])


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
    model, family = checkpoint.model, checkpoint.family
    if config.train_layers is not None:
        freeze_below(model, family.anatomy(model), config.train_layers)
    if config.freeze in (None, "none"):
        return
    if not (pattern := family.freezable.get(config.freeze or "")):
        raise UserError(f"--freeze {config.freeze} does not apply to this model. Leave it out.")
    for name, parameter in model.named_parameters():
        if re.match(pattern, name) and name.partition(".")[0] not in spared:
            parameter.requires_grad_(False)
