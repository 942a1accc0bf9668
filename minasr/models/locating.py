"""Find a model's folder: on disk, inside a run folder, or on the Hugging Face hub."""

import os
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from minasr import migrate
from minasr.core.hf_files import SMALL_FILES
from minasr.core.hf_weights import weight_files
from minasr.core.types import UserError, cause_of

PEFT = "adapter_config.json"
WEIGHTS = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")
NEMO_CURE = (
    "Convert it to a Hugging Face folder with models/parakeet/convert_nemo_to_hf.py from Transformers' source, or name "
    "one that is converted already, such as nvidia/parakeet-tdt-0.6b-v3."
)


def locate(checkpoint: str | os.PathLike, also: Sequence[str] = (), config_only: bool = False) -> Path:
    """The model folder for a hub name, a model folder, or a run folder (which means its best/).

    From the hub come the small files, the weights, and the files named in `also`; or only the config.
    """
    path = Path(checkpoint).expanduser()
    migrate.model_folders(path)
    for folder in (path, path / "best", path / ".best.new"):  # best/ has that name while a run is replacing it
        if (folder / "config.json").is_file() or (folder / PEFT).is_file():
            return folder
    if path.suffix == ".nemo" or (path.is_dir() and any(path.glob("*.nemo"))):
        raise UserError(f"{path} is in NeMo's format. {NEMO_CURE}")
    if path.exists():
        raise UserError(f"{path} has no config.json and no best/config.json. Give a model folder, a run or a hub name.")
    name = os.fspath(checkpoint)
    if not re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) or (path.parent / "settings.json").exists():
        raise UserError(f"{name} does not exist. Give a folder, or a hub name such as openai/whisper-tiny.")
    return _from_hub(name, also, config_only)


def _from_hub(name: str, also: Sequence[str], config_only: bool) -> Path:
    """File by file, since some mirrors of the hub serve a model's files but not the list of them."""
    from huggingface_hub import errors, try_to_load_from_cache

    if config_only and isinstance(cached := try_to_load_from_cache(name, "config.json"), str):
        return Path(cached).parent
    try:
        folder = _config_folder(name)
        fetch = partial(_fetch_if_there, name, folder)
        if not config_only:
            with ThreadPoolExecutor(len(SMALL_FILES)) as pool:
                list(pool.map(fetch, [*SMALL_FILES, *also]))
            any(map(fetch, WEIGHTS))  # the first that there is
            for shard in weight_files(folder):
                fetch(shard.name)
        return folder
    except errors.GatedRepoError:
        raise UserError(f"{name} is gated. Accept its terms on its hub page, and then run `hf auth login`.") from None
    except Exception as error:  # the hub's client raises its own types, and those of its HTTP library
        raise UserError(
            f"{name} is not a folder here, and the Hugging Face hub did not give it ({cause_of(error)}). Check the "
            "name and the connection. To train with no download, use --init scratch."
        ) from None


def _config_folder(name: str) -> Path:
    """The cache's folder for the model's newest commit, which is also the folder's name."""
    from huggingface_hub import errors, hf_hub_download

    try:
        return Path(hf_hub_download(name, "config.json")).parent
    except errors.RemoteEntryNotFoundError:
        return Path(hf_hub_download(name, PEFT)).parent


def _fetch_if_there(name: str, folder: Path, file: str) -> bool:
    """The cache remembers which files a commit has and lacks, so a second load asks nothing."""
    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

    if known := try_to_load_from_cache(name, file, revision=folder.name):
        return isinstance(known, str)
    try:
        return bool(hf_hub_download(name, file, revision=folder.name))
    except errors.HfHubHTTPError as error:
        if error.response.status_code != 404:
            raise
    except errors.LocalEntryNotFoundError:  # offline. If the file is needed, loading names it.
        pass
    return False
