"""Load a checkpoint as it is stored, or ready to train on a corpus. locating.py finds its folder."""

import os
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import torch

from minasr.config import TrainConfig
from minasr.core.hf import GENERATION
from minasr.core.hf_files import META, ModelFiles
from minasr.core.hf_weights import WEIGHTS, Weights, read_weights, weight_files
from minasr.core.types import UserError
from minasr.data.corpus import Corpus
from minasr.files import read_json
from minasr.migrate import check_format
from minasr.models.checkpoint import Checkpoint, Meta
from minasr.models.family import Family
from minasr.models.locating import NEMO_CURE, PEFT, locate
from minasr.models.registry import families, family_named
from minasr.utils import log

CPU = torch.device("cpu")
OTHER_WEIGHTS = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".h5", ".msgpack", ".onnx", ".gguf", ".nemo")


def load_checkpoint(
    checkpoint: str | os.PathLike, *, language: str | None = None, model: str | None = None
) -> Checkpoint:
    """The plain model and its tokenizer, from a hub name, a model folder, or a run folder (which means its best/).

    `language` is that of Whisper's prompt, or of MMS's adapter. `model` names the family, as `--model` does.
    """
    family, files, weights = _open(checkpoint, model, may_be_random=True)
    return family.build(files, weights, language)


def load_trained(checkpoint: str | os.PathLike, language: str | None = None, model: str | None = None) -> Checkpoint:
    """As `load_checkpoint`, but a folder with no weights is an error."""
    family, files, weights = _open(checkpoint, model, may_be_random=False)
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
    if weights is not None and config.letters is None and config.keep_case is None:  # it goes on spelling as it did
        earlier = files.record(Meta, META)
        config = replace(config, letters=earlier.letters, keep_case=earlier.keep_case)
    return adapted(family.start(files, weights, corpus, config), corpus, config, device)


def adapted(checkpoint: Checkpoint, corpus: Corpus, config: TrainConfig, device: torch.device = CPU) -> Checkpoint:
    """The same checkpoint on the run's device, with all that follows from the corpus settled."""
    if config.letters is not None or config.keep_case is not None:
        checkpoint.meta.letters, checkpoint.meta.keep_case = config.orthography.letters or None, config.keep_case
    checkpoint.model.to(device)
    checkpoint.family.adapt(checkpoint, corpus, config)
    return checkpoint


def families_for(checkpoint: str | os.PathLike, wanted: str | None = None) -> Iterator[Family]:
    """Those that read its architecture. Only config.json is fetched, so that no download is in vain."""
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

    def matching(name: str | None) -> Iterator[Family]:
        return (family for family in families() if model_type in family.model_types and name in (None, family.name))

    if (first := next(matching(None), None)) is None:
        known = ", ".join(sorted({name for family in families() for name in family.model_types}))
        raise UserError(
            f"{checkpoint} holds a {model_type!r} model (see its config.json). minasr reads: {known}. "
            "For a model of your own, add its --plugin."
        )
    if next(matching(wanted), None) is None:
        raise UserError(
            f"{checkpoint} holds a {model_type} model, not one for --model {wanted}. Use --model {first.name}."
        )
    return matching(wanted)


def _open(
    checkpoint: str | os.PathLike, wanted: str | None, may_be_random: bool
) -> tuple[Family, ModelFiles, Weights | None]:
    first, folder = next(families_for(checkpoint, wanted)), locate(checkpoint)
    files = ModelFiles.read(folder, os.fspath(checkpoint))
    _add_processor_from_above(files, folder)
    step = check_format(files.json(META), folder / META).get("step")
    if step == 0 and folder.name == "best":
        last = folder.with_name("last")
        advice = f" The trained weights are in {last}." if last.exists() else ""
        log.warning(
            "%s is the model that its run started from: no trained checkpoint has beaten it on validation.%s",
            *(folder, advice),
        )
    # A run's folder that has lost its weights, or a download that lacks them, is a fault and not a new model.
    never_had_weights = step is None and not any(path.suffix in OTHER_WEIGHTS for path in folder.iterdir())
    if may_be_random and never_had_weights and Path(checkpoint).expanduser().exists() and not weight_files(folder):
        log.warning("%s has a config and no %s, so the model starts from random weights.", folder, WEIGHTS)
        return first, files, None
    weights = read_weights(folder)
    return next((family for family in families_for(checkpoint, wanted) if family.takes(weights)), first), files, weights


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
