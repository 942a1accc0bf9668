"""Let training, restyling, labelling and validation share the work of the layers that `--train-layers` freezes."""

from dataclasses import replace
from functools import cache
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn

from minasr import devices
from minasr.config import TrainConfig
from minasr.core.loop import autocast
from minasr.fast.inference import for_inference
from minasr.fast.training import frozen_precision
from minasr.models.checkpoint import Checkpoint
from minasr.models.frozen import OutputCache, Remembering, Variant, split
from minasr.models.surgery import weight_checksums
from minasr.utils import log

_caches: "WeakValueDictionary[float, OutputCache]" = WeakValueDictionary()  # by their size


def output_cache(config: TrainConfig) -> OutputCache:
    """It lasts as long as something holds it, so the rounds of one run share it."""
    return _caches.setdefault(config.cache_gb, OutputCache(config.cache_gb * 1e9))


class FrozenLayers:
    def __init__(self, checkpoint: Checkpoint, config: TrainConfig, device: torch.device) -> None:
        self.trained_layers, self.outputs = config.train_layers or 0, output_cache(config)
        encoder = split(checkpoint, self.trained_layers)[1]
        assert encoder is not None
        lower, weights = encoder.lower, str(hash(tuple(weight_checksums(encoder.lower))))

        def variant(precision: str) -> Variant:
            # On a GPU, autocast does the rounding, and no second copy of the weights is made.
            rounded = precision if device.type == "cpu" else "fp32"
            ready = cache(lambda: for_inference(lower, device, rounded, config.fast))

            def compute(x: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
                with autocast(device, "fp32" if device.type == "cpu" else precision):
                    return ready()(x, lengths)

            return Variant(compute, f"{weights} {precision} {config.fast}")

        self.precision = "fp32"
        if device.type != "cpu":
            self.precision = devices.training_precision(config.precision, device)
        elif config.fast and config.precision != "fp32":
            self.precision = frozen_precision(lower)
        self.exact = variant("fp32")
        self.rough = self.exact if self.precision == "fp32" else variant(self.precision)
        self.outputs.keep_only(weights)

    def within(self, checkpoint: Checkpoint, always_rough: bool = False) -> Checkpoint:
        """The same checkpoint, on the shared outputs. Out of training they are float32's, as `eval.py`'s are."""
        model, encoder = split(checkpoint, self.trained_layers)
        assert encoder is not None
        otherwise = self.rough if always_rough else self.exact
        encoder.lower = Remembering(encoder.lower, self.rough, otherwise, self.outputs).train(model.training)
        return replace(checkpoint, model=model)


def frozen_layers(
    checkpoint: Checkpoint, config: TrainConfig, seconds: float, device: torch.device, ranks: int = 1
) -> FrozenLayers | None:
    """None if there are none, or if they would not give the same output each epoch. `seconds` is of the corpus."""
    audio_varies = config.augment or config.speed_perturb or config.noise or config.packing
    if config.train_layers is None or audio_varies or config.shard:
        return None
    if not (encoder := split(checkpoint, config.train_layers)[1]):
        return None
    width = max(len(each.weight) for each in encoder.lower.modules() if isinstance(each, nn.LayerNorm))
    needed = seconds / checkpoint.family.frame_seconds(checkpoint) * width * 4
    often_misses = needed > config.cache_gb * 1e9 or ranks > 1  # clips go to other ranks in each epoch
    if device.type != "cpu" and often_misses:  # a GPU would do better on whole batches
        return None
    log.info(
        "The frozen layers hear each clip once, and up to %g GB of their output is kept in memory.", config.cache_gb
    )
    return FrozenLayers(checkpoint, config, device)
