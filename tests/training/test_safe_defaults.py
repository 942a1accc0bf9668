"""What would give a wrong model, a wrong claim or a leak is put right, or stops the run before step 1."""

import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import soundfile

import minasr
from minasr.core.types import UserError
from minasr.models import lora
from minasr.training.state import RunState

from helpers import edit_json, flags_of, noise, plan_of, read_jsonl, run_training, set_up_trainer, tone, write_jsonl

ENGLISH, GERMAN, SWAHILI = "It is on the left.", "Dieses Fahrrad gehört nicht mir.", "Habari za asubuhi, rafiki."
RUSSIAN = "Я здесь."


def spoken(name, *rows):
    """Each row is a text, and the language that `detects_by_pitch` takes its audio for."""
    listed = []
    for number, (text, language) in enumerate(rows):
        wave = tone({"en": 200, "de": 400, "nl": 600}[language], 2) + 0.01 * noise(32_000, ord(name[0]) + 99 * number)
        soundfile.write(f"{name}{number}.wav", wave, 16000)
        listed.append({"audio": f"{name}{number}.wav", "text": text})
    return write_jsonl(Path(f"{name}.jsonl"), listed)


@pytest.fixture
def detects_by_pitch(monkeypatch):
    def detect(checkpoint, wave, _, expected=()):
        hertz = abs(np.fft.rfft(wave)).argmax() // 2
        return [{200: "en", 400: "de", 600: "nl"}[hertz]], [0.0]

    monkeypatch.setattr("minasr.models.whisper.encode", lambda model, waves: (waves[0], None))
    monkeypatch.setattr("minasr.models.whisper.detect_language", detect)


@pytest.fixture
def whisper(folders, detects_by_pitch):
    return {"init": folders["whisper-448"], "out": "run", "restyle": False, "packing": False}


def test_whisper_asks_about_one_row_in_another_language(whisper):
    for usual, odd in [((ENGLISH, "en"), (GERMAN, "de")), ((GERMAN, "de"), (SWAHILI, "nl"))]:
        settings = whisper | {"train": spoken("t", usual, odd, *[usual] * 28), "valid": spoken("v", usual)}
        with pytest.raises(UserError, match=f"line 2 .* language '{odd[1]}', and the run in '{usual[1]}'"):
            plan_of(**settings)
    assert plan_of(**settings, language="de").settings.language == "de"


def test_whisper_asks_about_validation_rows_too(whisper):
    with pytest.raises(UserError, match="v.jsonl, line 1"):
        plan_of(**whisper, train=spoken("t", (ENGLISH, "en")), valid=spoken("v", (GERMAN, "de")))


@pytest.mark.parametrize(("row", "language"), [((ENGLISH, "nl"), "en"), ((GERMAN, "de"), "de")])
def test_one_language_needs_no_question_even_with_an_accent(whisper, row, language):
    assert plan_of(**whisper, train=spoken("t", row, row), valid=spoken("v", row)).settings.language == language


def test_an_english_only_model_is_not_given_another_language(folders, caplog):
    init = shutil.copytree(folders["layer"], "wav2vec2-base-960h")
    german = {"train": spoken("t", (GERMAN, "de")), "valid": spoken("v", (GERMAN, "de")), "out": "run"}
    for model in (init, folders["whisper-en"]):
        with pytest.raises(UserError, match="knows no other language. Start from --init openai/whisper-small"):
            plan_of(**german, init=model)
    assert plan_of(**german, init=init, language="en") and "no other language" not in caplog.text
    assert plan_of(**german | {"train": spoken("r", (RUSSIAN, "de"))}, init=init)  # which gets a new head
    assert "no other language" in caplog.text


def test_dropout_on_whisper_is_refused(folders, tones):
    with pytest.raises(UserError, match="Leave --dropout out"):
        plan_of(**tones, init=folders["whisper"], out="run", language="en", dropout=0.1)


def test_too_little_disk_stops_a_new_run(quicker, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=1000))
    with pytest.raises(UserError, match="MB of disk"):
        run_training(**quicker)


@pytest.mark.parametrize(("end", "status"), [(2.1, 0), (3, 2)])
def test_a_row_that_ends_after_its_file_is_unusable(folders, cli, end, status):
    spoken("a", (ENGLISH, "en"))
    rows = write_jsonl(Path("rows.jsonl"), [{"audio": "a0.wav", "start": 0.5, "end": end, "text": "do"}])
    for command in (["check", rows, "--init"], ["eval", "--data", rows, "--checkpoint"]):
        found, _, err = cli(*command, folders["layer"], "--no-precut")
        assert found == status and ("it ends at 2.00 s and the row at 3 s" in err) == bool(status)


def test_one_unusable_row_that_holds_most_of_the_audio_is_too_much(quick):
    soundfile.write("long.wav", noise(61 * 8000), 8000)
    train = [quick["train"], write_jsonl(Path("long.jsonl"), [{"audio": "long.wav", "text": "do"}])]
    with pytest.raises(UserError, match=r"1 of 25 training clips \(8\d.\d% of the audio\)"):
        plan_of(**quick | {"train": train})
    assert plan_of(**quick | {"train": train}, max_unusable=0.9)


def test_tags_are_not_learnt_and_change_no_fingerprint(quick, caplog):
    settings = quick | {"train": spoken("t", ("do [noise] re <unk>", "en")), "init": "scratch"}
    with set_up_trainer(**settings) as trainer:
        assert trainer.data.train[0].text.split() == ["do", "re"] and "2 tags" in caplog.text
        assert not {"<", "n"} & trainer.checkpoint.tokenizer.vocabulary.keys()
        assert trainer.data.train.fingerprint() not in trainer.data.fingerprint


def test_lora_leaves_a_frozen_head_frozen(folders):
    for is_trained in (True, False):
        model = minasr.load_checkpoint(folders["layer"]).model
        model.lm_head.requires_grad_(is_trained)
        lora.add_lora(model, 2, ["lm_head"])
        assert model.lm_head.weight.requires_grad == is_trained


def test_a_score_against_a_models_labels_is_called_agreement(quick, cli):
    for name in ("train", "valid"):
        rows = read_jsonl(quick[name])[:4]
        rows = [{"audio": str(quick[name].parent / row["audio"]), "text": "do", "labelled_by": "model"} for row in rows]
        write_jsonl(Path(f"{name}.jsonl"), rows)
    settings = quick | {"train": "train.jsonl", "valid": None, "test": "valid.jsonl", "max_steps": 1}
    status, out, _ = cli("train", *flags_of(**settings))
    card = (quick["out"] / "best" / "README.md").read_text()
    assert status == 0 and "validation agreement" in out and "test agreement" in out and "WER" not in out
    assert "| agreement |" in card and "| wer |" not in card


def test_what_people_share_has_no_path_or_transcript_and_claims_no_more_than_it_shows(
    quick, cli, tmp_path, monkeypatch
):
    monkeypatch.setattr(RunState, "_sort_key", lambda state, line, cer_may_lead: [-line["step"]])  # the latest is best
    init = Path(shutil.copytree(quick["init"], "my-secret-start"))
    edit_json(init / "config.json", _name_or_path=str(tmp_path), nested={"_name_or_path": str(tmp_path)})
    edit_json(init / "tokenizer_config.json", name_or_path=str(tmp_path), special_tokens_map_file=str(tmp_path))
    valid = [spoken(name, ("my secret words", "en")) for name in ("v", "w")]
    settings = quick | {"init": init, "valid": valid, "max_steps": 1, "keep": 1, "out": "run"}
    status, out, _ = cli("train", *flags_of(**settings))
    for path in (path for name in ("best", "last", "checkpoints") for path in Path("run", name).rglob("*.*")):
        assert b"secret" not in path.read_bytes() and str(tmp_path.parent).encode() not in path.read_bytes(), path
    assert status == 0 and "within noise" in out and "no gain is claimed" in Path("run/best/README.md").read_text()
    with pytest.raises(UserError, match="--init .*my-secret-start -> facebook/wav2vec2-base-960h"):
        plan_of(**settings | {"init": None})
