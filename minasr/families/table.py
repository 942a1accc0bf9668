"""The table of model families, and the two ways to get a checkpoint: as it is stored, or ready to train on a corpus."""

import os

import torch

from minasr.config import TrainConfig
from minasr.data.corpus import Corpus
from minasr.families import speech2text, wav2vec2, wav2vec2_ctc, whisper
from minasr.families.checkpoint import Checkpoint, Family
from minasr.families.files import META, PEFT, ModelFiles
from minasr.families.locating import locate
from minasr.families.weights import Weights, read_weights
from minasr.types import UserError
from minasr.utils import log, read_json

FAMILIES = {
    "ctc": wav2vec2_ctc.FAMILY,
    "s2t": speech2text.FAMILY,
    "whisper": whisper.FAMILY,
    "pretrain": wav2vec2.PRETRAINING,
}


def load_checkpoint(
    checkpoint: str | os.PathLike, *, language: str | None = None, model: str | None = None
) -> Checkpoint:
    """The plain model and its tokenizer, from a hub name, a model folder, or a run folder (which means its best/).

    `language` is that of Whisper's prompt, or of MMS's adapter. `model` names the family, as `--model` does.
    """
    family, files, weights = _open(checkpoint, model)
    with files.reading("config.json"):
        return family.build(files, weights, language)


def starting_checkpoint(config: TrainConfig, corpus: Corpus) -> Checkpoint:
    """The model that a run starts from."""
    torch.manual_seed(config.seed)
    family = FAMILIES[config.model]
    init = config.init or family.default_init
    if init == "scratch":
        return family.start(None, corpus, config)
    _, files, weights = _open(init, config.model)
    with files.reading("config.json"):
        return family.start((files, weights), corpus, config)


def _families_for(checkpoint: str | os.PathLike, wanted: str | None) -> list[str]:
    """From config.json alone, so that a model that cannot be used is not downloaded."""
    folder = locate(checkpoint, config_only=True)
    if (folder / PEFT).is_file() and not (folder / "config.json").is_file():
        base = read_json(folder / PEFT).get("base_model_name_or_path")
        raise UserError(
            f"{checkpoint} is a PEFT adapter for {base}, and not a whole model. "
            "Merge the two with PEFT's merge_and_unload(), and save the result with its processor."
        )
    model_type = read_json(folder / "config.json").get("model_type")
    matching = [name for name, family in FAMILIES.items() if model_type in family.model_types]
    if not matching:
        known = ", ".join(sorted({name for family in FAMILIES.values() for name in family.model_types}))
        raise UserError(f"{checkpoint} holds a {model_type!r} model (see its config.json). minasr reads: {known}.")
    if wanted and wanted not in matching:
        raise UserError(
            f"{checkpoint} holds a {model_type} model, not one for --model {wanted}. Use --model {matching[0]}."
        )
    return matching


def _open(checkpoint: str | os.PathLike, wanted: str | None) -> tuple[Family, ModelFiles, Weights]:
    matching, folder = _families_for(checkpoint, wanted), locate(checkpoint)
    files = ModelFiles.read(folder, os.fspath(checkpoint))
    if files.json(META).get("step") == 0 and folder.name == "best":
        last = folder.with_name("last")
        log.warning(
            "%s is the model that its run started from: no trained checkpoint has beaten it on validation.%s",
            folder,
            f" The trained weights are in {last}." if last.exists() else "",
        )
    weights = read_weights(folder)
    only_pretrained = "quantizer.codevectors" in weights and "lm_head.weight" not in weights
    return FAMILIES[wanted or matching[-1 if only_pretrained else 0]], files, weights
