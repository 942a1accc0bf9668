"""Tiny models, exported and run in the real runtimes."""

import ast
import json
import runpy
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import soundfile
import torch
from onnx import numpy_helper

import minasr
from minasr.core.ctc_decoding import frame_log_probs
from minasr.exporting import export as exporting
from minasr.exporting.export import export
from minasr.exporting.proof import Proof, own_validation_set
from minasr.models.registry import load_plugins

from helpers import ROOT, SAMPLE, noise, read_jsonl, run_python, run_training, sung, tone, write_jsonl

slow = pytest.mark.slow
SPEECH_ROWS = [row | {"audio": str(SAMPLE / row["audio"])} for row in read_jsonl(SAMPLE / "test.jsonl")[:3]]


def transcribed(folder, *files):
    done = run_python(Path(folder) / "transcribe.py", *files)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


def imported_by(script):
    nodes = list(ast.walk(ast.parse(script.read_text(encoding="utf-8"))))
    names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    names += [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    return {name.partition(".")[0] for name in names} - sys.stdlib_module_names


def assert_same_log_probs(folder, model):
    session, checkpoint = onnxruntime.InferenceSession(f"{folder}/model.onnx"), minasr.load_checkpoint(model)
    for samples in (300, 1500, 16_000, 16_160, 23_456, 200_001):
        with torch.no_grad():
            (expected,) = frame_log_probs(checkpoint.model.eval(), [noise(samples)])
        (found,) = session.run(None, {"audio": noise(samples)[None]})
        torch.testing.assert_close(torch.from_numpy(found[0]), expected, atol=1e-3, rtol=0)


@pytest.fixture(scope="module")
def tone_export(tone_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("exports") / "tones"
    return folder, export(tone_model, to="onnx", out=folder)


@slow
def test_a_run_is_tested_on_its_own_validation_set(tone_export, tone_model):
    folder, proof = tone_export
    assert not proof.on_sample and proof.original.utterances == 12 and proof.original.wer < 0.2
    assert proof.exported.hypotheses == proof.original.hypotheses
    assert "\n".join(proof.lines()) in (folder / "README.md").read_text(encoding="utf-8")
    assert [path.name for path in folder.parent.iterdir()] == ["tones"]
    assert_same_log_probs(folder, tone_model)


@slow
def test_the_folder_needs_only_its_runtime_and_holds_no_path(tone_export):
    folder, _ = tone_export
    assert imported_by(folder / "transcribe.py") == {"numpy", "soundfile", "onnxruntime"}
    assert not any(str(ROOT).encode() in file.read_bytes() for file in folder.iterdir())


@slow
def test_the_script_takes_any_rate_channels_and_length(tone_export):
    text, long_text = "do re mi", " ".join(["do re mi fa"] * 40)
    wave = np.interp(np.arange(0, len(sung(text)), 16000 / 44100), np.arange(len(sung(text))), sung(text))
    soundfile.write("stereo.flac", np.stack([wave, wave], axis=1), 44100)
    soundfile.write("long.wav", sung(long_text), 16000)  # 35 s
    soundfile.write("empty.wav", np.zeros(0), 8000)
    lines = transcribed(tone_export[0], "stereo.flac", "empty.wav", "long.wav")
    assert lines[:2] == [text, ""] and minasr.score(long_text, lines[2]).wer < 0.1


@slow
@pytest.mark.parametrize("name", ["granite", "parakeet-ctc"])
def test_a_graph_gives_the_models_log_probabilities_at_any_length(folders, name):
    assert export(folders[name], to="onnx", out="out", data=SPEECH_ROWS).changed == 0
    assert_same_log_probs("out", folders[name])


@slow
def test_a_plugins_model_exports_from_the_command_line(tones, cli):
    plugin = ROOT / "examples" / "own_encoder.py"
    load_plugins([str(plugin)])
    run_training(model="gated-conv", **tones, out="run", max_steps=1)
    status, out, _ = cli("export", "run/last", "--plugin", plugin, "--to", "onnx", "--out", "out")
    assert status == 0 and "for 7 of 7 clips" in out and "The difference is +0.00 points" in out
    assert_same_log_probs("out", "run/last")


@slow
def test_sherpa_onnx_runs_a_transducer_whose_vocabulary_has_grown(folders):
    rows = [row | {"text": "do re mi fa, the quick brown café"} for row in SPEECH_ROWS]
    corpora = {"train": write_jsonl(Path("train.jsonl"), rows[:2]), "valid": write_jsonl(Path("valid.jsonl"), rows[2:])}
    run_training(init=folders["tdt"], **corpora, out="run", max_steps=1, restyle=False)
    proof = export("run/last", to="sherpa-onnx", out="out", data=SPEECH_ROWS)
    tokens = Path("out/tokens.txt").read_text(encoding="utf-8").split()[::2]
    assert "é" in tokens and tokens[-1] == "<blk>"
    assert all(proof.exported.hypotheses) and proof.changed < 0.1


@slow
@pytest.mark.parametrize("name", ["parakeet-ctc", "w2v-bert"])
def test_sherpa_onnx_writes_the_same_text(folders, name):
    proof = export(folders[name], to="sherpa-onnx", out="out", data=SPEECH_ROWS)
    assert all(proof.exported.hypotheses) and proof.changed < 0.1
    assert imported_by(Path("out/transcribe.py")) == {"numpy", "soundfile", "sherpa_onnx"}


@slow
@pytest.mark.parametrize("to", ["faster-whisper", "whisper.cpp"])
def test_whisper_keeps_its_text_and_language_and_int8_is_smaller(to):
    """The published model, since whisper.cpp has the ids of its control tokens built in."""
    settings = {"to": to, "data": SPEECH_ROWS[:2], "language": "en"}
    full = export("openai/whisper-tiny", **settings, out="full")
    small = export("openai/whisper-tiny", **settings, out="small", precision="int8")
    assert full.changed < 0.03 and small.changed < 0.15 and small.size < 0.6 * full.size
    assert 'language="en"' in Path("full/transcribe.py").read_text(encoding="utf-8")


def spoil_weights(folder):
    graph = onnx.load(folder / "model.onnx")
    for weight in graph.graph.initializer:
        if len(weight.dims) == 2 and weight.data_type == onnx.TensorProto.FLOAT:
            weight.CopyFrom(numpy_helper.from_array(-numpy_helper.to_array(weight), weight.name))
    onnx.save(graph, folder / "model.onnx")


def spoil_one_letter(folder):
    vocabulary = json.loads((folder / "vocabulary.json").read_bytes())
    vocabulary["tokens"] = ["u" if token == "o" else token for token in vocabulary["tokens"]]
    (folder / "vocabulary.json").write_text(json.dumps(vocabulary))


@slow
@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (spoil_weights, "clearly worse"),
        (spoil_one_letter, "clearly worse"),
        (lambda folder: (folder / "model.onnx").write_bytes(b"cut short"), "does not run"),
    ],
)
def test_a_spoilt_export_fails_and_leaves_no_folder(tone_export, tone_model, tones, monkeypatch, cli, spoil, message):
    def write_spoilt(checkpoint, folder, precision):
        for name in ("model.onnx", "vocabulary.json"):
            (folder / name).write_bytes((tone_export[0] / name).read_bytes())
        spoil(folder)
        return {}

    monkeypatch.setattr(exporting.Target, "writer_for", lambda target, checkpoint: write_spoilt)
    status, out, err = cli("export", tone_model, "--to", "onnx", "--out", "exports/out", "--data", tones["train"])
    assert status == 2 and not out and message in err and "another --to" in err
    assert list(Path("exports").iterdir()) == []


@pytest.mark.parametrize(
    ("name", "to", "advice"),
    [
        ("tdt", "onnx", "Use --to sherpa-onnx."),
        ("parakeet-ctc", "whisper.cpp", "Use --to onnx or --to sherpa-onnx."),
        ("whisper", "sherpa-onnx", "Use --to faster-whisper or --to whisper.cpp."),
        ("s2t", "onnx", "No --to does"),
    ],
)
def test_another_pair_is_told_what_fits(folders, cli, name, to, advice):
    status, _, err = cli("export", folders[name], "--to", to, "--out", "out")
    assert status == 2 and advice in err and list(Path().iterdir()) == []


def test_no_file_of_the_users_is_replaced(folders, cli):
    Path("out").mkdir(), Path("out/README.md").write_text("mine")
    for out in ("out", "out/README.md"):
        status, _, err = cli("export", folders["group"], "--to", "onnx", "--out", out)
        assert status == 2 and "exists already" in err and Path("out/README.md").read_text() == "mine"


def test_a_validation_set_that_was_held_out_is_found_again(quick):
    start, *_ = run_training(**quick | {"valid": None, "max_steps": 1})
    assert len(own_validation_set(quick["out"])) == start.metrics["valid_clips"] < 24


def test_a_validation_set_that_is_gone_is_passed_over(quick, folders):
    rows = [row | {"audio": str(quick["valid"].with_name(row["audio"]))} for row in read_jsonl(quick["valid"])]
    run_training(**quick | {"valid": write_jsonl(Path("valid.jsonl"), rows), "max_steps": 1})
    assert len(own_validation_set(quick["out"] / "last")) == 7
    Path("valid.jsonl").unlink()
    assert own_validation_set(quick["out"]) is None and own_validation_set(folders["group"]) is None


@pytest.mark.parametrize(
    ("wrong_clips", "on_sample", "is_worse"),
    [(0, False, False), (3, False, False), (12, False, True), (12, True, False)],
)
def test_only_a_loss_beyond_chance_fails(wrong_clips, on_sample, is_worse):
    references = ["do re mi fa"] * 40
    exported = ["do re mi la"] * wrong_clips + references[wrong_clips:]
    proof = Proof(minasr.score(references, references), minasr.score(references, exported), 0, on_sample)
    assert proof.is_clearly_worse == is_worse


@pytest.mark.parametrize(("rate", "seconds"), [(44100, 61.3), (8000, 30), (48000, 0.2)])
def test_the_scripts_resampling_has_no_seams(tmp_path, rate, seconds):
    exporting.render("transcribe.jinja", tmp_path / "script.py", {"target": exporting.TARGETS["onnx"]})
    soundfile.write("tone.wav", tone(441.7, seconds, rate), rate, "FLOAT")
    wave, wanted = runpy.run_path("script.py")["read"]("tone.wav"), tone(441.7, seconds)
    assert len(wave) == len(wanted) and np.abs(wave - wanted)[200:-200].max() < 1e-3
