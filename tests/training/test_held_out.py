"""Held-out audio stays held out, whatever it is called and wherever it comes in."""

import json
import shutil
import tarfile
from collections import Counter
from pathlib import Path

import pytest
import soundfile

import minasr
from minasr.core.types import UserError
from minasr.data import audio, leaks
from minasr.data.corpus import Corpus
from minasr.data.formats.sources import open_corpus
from minasr.data.sampler import Position
from minasr.options import ReadOptions
from minasr.records import Clip
from minasr.training.corpora import for_training, read_corpora

from helpers import flags_of, noise, read_jsonl, run_training, set_up_trainer, write_jsonl


def rows_of(manifest):
    return [{"audio": str(manifest.parent / row["audio"]), "text": row["text"]} for row in read_jsonl(manifest)]


def data_of(rows=None, by_row=False, **settings):
    return for_training(read_corpora(minasr.TrainConfig(model="ctc", **settings), rows or {}, None, by_row=by_row))


def as_flac(source, target):
    soundfile.write(target, *soundfile.read(source, dtype="int16"))
    return target


@pytest.fixture(params=["small", "large"])
def any_size(request, monkeypatch):
    if request.param == "large":  # of which the checks decode only a sample
        monkeypatch.setattr("minasr.data.checks.BRIEF_CLIPS", 0)
        monkeypatch.setattr("minasr.data.checks.BRIEF_SAMPLE", 1)


@pytest.mark.parametrize("use", ["valid", "test"])
def test_rows_copies_and_other_containers_are_left_out(tones, one_clip, any_size, use):
    held = rows_of(tones["valid"])[1:]
    copies = [held[0]["audio"], str(shutil.copy(held[1]["audio"], "copy.wav")), as_flac(held[2]["audio"], "copy.flac")]
    leaked = [{"audio": name, "text": "do", "duration": 9} for name in copies]
    train = write_jsonl(Path("t.jsonl"), rows_of(tones["train"]) + leaked)
    data = data_of(train=train, **{"valid": one_clip, use: write_jsonl(Path("held.jsonl"), held)})
    assert data.shared_clips == 3 and [clip.line for clip in data.train] == list(range(1, 25))
    assert data.fingerprint.startswith("training: 27 rows")


def test_no_test_clip_is_held_out_for_validation(tones):
    tested = rows_of(tones["train"])[:16]
    data = data_of(train=tones["train"], test=write_jsonl(Path("test.jsonl"), tested), valid_share=0.15)
    assert len(data.valid) and len(data.valid) + len(data.train) == 8
    assert {row["audio"] for row in tested}.isdisjoint(clip.audio for clip in (*data.valid, *data.train))


def test_cuts_that_overlap_in_a_recording_or_its_copy_are_left_out(any_size):
    soundfile.write("a.wav", noise(160_000), 16000), soundfile.write("other.wav", noise(160_000, 1), 16000)
    as_flac("a.wav", "b.flac")
    soundfile.write("saved-cut.wav", soundfile.read("a.wav", dtype="int16")[0][64_000:96_000], 16000)
    cuts = [("a.wav", 2, 4.05), ("other.wav", 4, 6), ("b.flac", 7, 9), ("a.wav", 5, 7), ("b.flac", 3, 5)]
    rows = [{"audio": name, "start": start, "end": end, "text": "do"} for name, start, end in cuts]
    rows += [{"audio": name, "text": "do"} for name in ("b.flac", "saved-cut.wav")]
    valid = write_jsonl(Path("v.jsonl"), [{"audio": "a.wav", "start": 4, "end": 6, "text": "do"}])
    assert [clip.line for clip in data_of(train=write_jsonl(Path("t.jsonl"), rows), valid=valid).train] == [1, 2, 3]


def test_rows_in_memory_and_shards_are_checked_too(tones, one_clip, any_size):
    names = [rows_of(manifest)[0]["audio"] for manifest in (tones["train"], one_clip)]
    rows = [{"audio": soundfile.read(name, dtype="float32")[0], "sample_rate": 16000, "text": "do"} for name in names]
    Path("text").write_text("do")
    with tarfile.open("shard.tar", "w") as shard:
        for number, name in enumerate(names):
            shard.add(name, f"{number}.wav"), shard.add("text", f"{number}.txt")
    for data in (data_of({"train": rows}, valid=one_clip), data_of(train="shard.tar", valid=one_clip)):
        assert (len(data.train), data.shared_clips) == (1, 1)


def test_noise_and_retain_are_checked_too(quick, one_clip, noises):
    as_flac(rows_of(one_clip)[0]["audio"], "noises/speech.flac")
    general = write_jsonl(Path("general.jsonl"), rows_of(quick["train"]) + rows_of(quick["valid"])[:1] * 8)
    with set_up_trainer(**quick, noise=noises, retain=general) as trainer:
        assert sorted(Path(clip.audio).name for clip in trainer.data.noises) == ["long.flac", "short.wav"]
        assert {Path(clip.audio).name[:5] for clip in trainer.replay.replayed} == {"train"}


def test_a_run_with_nothing_left_is_refused(tones):
    with pytest.raises(UserError, match="Every clip of --train has audio that is held out"):
        data_of(train=tones["valid"], valid=tones["valid"])


def test_a_clip_and_its_copy_are_on_one_side_of_the_split(tones):
    rows = rows_of(tones["train"])
    copies = [row | {"audio": as_flac(row["audio"], f"{Path(row['audio']).stem}.flac")} for row in rows]
    data = data_of(train=write_jsonl(Path("twice.jsonl"), rows + copies), valid_share=0.25)
    held = Counter(Path(clip.audio).stem for clip in data.valid)
    assert set(held.values()) == {2} and len(data.train) + len(data.valid) == 48


def test_a_corpus_with_no_copies_is_split_as_by_its_rows(tones):
    train = write_jsonl(Path("t.jsonl"), rows_of(tones["train"]))
    assert data_of(train=train).fingerprint == data_of(train=train, by_row=True).fingerprint


def test_peoples_labels_are_the_ones_held_out(tones):
    rows = [row | {"labelled_by": "model"} for row in rows_of(tones["train"])] + rows_of(tones["valid"])
    valid = data_of(train=write_jsonl(Path("t.jsonl"), rows)).valid
    assert len(valid) == 3 and all(clip.line > 24 for clip in valid)


def test_only_clips_as_long_as_a_held_out_one_are_decoded_and_only_once(monkeypatch):
    for number, samples in enumerate([800, 800, 800, 900, 900]):
        soundfile.write(f"{number}.wav", noise(samples, number), 16000)
    decoded, stream = [], audio.stream
    monkeypatch.setattr(audio, "stream", lambda clip: decoded.append(clip.audio) or stream(clip))
    clips, digests = Corpus(Clip(f"{number}.wav") for number in [1, 2, 3, 4] * 2), {}
    assert [leaks.overlaps(clips, Corpus([Clip("0.wav")]), digests) for _ in range(2)] == [[], []]
    assert sorted(decoded) == ["0.wav", "1.wav", "2.wav"]


def test_the_summary_counts_them_and_the_run_knows_what_it_trained_on(quicker, cli, any_size):
    rows = rows_of(quicker["train"])
    settings = quicker | {"max_steps": 1, "test": write_jsonl(Path("test.jsonl"), rows[:2])}
    status, out, _ = cli("train", *flags_of(**settings))
    assert status == 0 and "left out 2 training clips whose audio is held out" in out
    assert json.loads((quicker["out"] / "summary.json").read_text())["shared_clips"] == 2

    asked = write_jsonl(Path("asked.jsonl"), rows[:4] + rows_of(quicker["valid"]))
    corpus = open_corpus(asked, "test", ReadOptions())
    assert [leaks.trained_on(quicker["out"] / name, corpus) for name in ("", "best", "last")] == [[2, 3]] * 3
    assert leaks.trained_on(quicker["init"], corpus) == leaks.trained_on("openai/whisper-tiny", corpus) == []
    with pytest.raises(UserError, match="has trained on 2 clips of --test"):
        run_training(**settings | {"test": asked})


def test_a_position_beyond_the_clips_that_are_left_goes_on_with_the_next_epoch(quick):
    with set_up_trainer(**quick) as trainer:
        for batch_seconds in (2, 3):
            assert next(trainer.loaders.sampler.steps(Position(0, [[batch_seconds, 99]]))).epoch == 1


def test_a_run_is_never_scored_on_what_its_starting_run_trained_on(quick, tones):
    def valid_of(**changes):
        with set_up_trainer(**settings | changes) as trainer:
            return {clip.audio for clip in trainer.data.valid}

    rows = rows_of(tones["train"])
    settings = quick | {"train": write_jsonl(Path("t.jsonl"), rows), "valid": None, "valid_share": 0.25, "max_steps": 1}
    run_training(**settings)
    held_out = valid_of()
    settings |= {"init": quick["out"], "out": "second"}
    assert valid_of() == held_out
    with pytest.raises(UserError, match="trained on every test clip"):
        valid_of(test=write_jsonl(Path("test.jsonl"), [row for row in rows if row["audio"] not in held_out]))

    assert valid_of(train=tones["valid"], valid=tones["train"]) == held_out
    new = rows_of(tones["valid"])
    settings["train"] = write_jsonl(Path("more.jsonl"), rows[3:] + new)
    assert valid_of() <= held_out | {row["audio"] for row in new}
    run_training(**settings)
    first_three = Corpus(Clip(row["audio"]) for row in rows[:3] if row["audio"] not in held_out)
    assert len(leaks.trained_on("second", first_three)) == len(first_three) > 0
    shutil.rmtree(quick["out"])
    assert run_training(**settings | {"max_steps": 2})[0].step == 1


def test_a_test_set_that_is_left_off_stays_held_out(quicker):
    test = write_jsonl(Path("test.jsonl"), rows_of(quicker["train"])[:4])
    left_out = run_training(**quicker | {"max_steps": 1}, test=test)[-1].metrics["shared_clips"]
    assert run_training(**quicker | {"max_steps": 2})[-1].metrics["shared_clips"] == left_out >= 4


def test_a_row_with_only_a_tag_is_not_taught_as_silence(tones, one_clip):
    rows = rows_of(tones["train"])[:3]
    train = write_jsonl(Path("t.jsonl"), [rows[0] | {"text": "[inaudible]"}, *rows[1:]])
    assert [len(data_of(train=train, valid=one_clip, keep_empty=keep).train) for keep in (False, True)] == [2, 3]
