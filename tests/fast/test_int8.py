"""int8 and bf16 stay close to float32."""

import inspect

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import minasr
from minasr.core.masking import pad
from minasr.fast import int8
from minasr.fast.inference import for_inference
from minasr.fast.wav2vec2 import SmoothedSecondLayer
from minasr.fast.whisper import SilenceMergingEncoder, merge_similar_frames
from minasr.models.loading import load_checkpoint

from helpers import CPU, RAGGED, logits_of, run_python, run_training


@pytest.mark.parametrize("precision", ["bf16", "int8"])
@pytest.mark.parametrize("name", ["group", "whisper", "parakeet-ctc", "w2v-bert", "granite-deep"])
def test_lower_precisions_stay_close(folders, name, precision):
    if not int8.cpu_supports(precision):
        pytest.skip(f"this CPU cannot compute in {precision}")
    model = load_checkpoint(folders[name]).model
    plain = logits_of(model)
    assert 1e-5 < (logits_of(for_inference(model, CPU, precision)) - plain).norm() / plain.norm() < 0.08


needs_int8 = pytest.mark.skipif(not int8.cpu_supports("int8"), reason="this CPU cannot compute in int8")


@needs_int8
@given(rows=st.integers(1, 40), inputs=st.sampled_from([16, 24, 96, 384]), gelu=st.booleans())
@torch.no_grad()
def test_int8_is_close_for_quiet_and_loud_rows_alike(rows, inputs, gelu):
    torch.manual_seed(rows)
    plain, x = nn.Linear(inputs, 50, bias=False), torch.randn(rows, inputs) * torch.logspace(0, 3, rows)[:, None]
    x = F.gelu(x) if gelu else x
    found = int8.Int8Linear(plain.weight, None, after=nn.GELU() if gelu else None)(x)
    assert ((found - plain(x)).norm(dim=1) / plain(x).norm(dim=1)).max() < 0.04


def check_products_at_the_ends_of_their_range():
    """With AVX2, 8-bit weights would overflow here."""
    weight = torch.randint(2, (300, 512)) * 2.0 - 1
    x = torch.cat([weight[:40], -weight[:40]]) * 127
    torch.testing.assert_close(int8.Int8Linear(weight, None)(x), x @ weight.T, atol=0.1, rtol=1e-6)


@needs_int8
def test_int8_products_are_exact_at_the_ends_of_their_range():
    check_products_at_the_ends_of_their_range()
    assert int8.largest_weight() in (63, 127)


@needs_int8
def test_int8_is_exact_and_decodes_when_onednn_is_held_to_avx2(folders):
    program = f"""
import minasr, numpy as np, torch
from minasr.fast import int8
{inspect.getsource(check_products_at_the_ends_of_their_range)}
check_products_at_the_ends_of_their_range()
asr = minasr.load({str(folders["whisper"])!r}, device="cpu", precision="int8")
asr.transcribe(np.sin(np.arange(8000, dtype="float32")), 16000, guards=False, language="en")
print(int8.largest_weight(), asr.precision, int8.cpu_supports("bf16"))
"""
    done = run_python("-c", program, ONEDNN_MAX_CPU_ISA="AVX2")
    assert done.stdout.split() == ["63", "int8", "False"], done.stderr


@needs_int8
@pytest.mark.parametrize("rows", [1, 9])
@torch.no_grad()
def test_the_shortlist_gives_the_likeliest_tokens_their_exact_logits(rows):
    plain, x = nn.Linear(64, 30_000, bias=False), torch.randn(rows, 64)
    found, expected = int8.ShortlistHead(plain)(x), plain(x)
    torch.testing.assert_close(tuple(found.topk(10)), tuple(expected.topk(10)))
    torch.testing.assert_close(found.logsumexp(1), expected.logsumexp(1), atol=2e-3, rtol=0)


@torch.no_grad()
def test_merging_silence_is_exact_if_its_frames_are_equal(folders):
    model, seen = load_checkpoint(folders["whisper"]).model, []
    model.encoder.embed_positions.weight.zero_()
    model.encoder.layers[0].register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].shape[1]))
    features = model.features(*pad(RAGGED[1:]))
    (merged, _), (plain, _) = SilenceMergingEncoder(model.encoder)(*features), model.encoder(*features)
    torch.testing.assert_close(merged, plain, atol=1e-4, rtol=1e-4)
    assert seen[0] < 550 and seen[1] == 1500

    kept, mask = merge_similar_frames(merged, 1500)
    queries = torch.randn(3, 1, 2, 32)
    short, whole = (
        F.scaled_dot_product_attention(queries, x[:, None], x[:, None], m) for x, m in ((kept, mask), (plain, None))
    )
    torch.testing.assert_close(short, whole, atol=1e-4, rtol=1e-4)
    assert kept.shape[1] <= seen[0]


@needs_int8
def test_a_frozen_whisper_encoder_trains_in_int8_unless_float32_is_asked_for(folders, quick, monkeypatch, caplog):
    monkeypatch.setattr("minasr.fast.training.NARROWEST_ROUNDED", 0)
    settings = quick | {"model": "whisper", "init": folders["whisper"], "freeze": "encoder", "batch_seconds": 30}
    settings |= {"max_steps": 3}
    losses = {}
    for precision in ("fp32", "auto"):
        assert "int8" not in caplog.text
        reports = run_training(**settings | {"out": precision}, precision=precision)
        losses[precision] = [report.loss for report in reports[2:4]]
    assert "runs in int8" in caplog.text
    assert losses["fp32"] != losses["auto"] == pytest.approx(losses["fp32"], rel=0.01)


def test_only_the_most_similar_frames_merge_and_each_clip_merges_as_it_would_alone():
    memory = torch.tensor([[0, 0.1, 5, 9, 9.2, 9.4], [1, 1, 1, 1, 1, 4]])[:, :, None]
    means, mask = merge_similar_frames(memory, 3)
    torch.testing.assert_close(means[0, :, 0], torch.tensor([0.05, 5, 9.2]))
    torch.testing.assert_close(mask[0].exp().flatten(), torch.tensor([2.0, 1, 3]))
    alone, its_mask = merge_similar_frames(memory[1:], 3)
    queries = torch.randn(1, 1, 4, 1)
    together, apart = (
        F.scaled_dot_product_attention(queries, x[:, None], x[:, None], m)
        for x, m in ((means[1:], mask[1:]), (alone, its_mask))
    )
    torch.testing.assert_close(together, apart)
    assert alone.shape[1] == 2


def test_a_cpu_without_the_instructions_says_so_and_uses_float32(folders, monkeypatch, caplog):
    monkeypatch.setattr("minasr.devices.cpu_supports", lambda precision: False)
    first, second = (
        minasr.load(folders["group"], device="cpu", precision=each).checkpoint.model for each in ("int8", "fp32")
    )
    assert "float32 is used" in caplog.text and torch.equal(logits_of(first), logits_of(second))


@needs_int8
@pytest.mark.parametrize("level", [1.0, 0.001])
@pytest.mark.parametrize("conv_bias", [False, True])
@torch.no_grad()
def test_the_second_convolution_in_int8_keeps_quiet_speech(folders, level, conv_bias):
    torch.manual_seed(0)
    first, second = load_checkpoint(folders["group"]).model.wav2vec2.feature_extractor.conv_layers[:2]
    norm, conv = first.layer_norm, second.conv
    norm.bias.uniform_(0.5, 1)
    norm.weight.copy_(torch.logspace(-1, 0, len(norm.weight)))
    conv.bias = nn.Parameter(torch.rand(conv.out_channels)) if conv_bias else None
    speech, silence = (F.gelu(norm.bias + norm.weight * torch.randn(200, len(norm.bias)) * x) for x in (level, 0))
    exact, background = (F.gelu(conv(x.T).T) for x in (speech, silence))
    found = SmoothedSecondLayer(first, second)(speech)
    assert (found - exact).norm() < 0.04 * (exact - background).norm()
