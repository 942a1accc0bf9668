"""Byte fallback: a vocabulary that spells any character, and all that reads its tokens."""

import json
from pathlib import Path

import pytest
import torch
import transformers as hf
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, normalizers

import minasr
from minasr.models.subwords import SubwordTokenizer

from helpers import edit_json, save_parakeet

TOKENS = ["<unk>", "<pad>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁deorD.", "▁d", "▁do", "▁D"]
MERGES = [("▁", "d"), ("▁d", "o"), ("▁", "D")]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A tiny CTC model whose tokenizer is built as Granite's is."""
    bpe = Tokenizer(models.BPE({token: at for at, token in enumerate(TOKENS)}, MERGES, byte_fallback=True))
    bpe.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    bpe.decoder = decoders.Sequence(steps)
    bpe.add_special_tokens(TOKENS[:2])
    folder = save_parakeet(tmp_path_factory.mktemp("bytes"), "ctc")
    hf.ParakeetTokenizer(tokenizer_object=bpe, unk_token="<unk>", pad_token="<unk>").save_pretrained(folder)
    edit_json(folder / "config.json", vocab_size=len(TOKENS), pad_token_id=0)
    hf.ParakeetForCTC(hf.AutoConfig.from_pretrained(folder)).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def both(folder):
    return SubwordTokenizer(json.loads((folder / "tokenizer.json").read_bytes()), 0), hf.AutoTokenizer.from_pretrained(
        folder
    )


@pytest.mark.parametrize("text", ["Ёжик do «Öl» ?", "R&D; 20° 🙂", "नमस्ते। 犇犇", "do < re"])
def test_any_text_is_spelt_as_transformers_spells_it(both, text):
    ours, theirs = both
    assert ours.encode(text) == theirs(text)["input_ids"] and ours.decode(ours.encode(text)) == text


@given(st.lists(st.integers(0, len(TOKENS) - 1), max_size=12))
def test_any_tokens_are_read_as_transformers_reads_them(both, ids):
    ours, theirs = both
    expected = theirs.decode(ids, group_tokens=False, skip_special_tokens=True).strip()
    if "\ufffd" in expected:  # Transformers' mark for a byte that spells no character, which minasr leaves out
        assert "\ufffd" not in ours.decode(ids)
    else:
        assert ours.decode(ids) == expected


def frames_of(tokenizer, text, rival=None):
    """A token and a blank for each of a text's tokens. Where a rival text differs, its token is a little likelier."""
    tokens = torch.tensor(tokenizer.encode(text))
    logits = torch.zeros(len(tokens), 2, len(TOKENS))
    logits[:, 1, 0] = 30
    logits[torch.arange(len(tokens)), 0, tokens] = 30
    logits[torch.arange(len(tokens)), 0, tokenizer.encode(rival or text)] = 30.5
    return logits.flatten(0, 1).log_softmax(dim=1)


@pytest.mark.parametrize("beam", [1, 4])
def test_words_spelt_in_bytes_are_whole_and_timed(folder, beam):
    asr = minasr.load(folder)
    result = asr.decoder._search(frames_of(asr.checkpoint.tokenizer, "do ёж 犇犇"), asr.options(beam=beam, words=True))
    assert result.text == "do ёж 犇犇" and [word.text for word in result.words] == ["do", "ёж", "犇", "犇"]
    assert [(word.start, word.end) for word in result.words[1:3]] == [(0.32, 0.88), (1.12, 1.52)]


@pytest.mark.parametrize("option", ["hotwords", "lm"])
def test_fusion_reaches_words_spelt_in_bytes(folder, cli, option):
    Path("text.txt").write_text("Do жук do.\nDo do.\n", encoding="utf-8")
    assert cli("lm", "text.txt", "--checkpoint", folder, "--out", "lm.arpa")[0] == 0
    asr = minasr.load(folder)
    frames = frames_of(asr.checkpoint.tokenizer, "Do жук do.", rival="Do лук do.")
    assert asr.decoder._search(frames, asr.options(beam=4)).text == "Do лук do."
    options = asr.options(**{option: {"hotwords": ["жук"], "lm": "lm.arpa"}[option]})
    assert asr.decoder._search(frames, options).text == "Do жук do."


def test_a_lost_byte_costs_only_its_own_character(folders):
    tokenizer = minasr.load_checkpoint(folders["granite"]).tokenizer
    assert tokenizer.decode(tokenizer.encode("do 薔薇と檸檬")[:-1]) == "do 薔薇と檸"
