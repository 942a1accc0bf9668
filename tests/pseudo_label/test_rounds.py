"""`--unlabelled`: learning from a teacher's labels, honestly."""

import json
import shutil
from contextlib import closing
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import soundfile

import minasr
from minasr.data.corpus import Corpus
from minasr.distributed import World
from minasr.pseudo_label import labelling
from minasr.pseudo_label.labelling import without_known_audio
from minasr.records import Clip

from helpers import flags_of, noise, read_jsonl, run_training, same_weights, sung, tone_corpus, write_jsonl

SUNG = " ".join(["do re mi fa"] * 4)


@pytest.fixture
def taught(quick, tone_model, tmp_path):
    """Settings for a run with no labels, but for its validation set."""
    tone_corpus(tmp_path / "raw", "raw", 10, seed=5).rename(tmp_path / "truth.jsonl")
    return quick | {"train": None, "unlabelled": tmp_path / "raw", "teacher": tone_model, "max_steps": 3}


def labels_of(settings):
    return read_jsonl(settings["out"] / "model-labelled.jsonl")


@pytest.mark.parametrize("name", ["layer", "tdt", "whisper"])
def test_any_student_learns_from_labels_that_are_marked_as_a_models(folders, taught, tone_model, name):
    run_training(**taught | {"init": folders[name], "language": "en" if name == "whisper" else None})
    truth = {row["audio"]: row["text"] for row in read_jsonl("truth.jsonl")}
    assert {Path(row["audio"]).name: row["text"] for row in labels_of(taught)} == truth
    assert {(row["labelled_by"], row["teacher"]) for row in labels_of(taught)} == {("model", str(tone_model))}
    assert "model-labelled" in (taught["out"] / "best" / "README.md").read_text()
    first, last = read_jsonl(taught["out"] / "metrics.jsonl")
    assert last["loss"] < first["loss"]
    assert not [file for file in taught["out"].rglob("*") if file.suffix in (".wav", ".flac", ".npy")]


def test_with_no_human_labels_nothing_is_called_a_wer(taught, cli):
    status, out, _ = cli("train", *flags_of(**taught | {"valid": None, "valid_share": 0.3}))
    lines = read_jsonl(taught["out"] / "metrics.jsonl")
    assert status == 0 and "agreement" in out.lower() and "WER" not in out.replace("no WER", "")
    assert all("agreement" in line and line.get("wer") is None for line in lines)


def test_a_long_recording_is_cut_into_rows(taught):
    parts = [part for text in [SUNG] * 9 for part in (sung(text), 0.01 * noise(8000))]
    soundfile.write("long.wav", np.concatenate(parts), 16000)
    run_training(**taught | {"unlabelled": "long.wav"})
    rows = labels_of(taught)
    heard = minasr.load(taught["teacher"]).transcribe("long.wav").text.split()
    assert len(rows) > 1 and " ".join(row["text"] for row in rows).split() == heard and len(heard) > 130
    assert all(row["end"] - row["start"] <= 30 for row in rows)


def test_validation_audio_is_left_out_and_named(taught, caplog):
    shutil.copy(taught["valid"].with_name("valid0.wav"), "raw/copy.wav")
    run_training(**taught)
    assert len(labels_of(taught)) == 10 and "copy.wav" in caplog.text


def test_the_first_round_trains_on_no_test_clip(taught, tones):
    test = write_jsonl(Path("test.jsonl"), [{"audio": str(tones["train"].with_name("train0.wav")), "text": "do"}])
    with closing(minasr.train(minasr.TrainConfig(**taught | {"train": tones["train"], "test": test}))) as reports:
        assert next(reports).metrics["train_clips"] == 23


def test_bad_validation_rows_count_as_they_do_in_any_run(taught):
    valid = [taught["valid"], write_jsonl(Path("bad.jsonl"), [{"audio": "gone.wav", "text": "do"}])]
    with pytest.raises(minasr.UserError, match="1 of 8 validation clips"):
        run_training(**taught | {"valid": valid})
    settings = taught | {"valid": valid, "max_unusable": 0.2, "max_steps": 1}
    assert run_training(**settings)[-1].metrics["unusable_clips"] == 1

    # Nor does the run go on with other audio.
    with pytest.raises(minasr.UserError, match="--unlabelled"):
        run_training(**settings | {"unlabelled": "raw/raw0.wav"})
    soundfile.write("raw/new.wav", sung("do"), 16000)
    with pytest.raises(minasr.UserError, match="--unlabelled has other recordings"):
        run_training(**settings)


def test_a_teacher_that_is_no_better_is_named_before_step_one(folders, taught, tone_model, caplog):
    for name, student in [("stronger", folders["layer"]), ("equal", tone_model)]:
        config = minasr.TrainConfig(**taught | {"init": student, "out": name})
        with closing(minasr.train(config)) as reports:
            next(report for report in reports if report.kind == "step")
        assert ("unlikely to help" in caplog.text) == (name == "equal")


def test_with_no_usable_label_no_step_is_taken_and_no_leak_is_claimed(folders, taught, tone_model, caplog):
    summary = run_training(**taught | {"init": tone_model, "teacher": folders["layer"]})[-1].metrics
    assert summary["last"]["step"] == 0 and "no label" in summary["likely_cause"]
    assert summary["shared_clips"] == 0 and "is held out" not in caplog.text


def test_a_random_teacher_leaves_the_model_from_before_and_says_so(folders, taught, tone_model, tones, cli):
    settings = taught | {"init": tone_model, "teacher": folders["layer"], "max_steps": 8, "eval_every": 8}
    status, out, _ = cli("train", *flags_of(**settings | {"train": tones["train"], "lr": 3e-3}))
    assert status == 0 and same_weights(taught["out"] / "best", taught["out"] / "first-round" / "best")
    assert "did not help" in out and "teacher" in out


def test_with_no_teacher_the_model_teaches_itself_after_a_first_round(taught, tone_model, tones):
    reports = run_training(**taught | {"init": tone_model, "teacher": None, "train": tones["train"], "lr": 1e-5})
    assert [report.kind for report in reports].count("start") == 2 and reports[-1].kind == "end"
    assert {row["teacher"] for row in labels_of(taught)} == {str(taught["out"] / "first-round" / "best")}
    assert json.loads((taught["out"] / "settings.json").read_text())["weights"][0] >= 1 / 3


def test_a_run_that_was_stopped_between_its_rounds_goes_on_with_the_second(taught, tone_model, tones, monkeypatch):
    settings = taught | {"init": tone_model, "train": tones["train"]}
    with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):
        patched.setattr(labelling, "_label_short_clips", mock.Mock(side_effect=KeyboardInterrupt))
        run_training(**settings)
    assert {report.out for report in run_training(**settings)} == {str(taught["out"])}


def test_only_a_round_on_the_models_own_labels_masks_the_frozen_layers_output(folders, taught, tones):
    settings = taught | {"init": folders["layer"], "train": tones["train"], "train_layers": 1, "max_steps": 1}
    run_training(**settings | {"teacher": None, "out": "itself"})
    run_training(**settings | {"out": "taught"})
    stored = [Path(run, "settings.json").read_text() for run in ("itself/first-round", "itself", "taught")]
    assert [json.loads(each)["mask_frozen"] for each in stored] == [False, True, False]


def test_labelling_goes_on_where_it_was_stopped(taught, monkeypatch):
    monkeypatch.setattr(labelling, "CLIPS_IN_A_PART", 2)
    run_training(**taught | {"out": "whole"})
    done, whole = [], labelling._label_short_clips

    def stopping(clips, *arguments):
        done.append(clips)
        if len(done) == 3:
            raise KeyboardInterrupt
        return whole(clips, *arguments)

    monkeypatch.setattr(labelling, "_label_short_clips", stopping)
    with pytest.raises(KeyboardInterrupt):
        run_training(**taught)
    run_training(**taught)
    assert len(done) == 5 + 1 and labels_of(taught) == read_jsonl("whole/model-labelled.jsonl")
    assert same_weights("whole/last", taught["out"] / "last")
    assert [report.kind for report in run_training(**taught)] == ["start", "end"] and len(done) == 6


@pytest.mark.parametrize(("trust", "kept"), [("all", range(10)), ("confident", range(3, 10)), ("consistent", range(5))])
def test_a_weak_teacher_always_keeps_some_rows(trust, kept):
    rows = [Clip("a", line=at, columns={"score": at / 100, "disagreement": 0.5 + at}) for at in range(10)]
    assert [clip.line for clip in labelling.trusted(rows, trust)] == list(kept)


def test_a_partly_labelled_recording_loses_only_its_labelled_stretches():
    session = Corpus([Clip("a.wav", seconds=100.0), Clip("b.wav", seconds=50.0), Clip("c.wav", seconds=5.0)])
    train = Corpus([Clip("a.wav", "do", 10.0, 0.0, 10.0), Clip("c.wav", "re", 2.0, 1.0, 3.0)])
    valid = Corpus([Clip("a.wav", "mi", 10.0, 40.0, 50.0), Clip("a.wav", "fa", 9.5, 50.5, 60.0)])
    clips, named = without_known_audio(session, {"train": train, "valid": valid}, {}, World())
    assert [(clip.audio, clip.start, clip.end) for clip in clips] == [
        ("a.wav", 10, 40),
        ("a.wav", 60, 100),
        ("b.wav", 0, None),
    ]
    assert len(named) == 1


def test_rows_of_a_long_recording_keep_to_max_seconds(taught):
    soundfile.write("long.wav", np.concatenate([sung("do re mi fa"), 0.01 * noise(8000)] * 12), 16000)
    run_training(**taught | {"unlabelled": "long.wav", "max_seconds": 5})
    rows = labels_of(taught)
    assert sum(len(row["text"].split()) for row in rows) >= 44 and all(row["duration"] <= 5 for row in rows)


def test_the_command_that_is_suggested_for_a_changed_run_has_no_weight_for_the_teacher(taught, tones, cli):
    settings = taught | {"train": tones["train"], "max_steps": 1}
    run_training(**settings)
    status, _, err = cli("train", *flags_of(**settings | {"lr": 0.5}))
    command = next(line for line in err.splitlines() if line.startswith("  minasr")).split()[1:]
    assert status == 2 and cli(*command)[0] == 0


def test_a_whisper_labels_rows_whose_language_it_lacks(taught, folders, tmp_path):
    rows = [{"audio": f"raw/raw{number}.wav", "language": "mboshi"} for number in range(2)]
    changes = {"teacher": folders["whisper-3s"], "language": "en", "max_steps": 0}
    reports = run_training(**taught | changes | {"unlabelled": write_jsonl(tmp_path / "raw.jsonl", rows)})
    assert reports[-1].metrics["unlabelled"]["seconds"] > 0


def test_adding_unlabelled_audio_to_a_finished_run_is_named(taught, tones):
    run_training(**taught | {"train": tones["train"], "unlabelled": None, "teacher": None, "max_steps": 1})
    with pytest.raises(minasr.UserError, match="it had no --unlabelled"):
        run_training(**taught | {"train": tones["train"]})


def test_a_student_that_translates_needs_a_teacher_that_does(taught, folders):
    with pytest.raises(minasr.UserError, match="--task does not apply to a CTC model"):
        run_training(**taught | {"init": folders["whisper-3s"], "language": "de", "task": "translate"})


def test_a_corpus_that_is_held_out_whole_does_not_stop_the_second_round(taught, tones):
    rows = [row | {"audio": str(tones["train"].parent / row["audio"])} for row in read_jsonl(tones["train"])]
    corpora = [write_jsonl(Path(f"{at}.jsonl"), [row | {"speaker": at} for row in rows[at::8]]) for at in range(8)]
    assert run_training(**taught | {"train": corpora, "valid": None, "max_steps": 1})[-1].step == 1
