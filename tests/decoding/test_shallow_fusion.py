"""CTC's beam search, alone and with language models and hotwords."""

import gzip
import itertools
import math
from collections import defaultdict
from pathlib import Path
from types import SimpleNamespace

import pytest
import soundfile
import torch
from hypothesis import given
from hypothesis import strategies as st

from minasr.core.ctc_decoding import prefix_beam_search
from minasr.core.ctc_tokenizer import CharacterTokenizer
from minasr.core.types import UserError
from minasr.decoding.scorers import scorers_for
from minasr.models.checkpoint import Checkpoint, Meta
from minasr.models.wav2vec2.family import Wav2Vec2Family
from minasr.options import DecodeOptions

from helpers import sung

TOKENIZER = CharacterTokenizer({"<pad>": 0, "|": 1, "A": 2, "B": 3}, blank=0)
MODEL = SimpleNamespace(config=SimpleNamespace(vocab_size=4))
CHECKPOINT = Checkpoint(MODEL, TOKENIZER, None, Meta(), Wav2Vec2Family())
UNIGRAMS = {"<unk>": -3.0, "<s>": -99, "</s>": -1.0, "a": -2.0, "ab": -0.3, "b": -1.5}
ARPA = "\\data\\\nngram 1=6\nngram 2=1\n\n\\1-grams:\n" + "".join(
    f"{score}\t{word}\t0\n" for word, score in UNIGRAMS.items()
)
ARPA += "\n\\2-grams:\n-0.1\ta b\n\n\\end\\\n"


def enumerate_labels(log_probs):
    chances = defaultdict(float)
    for path in itertools.product(range(log_probs.shape[1]), repeat=len(log_probs)):
        label = tuple(token for token, _ in itertools.groupby(path) if token)
        chances[label] += math.exp(sum(frame[token] for frame, token in zip(log_probs.tolist(), path, strict=True)))
    return {label: math.log(chance) for label, chance in chances.items()}


def toy(frames, tokens, seed):
    return torch.randn(frames, tokens, generator=torch.Generator().manual_seed(seed)).log_softmax(-1)


@given(st.integers(0, 5), st.integers(2, 4), st.integers(0, 1000))
def test_ctc_beam_search_equals_enumeration(frames, tokens, seed):
    log_probs = toy(frames, tokens, seed)
    found = prefix_beam_search(log_probs, 0, 1000)
    assert {tuple(label): score for label, score in found} == pytest.approx(enumerate_labels(log_probs), abs=1e-5)
    assert [score for _, score in found] == sorted((score for _, score in found), reverse=True)


@pytest.fixture
def arpa(tmp_path):
    pytest.importorskip("flashlight.lib.text")
    (tmp_path / "lm.arpa").write_text(ARPA)
    return str(tmp_path / "lm.arpa")


def test_a_lower_case_model_is_folded_and_equals_enumeration(arpa, caplog):
    def by_hand(label):
        words = TOKENIZER.decode(label).lower().split()
        log10 = sum(
            -0.1 if pair == ("a", "b") else UNIGRAMS.get(pair[1], -3.0)
            for pair in itertools.pairwise(["<s>", *words, "</s>"])
        )
        return 0.7 * (log10 * math.log(10) + 3.0 * len(words) - 8.0 * sum(word not in UNIGRAMS for word in words))

    log_probs = toy(5, 4, 0)
    found = prefix_beam_search(log_probs, 0, 1000, scorers_for(CHECKPOINT, DecodeOptions(lm=arpa, lm_weight=0.7)))
    wanted = {label: score + by_hand(label) for label, score in enumerate_labels(log_probs).items()}
    assert {tuple(label): score for label, score in found} == pytest.approx(wanted, abs=1e-4)
    assert "Folded 3 of" in caplog.text


def test_weight_zero_is_no_language_model(arpa):
    Path("lm.arpa.gz").write_bytes(gzip.compress(ARPA.encode()))
    biases = scorers_for(CHECKPOINT, DecodeOptions(lm="lm.arpa.gz", lm_weight=0))
    assert prefix_beam_search(toy(30, 4, 1), 0, 4, biases) == prefix_beam_search(toy(30, 4, 1), 0, 4)


@pytest.mark.parametrize("structure", ["probing", "trie"])
def test_a_kenlm_binary_scores_as_its_arpa_file(arpa, structure):
    binary = str(Path(__file__).parents[1] / "kenlm" / f"{structure}.bin")  # KenLM's build_binary made it from ARPA
    first, second, plain = (
        prefix_beam_search(toy(12, 4, 3), 0, 8, scorers_for(CHECKPOINT, DecodeOptions(lm=each)))
        for each in (binary, arpa, None)
    )
    assert first == second != plain


def test_a_language_model_on_the_command_line_changes_the_words(tone_model, cli):
    pytest.importorskip("flashlight.lib.text")
    soundfile.write("a.wav", sung("do re mi"), 16000)
    Path("lm.arpa").write_text(ARPA.replace("\tab\t", "\tdo\t").replace("\ta", "\tmi").replace("-1.5\tb", "-9\tb"))
    flags = ["transcribe", "--checkpoint", tone_model, "a.wav", "--lm", "lm.arpa", "--lm-weight"]
    assert cli(*flags, 0)[:2] == (0, "do re mi\n")
    status, out, _ = cli(*flags, 5)
    assert status == 0 and "do" in out.split() and "re" not in out.split()  # which the language model lacks


@pytest.mark.parametrize("text", ["", "hello", ARPA[:60]])
def test_a_bad_language_model_is_named(arpa, text):
    Path(arpa).write_text(text)
    with pytest.raises(UserError, match="lm.arpa cannot be read"):
        scorers_for(CHECKPOINT, DecodeOptions(lm=arpa))


def test_hotwords_are_rewarded_only_when_whole():
    log_probs = toy(5, 4, 2)
    found = prefix_beam_search(
        log_probs, 0, 1000, scorers_for(CHECKPOINT, DecodeOptions(hotwords=["aba"], hotword_weight=2))
    )
    wanted = {
        label: score + 6 * TOKENIZER.decode(label).split().count("ABA")
        for label, score in enumerate_labels(log_probs).items()
    }
    assert {tuple(label): score for label, score in found} == pytest.approx(wanted, abs=1e-4)
