"""A language's own spelling: `--letters`, `--keep-case`, and what `check` says of an alphabet."""

import json

import pytest

import minasr
from minasr.text.labels import restyle
from minasr.text.normalizers import Orthography

from helpers import read_jsonl, run_training, write_jsonl

SPELLING = {"do": "dO:", "re": "r’ε", "mi": "!mi", "fa": "fá."}


@pytest.fixture
def respelt(tones, tmp_path):
    def respell(row, folder):
        return {"audio": str(folder / row["audio"]), "text": " ".join(map(SPELLING.get, row["text"].split()))}

    return {
        use: write_jsonl(tmp_path / f"{use}.jsonl", [respell(row, path.parent) for row in read_jsonl(path)])
        for use, path in tones.items()
    }


def test_letters_and_case_survive_normalising():
    assert Orthography("':!").normalize("Ka’a: !Xóõ, ba.") == "ka'a: !xóõ ba"
    assert Orthography(keep_case=True).normalize("kaL, kal!") == "kaL kal"


@pytest.mark.parametrize("name", ["layer", "w2v-bert-encoder"])
def test_the_checkpoint_remembers_them_for_labels_and_scores(folders, quick, respelt, name):
    run_training(**quick | respelt | {"init": folders[name], "max_steps": 1}, letters="':!", keep_case=True)
    asr = minasr.load(quick["out"] / "last")
    tokenizer = asr.checkpoint.tokenizer
    assert tokenizer.decode(tokenizer.encode("dO: r’ε !mi fá.")) == "dO: r'ε !mi fá"
    references = " ".join(row.normalized[0] for row in minasr.evaluate(asr, respelt["valid"]).rows)
    assert set(references.split()) == {"dO:", "r'ε", "!mi", "fá"}


def test_a_greek_letter_in_a_latin_alphabet_is_not_made_a_capital(quick, respelt):
    run_training(**quick | respelt | {"max_steps": 1})
    tokenizer = minasr.load_checkpoint(quick["out"] / "last").tokenizer
    assert "ε" in tokenizer.decode(tokenizer.encode("rε")) and "Ε" not in restyle("εbo rε", "")


def test_check_shows_the_alphabet_and_what_folding_would_remove(folders, respelt, cli):
    _, out, err = cli("check", "--init", folders["w2v-bert-encoder"], respelt["train"])
    count = sum(row["text"].count("ε") for row in read_jsonl(respelt["train"]))
    assert f"ε {count}" in out and "--letters" in out + err


def test_score_takes_them_and_counts_confused_characters(cli, tmp_path):
    (tmp_path / "r.txt").write_text("ka:n Lo\n"), (tmp_path / "h.txt").write_text("kan lo\n")
    assert json.loads(cli("score", "r.txt", "h.txt", "--json", "--letters", ":", "--keep-case")[1])["wer"] == 1
    out = cli("score", "r.txt", "h.txt", "--keep-case", "--confusions", 5, "--confusion-unit", "characters")[1]
    assert ["L", "l", "1"] in map(str.split, out.splitlines())


def test_an_unknown_language_says_to_name_a_related_one(folders, tones, cli):
    status, _, err = cli("train", "--init", folders["whisper"], "--train", tones["train"], "--language", "mboshi")
    assert status == 2 and "related" in err


def test_a_later_run_keeps_the_one_that_it_does_not_give(quick, respelt):
    settings = quick | respelt | {"max_steps": 0}
    run_training(**settings, letters="':!")
    run_training(**settings | {"init": quick["out"], "out": "second"}, keep_case=True)
    assert minasr.load_checkpoint("second").meta.orthography == Orthography("':!", keep_case=True)
