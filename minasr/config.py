"""Every setting of a run, as plain data. The flags and the TOML keys are these fields."""

import difflib
import os
import re
import tomllib
import unicodedata
from dataclasses import Field, asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any

from minasr import options
from minasr.core.types import UserError
from minasr.data.formats.sources import absolute_source, as_list, is_local, parse_source, sample_folder
from minasr.data.formats.textfile import numbered_lines
from minasr.options import CorpusOptions, HardwareOptions, LanguageOptions, ReadOptions, flag, setting
from minasr.text.normalizers import NORMALIZERS, Orthography

CORPORA = ("train", "valid", "test")
PATH_LISTS = (*CORPORA, "retain", "noise", "unlabelled")
MODEL_PATHS = ("init", "teacher", "lm")


# fmt: off
@dataclass(frozen=True, kw_only=True)
class TrainConfig(CorpusOptions, LanguageOptions, HardwareOptions):
    """None means a default that suits the model and the corpus. A run records what it chose in settings.json."""

    model: str | None = setting(
        "What to train: a CTC model, Parakeet's transducer, Speech2Text, Whisper, or wav2vec2 on audio alone",
        auto="that of --init, or else ctc", group="model and data",
    )
    init: str | None = setting(
        "Start from this hub name, model folder or run folder, or from random weights with 'scratch'",
        auto="facebook/wav2vec2-base-960h for ctc, nvidia/parakeet-tdt-0.6b-v3 for transducer, openai/whisper-tiny "
        "for whisper, else scratch", metavar="MODEL",
    )
    size: str | None = setting(
        "The size of a new model: small, base or large; for s2t, tiny, mini or small", auto="by the corpus's hours"
    )
    train: str | list[str] | None = setting("Train on these corpora", auto="the bundled synthetic sample")
    valid: str | list[str] | None = setting("Choose the best checkpoint on these corpora", auto="part of --train")
    test: str | list[str] | None = setting("Score these corpora once, at the end", may_change=True)
    weights: list[float] | None = setting(
        "Give each --train corpus this share of the audio in an epoch", auto="its share of all the audio", above=0
    )
    retain: str | list[str] | None = setting("Stay good at this general speech, and score it before and after")
    out: str | None = setting("Write the run here", auto="runs/MODEL-CORPUS", may_change=True, metavar="FOLDER")
    normalizer: str | None = setting(
        "Normalise both texts like this before counting errors",
        auto="the run's own; whisper-english for English with figures or full stops; else basic", choices=NORMALIZERS,
    )
    letters: str | None = setting(
        "Count these marks as letters, in labels and in scores, such as \"':!\"", auto="the model's", metavar="CHARS"
    )
    keep_case: bool | None = setting(
        "Tell capitals from small letters, in labels and in scores", auto="as the model does"
    )
    metric: str | None = setting(
        "Make best/ the checkpoint with the lowest of this", auto="the WER, or the CER while that is near 100%",
        choices=("wer", "cer"),
    )

    unlabelled: str | list[str] | None = setting(
        "Also learn from these recordings, which a model labels", metavar="AUDIO", group="audio without labels"
    )
    teacher: str | None = setting("Label them with this model", auto="the one trained on --train", metavar="MODEL")
    lm: str | None = setting("Give the teacher this language model", auto="none", metavar="FILE")
    hotwords: str | None = setting("Give the teacher these words or phrases to favour", metavar="A,B,...")
    trust: str | None = setting(
        "Which of the teacher's labels to train on: its most confident, those that a change of speed keeps, or all",
        auto="all", choices=("confident", "consistent", "all"),
    )

    max_steps: int | None = setting("Stop after this many steps", may_change=True, least=0, group="optimisation")
    epochs: int | None = setting(
        "Stop after this many passes over the corpus", auto="1 to 25, by model and corpus", may_change=True, least=1
    )
    patience: int | None = setting("Stop early after this many validations with no gain", may_change=True, least=1)
    lr: float | None = setting(
        "The peak learning rate", auto="by model and corpus, such as 1e-4 for wav2vec2 and Parakeet", above=0
    )
    warmup: float = setting("The share of the steps over which the learning rate rises", 0.1, least=0, below=1)
    batch_seconds: float | None = setting(
        "The seconds of audio in a micro-batch, padding included", auto="8 to 480", may_change=True, above=0
    )
    accumulate: int = setting("Add up the gradients of this many micro-batches in a step", 1, may_change=True, least=1)
    eval_every: int | None = setting(
        "Validate after this many steps", auto="2 to 10 times in a run", may_change=True, least=1
    )
    seed: int = setting("Seed new weights, dropout and the order of the data", 0, least=0, below=2**32)

    freeze: str | None = setting(
        "Leave this part unchanged; embeddings are a decoder's tokens, and decoder is for a transducer. Those with "
        "all-but are for wav2vec2: low attention is that of the first nine layers, and the adapter is MMS's",
        auto="by the model, and by whether it knows the language", group="regularisation",
        choices=("none", "front-end", "encoder", "embeddings", "decoder", "all-but-attention", "all-but-low-attention",
                 "all-but-adapter"),
    )
    train_layers: int | None = setting(
        "Train only the top N encoder layers and what is above them; 0 is the head alone",
        auto="all, but for Granite, Parakeet and w2v-BERT on a small corpus", least=0,
    )
    keep_layers: int | None = setting(
        "Keep only the lowest N layers of a w2v-BERT that has no head yet", auto="14 to all 24, by the corpus", least=1
    )
    lora: int | None = setting(
        "Train LoRA matrices of this rank, or with 0 the weights themselves",
        auto="0, but for Parakeet's transducer on a small corpus", least=0,
    )
    start_share: float | None = setting(
        "Mix this share of the starting weights into the saved model, so that it forgets less",
        auto="0.25 to 0.5, by the model; 0.1 or 0 on a new language", least=0, below=1,
    )
    weight_decay: float | None = setting("AdamW's weight decay, which spares biases and norms", auto="0.01", least=0)
    clip_norm: float = setting("Clip the gradient to this norm", 1.0, above=0)
    augment: bool | None = setting(
        "Use SpecAugment: mask spans of time and of features", auto="on for s2t, and for large corpora"
    )
    mask_frozen: bool | None = setting(
        "Use SpecAugment on the output of the layers that --train-layers freezes", auto="on in self-training"
    )
    speed_perturb: bool = setting("Play the audio at 0.9, 1 or 1.1 times its speed, at random", False)
    noise: str | list[str] | None = setting("Mix in these recordings, 0 to 20 dB below the speech", metavar="FOLDER")
    dropout: float | None = setting(
        "Set every dropout to this probability", auto="the model's own; 0 for attention alone", least=0, below=1
    )
    layerdrop: float | None = setting(
        "The probability of skipping a layer", auto="the model's own; 0 for ctc under an hour", least=0, below=1
    )
    label_smoothing: float | None = setting(
        "Smooth an encoder-decoder's labels by this much", auto="0.1 for s2t, else 0", least=0, below=1
    )
    ctc_weight: float | None = setting(
        "The weight of an encoder-decoder's auxiliary CTC loss", auto="0.3 for a new s2t, else 0", least=0, below=1
    )
    vocab_size: int | None = setting("The number of subwords for a new s2t", auto="by the amount of text", least=5)
    restyle: bool = setting("Give labels the model's own case and punctuation if they lack them", True)
    packing: bool | None = setting(
        "Join clips into longer examples; for Whisper, 30 s windows, half of them with timestamps",
        auto="on for whisper, and for wav2vec2 on clips of a word or two",
    )

    valid_share: float | None = setting(
        "Hold out this share of --train if there is no --valid",
        auto="0.1, and at most 2,000 clips", above=0, below=1, group="reading",
    )
    min_seconds: float | None = setting("Leave out shorter training clips", auto="0; 0.25 for pretrain", least=0)
    max_seconds: float | None = setting(
        "Leave out longer training clips; pretrain crops them", auto="60 for ctc, 10 for pretrain, else 30", above=0
    )
    keep_empty: bool = setting("Train on rows with an empty transcript, as audio in which nobody speaks", False)
    max_unusable: float = setting(
        "Stop if over this share of the rows, or of their audio, cannot be used", 0.05, may_change=True, least=0, most=1
    )
    in_order: bool | None = setting(
        "Read shards in order, and shuffle by shard and in a buffer", auto="on for tar and Parquet shards"
    )

    precision: str = setting(
        "Compute in this number format; auto is bf16 or fp16 on CUDA. On a CPU it is fp32, but for large frozen "
        "layers in int8, and Conformer layers in bf16 where that is fast",
        "auto", may_change=True, choices=("auto", "fp32", "bf16", "fp16"),
    )
    valid_precision: str = setting(
        "On a GPU, decode the validation set in this number format", "fp32", may_change=True,
        choices=("fp32", "bf16", "fp16"), group="hardware",
    )
    shard: bool = setting(
        "Under torchrun, divide the weights, the gradients and the optimiser's state among the ranks", False,
        may_change=True,
    )
    cache_gb: float = setting(
        "Keep up to this much of the frozen layers' output in memory", 4.0, may_change=True, least=0
    )
    split_seconds: float | None = setting(
        "Split micro-batches to this size, to save memory", auto="what fits", may_change=True, above=0
    )
    checkpointing: bool = setting("Recompute activations in the backward pass, to save memory", False, may_change=True)
    workers: int | None = setting(
        "Load audio on this many extra threads", auto="0 on a CPU, else up to 4", may_change=True, least=0
    )

    save_minutes: float = setting(
        "Besides at each validation, save last/ this often", 10.0, may_change=True, least=0, group="output"
    )
    keep: int = setting("Also keep the models of the last N validations", 0, may_change=True, least=0)
    tensorboard: bool = setting("Write TensorBoard logs to the run folder", False, may_change=True)

    def __post_init__(self) -> None:
        for declared in fields(self):
            object.__setattr__(self, declared.name, _converted(declared, getattr(self, declared.name)))
        if self.train == []:
            raise UserError("The list of corpora to train on is empty. Name one; or leave train out, for the sample.")
        super().__post_init__()

    def with_absolute_paths(self, rows_in_memory: bool = False, needs_text: bool = True) -> "TrainConfig":
        """The same run, from any working directory. With nothing to train on, it takes the bundled sample."""
        corpora: dict[str, Any] = {name: as_list(getattr(self, name)) for name in PATH_LISTS}
        name = "rows" if rows_in_memory else _corpus_name(corpora["train"] or corpora["unlabelled"])
        out = self.out or f"runs/{self.model}-{name}"
        if not self.train and not self.unlabelled and not rows_in_memory:
            if self.valid:
                raise UserError("--valid was given without --train. Name the training corpus too.")
            corpora |= {name: corpora[name] or [str(sample_folder() / f"{name}.jsonl")] for name in CORPORA}
            corpora["test"] = corpora["test"] if needs_text else as_list(self.test)
        corpora = {name: [absolute_source(source) for source in sources] or None for name, sources in corpora.items()}
        models: dict[str, Any] = {name: _absolute_if_local(getattr(self, name)) for name in MODEL_PATHS}
        return replace(self, out=os.path.abspath(os.path.expanduser(out)), **models, **corpora)

    @property
    def orthography(self) -> Orthography:
        return Orthography(unicodedata.normalize("NFC", "".join((self.letters or "").split())), bool(self.keep_case))

    def read_options(self, needs_text: bool = True) -> ReadOptions:
        given = {each.name: getattr(self, each.name) for each in fields(CorpusOptions)}
        return ReadOptions(**given, needs_text=needs_text)

    def as_flags(self) -> list[str]:
        """The command-line words for the settings that are not at their defaults."""
        words = []
        for name, value in asdict(self).items():
            if isinstance(value, bool) and value != FIELDS[name].default:
                words.append(flag(name if value else f"no_{name}"))
            elif value != FIELDS[name].default:
                words += [flag(name), *map(str, value if isinstance(value, list) else [value])]
        return words


# fmt: on
FIELDS = {each.name: each for each in fields(TrainConfig)}


def kind_of(name: str) -> type:
    """bool, int, float or str."""
    return options.value_type(FIELDS[name])


def _converted(declared: Field, value: Any) -> Any:
    """A value from a program or a TOML file, in the type that its setting declares."""
    if value is None and declared.default is None:
        return None
    if options.takes_list(declared) and isinstance(value, list | tuple):
        return [_one_value(declared, each) for each in value]
    value = _one_value(declared, value)
    return [value] if declared.name == "weights" else value


def _one_value(declared: Field, value: Any) -> Any:
    kind = options.value_type(declared)
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if (kind is float and type(value) is int) or (kind is int and type(value) is float and value.is_integer()):
        return kind(value)  # as in lr = 1 and max_steps = 1e3
    if not isinstance(value, kind) or isinstance(value, bool) != (kind is bool) or value == "":
        wanted = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}[kind]
        raise UserError(f"{flag(declared.name)} must be {wanted}, not {value!r}.")
    return value


def _absolute_if_local(name: str | None) -> str | None:
    name = name and os.path.expanduser(name)
    return os.path.abspath(name) if name and name != "scratch" and os.path.exists(name) else name


def _corpus_name(sources: list[str]) -> str:
    if not sources:
        return "sample"
    path = Path(parse_source(sources[0])[0]).absolute()
    generic = path.stem.lower() in ("train", "metadata", "validated", "manifest")
    return re.sub(r"[^\w.-]+", "-", path.parent.name if generic and path.parent.name else path.stem)


def read_toml(path: Path) -> dict[str, Any]:
    """A config file's settings, and its [space] table if it has one. Paths start from the file's folder."""
    lines = [line for _, line in numbered_lines(path)]
    try:
        table = tomllib.loads("\n".join(lines))
    except RecursionError:
        raise UserError(f"{path} is nested too deeply. A setting takes a value, or one list of values.") from None
    except tomllib.TOMLDecodeError as error:
        raise UserError(f"{path} is not valid TOML: {error}. Write Windows paths in 'single quotes'.") from None
    settings = {}
    for key, value in table.items():
        name = key.replace("-", "_")
        number = next((at for at, line in enumerate(lines, 1) if line.strip(" \t[\"'").startswith(key)), 1)
        try:
            if name == "space" and isinstance(value, dict):
                settings[name] = {inner.replace("-", "_"): values for inner, values in value.items()}
            else:
                checked = TrainConfig(**{known_setting(name): value})
                settings[name] = _beside(path, name, getattr(checked, name))
        except UserError as error:
            raise UserError(f"{path}, line {number}: {error}") from None
    return settings


def known_setting(name: str) -> str:
    if name not in FIELDS:
        close = difflib.get_close_matches(name.lower(), FIELDS, n=1)
        raise UserError(f"there is no setting {name!r}. " + (f"Did you mean {close[0]!r}?" if close else "See --help."))
    return name


def _beside(config_file: Path, name: str, value: Any) -> Any:
    """A path in a config file starts from that file's folder. One that is not there may be a hub name, and stays."""
    if name not in (*PATH_LISTS, *MODEL_PATHS, "hotwords", "out") or value == "scratch":
        return value
    if isinstance(value, list):
        return [_beside(config_file, name, each) for each in value]
    candidate = str(config_file.parent / os.path.expanduser(value.replace("\\", "/")))
    return candidate if name == "out" or is_local(candidate) else value
