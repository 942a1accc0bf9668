"""`minasr lm`: the estimate, its ARPA file, and the command."""

import json
import math
import string
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

import minasr
from minasr.core.types import UserError
from minasr.decoding.ngrams import TokenModel, read_header
from minasr.lm import build, kneser_ney
from minasr.lm.kneser_ney import arpa_lines, header_line
from minasr.options import ReadOptions
from minasr.records import Clip

from helpers import read_jsonl, sung

PIECES = [b"a", b"b", b"c", b"d"]
SENTENCES = st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=9), min_size=1, max_size=25)


def through_arpa(sentences, order):
    text = "".join(arpa_lines(kneser_ney.estimate(sentences, len(PIECES), order), "abcd"))
    Path("lm.arpa").write_text(header_line({"weight": 1, "bonus": 0, "characters": True}) + text)
    return TokenModel(Path("lm.arpa"), read_header(Path("lm.arpa")), PIECES)


def chances_after(model, tokens):
    state = model.start
    for token in tokens:
        state, _ = model.score(state, model.tokens[token])
    return [math.exp(model.score(state, code)[1]) for code in (*model.tokens, model.end)]


@given(SENTENCES, st.integers(2, 5), st.lists(st.integers(0, 3), max_size=6), st.sampled_from([10**6, 12]))
def test_the_chances_of_the_next_token_add_up_to_one_even_when_pruned(sentences, order, context, most):
    with mock.patch.object(kneser_ney, "MOST_NGRAMS", most):
        chances = chances_after(through_arpa(sentences, order), context)
    assert sum(chances) == pytest.approx(1, abs=1e-4) and min(chances) > 0


def test_a_token_that_only_ever_follows_one_other_is_unlikely_elsewhere():
    model = through_arpa([[0, 1]] * 20 + [[2, 2], [0, 2], [1, 2]], 2)  # b is common, but c has many contexts
    _, b, c, *_ = chances_after(model, [3])
    assert c > b and chances_after(model, [0])[1] > 0.8


def test_counting_in_portions_changes_nothing(monkeypatch):
    sentences = [[number % 3, number % 2, number % 4] for number in range(50)]
    whole = through_arpa(sentences, 3).log_probs
    monkeypatch.setattr(kneser_ney, "TOKENS_AT_ONCE", 7)
    assert through_arpa(sentences, 3).log_probs == whole


def test_kenlm_reads_the_file_and_scores_as_minasr_does():
    kenlm = pytest.importorskip("flashlight.lib.text.decoder.kenlm")
    dictionary = pytest.importorskip("flashlight.lib.text.dictionary").Dictionary(list("abcd"))
    ours, theirs = through_arpa([[0, 1, 2], [0, 1, 1], [2, 0]] * 2, 3), kenlm.KenLM("lm.arpa", dictionary)
    own_state, state = ours.start, theirs.start(False)
    for token in (0, 1, 3, 2, 0, 0):
        (own_state, own), (state, log10) = ours.score(own_state, ours.tokens[token]), theirs.score(state, token)
        assert own == pytest.approx(log10 * math.log(10), abs=1e-4)


def test_the_search_for_settings_finds_a_bowls_bottom():
    assert build.best_settings(lambda weight, bonus: abs(weight - 0.7) + abs(bonus / weight - 1.5), True)[0] == 0.7


@pytest.mark.parametrize("name", ["layer", "w2v-bert", "parakeet-ctc", "tdt", "s2t", "whisper"])
def test_a_heavy_model_makes_every_family_write_its_letters(folders, cli, name):
    Path("text.txt").write_text("do re mi fa\n" * 50 + f"do {string.punctuation}\n")
    assert cli("lm", "text.txt", "--checkpoint", folders[name], "--out", "lm.arpa.gz")[0] == 0
    asr = minasr.load(folders[name], language="en")

    def letters(**options):
        text = asr.transcribe(sung("do re"), 16000, guards=False, beam=16, **options).text
        return "".join(filter(str.isalnum, text.lower()))

    plain, fused = letters(), letters(lm="lm.arpa.gz", lm_weight=10, lm_bonus=60)
    assert fused != plain and sum(each in "doremifa" for each in fused) > 0.9 * len(fused) > 0
    assert letters(lm="lm.arpa.gz", lm_weight=0) == plain


def test_valid_chooses_the_settings_and_names_leaked_sentences(tone_model, tones, cli):
    status, out, err = cli("lm", tones["train"], "--checkpoint", tone_model, "--out", "lm", "--valid", tones["valid"])
    header = read_header(Path("lm"))
    assert status == 0 and f"weight of {header['weight']:g} and a bonus of {header['bonus']:g}" in out
    trained_on = {row["text"] for row in read_jsonl(tones["train"])}
    leaked = [row for row in read_jsonl(tones["valid"]) if row["text"] in trained_on]
    assert leaked and all(row["audio"] in err for row in leaked) and "before" in out
    scores = json.loads(cli("eval", "--checkpoint", tone_model, "--data", tones["valid"], "--lm", "lm", "--json")[1])
    assert f"{scores['wer']:.2%}" in out or f"{scores['wer']:.1%}" in out


@pytest.mark.parametrize(
    ("valid", "text", "rest"),
    [
        ("do re mi", "Fa so. Do, re-mi! La ti.\ndo re mi\ndo re", ["Fa so.", "La ti.", "do re"]),
        ("do", "Do!\ndo re", ["do re"]),
        ("今天天气很好", "你好。今天天气很好。再见", ["你好。", "再见"]),
        ("对不起", "对不起。\n对不起我来晚了", ["对不起我来晚了"]),
        ("यह बहुत अच्छा है", "मैं घर जा रहा हूँ। यह बहुत अच्छा है। कल", ["मैं घर जा रहा हूँ।", "कल"]),
        ("die [noise] Straße ist lang", "Ja. Die Straße ist lang. Nein (inaudible)", ["Ja.", "Nein"]),
    ],
)
def test_validation_sentences_are_left_out_of_the_text_and_counted(valid, text, rest, caplog):
    Path("text.txt").write_text(text, encoding="utf-8")
    checkpoint = mock.Mock(has_own_style=False, **{"tokenizer.encode": str})
    assert list(build.Sentences(checkpoint, ["text.txt"], ReadOptions(), [Clip("a.wav", valid)])) == rest
    assert "1 validation sentence" in caplog.text


@pytest.mark.parametrize(
    ("files", "lines"),
    [
        ({"a.wav": "", "a.txt": "0:01\ndo", "b.wav": "", "b.srt": "00:01.0 --> 00:02.0\nre"}, ["do", "re"]),
        ({"settings.json": "{}", "old.txt": "# minasr\n\n\\data\\\nngram 1=2"}, []),
        ({"train.csv": "audio,text\na.wav,do", "test.csv": "audio,text\nb.wav,re", "b.wav": "", "b.txt": "re"}, ["do"]),
    ],
    ids=["beside audio", "an earlier model", "a corpus with splits"],
)
def test_a_folder_gives_all_its_text(files, lines):
    for name, text in (files | {"notes.txt": "mi"}).items():
        Path(name).write_text(text)
    assert list(filter(None, build.lines_of(".", ReadOptions()))) == [*lines, "mi"]


def test_words_that_the_model_cannot_write_are_named(folders, cli):
    Path("text.txt").write_text("do re 1984 mi\nfa 1984\n")
    status, _, err = cli("lm", "text.txt", "--checkpoint", folders["layer"], "--out", "lm.arpa")
    assert status == 0 and "'1984' (2)" in err


def test_a_model_for_other_tokens_or_a_cut_file_is_refused(folders, cli):
    Path("text.txt").write_text("do re mi fa\n")
    cli("lm", "text.txt", "--checkpoint", folders["layer"], "--out", "lm.arpa")
    with pytest.raises(UserError, match="other tokens"):
        minasr.load(folders["tdt"]).transcribe(sung("do"), 16000, lm="lm.arpa")
    Path("cut.arpa").write_text(Path("lm.arpa").read_text()[:-10])
    with pytest.raises(UserError, match="Make it again"):
        minasr.load(folders["layer"]).transcribe(sung("do"), 16000, lm="cut.arpa")
    lines = Path("lm.arpa").read_text().splitlines(keepends=True)
    Path("gap.arpa").write_text("".join(lines[:-3] + lines[-2:]))
    with pytest.raises(UserError, match="its header lists"):
        minasr.load(folders["layer"]).transcribe(sung("do"), 16000, lm="gap.arpa")


def test_a_loop_under_a_language_model_gives_way_to_greedy_search(folders, cli, monkeypatch):
    Path("text.txt").write_text("fox fox\n")
    assert cli("lm", "text.txt", "--checkpoint", folders["s2t"], "--out", "lm.arpa")[0] == 0
    asr, wave = minasr.load(folders["s2t"]), sung("do re mi fa")
    greedy = asr.transcribe(wave, 16000, guards=False).text
    assert asr.transcribe(wave, 16000, guards=False, lm="lm.arpa", lm_weight=30).text != greedy
    monkeypatch.setattr("minasr.decoding.seq2seq.is_loop", lambda text: True)
    assert asr.transcribe(wave, 16000, guards=False, lm="lm.arpa", lm_weight=30).text == greedy


def test_one_unknown_character_costs_an_unspaced_line_only_that_character():
    def encode(text):
        if "鲸" in text:
            raise UserError("not in the alphabet")
        return text

    Path("text.txt").write_text("我们去看鲸明天再见", encoding="utf-8")
    checkpoint = mock.Mock(has_own_style=False, **{"tokenizer.encode": encode})
    assert list(build.Sentences(checkpoint, ["text.txt"], ReadOptions(), [])) == ["我们去看", "明天再见"]
