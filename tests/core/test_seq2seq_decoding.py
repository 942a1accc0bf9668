"""The token search."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from minasr.core.layers import KVCache
from minasr.core.masking import pad
from minasr.core.seq2seq import Generation
from minasr.core.seq2seq_decoding import encode, token_search
from minasr.decoding.recognizer import decoder_for
from minasr.decoding.recordings import Piece
from minasr.decoding.seq2seq import search
from minasr.fast.kernels import top_indices
from minasr.models.loading import load_checkpoint
from minasr.options import DecodeOptions

from helpers import noise


def test_beam_search_finds_what_greedy_search_misses_on_a_fake_model():
    # Token 0 ends the text and 3 starts it. 1 is the likelier first token, but 2 leads to a much surer ending.
    bigrams = torch.tensor([[1, 0, 0, 0], [0.4, 0.3, 0.3, 0], [0.9, 0.05, 0.05, 0], [0, 0.6, 0.4, 0]]).log()

    def best(beam):
        cache, prompts = KVCache([], None, []), torch.tensor([[3]])
        cache.reorder = lambda rows, clips: None
        return token_search(lambda tokens, _: bigrams[tokens[:, -1]], cache, prompts, 0, 5, beam, 0.0)[0][0]

    assert (best(1).tokens, best(2).tokens) == ([1], [2]) and best(2).log_prob == pytest.approx(math.log(0.4 * 0.9))


@pytest.mark.parametrize("name", ["s2t", "whisper"])
@torch.no_grad()
def test_scores_nbest_and_batching(folders, name):
    checkpoint, waves = load_checkpoint(folders[name]), [noise(9000, 1), noise(30000, 2), noise(4000, 3)]
    model, tokenizer, prompt = (
        checkpoint.model,
        checkpoint.tokenizer,
        decoder_for(checkpoint).prompt("en", DecodeOptions()),
    )
    model.generation = Generation()  # which suppresses no token

    def searched(waves, beam):
        encoded = encode(model, waves)
        return search(checkpoint, *encoded, [prompt] * len(waves), DecodeOptions(beam=beam), [no_padding])

    def no_padding(log_probs, histories):  # Speech2Text gives a pad token no position, which a cache cannot know
        log_probs[:, 1] = -torch.inf

    def uncached(wave, tokens):
        cache = model.decoder.new_cache(*model.encode(*pad([wave])))
        return model.head(model.decoder(torch.tensor([prompt + tokens]), cache))[0, len(prompt) - 1 :].log_softmax(-1)

    for wave, found, (greedy,) in zip(waves, searched(waves, 5), searched(waves, 1), strict=True):
        assert len({tuple(each.tokens) for each in found}) == 5
        assert [each.tokens for each in found] == [each.tokens for each in searched([wave], 5)[0]]
        for each in found:
            written = each.tokens + ([] if each.truncated else [tokenizer.end])
            rescored = uncached(wave, each.tokens)[range(len(written)), written].mean()
            assert each.score == pytest.approx(float(rescored), abs=1e-4)
        steps = uncached(wave, greedy.tokens)
        no_padding(steps, None)
        assert steps.argmax(-1).tolist()[: len(greedy.tokens)] == greedy.tokens


@torch.no_grad()
def test_the_cap_is_every_position_and_no_character_is_halved(folders, monkeypatch):
    checkpoint = load_checkpoint(folders["whisper-448"])
    script = checkpoint.tokenizer.encode("क" * 200)  # three tokens a letter

    def dictate(log_probs, histories):
        log_probs[:] = -torch.inf
        log_probs[:, script[len(histories[0])]] = 0

    monkeypatch.setattr("minasr.decoding.seq2seq.suppression", lambda model: dictate)
    (result,) = decoder_for(checkpoint).decode_batch([Piece(0, noise(480_000), "hi")], DecodeOptions(guards=False))
    assert result.text == "क" * ((448 - 4 - 1) // 3)
    assert result.warnings == ["the transcript reached the limit of 448 tokens"]


@given(width=st.sampled_from([100, 16_384, 51_865]), count=st.sampled_from([1, 2, 10, 64, 65]), seed=st.integers(0, 99))
def test_top_indices_equal_topk(width, count, seed):
    x = torch.randn(3, width, generator=torch.Generator().manual_seed(seed))
    x[0, -1], x[1, ::512], x[2, 5:] = 9, x[1, ::512] + 9, -torch.inf  # at the end; in one column; mostly forbidden
    assert torch.equal(x.gather(1, top_indices(x, count)), x.topk(count).values)
