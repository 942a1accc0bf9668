"""A checkpoint is all that a model folder holds: the model, its tokenizer and its settings."""

import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from minasr.core import hf
from minasr.core.batching import collate
from minasr.core.hf_files import META, ModelFiles
from minasr.core.types import SAMPLE_RATE, Batch, UserError
from minasr.data import audio
from minasr.files import FORMAT_VERSION
from minasr.records import Clip
from minasr.text.normalizers import Orthography

if TYPE_CHECKING:
    from minasr.models.family import Family


@dataclass
class Meta:
    """minasr.json: what minasr records about a model, where Transformers has no place for it."""

    step: int | None = None  # of the run that saved it
    normalizer: str | None = None  # that the run scored with
    trained_seconds: Sequence[float] | None = None  # an encoder-decoder's median and longest training example
    letters: str | None = None  # the run's --letters and --keep-case, which later scores follow
    keep_case: bool | None = None
    label_style: str | None = None  # of the labels that it last learnt from, if it has a style: see `style_of`
    vad: bool | None = None  # False if it learnt from audio that the VAD takes for no speech, such as song
    # Whisper's:
    label_language: str | None = None  # of the rows that name none
    padding: bool | None = None  # whether these weights expect the input to be padded to 30 s
    timestamps: bool | None = None  # whether it can still write timestamps

    @property
    def orthography(self) -> Orthography:
        return Orthography(self.letters or "", bool(self.keep_case))


@dataclass
class Checkpoint:
    """Made by `minasr.load_checkpoint`."""

    model: Any  # a plain nn.Module
    tokenizer: Any  # None for a pre-training model
    files: ModelFiles  # the folder's other files
    meta: Meta
    family: "Family"
    random_weights: str = "none"  # or "head", or "all": which weights were initialised at random, and not loaded
    has_new_letters: bool = False  # whether its vocabulary was just extended, so that its head must be trained
    takes_language: bool = False  # whether --language means anything to it
    adapter_language: str | None = None  # MMS: the language of the adapter that is loaded
    has_own_style: bool = False  # whether it writes case and punctuation, so that labels without them are restyled

    @property
    def device(self) -> torch.device:
        return next(self.model.parameters()).device

    @property
    def frame_seconds(self) -> float:
        """The time from one of the encoder's frames to the next."""
        return getattr(self.model, "frame_seconds", None) or self.model.hop / SAMPLE_RATE

    def collate(self, recordings: Sequence[Any], texts: Sequence[str] | None = None) -> Batch:
        """Paths or 16 kHz arrays, and their transcripts -> a batch for `self.model`, on its device."""
        if texts is None and not self.family.needs_text:
            texts = [""] * len(recordings)
        if texts is None or isinstance(texts, str) or not 0 < len(recordings) == len(texts):
            raise UserError("collate needs a list of recordings, and a list with one transcript for each.")
        waves, targets = [], []
        for number, (recording, text) in enumerate(zip(recordings, texts, strict=True)):
            waves.append(audio.read(audio.as_clip(recording, SAMPLE_RATE)))
            clip = Clip(f"recording {number}", text, len(waves[-1]) / SAMPLE_RATE)
            try:
                targets.append(self.family.targets(self, clip))
            except UserError as error:
                raise UserError(f"Recording {number} of the batch cannot be trained on: {error}.") from None
        return collate(waves, targets).to(self.device)

    def save(self, folder: str | os.PathLike, without: Sequence[str] = ()) -> None:
        """Write a model folder that minasr and Transformers both load, without these attributes of the model."""
        known = {key: value for key, value in asdict(self.meta).items() if value is not None}
        self.files.set(META, {"format": FORMAT_VERSION, "normalizer": None} | known)
        hf.save(Path(folder), self.model, self.files, without)
