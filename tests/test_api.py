"""The public model API, rows in memory, and the examples that are built on them."""

import ast
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
import transformers as hf

import minasr

from helpers import ROOT, read_jsonl, run_training, same_weights, sung, weights_of


@pytest.mark.parametrize("name", ["group", "wavlm", "mms", "s2t", "whisper"])
def test_collate_forward_and_save(folders, name):
    soundfile.write("b.wav", sung("mi"), 16000)
    checkpoint = minasr.load_checkpoint(folders[name], language="de" if name == "whisper" else None)
    batch = checkpoint.collate([sung("do re"), "b.wav"], ["do re", "mi"])
    output = checkpoint.model(batch)
    assert output.logits.shape == (2, output.lengths.max(), checkpoint.model.config.vocab_size)
    assert output.hidden_states.shape == (*output.logits.shape[:2], 32)
    assert output.loss == output.loss_sum / output.count and output.loss > 0
    output.loss.backward()
    torch.optim.SGD(checkpoint.model.parameters(), 0.01).step()
    checkpoint.save("saved")
    again = minasr.load_checkpoint("saved")
    assert again.model(again.collate([sung("do re"), "b.wav"], ["do re", "mi"])).loss == checkpoint.model(batch).loss
    auto = hf.AutoModelForCTC if name not in ("s2t", "whisper") else hf.AutoModelForSpeechSeq2Seq
    assert not any(auto.from_pretrained("saved", output_loading_info=True)[1].values())


@pytest.mark.parametrize("name", ["group", "s2t", "whisper"])
def test_the_loss_has_a_gradient_for_the_audio(folders, name):
    checkpoint = minasr.load_checkpoint(folders[name], language="de" if name == "whisper" else None)
    batch = checkpoint.collate([sung("do re")], ["do re"])
    batch.audio.requires_grad_()
    checkpoint.model(batch).loss.backward()
    assert batch.audio.grad.isfinite().all() and batch.audio.grad.any()


def test_a_pretrained_model_gives_hidden_states_without_text(folders):
    checkpoint = minasr.load_checkpoint(folders["pretrained"])
    assert checkpoint.model(checkpoint.collate([sung("do re mi fa")])).hidden_states.shape == (1, 46, 32)


def test_collate_names_what_it_cannot_do(folders):
    ctc = minasr.load_checkpoint(folders["group"])
    for texts, message in ((["do", "re"], "one transcript for each"), (["do 5"], "Recording 0 .* '5'")):
        with pytest.raises(minasr.UserError, match=message):
            ctc.collate([sung("do")], texts)
    with pytest.warns(UserWarning, match="says English"):
        minasr.load_checkpoint(folders["whisper"]).collate([sung("do")], ["do"])


def test_score_takes_two_lists():
    result = minasr.score(["Do, re!", "mi fa"], ["do re", "mi"])
    assert (result.wer, result.deletions, result.words, result.wer_interval) == (0.25, 1, 4, (0, 0.5))
    with pytest.raises(minasr.UserError, match="one hypothesis for each"):
        minasr.score(["do"], ["do", "re"])


def in_memory(manifest, form):
    rows = [(manifest.parent / row["audio"], row["text"]) for row in read_jsonl(manifest)]
    if form == "paths":
        return [{"audio": path, "text": text} for path, text in rows]
    if form == "arrays":
        return [
            {"audio": soundfile.read(path, dtype="int16")[0], "sample_rate": 16000, "text": text} for path, text in rows
        ]
    datasets = pytest.importorskip("datasets")
    if form == "dataset of lists":
        sounds = [{"array": soundfile.read(path)[0], "sampling_rate": 16000} for path, _ in rows]
        return datasets.Dataset.from_dict({"audio": sounds, "text": [text for _, text in rows]})
    dataset = datasets.Dataset.from_list(
        [{"audio": {"bytes": path.read_bytes()}, "sentence": text} for path, text in rows]
    )
    return dataset.cast_column("audio", datasets.Audio())


@pytest.mark.parametrize("form", ["paths", "arrays", "dataset of lists", "dataset with an Audio column"])
def test_rows_in_memory_train_resume_and_score_as_their_files_do(quick, tone_model, form):
    rows = {use: in_memory(quick[use], form) for use in ("train", "valid")}
    asr = minasr.load(tone_model)
    assert minasr.evaluate(asr, rows["valid"]).hypotheses == minasr.evaluate(asr, quick["valid"]).hypotheses
    run_training(**quick | {"out": "files"})
    config = minasr.TrainConfig(**quick | {"train": None, "valid": None}, device="cpu")
    for report in minasr.train(config, **rows):
        if report.step == 4:
            break
    assert list(minasr.train(config, **rows))[0].step == 3 and same_weights("files/last", quick["out"] / "last")


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([], "is empty"),
        ([{"audio": np.zeros(800), "text": "do"}], "row 0: an array does not say its sample rate"),
        ([{"audio": np.zeros(800), "sample_rate": 16000}], "row 0: no text column"),
        ({"audio": [], "text": []}, "must be a sequence of rows"),
    ],
)
def test_bad_rows_in_memory_are_named(tone_model, rows, message):
    with pytest.raises(minasr.UserError, match=message):
        minasr.evaluate(minasr.load(tone_model), rows)


def run_example(name, monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
    runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")


@pytest.mark.parametrize("name", ["layer", "s2t", "whisper"])
def test_the_example_with_its_own_loop_lowers_the_loss(folders, tones, monkeypatch, capsys, name):
    flags = "--steps", 12, "--lr", 3e-3, "--language", "en"
    run_example("own_loop.py", monkeypatch, folders[name], tones["train"], tones["valid"], "out", *flags)
    lines = capsys.readouterr().out.splitlines()
    losses = [float(line.split()[-1]) for line in lines[:12]]
    assert sum(losses[-3:]) < sum(losses[:3]) and lines[-1].startswith("out: WER") and weights_of("out")


def test_the_tracker_example_logs_each_step(quick, monkeypatch):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    lines = (f"{key} = '{value}'" if isinstance(value, Path) else f"{key} = {value}" for key, value in quick.items())
    Path("run.toml").write_text("\n".join(lines))
    run_example("log_to_tracker.py", monkeypatch, "run.toml")
    logged = events.EventAccumulator("tracker").Reload()
    assert [event.step for event in logged.Scalars("validation/wer")] == [0, 3, 6]
    losses = [line["loss"] for line in read_jsonl(quick["out"] / "steps.jsonl")]
    assert [event.value for event in logged.Scalars("step/loss")] == pytest.approx(losses)


def test_the_examples_use_only_the_public_api():
    for path in (ROOT / "examples").glob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            assert not (isinstance(node, ast.ImportFrom) and node.module.startswith("minasr")), path
            if isinstance(node, ast.Attribute) and ast.unparse(node.value) == "minasr":
                assert node.attr in minasr.__all__, path
