"""Frozen layers give a clip the same output in every epoch, so training, labelling and validation compute it once."""

import hashlib
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from minasr import devices
from minasr.config import TrainConfig
from minasr.core.loop import autocast
from minasr.distributed import World
from minasr.fast.inference import for_inference
from minasr.fast.training import frozen_precision
from minasr.models.checkpoint import Checkpoint
from minasr.models.frozen import split
from minasr.models.surgery import weight_checksums
from minasr.utils import log


@dataclass
class ActivationCache:
    """Frozen layers' outputs, in memory. Once it is full, further clips are computed each time."""

    free_bytes: float
    outputs: dict[tuple, tuple[Tensor, Tensor]] = field(default_factory=dict)  # by (weights, precision, clip)

    def keep_only(self, weights: int) -> None:
        """Drop what other weights than these computed, since a run's second round may freeze other layers."""
        for key in [key for key in self.outputs if key[0] != weights]:
            self.free_bytes += self.outputs.pop(key)[0].nbytes


class CachedLayers:
    """The layers below `config.train_layers`: in float32, and in the lower `precision` that training may use."""

    def __init__(self, layers: nn.Module, config: TrainConfig, device: torch.device, cache: ActivationCache) -> None:
        self.trained_layers, self.device, self.cache = config.train_layers or 0, device, cache
        self.weights = hash((*weight_checksums(layers), config.fast))
        cache.keep_only(self.weights)
        self.in_precision = lru_cache(partial(for_inference, layers, device, fast=config.fast))
        self.precision = "fp32"
        if device.type != "cpu":
            self.precision = devices.training_precision(config.precision, device)
        elif config.fast and config.precision != "fp32":
            self.precision = frozen_precision(layers)

    def __deepcopy__(self, memo: dict) -> "CachedLayers":
        return self  # copies of a model share it

    def attach(self, checkpoint: Checkpoint, low_precision: bool = False) -> Checkpoint:
        """The same checkpoint, reading from the cache. In eval mode it gets float32, as `eval.py` does."""
        model, encoder = split(checkpoint, self.trained_layers)
        assert encoder is not None
        encoder.lower = CachedEncoder(encoder.lower, self, low_precision).train(model.training)
        return replace(checkpoint, model=model)

    @torch.inference_mode(False)  # what validation has put into the cache may be trained on
    @torch.no_grad()
    def encode_clip(self, row: Tensor, on_cpu: Tensor, length: int, precision: str) -> tuple[Tensor, Tensor]:
        """One padded row of a batch -> its (T, D) output and its (1,) length.

        A clip goes through alone, so that its output is the same to the last bit whatever batch it first came in. A
        resumed run, whose cache starts empty, depends on that.
        """
        key = self.weights, precision, hashlib.sha1(on_cpu[:length].contiguous().numpy().tobytes()).digest()
        if found := self.cache.outputs.get(key):
            return found
        # A CPU rounds the weights. On a GPU autocast does the rounding, and no second copy of them is made.
        of_weights, of_autocast = (precision, "fp32") if self.device.type == "cpu" else ("fp32", precision)
        with autocast(self.device, of_autocast):
            output, count = self.in_precision(of_weights)(row[None, : max(length, 1)].clone(), torch.tensor([length]))
        found = output[0].float().cpu(), count
        if found[0].nbytes <= self.cache.free_bytes:
            self.cache.free_bytes -= found[0].nbytes
            self.cache.outputs[key] = found
        return found


class CachedEncoder(nn.Module):
    """Takes the place of a split encoder's lower part. `low_precision` keeps training's precision in eval mode too."""

    def __init__(self, plain: nn.Module, frozen: CachedLayers, low_precision: bool) -> None:
        super().__init__()
        self.plain, self.frozen, self.low_precision = plain, frozen, low_precision

    def forward(self, x: Tensor, lengths: Tensor, states: list[Tensor] | None = None) -> tuple[Tensor, Tensor]:
        if states is not None:  # only the last layer's output is kept
            return self.plain(x, lengths, states)
        precision = self.frozen.precision if self.training or self.low_precision else "fp32"
        rows = zip(x, x.cpu(), lengths.tolist(), strict=True)
        outputs, counts = zip(*(self.frozen.encode_clip(*row, precision) for row in rows), strict=True)
        return pad_sequence(list(outputs), batch_first=True).to(x.device), torch.cat(counts)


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
