"""Find a model's folder: on disk, inside a run folder, or on the Hugging Face hub."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from minasr.core.hf_files import SMALL_FILES
from minasr.core.hf_weights import weight_files
from minasr.core.types import UserError, cause_of

PEFT = "adapter_config.json"
NEMO_CURE = (
    "Convert it to a Hugging Face folder with models/parakeet/convert_nemo_to_hf.py from Transformers' source, or name "
    "one that is converted already, such as nvidia/parakeet-tdt-0.6b-v3."
)


def locate(checkpoint: str | os.PathLike, also: Sequence[str] = (), config_only: bool = False) -> Path:
    """The model folder for a hub name, a model folder, or a run folder (which means its best/).

    From the hub come the small files, the weights, and the files named in `also`; or only the config.
    """
    path = Path(checkpoint).expanduser()
    for folder in (path, path / "best", path / ".best.new", path / "best.new"):  # those two are about to be renamed
        if (folder / "config.json").is_file() or (folder / PEFT).is_file():
            return folder
    if path.suffix == ".nemo" or (path.is_dir() and any(path.glob("*.nemo"))):
        raise UserError(f"{path} is in NeMo's format. {NEMO_CURE}")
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
        if weight_files(folder := _download(name, [*SMALL_FILES, *weights, *also])):
            break
    return folder


def _download(name: str, patterns: list[str]) -> Path:
    from huggingface_hub import errors, snapshot_download
    from huggingface_hub.utils import tqdm

    class OnlyIfSlow(tqdm):  # a model that is cached needs no progress bar
        def __init__(self, *args: Any, **style: Any) -> None:
            super().__init__(*args, **style | {"delay": 2})

    try:
        try:
            return Path(snapshot_download(name, allow_patterns=patterns, tqdm_class=OnlyIfSlow))
        except Exception as error:
            if not _is_not_found(error) or not (folder := _download_by_name(name, patterns)):
                raise
            return folder
    except errors.GatedRepoError:
        raise UserError(f"{name} is gated. Accept its terms on its hub page, and then run `hf auth login`.") from None
    except Exception as error:  # the hub's client raises its own types, and those of its HTTP library
        raise UserError(
            f"{name} is not a folder here, and the Hugging Face hub did not give it ({cause_of(error)}). Check the "
            "name and the connection. To train with no download, use --init scratch."
        ) from None


def _download_by_name(name: str, patterns: list[str]) -> Path | None:
    """Some mirrors of the hub serve a model's files, but not the list of them."""
    from huggingface_hub import hf_hub_download

    folder = None
    for file in (pattern for pattern in patterns if "*" not in pattern):
        try:
            folder = Path(hf_hub_download(name, file)).parent
        except Exception as error:
            if not _is_not_found(error):
                raise
    for shard in weight_files(folder) if folder else ():
        if not shard.exists():
            hf_hub_download(name, shard.name)
    return folder


def _is_not_found(error: BaseException) -> bool:
    return any(getattr(getattr(each, "response", None), "status_code", 0) == 404 for each in (error, error.__cause__))
