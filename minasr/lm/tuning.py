"""Choose a language model's weight and bonus on a validation set."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from minasr import devices
from minasr.config import TrainConfig
from minasr.decoding.recognizer import Recognizer
from minasr.models.checkpoint import Checkpoint
from minasr.training.frozen_layers import frozen_layers
from minasr.utils import quiet

SMALLEST_STEP, MOST_TRIALS = 0.1, 14


def usual_weight(by_characters: bool) -> float:
    """A model that writes subwords has learnt much of the language itself, and needs less help."""
    return 0.6 if by_characters else 0.4


def usual_bonus(weight: float, by_characters: bool) -> float:
    """A model charges about 2 for a character, and more for a subword. Without a bonus, words would be left out."""
    return round(weight * (1.5 if by_characters else 3.0), 3)


def on_shared_encoder(checkpoint: Checkpoint, config: TrainConfig, seconds: float) -> Recognizer:
    """Every trial hears the same clips, so the encoder runs only for the first."""
    device = devices.choose_device(config.device)
    checkpoint.model.to(device)
    with quiet():
        frozen = frozen_layers(checkpoint, replace(config, train_layers=0), seconds, device)
    return Recognizer(frozen.within(checkpoint) if frozen else checkpoint, device, fast=config.fast)


def best_settings(error_rate: Callable[[float, float], Any], by_characters: bool) -> tuple[float, float]:
    """A compass search: move while a neighbour is better, and then take smaller steps.

    The bonus is searched as a multiple of its usual size for the weight, since the two rise and fall together.
    """

    def settings(point: tuple[float, float]) -> tuple[float, float]:
        return point[0], round(point[1] * usual_bonus(point[0], by_characters), 3)

    best, step = (usual_weight(by_characters), 1.0), 0.2
    tried = {best: error_rate(*settings(best))}
    while step >= SMALLEST_STEP and len(tried) < MOST_TRIALS:
        weight, multiple = best
        moves = [
            (weight + step, multiple),
            (weight - step, multiple),
            (weight, multiple + 2.5 * step),
            (weight, multiple - 2.5 * step),
        ]
        for point in ((round(weight, 3), round(multiple, 3)) for weight, multiple in moves):
            if point[0] > 0 and point not in tried and len(tried) < MOST_TRIALS:
                tried[point] = error_rate(*settings(point))
                if tried[point] < tried[best]:
                    best = point
                    break
        else:
            step /= 2
    return settings(best)
