"""From a corpus's text to a model's targets."""

import json

import pytest
import soundfile
import torch

import minasr
from minasr.core import ctc_decoding
from minasr.core.ctc_decoding import greedy_search
from minasr.core.types import UserError
from minasr.data.corpus import Corpus
from minasr.decoding.recognizer import decoder_for
from minasr.models.loading import load_checkpoint, starting_checkpoint
from minasr.options import DecodeOptions
from minasr.records import Clip
from minasr.training.corpora import label_problem

from helpers import make_batch, noise, read_jsonl, run_training, targets_of, write_jsonl


def started(model, init, texts, **start):
    clips = [text if isinstance(text, Clip) else Clip("a.wav", text, 5.0) for text in texts]
    return starting_checkpoint(minasr.TrainConfig(model=model, init=init, **start), Corpus(clips))


def round_trip(checkpoint, text):
    return checkpoint.tokenizer.decode(targets_of(checkpoint, Clip("", text, 5.0)))


def test_labels_are_folded_and_it_is_said(folders, caplog):
    checkpoint = started("ctc", folders["group"], ["Don’t stop, well-known “friend”!"])
    assert round_trip(checkpoint, "Don’t stop, well-known “friend”!") == "DON'T STOP WELL KNOWN FRIEND"
    assert "fitted to the alphabet" in caplog.text and checkpoint.model.lm_head.out_features == 32


def test_a_few_new_letters_extend_the_head_and_keep_its_transcripts(folders):
    checkpoint, before = started("ctc", folders["group"], ["Bär Straße"]), load_checkpoint(folders["group"])
    assert round_trip(checkpoint, "Ba\u0308r Straße") == "BÄR STRAßE" and checkpoint.random_weights == "none"
    texts = [ctc_decoding.decode(each.model, each.tokenizer, [noise(16000)])[0] for each in (checkpoint, before)]
    assert texts[0] == texts[1] != ""


@pytest.mark.parametrize(
    ("text", "label"), [("Я здесь.", "я здесь"), ("किताब पढ़ो।", "किताब पढ़ो"), ("你好，世界", "你好 世界")]
)
def test_another_script_replaces_the_head(folders, text, label):
    checkpoint = started("ctc", folders["group"], [text])
    assert round_trip(checkpoint, text) == label and checkpoint.random_weights == "head"
    assert "E" not in checkpoint.tokenizer.vocabulary


def test_numerals_symbols_and_tags_are_kept_and_shown(folders, caplog):
    text = "take 2.5 mg of this medicine for $5 or 10% less [noise]"
    assert round_trip(started("ctc", folders["group"], [text]), text) == text.upper()
    assert all(part in caplog.text for part in ("in 4 words", "'2.5'", "'$5'", "'[noise]'", "spell them out"))


def test_repeats_need_a_blank_between_them(folders):
    checkpoint = load_checkpoint(folders["group"])
    assert "needs 5 frames" in label_problem(checkpoint, Clip("", "HELL", 0.1))
    loss = checkpoint.model(make_batch([noise(1600)], [targets_of(checkpoint, Clip("", "HELP", 0.1))])).loss_sum
    assert 0 < loss < torch.inf


def test_double_letters_survive(folders):
    checkpoint = load_checkpoint(folders["group"])
    assert round_trip(checkpoint, "BOOKKEEPER") == "BOOKKEEPER"
    (letter,) = checkpoint.tokenizer.encode("L")
    frames = torch.eye(32)[[letter, letter, 0, letter]]
    assert checkpoint.tokenizer.decode(greedy_search(frames, 0)[0]) == "LL"


def test_a_whisper_row_starts_with_the_decoding_prompt(folders):
    checkpoint = started("whisper", folders["whisper-448"], ["do"], language="German")
    tokenizer = checkpoint.tokenizer
    rows = [targets_of(checkpoint, Clip("", text)) for text in ("do <|endoftext|><|startoftranscript|>", "do")]
    for row in rows:
        assert row[:4] == decoder_for(checkpoint).prompt("de", DecodeOptions())
        assert row.count(tokenizer.start) == 1 and row.count(tokenizer.end) == 1 and row[-1] == tokenizer.end
    batch = make_batch([noise(800)] * 2, rows)
    batch.targets[1, len(rows[1]) :] = tokenizer.end
    assert checkpoint.model(batch).count == len(rows[0]) + len(rows[1]) - 2


def test_long_labels_and_long_clips_are_named_and_never_cut(folders, tones, tmp_path):
    soundfile.write("short.wav", noise(16000), 16000)
    soundfile.write("long.wav", noise(45 * 16000), 16000)
    rows = [("short.wav", "x" * 443), ("short.wav", "x" * 444), ("long.wav", "do")]  # the prompt and a space add 5
    train = write_jsonl(tmp_path / "train.jsonl", [{"audio": audio, "text": text} for audio, text in rows])
    settings = {"model": "whisper", "init": folders["whisper-448"], "language": "en", "restyle": False, "max_steps": 1}
    reports = run_training(
        **settings,
        train=train,
        valid=write_jsonl(tmp_path / "v.jsonl", [{"audio": str(tones["valid"].with_name("valid0.wav")), "text": "a"}]),
        out="run",
        max_unusable=0.98,
    )
    assert reports[0].metrics["train_clips"] == 1 and reports[2].loss > 0
    named = read_jsonl("run/unusable.jsonl")
    assert [row["line"] for row in named] == [2, 3]
    assert "449 decoder positions" in named[0]["reason"] and "45.00 s" in named[1]["reason"]


def test_the_language_is_remembered(folders, quick):
    run_training(
        **quick | {"init": folders["whisper"], "max_steps": 1}, model="whisper", language="Hindi", restyle=False
    )
    assert minasr.load(quick["out"] / "last").transcribe(noise(8000), 16000, guards=False).language == "hi"
    assert json.loads((quick["out"] / "last" / "minasr.json").read_text())["normalizer"] == "basic"


def test_each_row_has_its_own_language(folders):
    clips = [Clip("", "do", 1.0, language=language) for language in ("de", "ru-RU", None)]
    checkpoint = started("whisper", folders["whisper"], clips, language="hi", task="translate")
    control = checkpoint.tokenizer.control
    assert [targets_of(checkpoint, clip)[1:3] for clip in clips] == [
        [control[code], control["translate"]] for code in ("de", "ru", "hi")
    ]


def test_an_unknown_language_is_an_error(folders):
    with pytest.raises(UserError, match="no language 'klingon'"):
        started("whisper", folders["whisper"], ["do"], language="klingon")
    with pytest.raises(UserError, match="t.jsonl, line 4"):
        started("whisper", folders["whisper"], [Clip("a", "do", 1.0, language="xx", source="t.jsonl", line=4)])
    with pytest.raises(UserError, match="only English"):
        minasr.load(folders["whisper-en"]).transcribe(noise(800), 16000, language="de")


@pytest.mark.parametrize("texts", [["one", "two"], ["Ünï 25% किताब", "<unk> 你好"], ["a b c " * 50] * 40])
def test_sentencepiece_fits_any_text_with_no_unknown_tokens(texts):
    checkpoint = started("s2t", "scratch", texts)
    assert [round_trip(checkpoint, text) for text in texts] == [text.strip() for text in texts]
