"""Rows in memory in place of a corpus's files."""

import numpy as np
import pytest
import soundfile

import minasr
from minasr.data import audio
from minasr.data.formats.sources import open_corpus
from minasr.options import ReadOptions

from helpers import read_jsonl, run_training, same_weights


def in_memory(manifest, form):
    rows = [(manifest.parent / row["audio"], row["text"]) for row in read_jsonl(manifest)]
    if form == "paths":
        return [{"audio": path, "text": text} for path, text in rows]
    if form == "arrays":
        return [
            {"audio": soundfile.read(path, dtype="int16")[0], "sample_rate": 16000, "text": text} for path, text in rows
        ]
    if form == "pandas":  # with an index that does not count from 0, as after filtering
        return pytest.importorskip("pandas").DataFrame(rows, range(5, 5 + len(rows)), ["path", "text"])
    datasets = pytest.importorskip("datasets")
    if form == "dataset of lists":
        sounds = [{"array": soundfile.read(path)[0], "sampling_rate": 16000} for path, _ in rows]
        return datasets.Dataset.from_dict({"audio": sounds, "text": [text for _, text in rows]})
    dataset = datasets.Dataset.from_list(
        [{"audio": {"bytes": path.read_bytes()}, "sentence": text} for path, text in rows]
    )
    return dataset.cast_column("audio", datasets.Audio())


@pytest.mark.parametrize("form", ["paths", "arrays", "pandas", "dataset of lists", "dataset with an Audio column"])
def test_rows_in_memory_give_the_samples_and_texts_that_their_files_do(tones, form):
    files, rows = (
        open_corpus(each, "test", ReadOptions()) for each in (tones["valid"], in_memory(tones["valid"], form))
    )
    for file, row in zip(files, rows, strict=True):
        assert row.text == file.text
        np.testing.assert_array_equal(audio.read(row), audio.read(file))


def test_rows_in_memory_train_resume_and_score_as_their_files_do(quick, tone_model):
    rows = {use: in_memory(quick[use], "arrays") for use in ("train", "valid")}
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
def test_bad_rows_in_memory_are_named(rows, message):
    with pytest.raises(minasr.UserError, match=message):
        open_corpus(rows, "test", ReadOptions())
