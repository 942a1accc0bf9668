"""Find a model folder, and read and write its files. Nothing here knows one family from another."""

import json
import os
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import fields
from fnmatch import fnmatch
from pathlib import Path
from typing import Any, TypeVar

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from minasr.models.transformer import ACTIVATIONS
from minasr.types import SAMPLE_RATE, UserError
from minasr.utils import cause_of, check_format, read_json

T = TypeVar("T")
M = TypeVar("M", bound=nn.Module)
Weights = dict[str, Tensor]

WEIGHTS = "model.safetensors"
META, PEFT = "minasr.json", "adapter_config.json"
SMALL_FILES = (
    *("config.json", "generation_config.json", "preprocessor_config.json", "processor_config.json", META),
    *("tokenizer.json", "tokenizer_config.json", "vocab.json", "merges.txt", "sentencepiece.bpe.model"),
    *("added_tokens.json", "special_tokens_map.json", "normalizer.json"),
)
_JSON_TYPES: dict[Any, Any] = {int: int, float: int | float, bool: int, str: str, Sequence[int]: list}
_WEIGHT_NORM = {"parametrizations.weight.original0": "weight_g", "parametrizations.weight.original1": "weight_v"}


def locate(checkpoint: str | os.PathLike, also: Sequence[str] = (), config_only: bool = False) -> Path:
    """The model folder for a hub name, a model folder, or a run folder (which means its best/).

    From the hub come the small files, the weights, and the files named in `also`; or only the config.
    """
    path = Path(checkpoint).expanduser()
    for folder in (path, path / "best", path / ".best.new", path / "best.new"):  # those two are about to be renamed
        if (folder / "config.json").is_file() or (folder / PEFT).is_file():
            return folder
    if path.exists():
        raise UserError(f"{path} has no config.json and no best/config.json. Give a model folder, a run or a hub name.")
    name = os.fspath(checkpoint)
    if not re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) or (path.parent / "settings.json").exists():
        raise UserError(f"{name} does not exist. Give a folder, or a hub name such as openai/whisper-tiny.")
    return _download_config(name) if config_only else _download_model(name, also)


def _download_config(name: str) -> Path:
    from huggingface_hub import try_to_load_from_cache

    cached = try_to_load_from_cache(name, "config.json")
    return Path(cached).parent if isinstance(cached, str) else _download(name, ["config.json", PEFT])


def _download_model(name: str, also: Sequence[str]) -> Path:
    for stem, suffix in (("model", "safetensors"), ("pytorch_model", "bin")):
        weights = [f"{stem}.{suffix}", f"{stem}-*.{suffix}", f"{stem}.{suffix}.index.json"]
        if _weight_files(folder := _download(name, [*SMALL_FILES, *weights, *also])):
            break
    return folder


def _download(name: str, patterns: list[str]) -> Path:
    from huggingface_hub import errors, snapshot_download
    from huggingface_hub.utils import tqdm

    class OnlyIfSlow(tqdm):  # a model that is cached needs no progress bar
        def __init__(self, *args: Any, **style: Any) -> None:
            super().__init__(*args, **style | {"delay": 2})

    try:
        return Path(snapshot_download(name, allow_patterns=patterns, tqdm_class=OnlyIfSlow))
    except errors.GatedRepoError:
        raise UserError(f"{name} is gated. Accept its terms on its hub page, and then run `hf auth login`.") from None
    except Exception as error:  # the hub's client raises its own types, and those of its HTTP library
        raise UserError(
            f"{name} is not a folder here, and the Hugging Face hub did not give it ({cause_of(error)}). Check the "
            "name and the connection. To train with no download, use --init scratch."
        ) from None


def _weight_files(folder: Path) -> list[Path]:
    for name in (WEIGHTS, "pytorch_model.bin"):
        if (folder / name).is_file():
            return [folder / name]
        if (index := folder / f"{name}.index.json").is_file():
            return sorted({folder / Path(shard).name for shard in read_json(index).get("weight_map", {}).values()})
    return []


def read_weights(folder: Path) -> Weights:
    """Float32 copies in memory, so that the files may be replaced while the model lives."""
    if not (paths := _weight_files(folder)):
        raise UserError(f"{folder} has no {WEIGHTS} or pytorch_model.bin. Copy or download the whole model.")
    return {name: tensor for path in paths for name, tensor in read_weight_file(path).items()}


def read_weight_file(path: Path) -> Weights:
    weights = {}
    try:
        stored = torch.load(path, "cpu", weights_only=True) if path.suffix == ".bin" else load_file(path)
        for name, tensor in stored.items():
            for new, old in _WEIGHT_NORM.items():
                name = name.replace(new, old)
            # Contiguous, since fused AdamW reads a weight and its gradient in memory order.
            weights[name] = tensor.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
    except Exception as error:  # a damaged or unsafe file fails in many ways
        raise UserError(
            f"{path} is missing, damaged, or holds more than tensors ({type(error).__name__}). Fetch it again."
        ) from None
    for name in [name for name, tensor in weights.items() if not tensor.sum().isfinite()]:
        if not name.endswith("masked_spec_embed"):  # Transformers can save that one uninitialised
            raise UserError(f"{path} holds NaN or infinite weights, in {name}. Use an earlier checkpoint.")
        del weights[name]
    return weights


def write_weights(path: Path, weights: Weights) -> None:
    path.unlink(missing_ok=True)  # it may be a link to the hub's cache, or to another checkpoint's weights
    save_file({name: tensor.contiguous().cpu() for name, tensor in weights.items()}, path, {"format": "pt"})
    path.chmod(path.parent.stat().st_mode & 0o666)  # safetensors leaves it private to its owner


class _WithoutInitialisation(torch.overrides.TorchFunctionMode):
    """Filling weights with random numbers takes seconds, and is wasted on those about to be replaced."""

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        if func.__name__ in ("uniform_", "normal_", "kaiming_uniform_"):
            return args[0] if args else kwargs["tensor"]
        return func(*args, **(kwargs or {}))


def build_model(make: Callable[[], M], weights: Weights | None, source: str, ignore: tuple[str, ...] = ()) -> M:
    """A model with exactly these weights, or random ones for None. `ignore` matches extras that are expected."""
    if weights is None:
        return make().eval()
    with _WithoutInitialisation(), torch.random.fork_rng(devices=[]):
        model = make()
    wanted = model.state_dict()
    extra = [name for name in weights if name not in wanted and not any(fnmatch(name, glob) for glob in ignore)]
    faults = [f"{name} is missing" for name in wanted if name not in weights]
    faults += [f"{name} is unexpected" for name in extra]
    faults += [
        f"{name} has shape {tuple(weights[name].shape)}, not {tuple(tensor.shape)}"
        for name, tensor in wanted.items()
        if name in weights and weights[name].shape != tensor.shape
    ]
    if faults:
        more = f", and {len(faults) - 3} more" if len(faults) > 3 else ""
        raise UserError(f"The weights in {source} do not fit its config.json: {'; '.join(faults[:3])}{more}.")
    model.load_state_dict({name: weights[name] for name in wanted}, assign=True)
    return model.eval()


class ModelFiles:
    """A model folder's files other than the weights. Those that minasr does not change are saved as they came."""

    def __init__(self, source: str, contents: dict[str, bytes]) -> None:
        self.source, self.contents = source, contents

    @classmethod
    def read(cls, folder: Path, source: str) -> "ModelFiles":
        files = cls(source, {name: (folder / name).read_bytes() for name in SMALL_FILES if (folder / name).is_file()})
        check_format(files.json(META), folder / META)
        # The nested feature settings win over the flat file, so they are moved there: a stale copy would hide it.
        nested = files.json("processor_config.json")
        files.contents.pop("processor_config.json", None)
        if features := nested.get("feature_extractor") or nested.get("audio_processor"):
            files.set("preprocessor_config.json", features)
        files.require("preprocessor_config.json", sampling_rate=SAMPLE_RATE)
        for name in {"config.json", "preprocessor_config.json", "tokenizer_config.json"} & files.contents.keys():
            # Its language model is not saved with ours, and AutoProcessor would look for it.
            files.contents[name] = files.contents[name].replace(b'"Wav2Vec2ProcessorWithLM"', b'"Wav2Vec2Processor"')
        return files

    def bytes(self, name: str) -> bytes:
        if name not in self.contents:
            raise UserError(f"{self.source} has no {name}. Copy it from the model that this one was made from.")
        return self.contents[name]

    def json(self, name: str, required: bool = False) -> dict[str, Any]:
        """Empty if there is no such file, unless it is required."""
        with self.reading(name):
            return dict(json.loads(self.bytes(name) if required else self.contents.get(name, b"{}")))

    def set(self, name: str, value: dict[str, Any]) -> None:
        self.contents[name] = (json.dumps(value, indent=2) + "\n").encode()

    def update(self, name: str, without: tuple[str, ...] = (), **values: Any) -> None:
        self.set(name, {key: value for key, value in self.json(name).items() if key not in without} | values)

    def require(self, name: str, **implemented: Any) -> None:
        """Refuse an option that minasr would otherwise ignore. A tuple lists the values that it implements."""
        stored = self.json(name)
        for option, allowed in implemented.items():
            allowed = allowed if isinstance(allowed, tuple) else (allowed,)
            if stored.get(option) is not None and stored[option] not in allowed:
                raise UserError(
                    f"{name} in {self.source} sets {option} to {stored[option]!r}, which minasr does not "
                    f"implement. It supports {' or '.join(map(repr, allowed))}."
                )

    def config(self, kind: type[T]) -> T:
        """A model's settings, from config.json and the feature extractor's file."""
        options = ("hidden_act", "feat_extract_activation", "activation_function")
        self.require("config.json", quantization_config=None, **dict.fromkeys(options, tuple(ACTIVATIONS)))
        return self.record(kind, "config.json", **self.json("preprocessor_config.json"))

    def record(self, kind: type[T], file: str, /, **defaults: Any) -> T:
        """A dataclass, from the keys of a JSON file that it has fields for."""
        stored = defaults | {key: value for key, value in self.json(file).items() if value is not None}
        values = {}
        for field in fields(kind):  # type: ignore[arg-type]
            if (value := stored.get(field.name)) is not None:
                values[field.name] = value
                if not isinstance(value, _JSON_TYPES.get(field.type, object)) or (field.type is int and value < 0):
                    raise UserError(f"{file} in {self.source} has the bad value {value!r} for {field.name}. Mend it.")
        return kind(**values)

    @contextmanager
    def reading(self, name: str) -> Iterator[None]:
        """Blame this file for whatever goes wrong in using what it says."""
        try:
            yield
        except (UserError, OSError, MemoryError):
            raise
        except Exception as error:
            raise UserError(f"{name} in {self.source} is damaged ({cause_of(error)}). Fetch it again.") from error

    def check_vocabulary(self, name: str, ids: Collection[int], outputs: int) -> None:
        """Transformers adds up to two special tokens to one side or the other, and no model writes those."""
        if len(set(ids).symmetric_difference(range(outputs))) > 2:
            raise UserError(
                f"{name} in {self.source} has {len(ids)} tokens, and the model has {outputs} outputs. "
                "Copy the tokenizer's files from the model that they belong to."
            )

    def added_tokens(self) -> dict[str, int]:
        listed = self.json("tokenizer_config.json").get("added_tokens_decoder", {})
        return self.json("added_tokens.json") | {entry["content"]: int(index) for index, entry in listed.items()}
