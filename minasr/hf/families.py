"""The one table of model families, and the ways to get a bundle."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from minasr.hf import recipes
from minasr.hf.bundle import Bundle, Start
from minasr.hf.files import NOTES, ModelFiles, locate, read_weights
from minasr.hf.speech2text import Speech2TextBundle
from minasr.hf.wav2vec2 import CtcBundle, PretrainBundle
from minasr.hf.whisper import WhisperBundle
from minasr.interfaces import UserError
from minasr.support import log


@dataclass(frozen=True)
class Family:
    model_type: str  # as in config.json
    bundle: type[Bundle]
    default_init: str
    recipe: Callable[[recipes.Situation], recipes.Recipe]
    options: tuple[str, ...] = ()  # the settings that only some families have
    crop_seconds: float | None = None  # set if it learns from audio alone, so that recordings may be cropped
    space: dict[str, Any] = field(default_factory=dict)  # what `minasr tune` varies besides the learning rate


_TOKEN_OPTIONS = ("label_smoothing", "ctc_weight")
_DROPOUT = {"dropout": {"low": 0.0, "high": 0.2}}
FAMILIES = {
    "ctc": Family(
        "wav2vec2", CtcBundle, "facebook/wav2vec2-base-960h", recipes.ctc, space=_DROPOUT | {"augment": [False, True]}
    ),
    "s2t": Family(
        "speech_to_text",
        Speech2TextBundle,
        "scratch",
        recipes.speech2text,
        (*_TOKEN_OPTIONS, "vocab_size"),
        space=_DROPOUT | {"ctc_weight": {"low": 0.1, "high": 0.5}},
    ),
    "whisper": Family(
        "whisper",
        WhisperBundle,
        "openai/whisper-tiny",
        recipes.whisper,
        (*_TOKEN_OPTIONS, "task", "padding"),
        space={"dropout": {"low": 0.0, "high": 0.1}},
    ),
    "pretrain": Family("wav2vec2", PretrainBundle, "scratch", recipes.pretrain, crop_seconds=10.0, space=_DROPOUT),
}


def _open(checkpoint: str | os.PathLike, wanted: str | None) -> tuple[Family, ModelFiles, Any]:
    folder = locate(checkpoint)
    files = ModelFiles.read(folder, os.fspath(checkpoint))
    model_type = files.json("config.json").get("model_type")
    matching = [name for name, family in FAMILIES.items() if family.model_type == model_type]
    if not matching:
        known = ", ".join(sorted({family.model_type for family in FAMILIES.values()}))
        raise UserError(f"{checkpoint} holds a {model_type!r} model (see its config.json). minasr reads: {known}.")
    if wanted and wanted not in matching:
        raise UserError(
            f"{checkpoint} holds a {model_type} model, not one for --model {wanted}. Use --model {matching[0]}."
        )
    if files.json(NOTES).get("step") == 0 and folder.name == "best":
        log.warning(
            "%s is the model that its run started from: no trained checkpoint has beaten it on validation.%s",
            folder,
            f" The trained weights are in {folder.with_name('last')}." * folder.with_name("last").exists(),
        )
    return FAMILIES[wanted or matching[0]], files, read_weights(folder)


def load_bundle(checkpoint: str | os.PathLike, model: str | None = None) -> Bundle:
    family, files, weights = _open(checkpoint, model)
    return family.bundle(files, weights)


def start_bundle(model: str, init: str, start: Start) -> Bundle:
    """The model that a run starts from."""
    if init == "scratch":
        return FAMILIES[model].bundle.from_scratch(start)
    family, files, weights = _open(init, model)
    return family.bundle.for_training(files, weights, start)
