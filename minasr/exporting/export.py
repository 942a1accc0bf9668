"""`minasr.export`: write the model and its script beside the folder, test them there, and only then name the folder."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import jinja2

from minasr.core.types import UserError
from minasr.data.corpus import Corpus
from minasr.data.formats.sources import Sources, open_corpus, sample_folder
from minasr.decoding.recognizer import load
from minasr.exporting import to_faster_whisper, to_onnx, to_sherpa_onnx, to_whisper_cpp
from minasr.exporting.proof import Proof, own_validation_set, rerun
from minasr.files import refuse_if_taken, rename
from minasr.models.checkpoint import Checkpoint
from minasr.models.loading import load_trained
from minasr.options import ReadOptions
from minasr.scoring.error_rates import Evaluation
from minasr.scoring.evaluation import score_corpus
from minasr.utils import log, require, return_freed_memory

PRECISIONS = ("fp32", "int8")
# Writes a model's files into a folder, in a precision, and returns the values that the runtime's templates need.
Writer = Callable[[Checkpoint, Path, str], dict[str, Any]]


@dataclass(frozen=True)
class Target:
    name: str  # for --to, and of its script in templates/
    package: str  # the runtime, as pip knows it
    modules: tuple[str, ...]  # that writing and running import
    writers: Mapping[Any, Writer]  # by the model's class

    def writer_for(self, checkpoint: Checkpoint) -> Writer | None:
        return next((writer for kind, writer in self.writers.items() if isinstance(checkpoint.model, kind)), None)


TARGETS = {
    target.name: target
    for target in (
        Target("onnx", "onnxruntime", ("onnxscript", "onnxruntime"), to_onnx.WRITERS),
        Target("sherpa-onnx", "sherpa-onnx", ("onnxscript", "onnxruntime", "sherpa_onnx"), to_sherpa_onnx.WRITERS),
        Target("faster-whisper", "faster-whisper", ("faster_whisper",), to_faster_whisper.WRITERS),
        Target("whisper.cpp", "pywhispercpp", ("pywhispercpp.model",), to_whisper_cpp.WRITERS),
    )
}


def export(
    model: str | os.PathLike,
    *,
    to: str,
    out: str | os.PathLike,
    data: Sources | Any = None,
    precision: str = "fp32",
    language: str | None = None,
    **reading: Any,
) -> Proof:
    """Write a model for another runtime into the new folder `out`, and return the result of its test on `data`.

    `model` is a hub name, a model folder or a run folder. `reading` are `evaluate`'s options for reading a corpus.
    """
    if to not in TARGETS or precision not in PRECISIONS:
        raise UserError(f"`to` must be one of {', '.join(TARGETS)}; and `precision` {' or '.join(PRECISIONS)}.")
    target, out = TARGETS[to], Path(out).expanduser().resolve()
    refuse_if_taken(out)
    corpus = own_validation_set(model) if data is None else open_corpus(data, "test", ReadOptions(**reading))
    if data is None:
        log.info("With no --data, testing on %s.", "the run's validation set" if corpus else "the bundled sample")

    out.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=f".{out.name}.", dir=out.parent) as scratch:
        folder = Path(scratch) / "export"
        folder.mkdir()
        values = write_model(model, language, target, folder, precision)
        for graph in sorted(folder.glob("*.onnx")) if precision == "int8" else ():
            to_onnx.quantize(graph)  # only now that the model is out of memory
        render(f"{target.name}.jinja", folder / "transcribe.py", values)
        size = sum(file.stat().st_size for file in folder.iterdir())

        original = score_in_minasr(model, language, corpus)
        return_freed_memory()
        proof = Proof(original, rerun(folder / "transcribe.py", original), size, on_sample=corpus is None)
        if proof.is_clearly_worse:
            found = "\n".join(proof.lines())
            raise UserError(f"The export is clearly worse, and was not kept.\n{found}\n{cure(precision, proof)}")
        render("README.jinja", folder / "README.md", values | {"proof": proof})

        refuse_if_taken(out)  # again, at the last moment
        if out.exists():
            out.rmdir()
        rename(folder, out)
    return proof


def write_model(
    model: str | os.PathLike, language: str | None, target: Target, folder: Path, precision: str
) -> dict[str, Any]:
    """Returns the values for the templates."""
    checkpoint = load_trained(model, language=language)
    architecture = type(checkpoint.model).__name__
    if not (write := target.writer_for(checkpoint)):
        fitting = [f"--to {name}" for name, other in TARGETS.items() if other.writer_for(checkpoint)]
        advice = f"Use {' or '.join(fitting)}." if fitting else "No --to does: serve it with minasr or Transformers."
        raise UserError(f"{model} is a {architecture}, and --to {target.name} does not take one. {advice}")
    for module in target.modules:
        require(module, "export")
    log.info("Writing the model for %s.", target.name)
    values = write(checkpoint, folder, precision)
    return values | {"target": target, "architecture": architecture, "precision": precision}


def score_in_minasr(model: str | os.PathLike, language: str | None, corpus: Corpus | None) -> Evaluation:
    """As `eval` does, but without the rows' own languages, which a script is not told."""
    clips = corpus or open_corpus(sample_folder() / "test.jsonl", "test", ReadOptions())
    asr = load(model, language=language)
    unnamed = Corpus(clip._replace(language=None) for clip in clips)
    return score_corpus(asr, unnamed, asr.options(), normalizer=None, max_unusable=1.0)


def render(template: str, path: Path, values: dict[str, Any]) -> None:
    loader = jinja2.PackageLoader("minasr.exporting")
    templates = jinja2.Environment(loader=loader, trim_blocks=True, keep_trailing_newline=True)
    path.write_text(templates.get_template(template).render(values), encoding="utf-8")


def cure(precision: str, proof: Proof) -> str:
    if precision == "int8":
        return "Try --precision fp32."
    if proof.on_sample:
        return "If the model is not for English, test it on its own speech with --data. Otherwise try another --to."
    return "Try another --to, and for a Whisper give its --language."
