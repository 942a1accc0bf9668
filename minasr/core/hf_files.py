"""The settings and vocabulary files of a Hugging Face model folder. Nothing here knows one model from another."""

import json
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import fields
from pathlib import Path
from typing import Any, TypeVar

from minasr.core.layers import ACTIVATIONS
from minasr.core.types import SAMPLE_RATE, UserError, cause_of

T = TypeVar("T")

META = "minasr.json"  # what minasr records about a model, where Transformers has no place for it
SMALL_FILES = (
    *("config.json", "generation_config.json", "preprocessor_config.json", "processor_config.json", META),
    *("tokenizer.json", "tokenizer_config.json", "vocab.json", "merges.txt", "sentencepiece.bpe.model"),
    *("added_tokens.json", "special_tokens_map.json", "normalizer.json"),
)
_JSON_TYPES: dict[Any, Any] = {int: int, float: int | float, bool: int, str: str, Sequence[int]: list}


class ModelFiles:
    """A model folder's files other than the weights. Those that minasr does not change are saved as they came."""

    def __init__(self, source: str, contents: dict[str, bytes]) -> None:
        self.source, self.contents = source, contents

    @classmethod
    def read(cls, folder: Path, source: str) -> "ModelFiles":
        files = cls(source, {name: (folder / name).read_bytes() for name in SMALL_FILES if (folder / name).is_file()})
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

    def write(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        for name in SMALL_FILES:  # those of an earlier model would be mixed up with these
            (folder / name).unlink(missing_ok=True)
        for name, content in self.contents.items():
            (folder / name).write_bytes(content)

    def bytes(self, name: str) -> bytes:
        if name not in self.contents:
            raise UserError(
                f"{self.source} has no {name}. Copy it from the run that trained this model, "
                "or if that kept its vocabulary, from its start."
            )
        return self.contents[name]

    def json(self, name: str, required: bool = False) -> dict[str, Any]:
        """Empty if there is no such file, unless it is required."""
        with self.reading(name, TypeError):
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

    def set_config(self, config: Any) -> None:
        """The way back: record the settings that differ from those in the files."""
        stored = self.config(type(config))
        for name, value in vars(config).items():
            if value != getattr(stored, name, None):
                self.update("preprocessor_config.json" if "normalize" in name else "config.json", (), **{name: value})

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
    def reading(self, name: str, also: type[Exception] = ValueError) -> Iterator[None]:
        """Blame this file for the errors that a bad value causes. Any other is a fault in the program."""
        try:
            yield
        except UserError:
            raise
        except (ValueError, LookupError, ArithmeticError, RuntimeError, also) as error:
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
