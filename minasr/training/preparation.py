"""Everything that happens before step 1, ending in the `Job` that the loop works on."""

import copy
import math
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from minasr import devices
from minasr.corpus.index import Corpus
from minasr.distributed import World, join_world
from minasr.hf.bundle import Bundle
from minasr.hf.families import load_bundle
from minasr.interfaces import UserError
from minasr.models.transformer import LayerStack
from minasr.recognizer import Recognizer
from minasr.speed import lora
from minasr.speed.training import for_training
from minasr.support import log
from minasr.text.normalizers import written_without_spaces
from minasr.text.restyle import foreign_style
from minasr.training import budget, labels, resume
from minasr.training.config import TrainConfig
from minasr.training.data import Data, prepare_data, read_test_corpus
from minasr.training.defaults import check_options, regularization, starting_bundle, with_defaults
from minasr.training.feed import Feed
from minasr.training.job import Job
from minasr.training.run_folder import TENSORS, RunFolder, claimed
from minasr.training.state import RunState


@contextmanager
def open_job(config: TrainConfig) -> Iterator[tuple[Job, dict[str, Any]]]:
    """The job, and the facts to report at its start. The run folder is held until the context ends."""
    check_options(config)
    config = config.with_absolute_paths()
    folder = RunFolder(Path(config.out or ""))
    with join_world(devices.choose_device(config.device)) as world, ExitStack() as stack:
        world.on_first(lambda: stack.enter_context(claimed(folder.path, "settings.json")))
        stack.enter_context(devices.tensor_float32(world.device.type == "cuda" and config.precision != "fp32"))
        job, stored = _set_up(config, world, folder)
        facts = budget.measure_costs(job, stored)
        if job.state.step < job.total_steps or not stored:
            world.on_first(lambda: folder.write("settings.json", asdict(job.config)))
        yield job, facts


def _set_up(config: TrainConfig, world: World, folder: RunFolder) -> tuple[Job, dict[str, Any] | None]:
    stored = world.on_first(folder.recover)
    given = stored["given"] if stored else asdict(config)
    if stored:
        config = resume.continued_config(config, stored)
    elif config.init and Path(config.init).is_relative_to(folder.path):
        raise UserError(f"--init is inside {folder.path}, where this run would overwrite it. Choose another --out.")

    def make_bundle(train: Corpus, fingerprint: str) -> Bundle:
        if not stored:
            return starting_bundle(config, train, world.device)
        if fingerprint != stored["corpus"]:
            raise resume.another_run(config, f"its corpus was ({stored['corpus']}) and is now ({fingerprint})")
        return load_bundle(folder.last, config.model)

    data, bundle = prepare_data(config, folder.path / "unusable.jsonl" if world.rank == 0 else None, make_bundle)
    if not stored:
        config = with_defaults(config, bundle, data, world.size)
    if config.test:  # a wrong path should not wait until the run's end to be noticed
        read_test_corpus(config)
    state = RunState(**stored["state"]) if stored else RunState(metric=_main_metric(data))
    if config.workers is None and world.device.type != "cpu":
        config = replace(config, workers=min(4, (os.cpu_count() or 1) // world.ranks_here))

    if bundle.has_own_style and config.restyle:
        data = _restyle(config, data, bundle, world, folder)
    model = _prepare_model(config, bundle, world)
    optimizer = _optimizer(config, model)
    precision = devices.training_precision(config.precision, world.device)
    # The loss is a sum, so it starts from a lower scale than usual.
    scaler = torch.amp.GradScaler(world.device.type, init_scale=2**7, enabled=precision == "fp16")
    if stored:
        _restore(folder.last, model, optimizer, scaler)
    world.copy_from_first(model.parameters())

    feed = Feed(config, data, bundle, world)
    total_steps = feed.total_steps(state)
    job = Job(
        config=replace(config, eval_every=config.eval_every or _validation_interval(feed, total_steps)),
        world=world,
        folder=folder,
        data=data,
        feed=feed,
        bundle=bundle,
        model=for_training(model, world.device, precision, config.fast, config.compile).train(),
        precision=precision,
        optimizer=optimizer,
        scaler=scaler,
        gradient=_flat_gradient(model, world.device),
        state=state,
        total_steps=total_steps,
        given=given,
        resumed=bool(stored),
    )
    return job, stored


def _restore(folder: Path, model: nn.Module, optimizer: torch.optim.Optimizer, scaler: torch.amp.GradScaler) -> None:
    tensors = torch.load(folder / TENSORS, "cpu", weights_only=True)
    optimizer.load_state_dict(tensors["optimizer"])
    model.load_state_dict(tensors["extras"], strict=False)
    if tensors["scaler"]:
        scaler.load_state_dict(tensors["scaler"])


def _flat_gradient(model: nn.Module, device: torch.device) -> Tensor:
    """In one buffer, gradients are summed across ranks by one call, even those of layers that a rank skipped."""
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    sizes = [parameter.numel() for parameter in trained]
    gradient = torch.zeros(sum(sizes), device=device)
    for parameter, view in zip(trained, gradient.split(sizes), strict=True):
        parameter.grad = view.view_as(parameter)
    return gradient


def _validation_interval(feed: Feed, total_steps: int) -> int:
    """Ten validations in a run, or fewer where they would take much of its time, and never 2,000 steps apart."""
    heard = total_steps * feed.per_step * min(feed.budget, feed.costs.sum())
    validations = np.clip(heard // (3 * feed.bundle.cost(feed.data.valid.seconds).sum()), 2, 10)
    return min(max(math.ceil(total_steps / validations), 1), 2000)


def _main_metric(data: Data) -> str:
    if data.crop:
        return "loss"
    return "cer" if written_without_spaces("".join(clip.text for clip in data.valid.sample(200))) else "wer"


def _restyle(config: TrainConfig, data: Data, bundle: Bundle, world: World, folder: RunFolder) -> Data:
    if not (style := foreign_style([clip.text for clip in data.train.sample(2000)])):
        return data
    log.info("The labels are %s, which is not how this model writes and would make it worse.", style)
    asr = Recognizer(copy.copy(bundle), world.device, fast=config.fast)
    key = f"{config.init}, {config.language}, {config.task}, {data.fingerprint}, {len(data.train)} usable"
    return labels.restyled(data, asr, config.language, folder.path / "labels.jsonl", key, world)


def _prepare_model(config: TrainConfig, bundle: Bundle, world: World) -> nn.Module:
    torch.manual_seed(config.seed)
    bundle.configure(regularization(config))
    model = bundle.model
    frozen = bundle.parts.get(config.freeze or "none")
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(not (frozen and name.startswith(frozen)))
    if config.lora:
        lora.add_lora(model, config.lora, bundle.small_heads)
    for module in model.modules():
        if isinstance(module, LayerStack):
            module.checkpointing = config.checkpointing
    return model.to(world.device)


def _optimizer(config: TrainConfig, model: nn.Module) -> torch.optim.Optimizer:
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    matrices = [parameter for parameter in trained if parameter.squeeze().dim() > 1]
    biases_and_gains = [parameter for parameter in trained if parameter.squeeze().dim() <= 1]
    groups: list[dict[str, Any]] = [
        {"params": matrices, "weight_decay": config.weight_decay},
        {"params": biases_and_gains, "weight_decay": 0},
    ]
    return torch.optim.AdamW(groups, lr=0.0, betas=(0.9, 0.98), fused=True)
