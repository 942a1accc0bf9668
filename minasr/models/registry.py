"""The families that minasr knows: its own, and those that a program or a --plugin file registers.

Its own are imported at first use, so that `--help` does not wait for torch.
"""

import os
import runpy
from collections.abc import Iterable, Iterator
from functools import cache
from importlib import import_module
from typing import TYPE_CHECKING

from minasr.core.types import UserError

if TYPE_CHECKING:
    from minasr.models.family import Family

# Each value of --model -> its families, as module:class inside models/. The first is the default.
BUILT_IN = {
    "ctc": [
        "wav2vec2.family:Wav2Vec2Family",
        "w2v_bert:W2vBertFamily",
        "parakeet.family:ParakeetCTCFamily",
        "granite:GraniteFamily",
    ],
    "transducer": ["parakeet.family:TransducerFamily"],
    "s2t": ["speech2text:Speech2TextFamily"],
    "whisper": ["whisper:WhisperFamily"],
    "pretrain": ["wav2vec2.family:PretrainingFamily"],
}
REGISTERED: list["Family"] = []
PLUGINS: list[str] = []  # the files that have been run


def register(family: "Family") -> None:
    """Make a family of your own known. Where it reads the same `model_type` as one of minasr's, yours is used."""
    if isinstance(family, type) or not (getattr(family, "name", None) and getattr(family, "model_types", None)):
        raise UserError("register takes an instance of a Family that sets `name` and `model_types`.")
    REGISTERED.insert(0, family)


def load_plugins(paths: Iterable[str]) -> None:
    """Run Python files that the user has named. No file in a model folder is ever run unasked."""
    for path in map(os.path.abspath, paths):
        if not os.path.isfile(path):
            raise UserError(f"The plugin {path} is not a file. Check --plugin.")
        families_before = len(REGISTERED)
        runpy.run_path(path)
        if len(REGISTERED) == families_before:
            raise UserError(f"{path} registers no family. End it with minasr.register(YourFamily()).")
        PLUGINS.append(path)


def plugin_flags() -> list[str]:
    """What a later command needs, to know the same families."""
    return [word for path in PLUGINS for word in ("--plugin", path)]


def model_names() -> list[str]:
    """The choices of --model."""
    return list(dict.fromkeys([*BUILT_IN, *(family.name for family in REGISTERED)]))


def families() -> Iterator["Family"]:
    yield from REGISTERED
    yield from (_built_in(place) for places in BUILT_IN.values() for place in places)


def family_named(name: str | None) -> "Family":
    """The default family for a value of --model."""
    if name is None or name not in model_names():
        raise UserError(f"--model must be one of {', '.join(model_names())}, not {name!r}. Yours needs --plugin.")
    return _built_in(BUILT_IN[name][0]) if name in BUILT_IN else next(each for each in REGISTERED if each.name == name)


@cache
def _built_in(place: str) -> "Family":
    module, _, name = place.partition(":")
    return getattr(import_module(f"minasr.models.{module}"), name)()
