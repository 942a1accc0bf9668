"""The sampler and the loader, on clips in memory."""

from itertools import islice

import numpy as np

from minasr.core.batching import Groups
from minasr.core.ctc_tokenizer import CharacterTokenizer
from minasr.core.types import UserError
from minasr.data.loader import Loader
from minasr.data.sampler import EpochPlan, Position, Sampler, one_clip_each
from minasr.records import Clip

from helpers import WORDS, sung


def tone_clips(count):
    random = np.random.default_rng(0)
    texts = [" ".join(random.choice(list(WORDS), random.integers(1, 4))) for _ in range(count)]
    return [Clip(f"clip {number}", text, len(sung(text)) / 16000) for number, text in enumerate(texts)]


TOKENIZER = CharacterTokenizer({token: index for index, token in enumerate(["<pad>", *"|doremifa"])}, blank=0)


def loader_of(clips, **options):
    return Loader(clips, lambda clip: sung(clip.text), lambda clip: TOKENIZER.encode(clip.text), **options)


def sampler_of(clips, **options):
    return Sampler(lambda epoch: one_clip_each(np.array([clip.seconds for clip in clips])), 4, **options)


def test_the_waveform_hook_is_seeded_by_epoch_and_clip_and_not_by_threads():
    clips = tone_clips(6)

    def gains(**options):
        loader = loader_of(clips, transform=lambda wave, random: np.full_like(wave, random.random()), **options)
        steps = islice(loader.steps(sampler_of(clips).steps(Position())), 6)
        return [float(row[0]) for step in steps for batch in step.batches for row in batch.audio]

    assert gains() == gains(workers=3) != gains(seed=1) and len(set(gains())) == len(gains()) > len(clips)


def test_a_transform_that_spoils_the_label_is_passed_over():
    def encode(clip):
        if clip.seconds < 0.1:
            raise UserError("too short")
        return [1]

    loader = Loader(tone_clips(1), lambda clip: sung("do"), encode, transform=lambda wave, random: wave[:10])
    assert len(loader.load_examples(np.array([0]), 0)[0].wave) == len(sung("do"))


def test_an_example_may_hold_several_clips():
    clips = tone_clips(5)
    examples = EpochPlan(Groups(np.array([4, 0, 2, 1, 3]), np.array([[0, 3], [3, 5]])), np.array([2.0, 2.0]))
    step = next(loader_of(clips).steps(Sampler(lambda epoch: examples, 4).steps(Position())))
    (batch,) = step.batches
    texts = {
        TOKENIZER.decode(row[:length].tolist()) for row, length in zip(batch.targets, batch.target_lengths, strict=True)
    }
    assert texts == {" ".join(clips[index].text for index in group) for group in examples.clips}
    assert int(batch.audio_lengths.sum()) == sum(len(sung(clip.text)) for clip in clips) and step.position == Position(
        1
    )
