"""The one loader: find a model's folder, on disk or on the Hugging Face hub, and build its checkpoint."""

import os
import re
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from minasr import migrate
from minasr.config import TrainConfig
from minasr.core.hf import GENERATION
from minasr.core.hf_files import META, SMALL_FILES, ModelFiles
from minasr.core.hf_weights import WEIGHTS, Weights, read_weights, weight_files
from minasr.core.types import UserError, cause_of
from minasr.data.corpus import Corpus
from minasr.files import read_json
from minasr.models.checkpoint import Checkpoint, Meta
from minasr.models.family import Family
from minasr.models.lazy_weights import read_lazily
from minasr.models.registry import families, family_named
from minasr.utils import log

CPU = torch.device("cpu")
WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".h5", ".msgpack", ".onnx", ".gguf", ".nemo")
PEFT = "adapter_config.json"  # marks the folder of a PEFT adapter
WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
PATH_KEYS = re.compile(r"_?name_or_path|.+_file|cache_dir")  # where Transformers notes its user's paths
NEMO_CURE = (
    "Convert it to a Hugging Face folder with models/parakeet/convert_nemo_to_hf.py from Transformers' source, or name "
    "one that is converted already, such as nvidia/parakeet-tdt-0.6b-v3."
)


def load_checkpoint(
    checkpoint: str | os.PathLike, *, language: str | None = None, model: str | None = None
) -> Checkpoint:
    """The plain model and its tokenizer, from a hub name, a model folder, or a run folder (which means its best/).

    `language` is that of Whisper's prompt, or of MMS's adapter. `model` names the family, as `--model` does.
    """
    family, files, weights = _open(checkpoint, model, may_be_random=True)
    return family.build(files, weights, language)


def load_trained(
    checkpoint: str | os.PathLike, language: str | None = None, model: str | None = None, lazy: bool = False
) -> Checkpoint:
    """As `load_checkpoint`, but a folder with no weights is an error. `lazy` is for a model about to be quantised."""
    family, files, weights = _open(checkpoint, model, may_be_random=False, lazy=lazy)
    return family.build(files, weights, language)


def starting_checkpoint(config: TrainConfig, corpus: Corpus, device: torch.device = CPU) -> Checkpoint:
    """The model that a run starts from."""
    torch.manual_seed(config.seed)
    family, weights = family_named(config.model), None
    init = config.init or family.default_init
    if init == "scratch":
        files = family.new_files(corpus, config)
    else:
        family, files, weights = _open(init, config.model, may_be_random=True)
    if weights is not None:  # the run keeps its starting model's --letters and --keep-case, unless it gives its own
        earlier = files.record(Meta, META)
        inherited = {name: getattr(earlier, name) for name in ("letters", "keep_case") if getattr(config, name) is None}
        config = replace(config, **inherited)
    return adapted(family.start(files, weights, corpus, config), corpus, config, device)


def adapted(checkpoint: Checkpoint, corpus: Corpus, config: TrainConfig, device: torch.device = CPU) -> Checkpoint:
    """The same checkpoint on the run's device, with all that follows from the corpus settled."""
    if config.letters is not None or config.keep_case is not None:
        checkpoint.meta.letters, checkpoint.meta.keep_case = config.orthography.letters or None, config.keep_case
    checkpoint.model.to(device)
    checkpoint.family.adapt(checkpoint, corpus, config)
    return checkpoint


# Reading a model folder


def _open(
    checkpoint: str | os.PathLike, wanted: str | None, may_be_random: bool, lazy: bool = False
) -> tuple[Family, ModelFiles, Weights | None]:
    """A model folder's family, its small files and its weights. None stands for random weights."""
    candidates, folder = list(families_for(checkpoint, wanted)), locate(checkpoint)
    files = ModelFiles.read(folder, os.fspath(checkpoint))
    _add_processor_from_above(files, folder)
    for name in [name for name in files.contents if name.endswith("config.json")]:
        if (shareable := _without_paths(files.json(name))) != files.json(name):
            files.set(name, shareable)
    step = migrate.check_format(files.json(META), folder / META).get("step")
    if step == 0 and folder.name == "best":
        last = folder.with_name("last")
        advice = f" The trained weights are in {last}." if last.exists() else ""
        log.warning(
            "%s is the model that its run started from: no trained checkpoint has beaten it on validation.%s",
            *(folder, advice),
        )
    never_had_weights = step is None and not any(path.suffix in WEIGHT_SUFFIXES for path in folder.iterdir())
    if may_be_random and never_had_weights and Path(checkpoint).expanduser().exists() and not weight_files(folder):
        if files.json("config.json").get("architectures"):  # only a config that was saved with a model has that
            raise UserError(
                f"{folder} has no {WEIGHTS}. Copy or download the whole model. To start from random weights "
                'instead, delete "architectures" from its config.json.'
            )
        log.warning("%s has a config and no %s, so the model starts from random weights.", folder, WEIGHTS)
        return candidates[0], files, None
    weights = read_weights(folder, read_lazily) if lazy else read_weights(folder)
    return next((family for family in candidates if family.takes(weights)), candidates[0]), files, weights


def _without_paths(settings: dict[str, Any]) -> dict[str, Any]:
    kept = {key: value for key, value in settings.items() if not (PATH_KEYS.fullmatch(key) and isinstance(value, str))}
    return {key: _without_paths(value) if isinstance(value, dict) else value for key, value in kept.items()}


def families_for(checkpoint: str | os.PathLike, wanted: str | None = None) -> Iterator[Family]:
    """The families that read its architecture. Only config.json is fetched, so that no download is in vain."""
    folder = locate(checkpoint, config_only=True)
    if (folder / PEFT).is_file() and not (folder / "config.json").is_file():
        base = read_json(folder / PEFT).get("base_model_name_or_path")
        raise UserError(
            f"{checkpoint} is a PEFT adapter for {base}, and not a whole model. "
            "Merge the two with PEFT's merge_and_unload(), and save the result with its processor."
        )
    if not (folder / "config.json").is_file():
        raise UserError(f"{checkpoint} has no config.json. If it is a .nemo model: {NEMO_CURE}")
    model_type = read_json(folder / "config.json").get("model_type")
    readers = [family for family in families() if model_type in family.model_types]
    if not readers:
        known = ", ".join(sorted({name for family in families() for name in family.model_types}))
        raise UserError(
            f"{checkpoint} holds a {model_type!r} model (see its config.json). minasr reads: {known}. "
            "For a model of your own, add its --plugin."
        )
    if wanted not in (None, *(family.name for family in readers)):
        raise UserError(
            f"{checkpoint} holds a {model_type} model, not one for --model {wanted}. Use --model {readers[0].name}."
        )
    return (family for family in readers if wanted in (None, family.name))


def _add_processor_from_above(files: ModelFiles, folder: Path) -> None:
    """Transformers' Trainer often saves the tokenizer once, in the folder that holds its checkpoint-N folders."""
    if not (re.fullmatch(r"checkpoint-\d+", folder.absolute().name) or (folder / "trainer_state.json").exists()):
        return
    above = ModelFiles.read(folder.absolute().parent, str(folder.absolute().parent)).contents
    has_tokenizer = {"vocab.json", "tokenizer.json"} & files.contents.keys()
    names = {"preprocessor_config.json"} if has_tokenizer else above.keys() - {"config.json", GENERATION, META}
    if missing := sorted((names & above.keys()) - files.contents.keys()):
        log.info("%s lacks %s, so the folder above it gives that.", folder, ", ".join(missing))
        files.contents |= {name: above[name] for name in missing}


# Finding a model folder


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
    if not is_hub_name(name):
        raise UserError(f"{name} does not exist. Give a folder, or a hub name such as openai/whisper-tiny.")
    return _from_hub(name, also, config_only)


def is_hub_name(name: str) -> bool:
    """A path whose first folder exists is never one, so that a mistyped path is not sent to the hub."""
    return bool(re.fullmatch(r"\w[\w.-]*/[\w.-]+", name)) and not Path(name).parent.is_dir()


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
            any(map(fetch, WEIGHT_FILES))  # the first that there is
            for shard in weight_files(folder):
                fetch(shard.name)
        return folder
    except errors.GatedRepoError:
        raise UserError(f"{name} is gated. Accept its terms on its hub page, and then run `hf auth login`.") from None
    except Exception as error:  # the hub's client raises its own types, and those of its HTTP library
        if status := _trouble_status(error):
            raise UserError(
                f"The Hugging Face hub answered {name} with HTTP error {status}. Try again later."
            ) from None
        raise UserError(
            f"{name} is not a folder here, and the Hugging Face hub did not give it ({cause_of(error)}). Check the "
            "name and the connection. To train with no download, use --init scratch."
        ) from None


def _trouble_status(error: BaseException) -> int | None:
    """The status, if the hub was busy or broken. Its client reports that as a file that is not in the cache."""
    status = getattr(getattr(error.__cause__ or error, "response", None), "status_code", 0)
    return status if status == 429 or status >= 500 else None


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
    except errors.LocalEntryNotFoundError as error:  # if that is from being offline, loading names a needed file
        if _trouble_status(error):
            raise
    return False
