"""The faster paths compute what the plain models do. How much faster is for benchmarks/ to say."""

import re
import shutil
from itertools import cycle

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import minasr
from minasr.decoding.token_search import token_search, top_indices
from minasr.decoding.word_times import median_filter
from minasr.devices import cuda_settings
from minasr.families.table import load_checkpoint
from minasr.families.weights import read_weights, write_weights
from minasr.fast import int8, kernels
from minasr.fast.convolutions import FourierConv, WinogradConv
from minasr.fast.front_end import SmoothedSecondLayer
from minasr.fast.head import ShortlistHead
from minasr.fast.inference import PackedAttention, for_inference
from minasr.fast.training import FastDropout, for_training
from minasr.fast.whisper import SilenceMergingEncoder, merge_similar_frames
from minasr.models.masking import pad
from minasr.models.wav2vec2 import WeightNormConv
from minasr.types import Clip

from helpers import make_batch, noise, run_python, run_training, targets_of

CPU = torch.device("cpu")
WAVES = [noise(100_000) + 0.02, noise(30_011, 1), noise(9000, 2), noise(500, 3)]
FAMILIES = ["group", "layer", "wavlm", "mms", "s2t", "whisper"]


@torch.no_grad()
def outputs(model):
    """Each clip's logits, on its own frames."""
    if hasattr(model, "logits"):
        logits, frames = model.logits(*pad(WAVES))
        return torch.cat([row[:count] for row, count in zip(logits, frames, strict=True)])
    tokens = torch.arange(5, 11).expand(len(WAVES), -1)
    return model.head(model.decoder(tokens, model.decoder.new_cache(*model.encode(*pad(WAVES)))))


CPUS = {
    "AMD with AVX-512": {"cpu_name": "AMD EPYC", "avx512_f": True},
    "Intel with AVX-512": {"cpu_name": "Intel Xeon", "avx512_f": True},
    "AVX2": {"avx512_f": False},
    "no oneDNN": {},
}


@pytest.fixture(params=CPUS)
def back_end(request, monkeypatch):
    """Each kind of CPU takes its own path, and any CPU can run them all."""
    if request.param == "no oneDNN":
        monkeypatch.setattr(kernels, "_packed", lambda weight: torch.ops.mkldnn.no_such_operator(weight))
    features = kernels.cpu_features() | CPUS[request.param]
    monkeypatch.setattr(kernels, "cpu_features", lambda: features)
    kernels.has_onednn.cache_clear()
    kernels.has_bf16.cache_clear()
    yield
    kernels.has_onednn.cache_clear()
    kernels.has_bf16.cache_clear()


@pytest.mark.parametrize("name", FAMILIES)
def test_fast_inference_equals_plain(folders, name, back_end):
    model = load_checkpoint(folders[name]).model
    plain, modules = outputs(model), list(map(type, model.modules()))
    torch.testing.assert_close(outputs(for_inference(model, CPU, "fp32")), plain, atol=1e-4, rtol=1e-4)
    assert list(map(type, model.modules())) == modules and torch.equal(outputs(model), plain)


@pytest.mark.parametrize("train", [False, True])
def test_a_module_that_the_fast_path_does_not_know_is_left_alone(folders, train):
    class Mine(nn.Module):
        """Reads its child's weight, as no packed layer would let it."""

        def __init__(self, inner):
            super().__init__()
            self.inner, self.extra = inner, nn.Linear(32, 32)

        def forward(self, x, mask):
            assert mask is None or mask.dtype == torch.bool
            return self.inner(x, mask) + x @ self.extra.weight

    class Doubled(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    model = load_checkpoint(folders["layer"]).model
    first, second = model.wav2vec2.encoder.layers
    first.attention, second.attention.v_proj = Mine(first.attention), Doubled(32, 32)
    second.feed_forward.output_dense = Doubled(48, 32)
    fast = for_training(model, CPU, "fp32", True, False).eval() if train else for_inference(model, CPU, "fp32")
    (mine,) = (module for module in fast.modules() if isinstance(module, Mine))
    assert list(map(type, mine.modules())) == list(map(type, first.attention.modules()))
    torch.testing.assert_close(outputs(fast), outputs(model.eval()), atol=1e-4, rtol=1e-4)


@given(kernel=st.integers(1, 17), groups=st.sampled_from([1, 2, 6]), frames=st.integers(1, 60), clips=st.integers(1, 3))
@torch.no_grad()
def test_the_convolution_by_fourier_transform_equals_plain(kernel, groups, frames, clips):
    conv, x = WeightNormConv(6, kernel, groups), torch.randn(clips, 6, frames)
    conv.bias.normal_()
    torch.testing.assert_close(FourierConv(conv)(x)[..., :frames], conv(x)[..., :frames], atol=1e-4, rtol=1e-4)


@given(frames=st.integers(5, 40), bias=st.booleans())
@torch.no_grad()
def test_the_convolution_in_pairs_equals_plain(frames, bias):
    conv, x = nn.Conv1d(4, 6, kernel_size=3, stride=2, bias=bias), torch.randn(frames, 4)
    plain = F.gelu(conv(x.T).T)
    torch.testing.assert_close(WinogradConv(conv, "fp32", nn.GELU())(x), plain[: len(plain) // 2 * 2])


@pytest.mark.parametrize("padded", [True, False])
@pytest.mark.parametrize("samples", [400, 16_000, 16_160, 477_700, 477_860, 478_020, 478_180, 480_000])
@torch.no_grad()
def test_skipping_whispers_silence_changes_no_frame(folders, samples, padded):
    model = load_checkpoint(folders["whisper"]).model
    model.padded = padded
    for waves in ([noise(samples)], [np.zeros(samples)], [noise(samples), noise(800, 1)]):
        (fast, counts), (plain, frames) = (
            each.encode(*pad(waves)) for each in (for_inference(model, CPU, "fp32"), model)
        )
        real = torch.arange(plain.shape[1]) < frames[:, None]
        assert torch.equal(counts, frames)
        torch.testing.assert_close(fast[real], plain[real], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("padded", [True, False])
@pytest.mark.parametrize("prompt_length", [1, 30])
@torch.no_grad()
def test_attending_straight_to_the_frames_gives_the_same_search(folders, padded, prompt_length):
    plain = load_checkpoint(folders["whisper-448"]).model
    plain.padded, end = padded, 0
    memory, frames = plain.encode(*pad(WAVES))
    untouched, prompts = memory.clone(), torch.arange(5, 5 + prompt_length).expand(len(WAVES), -1)

    def first_row_ends(log_probs, histories):  # at every other step, so that the other clips keep moving
        log_probs[:, end] = -torch.inf
        log_probs[0, end] = 0 if len(histories[0]) % 2 else -torch.inf

    def search(model):
        cache = model.decoder.new_cache(memory, frames, 1, 50)
        stored = sum({each.data_ptr(): each.numel() for pair in cache.cross_kv for each in pair}.values())

        def next_logits(tokens, cache):
            return model.head(model.decoder(tokens, cache)[:, -1])

        return stored, [
            found[0] for found in token_search(next_logits, cache, prompts, end, 9, filters=[first_row_ends])
        ]

    (stored, fast), (_, expected) = search(for_inference(plain, CPU, "fp32")), search(plain)
    assert stored == memory.numel() and torch.equal(memory, untouched)
    assert [each.tokens for each in fast] == [each.tokens for each in expected]
    assert sorted(len(each.tokens) for each in fast) == [1, 3, 5, 7]
    assert [each.log_prob for each in fast] == pytest.approx([each.log_prob for each in expected], abs=1e-4)


@torch.no_grad()
def test_in_training_the_encoders_layers_get_no_padding(folders):
    model, seen = load_checkpoint(folders["layer"]).model, []
    model.wav2vec2.encoder.layers.layerdrop = 0
    model.wav2vec2.encoder.layers[0].register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].shape[:2]))
    fast = for_training(model, CPU, "fp32", True, False).train()
    _, frames = fast.logits(*pad([noise(40_000), noise(9000, 1), noise(500, 2)]))
    assert seen == [(1, int(frames.sum()))]


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("frozen", [None, "front-end", "encoder"])
def test_fast_training_gives_the_same_gradients(folders, name, frozen, monkeypatch):
    monkeypatch.setattr("minasr.fast.training.SMALL_MATMUL", 0)
    monkeypatch.setattr("minasr.fast.training.CACHED_SCORES", 50_000)  # one head at a time, but for short clips
    monkeypatch.setattr("minasr.fast.training.mkl_is_slow", kernels.has_onednn)
    # In float32, CTC's own rounding over hundreds of frames would be far larger than the difference between the paths.
    monkeypatch.setattr(
        F, "ctc_loss", lambda log_probs, *rest, real=F.ctc_loss, **named: real(log_probs.double(), *rest, **named)
    )
    checkpoint, gradients = load_checkpoint(folders[name]), []
    checkpoint.model.config.apply_spec_augment = False
    for module in checkpoint.model.modules():
        if getattr(module, "p", 0):
            module.p = 1e-12  # takes the paths with dropout, and drops nothing
        module.layerdrop = 0
    for key, parameter in checkpoint.model.named_parameters():
        parameter.requires_grad_(not (frozen and re.match(checkpoint.family.freezable[frozen], key)))
    batch = make_batch(WAVES[:3], [targets_of(checkpoint, Clip("", text, 1.0)) for text in ("do re", "mi", "fa")])
    for fast in (False, True):
        checkpoint.model.zero_grad()
        loss = for_training(checkpoint.model, CPU, "fp32", fast, False).train()(batch)
        (loss.loss_sum / loss.count).backward()
        gradients.append({key: each.grad for key, each in checkpoint.model.named_parameters() if each.grad is not None})
    torch.testing.assert_close(*gradients, atol=2e-4, rtol=1e-3)


def test_fast_dropout_drops_its_share_and_keeps_the_mean():
    dropped = FastDropout(0.25)(torch.ones(999, 1001))
    assert (dropped == 0).float().mean() == pytest.approx(0.25, abs=0.002) and dropped.mean() == pytest.approx(
        1, abs=0.003
    )


def test_fast_dropout_follows_the_seed_and_nothing_else():
    def mask(seed):
        torch.manual_seed(seed)
        return FastDropout(0.5)(torch.ones(100, 200)) > 0

    first = mask(1)
    assert torch.equal(mask(1), first)
    assert all((mask(seed) == first).float().mean() == pytest.approx(0.5, abs=0.02) for seed in range(2, 12))


@pytest.mark.parametrize("precision", ["bf16", "int8"])
@pytest.mark.parametrize("name", ["group", "whisper"])
def test_lower_precisions_stay_close(folders, name, precision):
    if not int8.cpu_supports(precision):
        pytest.skip(f"this CPU cannot compute in {precision}")
    model = load_checkpoint(folders[name]).model
    plain = outputs(model)
    assert 1e-5 < (outputs(for_inference(model, CPU, precision)) - plain).norm() / plain.norm() < 0.08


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


@needs_int8
@pytest.mark.parametrize("isa", ["AVX2", "ALL"])
def test_int8_products_are_exact_at_the_ends_of_their_range(isa):
    """With AVX2, 8-bit weights would overflow here."""
    program = """
import torch
from minasr.fast import int8
weight = torch.randint(2, (300, 512)) * 2.0 - 1
x = torch.cat([weight[:40], -weight[:40]]) * 127
torch.testing.assert_close(int8.Int8Linear(weight, None)(x), x @ weight.T, atol=0.1, rtol=1e-6)
print(int8.largest_weight())
"""
    done = run_python("-c", program, ONEDNN_MAX_CPU_ISA=isa)
    assert done.stdout.strip() in (["63"] if isa == "AVX2" else ["63", "127"]), done.stderr


@needs_int8
def test_int8_decodes_when_onednn_is_held_to_avx2(folders):
    program = f"""
import minasr, numpy as np
asr = minasr.load({str(folders["whisper"])!r}, device="cpu", precision="int8")
asr.transcribe(np.sin(np.arange(8000, dtype="float32")), 16000, guards=False, language="en")
print(asr.precision, minasr.fast.int8.cpu_supports("bf16"))
"""
    done = run_python("-c", program, ONEDNN_MAX_CPU_ISA="AVX2")
    assert done.stdout.split() == ["int8", "False"], done.stderr


@given(width=st.sampled_from([100, 16_384, 51_865]), count=st.sampled_from([1, 2, 10, 64, 65]), seed=st.integers(0, 99))
def test_top_indices_equal_topk(width, count, seed):
    x = torch.randn(3, width, generator=torch.Generator().manual_seed(seed))
    x[0, -1], x[1, ::512], x[2, 5:] = 9, x[1, ::512] + 9, -torch.inf  # at the end; in one column; mostly forbidden
    assert torch.equal(x.gather(1, top_indices(x, count)), x.topk(count).values)


@needs_int8
@pytest.mark.parametrize("rows", [1, 9])
@torch.no_grad()
def test_the_shortlist_gives_the_likeliest_tokens_their_exact_logits(rows):
    plain, x = nn.Linear(64, 30_000, bias=False), torch.randn(rows, 64)
    found, expected = ShortlistHead(plain)(x), plain(x)
    torch.testing.assert_close(tuple(found.topk(10)), tuple(expected.topk(10)))
    torch.testing.assert_close(found.logsumexp(1), expected.logsumexp(1), atol=2e-3, rtol=0)


@torch.no_grad()
def test_merging_silence_is_exact_if_its_frames_are_equal(folders):
    model, seen = load_checkpoint(folders["whisper"]).model, []
    model.encoder.embed_positions.weight.zero_()
    model.encoder.layers[0].register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].shape[1]))
    features = model.features(*pad(WAVES[1:]))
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


@torch.no_grad()
def test_each_cpus_attention_counts_merged_frames_alike(folders, back_end):
    plain = load_checkpoint(folders["whisper"]).model.encoder.layers[0].self_attn
    x, mask = torch.randn(1, 600, 32), torch.randint(1, 5, (1, 1, 1, 600)).log()
    expected = plain(x, mask)
    torch.testing.assert_close(PackedAttention(plain, "fp32")(x, mask), expected, atol=1e-5, rtol=1e-4)
    assert not torch.allclose(plain(x, None), expected, atol=1e-5, rtol=1e-4)


@needs_int8
def test_float32_decides_on_a_clip_that_loops_in_int8(folders, tmp_path, monkeypatch, caplog):
    def transcripts(asr):
        return [(each.text, each.score) for each in asr.transcribe(WAVES[:3], 16000, guards=False, language="en")]

    folder = shutil.copytree(folders["whisper"], tmp_path / "model")
    monkeypatch.chdir(tmp_path)
    exact, rounded, outdated, orphan = (
        minasr.load("model", device="cpu", precision=each) for each in ("fp32", "int8", "int8", "int8")
    )
    monkeypatch.chdir(folder)
    monkeypatch.setattr("minasr.fast.loops.is_loop", lambda text: False)
    plain = transcripts(rounded)
    verdicts = cycle([False, True, False])
    monkeypatch.setattr("minasr.fast.loops.is_loop", lambda text: next(verdicts))
    first, (text, score), third = transcripts(rounded)
    assert [first, third] == plain[::2]
    assert (text, pytest.approx(score, abs=1e-5)) == transcripts(exact)[1] != plain[1]
    assert score != pytest.approx(plain[1][1], abs=1e-5)

    weights = read_weights(folder)
    weights["model.encoder.layers.0.fc1.weight"][0, 0] += 1
    write_weights(folder / "model.safetensors", weights)
    assert transcripts(outdated) == plain and "has changed since it was loaded" in caplog.text

    monkeypatch.chdir(tmp_path)
    shutil.rmtree(folder)
    assert transcripts(orphan) == plain and "does not exist" in caplog.text


@needs_int8
def test_a_frozen_whisper_encoder_trains_in_int8_unless_float32_is_asked_for(folders, quick, monkeypatch, caplog):
    monkeypatch.setattr("minasr.fast.training.NARROWEST_INT8", 0)
    settings = quick | {"model": "whisper", "init": folders["whisper"], "freeze": "encoder", "batch_seconds": 30}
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
    assert "float32 is used" in caplog.text and torch.equal(outputs(first), outputs(second))


@pytest.mark.parametrize("precision", ["ieee", "tf32"])
def test_tf32_is_switched_for_matmuls_and_convolutions_and_put_back(request, precision):
    def settings():
        return torch.backends.cuda.matmul.fp32_precision, torch.backends.cudnn.conv.fp32_precision

    request.addfinalizer(lambda: setattr(torch.backends.cuda.matmul, "allow_tf32", False))
    torch.backends.cuda.matmul.fp32_precision = precision  # as the caller's own program might
    for enabled in (False, True):
        with cuda_settings(enabled):
            assert [each == "tf32" for each in settings()] == [enabled, enabled]
        assert settings() == (precision, "tf32")


@pytest.mark.slow
def test_compiling_on_a_cpu_is_right_and_soon_stops(folders, quick):
    from torch._dynamo.utils import counters

    model = load_checkpoint(folders["layer"]).model
    compiled = for_inference(model, CPU, "fp32", compiled=True)
    torch.testing.assert_close(outputs(compiled), outputs(model), atol=1e-4, rtol=1e-4)
    graphs = counters["stats"]["unique_graphs"]
    with torch.no_grad():
        for size in range(2, 7):
            compiled.logits(*pad([noise(3000 * size + 700 * row) for row in range(size)]))
    assert counters["stats"]["unique_graphs"] == graphs == 1
    settings = quick | {"dropout": 0.0, "max_steps": 2, "fast": False}
    losses = [
        [each.loss for each in run_training(**settings | {"out": str(on)}, compile=on)[2:4]] for on in (False, True)
    ]
    assert losses[0] == pytest.approx(losses[1], rel=1e-4)


@given(frames=st.integers(1, 30))
def test_the_median_filter_equals_torchs(frames):
    x = torch.randn(3, frames)
    assert torch.equal(median_filter(x), F.pad(x, (3, 3), mode="replicate").unfold(1, 7, 1).median(dim=2).values)
