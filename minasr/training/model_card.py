"""best/README.md. It is meant to be uploaded, so it holds no paths and none of the corpus's text."""

import json
import re
from contextlib import suppress
from functools import cache
from typing import Any

from huggingface_hub import metadata_load

from minasr.core.hf_files import META
from minasr.data.checks import is_model_labelled
from minasr.files import read_json
from minasr.models.loading import is_hub_name, locate
from minasr.training.trainer import Trainer
from minasr.utils import plural

FIGURES = ("wer", "cer", "accuracy", "agreement", "loss")
USAGE = """## How to load it

```python
import minasr

asr = minasr.load("FOLDER")  # this folder, or its name on the hub
print(asr.transcribe("recording.flac").text)
```

`minasr export` writes it for another runtime."""


def model_card(trainer: Trainer, test: dict[str, Any] | None) -> str:
    """`test` has the scores on the test set, once the run has ended."""
    config, checkpoint, data = trainer.plan.settings, trainer.checkpoint, trainer.data
    first, best = trainer.state.history[0], trainer.state.best
    licence = {} if config.init == "scratch" else licence_of(config.init or "")
    header = {"library_name": "transformers", "tags": ["minasr"], **licence}
    if checkpoint.family.needs_text:
        header["pipeline_tag"] = "automatic-speech-recognition"
    if is_hub_name(config.init or ""):
        header["base_model"] = config.init or ""
    if re.fullmatch("[a-z]{2,3}", config.language or ""):
        header["language"] = config.language or ""

    start = "random weights" if config.init == "scratch" else _public_name(config.init)
    paragraphs = [
        "---\n" + "".join(f"{key}: {json.dumps(value)}\n" for key, value in header.items()) + "---",
        f"# A {type(checkpoint.model).__name__} trained with minasr",
        f"It started from {start}, and took {plural(best['step'], 'step')} on {plural(len(data.train), 'clip')} "
        f"({data.train.seconds.sum() / 3600:.2f} hours), with a peak learning rate of {config.lr:g}.",
        f"These are validation figures, on the {plural(len(data.valid), 'clip')} that chose this checkpoint"
        + (f", with the `{config.normalizer}` normaliser." if config.normalizer else "."),
        _table(first, best),
        *([f"The start in this table is {trainer.initial.description}."] if trainer.initial.description else []),
    ]
    if teachers := [(clip.columns or {}).get("teacher") for clip in data.train if is_model_labelled(clip)]:
        names = " and ".join(sorted({_public_name(name) if name else "an unnamed model" for name in set(teachers)}))
        paragraphs.append(f"Of the training clips, {len(teachers):,} are model-labelled, by {names}.")
    if trainer.state.metric == "agreement":
        paragraphs.append("Validation clips are model-labelled: `agreement` is with that model, and is no WER.")
    if best.get("clear_gain") is False:
        paragraphs.append("The difference from the start is within the noise of so few clips, so no gain is claimed.")
    if test:
        clips = plural(test["best"]["utterances"], "clip")
        paragraphs.append(f"These are test figures, on {clips} that had no part in training or in that choice.")
        paragraphs.append(_table(test["start"] or {}, test["best"]))
    meta = read_json(trainer.folder.best / META)
    if meta.get("timestamps"):
        paragraphs.append("It keeps Whisper's timestamps, which long-form decoding in other runtimes depends on.")
    elif "timestamps" in meta:
        paragraphs.append("It was trained without timestamps, so cut long recordings at pauses before decoding them.")
    if meta.get("padding") is False:
        paragraphs.append("It was trained without Whisper's 30 s padding, which other runtimes still add.")
    if name := licence.get("license_name") or licence.get("license"):
        paragraphs.append(f"It inherits its starting model's licence, `{name}`. Its training data may add terms.")
    elif config.init != "scratch":
        paragraphs.append("It inherits its starting model's licence, which was not found. Look it up before sharing.")
    if checkpoint.family.needs_text:
        paragraphs.append(USAGE)
    return "\n\n".join(paragraphs) + "\n"


@cache
def licence_of(model: str) -> dict[str, str]:
    """The keys of a model's own card that give its licence. Empty if there is no card to read."""
    with suppress(Exception):  # the hub's client and its YAML parser raise types of their own
        header = metadata_load(locate(model, also=["README.md"]) / "README.md") or {}
        return {key: header[key] for key in ("license", "license_name", "license_link") if key in header}
    return {}


def _table(start: dict[str, Any], best: dict[str, Any]) -> str:
    def cell(value: float | None) -> str:
        return "n/a" if value is None else f"{value:.4f}"

    measured = [name for name in FIGURES if best.get(name) is not None]
    rows = [f"| {name} | {cell(start.get(name))} | {cell(best[name])} |" for name in measured]
    return "\n".join(["| | at the start | this model |", "| --- | --- | --- |", *rows])


def _public_name(model: str | None) -> str:
    return str(model) if is_hub_name(model or "") else "a local checkpoint"
