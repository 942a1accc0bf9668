"""A checkpoint is all that a model folder holds. A family is what differs from one `--model` to another."""

import math
import os
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch

from minasr.config import TrainConfig
from minasr.data import audio
from minasr.data.batching import Example, collate
from minasr.data.corpus import Corpus
from minasr.families.files import META, ModelFiles
from minasr.families.weights import WEIGHTS, Weights, write_weights
from minasr.types import SAMPLE_RATE, Batch, Clip, UserError
from minasr.utils import FORMAT_VERSION


@dataclass
class Meta:
    """minasr.json: what minasr records about a model, where Transformers has no place for it."""

    step: int | None = None  # of the run that saved it
    normalizer: str | None = None  # that the run scored with
    trained_seconds: Sequence[float] | None = None  # an encoder-decoder's median and longest training example
    # Whisper's:
    label_language: str | None = None  # of the rows that name none
    padding: bool | None = None  # whether these weights expect the input to be padded to 30 s
    train_padding: bool | None = None  # whether the run pads; at step 0 this can differ from `padding`
    timestamps: bool | None = None  # whether it can still write timestamps


@dataclass
class Generation:
    """Whisper's decoding settings, under their names in generation_config.json."""

    language: str | None = None
    task: str = "transcribe"
    suppress_tokens: Sequence[int] = ()
    begin_suppress_tokens: Sequence[int] = ()
    max_initial_timestamp_index: int = 1500
    alignment_heads: Sequence[Sequence[int]] = ()  # the (layer, head) pairs whose cross-attention follows the audio


@dataclass
class Checkpoint:
    """Made by `minasr.load_checkpoint`."""

    model: Any  # one of the plain modules in models/
    tokenizer: Any  # one of those in text/; None for a pre-training model
    files: ModelFiles  # the folder's other files
    meta: Meta
    family: "Family"
    generation: Generation = field(default_factory=Generation)
    random_weights: str = "none"  # or "head", or "all": the default recipe depends on it

    @property
    def device(self) -> torch.device:
        return next(self.model.parameters()).device

    def collate(self, recordings: Sequence[Any], texts: Sequence[str] | None = None) -> Batch:
        """Paths or 16 kHz arrays, and their transcripts -> a batch for `self.model`, on its device."""
        if texts is None and not self.family.needs_text:
            texts = [""] * len(recordings)
        if texts is None or isinstance(texts, str) or not 0 < len(recordings) == len(texts):
            raise UserError("collate needs a list of recordings, and a list with one transcript for each.")
        examples = []
        for number, (recording, text) in enumerate(zip(recordings, texts, strict=True)):
            wave = audio.read(audio.as_clip(recording, SAMPLE_RATE))
            clip = Clip(f"recording {number}", text, len(wave) / SAMPLE_RATE)
            try:
                examples.append(Example([clip], wave, self.family.targets(self, clip)))
            except UserError as error:
                raise UserError(f"Recording {number} of the batch cannot be trained on: {error}.") from None
        return collate(examples).to(self.device)

    def save(self, folder: str | os.PathLike) -> None:
        """Write a model folder that minasr and Transformers both load."""
        stale = ("torch_dtype", "_name_or_path", "gradient_checkpointing")
        self.files.update("config.json", stale, dtype="float32")
        known = {key: value for key, value in asdict(self.meta).items() if value is not None}
        self.files.set(META, {"format": FORMAT_VERSION, "normalizer": None} | known)
        folder = Path(folder)
        folder.mkdir(parents=True, exist_ok=True)
        for name, content in self.files.contents.items():
            (folder / name).write_bytes(content)
        (folder / "processor_config.json").unlink(missing_ok=True)  # an old one would outrank the new feature settings
        for name, weights in self.family.export(self).items():
            write_weights(folder / name, weights)


@dataclass
class Recipe:
    """A run's default settings. They depend on the corpus and the starting model, never on the machine."""

    lr: float
    batch_seconds: float
    epochs: int
    min_steps: int  # a small corpus gets more epochs, to reach this many
    freeze: str = "none"
    start_share: float = 0.0
    weight_decay: float = 0.01
    augment: bool = False
    layerdrop: float | None = None
    label_smoothing: float = 0.0
    ctc_weight: float = 0.0


def scaled_batch_seconds(costs: np.ndarray, smallest: float, min_clips: int) -> int:
    """More data can afford larger and steadier batches: `smallest` up to 20 minutes, then growing."""
    growth = math.sqrt(max(float(costs.sum()) / 3600 * 3, 1))
    return round(max(min(smallest * growth, 320), min_clips * float(costs.mean())))


@dataclass(frozen=True, kw_only=True)
class Family:
    """One value of `--model`. table.py lists them."""

    model_types: tuple[str, ...]  # the architectures that it takes, as config.json names them
    default_init: str
    # A folder's files, its weights and a language -> a checkpoint.
    build: Callable[[ModelFiles, Weights, str | None], Checkpoint]
    # The same, or None for --init scratch -> a checkpoint whose vocabulary and language suit the training corpus.
    start: Callable[[tuple[ModelFiles, Weights] | None, Corpus, TrainConfig], Checkpoint]
    # A clip's label as ids. Raises UserError with the reason if the model cannot train on the clip.
    targets: Callable[[Checkpoint, Clip], list[int]]
    # Clips' seconds -> the seconds that they take in a batch.
    cost: Callable[[Checkpoint, np.ndarray], np.ndarray] = lambda checkpoint, seconds: seconds
    # The default settings. The last argument measures the starting model's error rate on some training clips.
    recipe: Callable[[Checkpoint, Corpus, TrainConfig, Callable[[], float]], Recipe]
    # The weight files to save, by name.
    export: Callable[[Checkpoint], dict[str, Weights]] = lambda checkpoint: {WEIGHTS: checkpoint.model.state_dict()}
    freezable: dict[str, str]  # each value of --freeze -> a pattern for the start of its parameters' names
    max_seconds: float  # the default for --max-seconds
    needs_text: bool = True  # if not, longer recordings are cropped instead of refused
    options: tuple[str, ...] = ()  # the settings that only some families have
    space: dict[str, Any]  # what `minasr tune` varies besides the learning rate


def preset(presets: dict[str, dict[str, Any]], size: str) -> dict[str, Any]:
    if size not in presets:
        raise UserError(f"There is no --size {size!r} for this model. Choose from: {', '.join(presets)}.")
    return presets[size]
