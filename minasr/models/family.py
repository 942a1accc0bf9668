"""A `Family` holds all that differs from one kind of model to another in loading and training.

A new model usually subclasses `CTCFamily` or `Seq2SeqFamily`, and overrides a few methods. A training run calls them
in this order: `start` (which calls `build`, and that `load`), `adapt`, `check`, `targets`, `recipe` and `configure`.
"""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from minasr.config import TrainConfig
from minasr.core import speech2text, whisper
from minasr.core.batching import Groups
from minasr.core.hf_files import META, ModelFiles
from minasr.core.hf_weights import Weights
from minasr.core.languages import language_code
from minasr.core.masking import attention_mask
from minasr.core.types import Batch, Output, UserError
from minasr.data.corpus import Corpus
from minasr.data.loader import Loader
from minasr.data.sampler import EpochPlan, Random
from minasr.models.checkpoint import Checkpoint, Meta
from minasr.models.frozen import EncoderParts
from minasr.options import DecodeOptions
from minasr.records import Clip, Decoded, Progress, Recording, Results
from minasr.text.labels import survey_markup
from minasr.text.normalizers import are_english
from minasr.utils import log

UNKNOWN_LANGUAGE = 0.7  # a starting model with this error rate, or a higher one, barely knows the corpus's language
NOTHING_RIGHT = 0.95  # from this error rate on, it must learn a new language, and cannot also stay close to its start
SENTENCE_SECONDS, ALONE_SHARE = 6.0, 0.5  # for --packing: the length of joined clips, and the share that stay alone
# How the names of published models that know only English end, on the hub and in its cache.
ENGLISH_ONLY = re.compile(
    r"(-960h(-lv60(-self)?)?|-ls960-ft|-librispeech-asr|parakeet-(ctc|rnnt)-[\d.]+b|parakeet-tdt-0\.6b-v2)"
    r"([/\\]snapshots[/\\]\w+)?$"
)


@dataclass
class Recipe:
    """A run's default settings. They depend on the corpus and the starting model, never on the machine."""

    lr: float
    batch_seconds: float
    epochs: int
    min_steps: int  # a small corpus gets more epochs, to reach this many
    freeze: str = "none"
    start_share: float | None = None  # the starting model's share of the saved weights; None is the usual share
    weight_decay: float = 0.01
    augment: bool = False
    dropout: float | None = None  # for these two, None keeps the model's own
    layerdrop: float | None = None
    label_smoothing: float = 0.0
    ctc_weight: float = 0.0
    packing: bool | None = None
    train_layers: int | None = None  # None trains all that `freeze` leaves
    lora: int | None = None  # the rank; None trains the weights themselves. `lr` is for those either way.


def scaled_batch_seconds(seconds: np.ndarray, smallest: float, min_clips: int) -> int:
    """The seconds of audio in a batch: `smallest` for up to 20 minutes of data, then growing as the square root."""
    growth = math.sqrt(max(float(seconds.sum()) / 3600 * 3, 1))
    return round(max(min(smallest * growth, 320), min_clips * float(seconds.mean())))


def preset(presets: dict[str, dict[str, Any]], size: str) -> dict[str, Any]:
    if size not in presets:
        raise UserError(f"There is no --size {size!r} for this model. Choose from: {', '.join(presets)}.")
    return presets[size]


def with_prefix(weights: Weights, model_type: str) -> Weights:
    """Hugging Face saves a model with no head without the prefix, such as "wav2vec2.", on its parameters' names."""
    if any(name.startswith(f"{model_type}.") for name in weights):
        return weights
    return {f"{model_type}.{name}": tensor for name, tensor in weights.items()}


class Examples:
    """How clips become a model's training examples. Here each clip is one, and takes only its own length in a batch."""

    noise_only_seconds = 0.0  # with --noise, the length of examples of noise alone, against hallucination

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint

    def longest(self, max_seconds: float | None) -> float:
        """The longest example in seconds, given --max-seconds. Audio with no text is cropped, so it has no limit."""
        family = self.checkpoint.family
        return (max_seconds or family.max_seconds) if family.needs_text else math.inf

    def cost(self, seconds: np.ndarray) -> np.ndarray:
        """Examples' seconds -> the seconds that they take in a training batch."""
        return seconds

    def packer(self, clips: Corpus, room: float = 1.0) -> Callable[..., EpochPlan]:
        """For --packing: from clips' indices and a random generator to examples that fill `room` of a window.

        A model that trains on single words learns that every utterance is one word. So here, clips are joined to the
        length of a sentence. Some stay alone, since that is how they will be decoded.
        """

        def sentences(indices: np.ndarray, random: Random | None) -> EpochPlan:
            order = random.permutation(indices) if random else indices
            seconds = clips.seconds[order % len(clips)]
            starts_example = np.diff(np.cumsum(seconds) // SENTENCE_SECONDS, prepend=-1) > 0
            starts_example[: round(ALONE_SHARE * len(order))] = True
            starts = np.flatnonzero(starts_example)
            bounds = np.stack([starts, np.append(starts[1:], len(order))], axis=1)
            return EpochPlan(Groups(order, bounds), np.add.reduceat(seconds, starts))

        return sentences

    def packed_loader(self, loader: Loader) -> Loader:
        """For --packing: the loader that labels those examples."""
        return loader

    def language(self, clip: Clip) -> str | None:
        """The language that the model is told when it trains on this clip."""
        return None

    def with_languages(self, clips: Corpus) -> Corpus:
        """The clips of another corpus than the run's, with a language for each if the model needs one."""
        return clips


class Family:
    name: str  # its value of --model
    model_types: tuple[str, ...]  # the architectures that it takes, as config.json names them
    default_init = "scratch"
    max_seconds = 30.0  # the default for --max-seconds
    needs_text = True  # if not, it learns from audio alone, and long recordings are cropped instead of refused
    options: tuple[str, ...] = ()  # of the settings that only some families have, those that this one has
    freezable: dict[str, str] = {}  # each value of --freeze -> a pattern for the start of its parameters' names
    heads: tuple[str, ...] = ()  # the names of small output layers, which --lora trains in full
    outside_layers: tuple[str, ...] = ()  # for --shard: name endings of modules that run outside their layer
    space: dict[str, Any] = {}  # the search space of `minasr tune`, besides the learning rate

    # Model folders

    def takes(self, weights: Weights) -> bool:
        """Whether these weights are its own. Where families share an architecture, the heads tell them apart."""
        return True

    def load(self, files: ModelFiles, weights: Weights | None) -> tuple[Any, Any]:
        """The model and its tokenizer. With no `weights`, the model is randomly initialised."""
        raise NotImplementedError

    def build(self, files: ModelFiles, weights: Weights | None, language: str | None = None) -> Checkpoint:
        """`load`'s model and tokenizer as a `Checkpoint`. An override may set its fields, such as `takes_language`."""
        model, tokenizer = self.load(files, weights)
        random_weights = "all" if weights is None else "none"
        return Checkpoint(model, tokenizer, files, files.record(Meta, META), self, random_weights)

    def encoder_parts(self, model: Any) -> EncoderParts | None:
        """With this, the layers that --train-layers freezes are computed once for each clip."""
        return None

    # Starting a run

    def new_files(self, corpus: Corpus, config: TrainConfig) -> ModelFiles:
        """The folder of a new model, for --init scratch."""
        raise UserError(f"--model {self.name} cannot start from scratch. Name a model with --init.")

    def start(self, files: ModelFiles, weights: Weights | None, corpus: Corpus, config: TrainConfig) -> Checkpoint:
        """As `build`, with a vocabulary and a head that suit the training corpus."""
        return self.build(files, weights)

    def adapt(self, checkpoint: Checkpoint, corpus: Corpus, config: TrainConfig) -> None:
        """Settle what follows from the corpus and changes no weight, such as the language."""

    def check(self, checkpoint: Checkpoint, train: Corpus, valid: Corpus, config: TrainConfig) -> None:
        """Refuse a new run that would go wrong. Here, one that gives an English-only model another language."""
        is_multilingual = getattr(checkpoint.tokenizer, "multilingual", True)
        if not self.needs_text or (is_multilingual and not ENGLISH_ONLY.search(checkpoint.files.source)):
            return
        if language_code(config.language) == "en" if config.language else are_english(train):
            return
        advice = (
            f"The labels do not seem to be English, and {checkpoint.files.source} knows no other language. Start from "
            "--init openai/whisper-small, or nvidia/parakeet-tdt-0.6b-v3 for a European language, or "
            "facebook/w2v-bert-2.0 for any. If they are English, say so with --language en."
        )
        if not (config.init and checkpoint.random_weights == "head"):
            raise UserError(advice)
        log.warning("%s", advice)  # the user chose it for its encoder

    def recipe(
        self, checkpoint: Checkpoint, corpus: Corpus, config: TrainConfig, error_rate: Callable[[], float]
    ) -> Recipe:
        """The default settings. `error_rate` measures the starting model on some training clips."""
        raise NotImplementedError

    def configure(self, checkpoint: Checkpoint, config: TrainConfig) -> None:
        """Apply the run's settings to the model, such as label smoothing."""

    # Training examples

    def targets(self, checkpoint: Checkpoint, clip: Clip) -> list[int]:
        """A clip's label as ids. Raises UserError with the reason if the model cannot train on the clip."""
        raise NotImplementedError

    def examples(self, checkpoint: Checkpoint) -> Examples:
        return Examples(checkpoint)

    def teacher_logits(self, teacher: Any, batch: Batch, output: Output) -> Tensor:
        """For --retain: the starting model's counterpart of `output.logits`."""
        return teacher(batch).logits

    # Validating and saving

    def record_training(self, checkpoint: Checkpoint, config: TrainConfig, seconds: np.ndarray) -> None:
        """Note, in a copy that is validated or saved, how it was trained. `seconds` are the examples' lengths."""

    def fault(self, checkpoint: Checkpoint, figures: dict[str, Any]) -> str | None:
        """Why training cannot go on, if a validation's figures show that it cannot."""
        return None

    # Decoding, only for a new kind of model: decoding/ serves CTC models, transducers and encoder-decoders

    def decode_batch(
        self, checkpoint: Checkpoint, waves: list[np.ndarray], languages: list[str | None], options: DecodeOptions
    ) -> list[Decoded]:
        """Clips of up to 60 s, at 16 kHz -> a result for each."""
        raise NotImplementedError

    def decode_long(
        self, checkpoint: Checkpoint, recordings: dict[int, Recording], options: DecodeOptions, progress: Progress
    ) -> Results:
        """Longer recordings -> each one's key and its result, in the order that they finish."""
        raise NotImplementedError


class Seq2SeqFamily(Family):
    """The base of families whose model is based on the core's `Seq2Seq`. CTC's is in ctc.py."""

    options: tuple[str, ...] = ("label_smoothing", "ctc_weight")
    freezable = {
        "front-end": r"model\.encoder\.conv",
        "encoder": r"model\.encoder\.",
        "embeddings": r".*\.embed_tokens\.",
    }
    heads = ("ctc_head",)
    outside_layers = ("encoder_attn.k_proj", "encoder_attn.v_proj")

    def encoder_parts(self, model: Any) -> EncoderParts | None:
        if type(model.encoder) not in (speech2text.Encoder, whisper.Encoder):
            return None
        return EncoderParts("model.encoder", lambda x, lengths: (attention_mask(lengths, x),), final_norm="layer_norm")

    def adapt(self, checkpoint: Checkpoint, corpus: Corpus, config: TrainConfig) -> None:
        survey_markup(clip.text for clip in corpus)

    def configure(self, checkpoint: Checkpoint, config: TrainConfig) -> None:
        checkpoint.model.label_smoothing = config.label_smoothing or 0.0
        if config.ctc_weight:
            checkpoint.model.add_ctc_head(config.ctc_weight)

    def record_training(self, checkpoint: Checkpoint, config: TrainConfig, seconds: np.ndarray) -> None:
        if checkpoint.meta.step:
            checkpoint.meta.trained_seconds = [float(np.median(seconds)), float(seconds.max())]
