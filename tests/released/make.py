"""Writes a release's folder here: small runs as that commit stored them, what it computed from them, and its interface.

Run it in a checkout of that commit, and never again with newer code:

    PYTHONPATH=.:tests python make.py /tmp/COMMIT
"""

import argparse
import inspect
import json
import shutil
import subprocess
import sys
from dataclasses import asdict, fields
from functools import partial
from pathlib import Path

import sentencepiece

import minasr
from minasr.cli.main import build_parser

import helpers

OUT = Path(sys.argv[1])
WAV2VEC2 = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "conv_dim": [8] * 7}
LAYERS = {"d_model": 8, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8, "encoder_layers": 1, "decoder_layers": 1}
RUNS = {
    "ctc": {"model": "ctc", "augment": True, "layerdrop": 0.2, "batch_seconds": 1, "accumulate": 2},
    "s2t": {"model": "s2t", "ctc_weight": 0.3, "batch_seconds": 2},
    "pretrain": {"model": "pretrain", "max_seconds": 0.4, "batch_seconds": 1},
    "whisper": {"model": "whisper", "lora": 2, "language": "en", "freeze": "none", "batch_seconds": 60},
}
FIRST_RELEASE = not hasattr(minasr, "load_checkpoint")
if not FIRST_RELEASE:  # which had no packing, no mean with the starting weights, and no augmentation of waves
    RUNS["ctc"] |= {"speed_perturb": True, "start_share": 0.25}
    RUNS["whisper"] |= {"lora": None, "start_share": 0.25, "batch_seconds": 30}


def command(*words):
    done = subprocess.run([sys.executable, "-m", "minasr", *map(str, words)], capture_output=True, check=True)
    return done.stdout


def starting_models(folder):
    folder.mkdir(parents=True)
    helpers.save_wav2vec2(folder / "ctc", **WAV2VEC2)
    helpers.save_pretrained_wav2vec2(folder / "pretrain", **WAV2VEC2)
    trainer = sentencepiece.SentencePieceTrainer  # whose default table of normalisation rules takes 240 kB
    trainer.train = partial(trainer.train, normalization_rule_name="identity")
    helpers.save_s2t(folder / "s2t", **LAYERS | {"conv_channels": 8})
    helpers.save_whisper(folder / "whisper", **LAYERS)
    # The timestamps' names fill most of the tokenizer's file, and published folders do without them too.
    path = folder / "whisper" / "tokenizer.json"
    tokenizer = json.loads(path.read_text())
    tokenizer["added_tokens"] = [token for token in tokenizer["added_tokens"] if "." not in token["content"]]
    path.write_text(json.dumps(tokenizer))


def flags():
    (commands,) = (action for action in build_parser()._actions if isinstance(action, argparse._SubParsersAction))

    def uses(action):
        values = action.choices or {int: ["1"], float: ["0.5"]}.get(action.type, ["x"])
        if action.nargs == 0:
            return action.option_strings
        return [
            f"{flag} {value}" + (f" {value}" if action.nargs == "+" else "")
            for flag in action.option_strings
            for value in values
        ]

    return {
        name: [use for action in parser._actions if action.dest != "help" for use in uses(action)]
        for name, parser in commands.choices.items()
    }


def arguments(function):
    parameters = inspect.signature(function).parameters.values()
    return [[each.name, each.kind.name, None if each.default is each.empty else each.default] for each in parameters]


def main():
    starting_models(OUT / "start")
    corpus = {
        "train": helpers.tone_corpus(OUT / "corpus", "train", 10),
        "valid": helpers.tone_corpus(OUT / "corpus", "valid", 3, 1),
    }
    common = {**corpus, "lr": 1e-2, "eval_every": 2, "fast": False}
    expected = {}
    for name, settings in RUNS.items():
        run = OUT / name
        test = {} if name == "pretrain" else {"test": corpus["valid"]}
        reports = helpers.run_training(**common, **settings, **test, init=OUT / "start" / name, out=run, max_steps=4)
        expected[name] = {"settings": settings, "reports": {each.kind: sorted(each.metrics) for each in reports}}
        if test:
            result = minasr.evaluate(minasr.load(run / "last"), corpus["valid"])
            expected[name] |= {"wer": result.wer, "cer": result.cer, "hypotheses": result.hypotheses}
        shutil.copytree(run, OUT / "copy")
        later = helpers.run_training(**common, **settings, out=OUT / "copy", max_steps=10)
        expected[name]["later_losses"] = [each.loss for each in later if each.kind == "step"]
        shutil.rmtree(OUT / "copy")
        start = {"init": OUT / "start" / name, "restyle": False}
        fresh = helpers.run_training(**common, **settings, **start, out=OUT / "copy", max_steps=10)
        expected[name]["first_losses"] = [each.loss for each in fresh if each.kind == "step"]
        shutil.rmtree(OUT / "copy")

    search = helpers.flags_of(**corpus, init=OUT / "start" / "ctc", max_steps=2, out=OUT / "search", fast=False)
    command("tune", "--trials", 2, *search)

    scoring = ["--checkpoint", OUT / "ctc", "--data", corpus["valid"], "--compare", OUT / "start" / "ctc"]
    scoring += ["--json", "--by", "speaker", "--confusions", 1, "--hypotheses", OUT / "hypotheses.jsonl"]
    transcribing = ["--checkpoint", OUT / "ctc", OUT / "corpus" / "valid0.wav", "--format", "json", "--no-guards"]
    functions = [minasr.load, minasr.evaluate, minasr.train, minasr.Recognizer.transcribe, minasr.Recognizer.align]
    records = [minasr.Transcript, minasr.Word, minasr.Report]
    if not FIRST_RELEASE:
        functions += [minasr.load_checkpoint, minasr.score, minasr.Checkpoint.collate, minasr.Checkpoint.save]
        functions += [minasr.Transcript.srt, minasr.Transcript.vtt]
        records += [minasr.Segment, minasr.Output, minasr.Evaluation]
    interface = {
        "flags": flags(),
        "names": minasr.__all__,
        "arguments": {function.__qualname__: arguments(function) for function in functions},
        "settings": asdict(minasr.TrainConfig()),
        "fields": {kind.__name__: [each.name for each in fields(kind)] for kind in records},
        "eval": json.loads(command("eval", *scoring)),
        "hypotheses": helpers.read_jsonl(OUT / "hypotheses.jsonl")[0],
        "transcribe": json.loads(command("transcribe", *transcribing)),
    }
    (OUT / "hypotheses.jsonl").unlink()
    for needless in [*OUT.rglob(".minasr.lock"), *OUT.rglob("curves.png")]:
        needless.unlink()
    (OUT / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")
    (OUT / "interface.json").write_text(json.dumps(interface, indent=1) + "\n")


if __name__ == "__main__":
    main()
