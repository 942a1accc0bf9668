"""Frozen layers give a clip the same output in every epoch, so training, labelling and validation compute it once."""

from dataclasses import replace
from functools import cache

import torch
from torch import Tensor, nn

from minasr import devices
from minasr.config import TrainConfig
from minasr.core.loop import autocast
from minasr.distributed import World
from minasr.fast.inference import for_inference
from minasr.fast.training import frozen_precision
from minasr.models.checkpoint import Checkpoint
from minasr.models.frozen import ActivationCache, CachedEncoder, Variant, split
from minasr.models.surgery import weight_checksums
from minasr.utils import log


class CachedLayers:
    """The layers below `config.train_layers`: in float32, and in the lower precision that training may use."""

    def __init__(self, layers: nn.Module, config: TrainConfig, device: torch.device, outputs: ActivationCache) -> None:
        self.trained_layers, self.outputs = config.train_layers or 0, outputs
        weights = str(hash(tuple(weight_checksums(layers))))
        outputs.keep_only(weights)

        def variant(precision: str) -> Variant:
            # A CPU rounds the weights. On a GPU autocast does the rounding, and no second copy of them is made.
            of_weights, of_autocast = (precision, "fp32") if device.type == "cpu" else ("fp32", precision)
            ready = cache(lambda: for_inference(layers, device, of_weights, config.fast))

            def compute(x: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
                with autocast(device, of_autocast):
                    return ready()(x, lengths)

            return Variant(compute, f"{weights} {precision} {config.fast}")

        self.precision = "fp32"
        if device.type != "cpu":
            self.precision = devices.training_precision(config.precision, device)
        elif config.fast and config.precision != "fp32":
            self.precision = frozen_precision(layers)
        self.float32 = variant("fp32")
        self.low = self.float32 if self.precision == "fp32" else variant(self.precision)

    def attach(self, checkpoint: Checkpoint, low_precision: bool = False) -> Checkpoint:
        """The same checkpoint, reading from the cache. In eval mode it gets float32, as `eval.py` does."""
        model, encoder = split(checkpoint, self.trained_layers)
        assert encoder is not None
        in_eval_mode = self.low if low_precision else self.float32
        encoder.lower = CachedEncoder(encoder.lower, self.low, in_eval_mode, self.outputs).train(model.training)
        return replace(checkpoint, model=model)


def cache_frozen_layers(
    checkpoint: Checkpoint, config: TrainConfig, seconds: float, world: World, outputs: ActivationCache
) -> CachedLayers | None:
    """None if no layer is frozen, or if a cache would not help. `seconds` is the corpus's length."""
    audio_varies = config.augment or config.speed_perturb or config.noise or config.packing
    if config.train_layers is None or audio_varies or config.shard:
        return None
    if not (encoder := split(checkpoint, config.train_layers)[1]):
        return None
    width = max(len(each.weight) for each in encoder.lower.modules() if isinstance(each, nn.LayerNorm))
    needed_bytes = seconds / checkpoint.frame_seconds * width * 4
    often_misses = needed_bytes > config.cache_gb * 1e9 or world.size > 1  # clips go to other ranks in each epoch
    if world.device.type != "cpu" and often_misses:  # a GPU would do better on whole batches
        return None
    log.info("The frozen layers run once for each clip; up to %g GB of their output stays in memory.", config.cache_gb)
    return CachedLayers(encoder.lower, config, world.device, outputs)


def with_cached_layers(checkpoint: Checkpoint, trained_layers: int, device: torch.device, fast: bool) -> Checkpoint:
    """For decoding the same clips again and again."""
    if not (encoder := split(checkpoint, trained_layers)[1]):
        return checkpoint
    config = TrainConfig(train_layers=trained_layers, fast=fast)
    return CachedLayers(encoder.lower, config, device, ActivationCache(config.cache_gb * 1e9)).attach(checkpoint)
