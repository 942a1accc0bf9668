"""Whisper's packed windows: what goes into them, and their labels."""

import json
import re
from collections import Counter
from itertools import islice

import numpy as np
import pytest
import soundfile
import torch
from hypothesis import given
from hypothesis import strategies as st

import minasr
from minasr.data.loader import Example, collate_examples
from minasr.data.sampler import Position
from minasr.models.whisper import pack

from helpers import noise, read_jsonl, run_training, set_up_trainer, sung, tone, write_jsonl

_clip = st.tuples(st.floats(0.1, 30), st.integers(0, 200), st.integers(0, 2))


@given(st.lists(_clip, min_size=1, max_size=80), st.none() | st.integers(0, 9))
def test_every_clip_is_in_one_window_that_has_room_for_it(clips, seed):
    seconds, tokens, kinds = map(np.array, zip(*clips, strict=True))
    windows = pack(
        np.arange(len(clips)), seconds, tokens, kinds, 30, 448, None if seed is None else np.random.default_rng(seed)
    )
    assert sorted(np.concatenate(list(windows))) == list(range(len(clips)))
    for window in windows:
        assert seconds[window].sum() < 30.001 and (tokens[window] + 2).sum() + 4 <= 448 and len(set(kinds[window])) == 1


def test_most_windows_are_full_and_some_are_left_short():
    seconds, zeros = np.random.default_rng(0).uniform(2, 8, 3000), np.zeros(3000, int)
    windows = pack(np.arange(3000), seconds, zeros, zeros, 30, 448, np.random.default_rng(0))
    filled = np.array([seconds[window].sum() for window in windows])
    assert 0.7 < (filled > 26).mean() < 0.9 and 0.05 < np.mean([len(window) == 1 for window in windows]) < 0.2


@pytest.fixture
def whisper(folders, quick, tmp_path):
    """Settings for clips whose tone, and so whose text, starts after 0.5 s and lasts 1 s of their 2."""
    silence = np.zeros(8000, np.float32)
    soundfile.write("beep.wav", np.concatenate([silence, tone(440, 1), silence]), 16000)
    rows = [{"audio": "beep.wav", "text": f"Row {n}.", "language": ["de", "es"][n // 30]} for n in range(60)]
    train = write_jsonl(tmp_path / "beeps.jsonl", rows)
    return quick | {
        "model": "whisper",
        "init": folders["whisper-448"],
        "train": train,
        "language": "en",
        "batch_seconds": 60,
    }


def examples_of(settings, epochs):
    with set_up_trainer(**settings) as trainer:
        windows = [
            (epoch, window) for epoch in range(epochs) for window in trainer.loaders.sampler.examples(epoch).clips
        ]
        return trainer.checkpoint.tokenizer, [
            trainer.loaders.train.load_examples(window, epoch)[0] for epoch, window in windows
        ]


@pytest.mark.parametrize("speed_perturb", [False, True])
def test_a_windows_label_has_its_words_its_language_and_true_timestamps(whisper, speed_perturb):
    tokenizer, examples = examples_of(whisper | {"speed_perturb": speed_perturb}, epochs=20)
    formats = Counter()
    for clips, wave, targets, context_length in examples:
        context, label = targets[:context_length], targets[context_length:]
        times = np.array([token for token in label if token >= tokenizer.first_timestamp]) - tokenizer.first_timestamp
        (language,) = {clip.language for clip in clips}
        prompt = tokenizer.prompt(language, "transcribe", timestamps=bool(len(times)))
        assert label[: len(prompt)] == prompt and label[-1] == tokenizer.end and len(wave) <= 480_000
        assert tokenizer.decode(label) == " ".join(clip.text for clip in clips)
        if len(times):
            loud = np.abs(wave[: len(wave) // 320 * 320]).reshape(-1, 320).max(axis=1) > 0.1
            np.testing.assert_allclose(times, np.flatnonzero(np.diff(loud)) + 1, atol=2)
        if context:
            earlier = [int(number) for number in re.findall(r"\d+", tokenizer.decode(context))]
            assert context[0] == tokenizer.control["startofprev"] and all(
                0 < clips[0].line - 1 - n <= 2 for n in earlier
            )
        formats.update(timed=bool(len(times)), context=bool(context), stretched=len(wave) != 32000 * len(clips))
    assert 0.35 < formats["timed"] / len(examples) < 0.65 and 0.1 < formats["context"] / len(examples) < 0.4
    assert bool(formats["stretched"]) == speed_perturb
    assert len({tuple(clip.line for clip in each.clips) for each in examples}) > 0.8 * len(examples)  # drawn anew


def test_a_clip_that_cannot_be_read_takes_its_words_out_of_the_window(whisper):
    with set_up_trainer(**whisper) as trainer:
        real = trainer.loaders.train.read
        trainer.loaders.train.read = lambda clip: real(clip._replace(audio="gone.wav") if clip.line == 2 else clip)
        (example,) = trainer.loaders.train.load_examples(np.array([0, 1, 2]), 0)
        assert trainer.checkpoint.tokenizer.decode(example.targets) == "Row 0. Row 2." and len(example.wave) == 64000


@torch.no_grad()
def test_a_window_that_is_longer_than_listed_is_split_and_loses_no_clip(whisper):
    with set_up_trainer(**whisper) as trainer:
        examples = trainer.loaders.train.load_examples(np.arange(16), 0)  # 32 s
        assert [[clip.line for clip in each.clips] for each in examples] == [[*range(1, 9)], [*range(9, 17)]]


def test_earlier_text_is_read_but_not_learnt(folders):
    checkpoint = minasr.load_checkpoint(folders["whisper-448"])
    tokenizer, label = (
        checkpoint.tokenizer,
        [*checkpoint.tokenizer.prompt("en", "transcribe"), 70, checkpoint.tokenizer.end],
    )
    context = [tokenizer.control["startofprev"], 71, 72]
    output = checkpoint.model(collate_examples([Example([], noise(800), context + label, len(context))]))
    by_hand = -output.logits[0, len(context) :].log_softmax(-1)[range(5), label[1:]].sum()
    assert output.count == 5 and output.loss_sum.item() == pytest.approx(by_hand.item(), rel=1e-5)


@pytest.mark.parametrize(("changes", "kept"), [({}, True), ({"packing": False}, False)])
def test_packing_keeps_timestamps_and_the_model_card_says_so(whisper, changes, kept):
    run_training(**whisper | changes | {"max_steps": 3, "lr": 0.03})
    run = whisper["out"]
    assert json.loads((run / "last" / "minasr.json").read_text())["timestamps"] == kept
    best_is_trained = json.loads((run / "best" / "minasr.json").read_text())["step"] > 0
    assert ("keeps Whisper's timestamps" in (run / "best" / "README.md").read_text()) == (kept or not best_is_trained)
    if kept:
        asr = minasr.load(run / "last")
        asr.checkpoint.model.max_length = 32  # a random model writes up to the limit
        assert asr.transcribe(sung("do re " * 80), 16000, long_form="timestamps").error is None


def test_a_run_begun_without_packing_keeps_to_single_clips(whisper):
    run_training(**whisper | {"max_steps": 1, "packing": False})
    assert [report.metrics["audio_seconds"] for report in run_training(**whisper) if report.kind == "step"] == [4] * 5


def test_ranks_share_out_the_same_windows(whisper):
    with set_up_trainer(**whisper, accumulate=2) as trainer:

        def windows(sampler):
            plans = islice(sampler.steps(Position()), 5)
            return [[tuple(window) for batch in plan.micro_batches for window in batch] for plan in plans]

        alone = windows(trainer.loaders.sampler)
        trainer.loaders.sampler.accumulate, ranks = 1, []
        for rank in (0, 1):
            trainer.loaders.sampler.world = type(trainer.world)(rank=rank, size=2)
            ranks.append(windows(trainer.loaders.sampler))
    assert alone == [first + second for first, second in zip(*ranks, strict=True)]


def test_a_language_that_whisper_lacks_takes_the_flags_token(whisper, tmp_path, caplog, cli):
    rows = [row | {"language": "gn"} for row in read_jsonl(whisper["train"])]
    corpus = write_jsonl(tmp_path / "guarani.jsonl", rows[:4])
    soundfile.write("other.wav", tone(660, 2), 16000)
    held_out = write_jsonl(tmp_path / "held-out.jsonl", [rows[4] | {"audio": "other.wav"}])
    settings = whisper | {"train": corpus, "valid": held_out, "max_steps": 1}
    with pytest.raises(minasr.UserError, match="related one with --language"):
        run_training(**settings | {"language": None})
    tokenizer, examples = examples_of(settings | {"language": "es"}, epochs=1)
    assert tokenizer.languages["es"] in examples[0].targets and "no language 'gn'" in caplog.text
    run_training(**settings | {"language": "es"})
    status, _, err = cli("eval", "--checkpoint", whisper["out"], "--data", held_out)
    assert status == 0 and "decoded as 'es'" in err


def test_the_recipe_follows_the_starting_models_error_rate(whisper, monkeypatch):
    chosen = []
    for rate in (0.05, 0.4, 0.9):
        monkeypatch.setattr("minasr.training.train.starting_error_rate", lambda *_, rate=rate: rate)
        reports = minasr.train(
            minasr.TrainConfig(**whisper | {"lr": None, "language": "de", "out": str(rate)}, device="cpu")
        )
        chosen.append(next(reports).metrics["settings"])
    assert chosen[0]["lr"] < chosen[1]["lr"] < chosen[2]["lr"] and chosen[2]["freeze"] == "none"
