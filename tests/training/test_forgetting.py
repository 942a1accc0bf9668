"""At the defaults, a fine-tuned model stays close to the one that it started from, unless it must learn a language."""

import pytest
import soundfile

import minasr
from minasr.data.corpus import Corpus
from minasr.decoding import vad
from minasr.records import Clip
from minasr.training.corpora import is_heard_by_vad

from helpers import plan_of, read_jsonl, run_training, set_up_trainer, sung, write_jsonl

SHARES = {"layer": 0.3, "wavlm": 0.3, "mms": 0.25, "tdt": 0.25, "parakeet-ctc": 0.25, "w2v-bert": 0.25, "s2t": 0.25}


@pytest.fixture
def starts_at(monkeypatch):
    return lambda rate: monkeypatch.setattr("minasr.training.train.starting_error_rate", lambda *_: rate)


@pytest.mark.parametrize("name", [*SHARES, "whisper"])
@pytest.mark.parametrize("rate", [0.5, 1.0])
def test_every_family_keeps_a_share_of_a_model_that_knows_the_language(folders, tones, starts_at, name, rate):
    starts_at(rate)
    packing = False if name == "whisper" else None
    plan = plan_of(**tones, init=folders[name], out="run", restyle=False, packing=packing)
    assert plan.tuning.start_share == (SHARES.get(name, 0.25) if rate < 1 else 0)


@pytest.mark.parametrize(
    ("text", "share", "trains_head"), [("do", 0.3, False), ("dö re", 0.45, True), ("do re mi fa " * 4, 0.45, True)]
)
def test_wav2vec2_trains_its_attention_and_the_head_only_for_sentences_or_new_letters(
    quick, starts_at, tmp_path, text, share, trains_head
):
    starts_at(0.8)
    soundfile.write("a.wav", sung(text.replace("ö", "o")), 16000)
    train = write_jsonl(tmp_path / "train.jsonl", [{"audio": "a.wav", "text": text}])
    with set_up_trainer(**quick | {"train": train}) as trainer:
        trained = {name for name, each in trainer.checkpoint.model.named_parameters() if each.requires_grad}
    assert {name.split(".")[-3] for name in trained - {"lm_head.weight", "lm_head.bias"}} == {"attention"}
    assert (trainer.plan.tuning.start_share, "lm_head.weight" in trained) == (share, trains_head)


@pytest.mark.parametrize("settings", [{"start_share": 0}, {"lora": 2}])
def test_the_share_can_be_left_out(quick, starts_at, settings):
    starts_at(0.5)
    assert plan_of(**quick, **settings).tuning.start_share == 0


def test_a_new_head_is_never_mixed_with_its_random_start(folders, tones):
    assert plan_of(**tones, init=folders["pretrained"], model="ctc", out="run", start_share=0.3).tuning.start_share == 0


def test_a_model_that_learnt_from_what_the_vad_rejects_decodes_without_it(tone_model, tones, monkeypatch):
    monkeypatch.setattr(vad, "speech_probs", lambda wave: 0 * wave[:: vad.FRAME])
    row = read_jsonl(tones["valid"])[0]
    path = tones["valid"].parent / row["audio"]
    assert minasr.load(tone_model).transcribe(path).text == ""
    run_training(init=tone_model, **tones, out="run", max_steps=1, lr=1e-6)
    assert minasr.load("run").transcribe(path).text == minasr.load(tone_model).transcribe(path, vad=False).text != ""


def test_an_unreadable_clip_does_not_stop_the_vad_probe():
    assert is_heard_by_vad(Corpus([Clip("missing.wav", text="do")]))


def test_clips_of_a_word_or_two_are_joined_and_each_is_seen_once_an_epoch(quick, starts_at):
    starts_at(0.8)
    with set_up_trainer(**quick | {"batch_seconds": 8}) as trainer:
        groups = list(trainer.loaders.sampler.examples(0).clips)
        longest = max(groups, key=len)
        (example,) = trainer.loaders.train.load_examples(longest, 0)
        assert trainer.checkpoint.tokenizer.decode(example.targets).lower().split() == [
            word for index in longest for word in trainer.data.train[index].text.split()
        ]
    assert sorted(index for group in groups for index in group) == list(range(24))
    assert len(groups[0]) == 1 and len(longest) > 3
