"""Word times from cross-attention."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import minasr
from minasr.core.seq2seq import Generation
from minasr.core.seq2seq_decoding import encode
from minasr.decoding.seq2seq import search
from minasr.decoding.word_times import dynamic_time_warping, median_filter

from helpers import SPEECH, noise, tone


@given(frames=st.integers(1, 30))
def test_the_median_filter_equals_torchs(frames):
    x = torch.randn(3, frames)
    assert torch.equal(median_filter(x), F.pad(x, (3, 3), mode="replicate").unfold(1, 7, 1).median(dim=2).values)


def test_the_attention_path_follows_the_blocks():
    assert dynamic_time_warping(np.repeat(np.eye(4), [3, 1, 5, 2], axis=1)) == [0, 3, 4, 9]


@pytest.mark.parametrize("name", ["s2t", "whisper"])
def test_attention_words_are_ordered_and_spell_the_text(folders, name):
    result = minasr.load(folders[name]).transcribe(SPEECH, 16000, words=True, guards=False)
    assert "".join(word.text for word in result.words) == "".join(result.text.split()) != ""
    times = [time for word in result.words for time in (word.start, word.end)]
    assert times == sorted(times) and times[0] < times[-1] <= len(SPEECH) / 16000 + 0.04
    assert sum(word.end - word.start for word in result.words) > 0.1


@pytest.mark.parametrize("beam", [1, 3])
@pytest.mark.parametrize("name", ["s2t", "whisper-deep"])
@torch.inference_mode()
def test_the_steps_of_a_search_equal_teacher_forcing(folders, name, beam):
    """Rows move as beams fork and clips finish, and word times must follow each clip's own."""
    asr = minasr.load(folders[name])
    model, tokenizer, options = asr.checkpoint.model, asr.checkpoint.tokenizer, asr.options(beam=beam, words=True)

    def first_row_ends(log_probs, histories):
        if len(histories[0]) == 3:
            log_probs[:beam, torch.arange(log_probs.shape[1]) != tokenizer.end] = -torch.inf

    model.generation = Generation()  # which suppresses no token
    memory, frames = encode(model, [SPEECH, noise(9000), tone(300, 1)])
    found = search(asr.checkpoint, memory, frames, [[5, 6]] * 3, options, [first_row_ends])
    assert len(found[0][0].tokens) <= 3 < len(found[2][0].tokens)
    for row, (best, *_) in enumerate(found):
        assert len(best.steps) == len(best.tokens) + 1
        for count in range(min(len(best.tokens), 6)):
            cache = model.decoder.new_cache(memory[row : row + 1], frames[row : row + 1])
            cache.cross_queries = []
            probs = model.next_logits(torch.tensor([[5, 6, *best.tokens[:count]]]), cache).softmax(dim=-1)
            assert best.steps[count].prob == pytest.approx(float(probs[0, best.tokens[count]]), rel=1e-3)
            torch.testing.assert_close(best.steps[count].queries, torch.cat(cache.cross_queries), atol=1e-4, rtol=1e-3)


def test_threads_that_share_a_whisper_get_the_same_word_times(folders):
    asr = minasr.load(folders["whisper"])
    waves = [SPEECH[: 16000 + 2000 * number] for number in range(8)]

    def words(wave):
        return asr.transcribe(wave, 16000, words=True, guards=False).words

    alone = list(map(words, waves))
    with ThreadPoolExecutor(4) as pool:
        assert all(alone) and list(pool.map(words, waves * 2)) == alone * 2
