"""Writes a release's folder here: small runs and a search as that commit stored them, and how it scored them.

Run it in a checkout of the release, and never again with newer code:

    PYTHONPATH=.:tests python make.py /tmp/COMMIT
"""

import json
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path
from unittest import mock

import sentencepiece

import minasr

import helpers

OUT = Path(sys.argv[1])
VAD = "minasr.transcribe.vad"  # where that release has its voice detector
WAV2VEC2 = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "conv_dim": [8] * 7}
LAYERS = {"d_model": 8, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8, "encoder_layers": 1, "decoder_layers": 1}
CONFORMER = {"hidden_size": 16, "intermediate_size": 16}
# Each run -> its starting model and its settings. Between them they store every kind of file and key.
RUNS = {
    "ctc": ("ctc", {"model": "ctc", "layerdrop": 0.2, "batch_seconds": 1, "accumulate": 2, "start_share": 0.25}),
    "s2t": ("s2t", {"model": "s2t", "ctc_weight": 0.3, "batch_seconds": 2}),
    "pretrain": ("pretrain", {"model": "pretrain", "max_seconds": 0.4, "batch_seconds": 1}),
    "whisper": ("whisper", {"model": "whisper", "language": "en", "freeze": "none", "batch_seconds": 30}),
    "unpadded": ("whisper", {"model": "whisper", "language": "en", "padding": False, "lora": 2, "batch_seconds": 12}),
    "transducer": ("transducer", {"model": "transducer", "train_layers": 1, "batch_seconds": 2}),
    "w2v-bert": ("w2v-bert", {"model": "ctc", "train_layers": 1, "batch_seconds": 2}),
}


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
    helpers.save_parakeet(folder / "transducer", **CONFORMER)
    helpers.save_w2v_bert(folder / "w2v-bert", head=False, **CONFORMER)
    # The timestamps' names fill most of the tokenizer's file, and published folders do without them too.
    path = folder / "whisper" / "tokenizer.json"
    tokenizer = json.loads(path.read_text())
    tokenizer["added_tokens"] = [token for token in tokenizer["added_tokens"] if "." not in token["content"]]
    path.write_text(json.dumps(tokenizer))


def teacher(folder):
    """A model that has learnt to write the tones down, since a random one gives no label that a run would take."""
    corpus = helpers.tone_corpus(folder, "train", 120)
    sizes = {"hidden_size": 64, "conv_dim": [32] * 7, "num_hidden_layers": 0}
    init = helpers.save_pretrained_wav2vec2(folder / "init", **sizes)
    settings = {"freeze": "none", "max_steps": 300, "eval_every": 300, "batch_seconds": 4, "lr": 3e-3}
    helpers.run_training(init=init, train=corpus, out=folder / "run", **settings)
    return folder / "run"


def main():
    starting_models(OUT / "start")
    corpus = {
        "train": helpers.tone_corpus(OUT / "corpus", "train", 10),
        "valid": helpers.tone_corpus(OUT / "corpus", "valid", 3, 1),
    }
    common = {**corpus, "lr": 1e-2, "eval_every": 2, "fast": False}
    expected = {}
    for name, (start, settings) in RUNS.items():
        run = OUT / name
        test = {} if name == "pretrain" else {"test": corpus["valid"]}
        reports = helpers.run_training(**common, **settings, **test, init=OUT / "start" / start, out=run, max_steps=4)
        expected[name] = {"settings": settings, "reports": {each.kind: sorted(each.metrics) for each in reports}}
        if test:
            result = minasr.evaluate(minasr.load(run / "last"), corpus["valid"])
            expected[name] |= {"wer": result.wer, "cer": result.cer, "hypotheses": result.hypotheses}

    # Two rounds: the first on people's labels, and the second on a teacher's too.
    helpers.tone_corpus(OUT / "corpus" / "raw", "raw", 3, 5).unlink()
    settings = {"model": "ctc", "batch_seconds": 2}
    sources = {"init": OUT / "start" / "ctc", "teacher": teacher(OUT / "teacher"), "unlabelled": OUT / "corpus" / "raw"}
    with mock.patch(f"{VAD}.speech_in_clip", lambda wave: [(0.0, len(wave) / 16000)]):  # tones are not speech
        helpers.run_training(**common, **settings, **sources, out=OUT / "two-rounds", max_steps=4)
    shutil.rmtree(OUT / "teacher")  # a run that has its labels does without it
    expected["two-rounds"] = {"settings": settings}

    search = helpers.flags_of(**corpus, init=OUT / "start" / "ctc", max_steps=2, out=OUT / "search", fast=False)
    command("tune", "--trials", 2, *search)

    for needless in [*OUT.rglob(".minasr.lock"), *OUT.rglob("curves.png")]:
        needless.unlink()
    (OUT / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")


if __name__ == "__main__":
    main()
