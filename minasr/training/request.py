"""What the user asks for: checked before any work is done, and compared with the run that its folder may hold."""

from collections.abc import Collection
from dataclasses import asdict, dataclass, replace
from itertools import count
from pathlib import Path
from typing import Any

from minasr.config import FIELDS, PATH_LISTS, TrainConfig
from minasr.core.types import UserError
from minasr.data import leaks
from minasr.data.corpus import Corpus
from minasr.data.formats.sources import as_list
from minasr.models.checkpoint import Checkpoint
from minasr.models.loading import families_for
from minasr.models.registry import families, family_named, plugin_flags
from minasr.options import flag, refuse_flags
from minasr.training.activation_cache import ActivationCache
from minasr.training.corpora import Data
from minasr.training.folder import STATE, RunFolder
from minasr.training.initial import CallersModel, InitialModel
from minasr.training.weights import Loss
from minasr.utils import log, plural, shell_command


@dataclass(frozen=True)
class Request:
    config: TrainConfig  # its model is named and its paths are absolute. Other settings may still be None.
    rows: dict[str, Any]  # "train" and "valid" rows in memory, in place of the config's corpora
    initial: InitialModel
    loss: Loss | None  # in place of the model's own
    activations: ActivationCache  # for the output of frozen layers
    scores_test: bool = True  # a first round and a search's trials only keep its audio out of training


def make_request(
    config: TrainConfig,
    train: Any = None,
    valid: Any = None,
    checkpoint: Checkpoint | None = None,
    loss: Loss | None = None,
) -> Request:
    """From the arguments of `minasr.train`."""
    rows = {use: data for use, data in (("train", train), ("valid", valid)) if data is not None}
    if checkpoint:
        if config.unlabelled:
            raise UserError("`unlabelled` needs a model that `init` names. Save this checkpoint, and name its folder.")
        init = "scratch" if checkpoint.random_weights == "all" else checkpoint.files.source
        config = replace(config, model=checkpoint.family.name, init=init)
    config = completed(config, rows)
    initial = CallersModel(checkpoint, config) if checkpoint else InitialModel()
    return Request(config, rows, initial, loss, ActivationCache(config.cache_gb * 1e9))


def completed(config: TrainConfig, rows: Collection[str] = ()) -> TrainConfig:
    """The config checked, with its model and absolute paths. `rows` names the corpora that are given in memory."""
    if "valid" in rows and "train" not in rows and not config.train and not config.unlabelled:
        raise UserError("Validation rows were given without training data. Pass train= too.")
    replaced_by_rows: dict[str, Any] = dict.fromkeys(rows)
    config = with_model(replace(config, **replaced_by_rows))
    check_options(config)
    if config.unlabelled and not (config.teacher or config.train or "train" in rows):
        raise UserError("--unlabelled needs a --teacher to label it, or --train for the model to learn from first.")
    config = config.with_absolute_paths("train" in rows, family_named(config.model).needs_text)
    if config.init and Path(config.init).is_relative_to(config.out or ""):
        raise UserError(f"--init is inside {config.out}, and would be overwritten. Choose another --out.")
    return config


def with_model(config: TrainConfig) -> TrainConfig:
    """With no --model, it is that of the run which is resumed, or else that of --init, or else ctc."""
    if config.model:
        return config
    folder = RunFolder(Path(config.out or "").expanduser())
    if config.out and (folder.last / STATE).exists() and (stored := folder.stored()):
        return replace(config, model=stored["settings"]["model"])
    if config.init and config.init != "scratch":
        return replace(config, model=next(families_for(config.init)).name)
    return replace(config, model="ctc")


def check_options(config: TrainConfig) -> None:
    """Refuse settings that contradict each other, or that belong to another kind of model."""
    family = family_named(config.model)
    own_options = {name for other in families() if other.name == family.name for name in other.options}
    others = sorted({name for other in families() for name in other.options} - own_options)
    given = [name for name in others if getattr(config, name) or getattr(config, name) is False]
    if not family.needs_text:
        about_text = ("retain", "keep_empty", "unlabelled", "letters", "keep_case", "metric", "test")
        given += [name for name in about_text if getattr(config, name)]
    refuse_flags(given, f"--model {config.model}")

    from_scratch = (config.init or family.default_init) == "scratch"
    for name in ("size", "vocab_size"):
        if getattr(config, name) and not from_scratch:
            raise UserError(f"{flag(name)} applies only to a new model. Add --init scratch, or leave it out.")
    for name in ("lora", "start_share"):
        if getattr(config, name) and from_scratch:
            raise UserError(f"{flag(name)} needs a trained model, and this starts from scratch. Name one with --init.")
    for name in ("teacher", "lm", "hotwords", "trust"):
        if getattr(config, name) and not config.unlabelled:
            raise UserError(f"{flag(name)} is for labelling audio. Name that with --unlabelled, or leave it out.")
    if config.lm and not Path(config.lm).expanduser().is_file():
        raise UserError(f"{config.lm} does not exist. Check --lm.")
    if config.packing and config.ctc_weight:
        raise UserError("--ctc-weight cannot align the timestamps and prompts of packed windows. Use --no-packing.")
    if config.weights and len(config.weights) != max(len(as_list(config.train)), 1):
        raise UserError("--weights needs one number for each --train corpus, in the same order.")


def resume_keys(request: Request, data: Data) -> dict[str, Any]:
    """What a run stores, so that it can tell whether a later request is for the same run."""
    own_parts = {"own_model": isinstance(request.initial, CallersModel), "own_loss": bool(request.loss)}
    return {"given": asdict(request.config), "corpus": data.fingerprint, "channels": data.channels_key, **own_parts}


def resumed_settings(request: Request, stored: dict[str, Any]) -> TrainConfig:
    """The stored settings, with the changes that a resumed run allows. Any other change is refused."""
    config, settings = request.config, stored["settings"]
    for argument, is_given, was_given in (
        ("checkpoint", isinstance(request.initial, CallersModel), stored["own_model"]),
        ("loss", bool(request.loss), stored["own_loss"]),
    ):
        if is_given != was_given:
            raise UserError(
                f"{config.out} holds a run that was begun {'with' if was_given else 'without'} "
                f"minasr.train({argument}=...). Resume it in the same way, or choose another --out."
            )

    asked = {name: value for name, value in asdict(config).items() if value is not None}
    asked |= {"train": config.train, "valid": config.valid}  # a --test that is left off stays held out
    if "epochs" in asked or "max_steps" in asked:  # either limit replaces both
        asked |= {"epochs": config.epochs, "max_steps": config.max_steps}

    for name, default in (("init", family_named(config.model).default_init), ("teacher", None)):
        if name not in asked and stored["given"].get(name) not in (None, default):
            asked[name] = default  # leaving it off asks for the default

    changes, allowed, refused = {}, [], []
    for name, value in asked.items():
        description = f"{flag(name)} {settings.get(name)} -> {value}"
        if name in (*PATH_LISTS, "out") and name != "unlabelled":  # folders may move; their rows are compared later
            changes[name] = value
        elif value == settings.get(name, FIELDS[name].default):
            continue
        elif FIELDS[name].metadata["may_change"]:
            changes[name] = value
            allowed.append(description)
        elif value != stored["given"].get(name):  # "English" is stored as "en", and is no change
            refused.append(description)
    if refused:
        raise different_run_error(config, "; ".join(refused))
    if changes.keys() & {"epochs", "max_steps"} and not (config.eval_every or stored["given"].get("eval_every")):
        changes["eval_every"] = None  # it follows the run's length
    if allowed:
        log.info("Continuing the run with %s.", "; ".join(allowed))
    return TrainConfig(**settings | changes)


def check_same_corpus(config: TrainConfig, data: Data, stored: dict[str, Any], folder: RunFolder) -> None:
    if changed := folder.changed_audio([data.train, data.valid]):
        recordings = plural(len(changed), "recording")
        raise different_run_error(config, f"its corpus has lost or changed {recordings}: {', '.join(changed[:8])}")
    if data.fingerprint != stored["corpus"]:
        raise different_run_error(config, f"its corpus was ({stored['corpus']}) and is now ({data.fingerprint})")
    if stored.get("channels", data.channels_key) != data.channels_key:
        raise different_run_error(config, "its rows had other channels or sound tracks")
    test = data.test.clips if data.test else Corpus(())
    if test and (known := folder.on_rank_zero(lambda: leaks.trained_on(folder.path, test))):
        count, first = plural(len(known), "clip"), test[known[0]].where
        raise UserError(f"This run has trained on {count} of --test, such as {first}. Give other recordings.")


def different_run_error(config: TrainConfig, difference: str) -> UserError:
    new_out = next(name for number in count(2) if not Path(name := f"{config.out}-{number}").exists())
    meant = replace(config, init=str(Path(config.out or "", "best")), out=new_out, size=None, vocab_size=None)
    if config.weights:  # a teacher's labels have a weight too, which the user did not give
        meant = replace(meant, weights=config.weights[: len(as_list(config.train))] or None)
    return UserError(
        f"{config.out} holds a run that differs from this one: {difference}. To start from its best model with "
        f"the new settings, run:\n  {shell_command('minasr', 'train', *meant.as_flags(), *plugin_flags())}\n"
        "To start afresh, only choose another --out."
    )
