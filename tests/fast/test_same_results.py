"""The faster paths compute what the plain models do. How much faster is for benchmarks/ to say."""

import re
from contextlib import ExitStack, contextmanager

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from minasr.core.masking import pad
from minasr.core.seq2seq_decoding import token_search
from minasr.fast import int8, kernels, training
from minasr.fast.inference import PackedAttention, for_inference
from minasr.fast.training import FastDropout, for_training
from minasr.models import w2v_bert
from minasr.models.loading import load_checkpoint
from minasr.models.surgery import copy_sharing_weights
from minasr.records import Clip

from helpers import CPU, FAMILIES, RAGGED, logits_of, make_batch, noise, run_training, targets_of

CPUS = {
    "AMD with AVX-512": {"cpu_name": "AMD EPYC", "avx512_f": True},
    "Intel with AVX-512": {"cpu_name": "Intel Xeon", "avx512_f": True},
    "AVX2": {"avx512_f": False},
    "no oneDNN": {},
}


@contextmanager
def pretending_to_be(cpu):
    """Each kind of CPU takes its own path, and any CPU can run them all."""
    with pytest.MonkeyPatch.context() as patch:
        if cpu == "no oneDNN":
            patch.setattr(kernels, "_packed", lambda weight: torch.ops.mkldnn.no_such_operator(weight))
        features = kernels.cpu_features() | CPUS[cpu]
        patch.setattr(kernels, "cpu_features", lambda: features)
        kernels.has_onednn.cache_clear()
        kernels.has_bf16.cache_clear()
        try:
            yield
        finally:
            kernels.has_onednn.cache_clear()
            kernels.has_bf16.cache_clear()


@pytest.mark.parametrize("name", dict.fromkeys([*FAMILIES, "parakeet-ctc", "w2v-bert", "granite-deep"]))
def test_fast_inference_equals_plain(folders, name, monkeypatch):
    monkeypatch.setattr(kernels, "SMALL_MATMUL", 0)
    model = load_checkpoint(folders[name]).model
    plain, modules, found = logits_of(model), list(map(type, model.modules())), {}
    for cpu in CPUS:
        with pretending_to_be(cpu):
            found[cpu] = logits_of(for_inference(model, CPU, "fp32"))
    torch.testing.assert_close(found, dict.fromkeys(CPUS, plain), atol=1e-4, rtol=1e-4)
    assert list(map(type, model.modules())) == modules and torch.equal(logits_of(model), plain)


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
    torch.testing.assert_close(logits_of(fast), logits_of(model.eval()), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("padded", [True, False])
@torch.no_grad()
def test_skipping_whispers_silence_changes_no_frame(folders, padded):
    model = load_checkpoint(folders["whisper"]).model
    model.padded = padded
    faster, sizes = (
        for_inference(model, CPU, "fp32"),
        [400, 16_000, 16_160, 477_700, 477_860, 478_020, 478_180, 480_000],
    )
    batches = [[noise(size), *other] for size in sizes for other in ([], [noise(800, 1)])]
    batches += [[np.zeros(size)] for size in (sizes[:1] if padded else sizes)]  # padded, all silences are the same
    for waves in batches:
        (fast, counts), (plain, frames) = (each.encode(*pad(waves)) for each in (faster, model))
        real = torch.arange(plain.shape[1]) < frames[:, None]
        assert torch.equal(counts, frames)
        torch.testing.assert_close(fast[real], plain[real], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("padded", [True, False])
@pytest.mark.parametrize("prompt_length", [1, 30])
@torch.no_grad()
def test_attending_straight_to_the_frames_gives_the_same_search(folders, padded, prompt_length):
    plain = load_checkpoint(folders["whisper-448"]).model
    plain.padded, end = padded, 0
    memory, frames = plain.encode(*pad(RAGGED))
    untouched, prompts = memory.clone(), torch.arange(5, 5 + prompt_length).expand(len(RAGGED), -1)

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
    fast = for_training(model, CPU, "fp32", True, False).train()
    fast.wav2vec2.encoder.layers[0].register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].shape[:2]))
    _, frames = fast.logits(*pad([noise(40_000), noise(9000, 1), noise(500, 2)]))
    assert seen == [(1, int(frames.sum()))]


class Recorder:
    def __init__(self):
        self.outputs = []

    def record(self, module, inputs, output):
        self.outputs.append(output[0] if isinstance(output, tuple) else getattr(output, "logits", output))


@pytest.mark.parametrize("name", ["group", "whisper-3s"])
@torch.no_grad()
def test_a_hook_on_any_module_sees_what_it_would_in_the_plain_model(folders, name):
    model, waves = load_checkpoint(folders[name]).model, [noise(40_000), noise(9000, 1)]
    batch = make_batch(waves, [[5, 6, 7], [5, 6]])
    one_of_each_kind = {re.sub(r"\d", "", key): module for key, module in model.named_modules()}
    plain = {key: Recorder() for key in one_of_each_kind}
    with ExitStack() as hooks:
        for key, module in one_of_each_kind.items():
            hooks.enter_context(module.register_forward_hook(plain[key].record))
        model(batch)
    for key, module in one_of_each_kind.items():
        recorder = Recorder()
        with module.register_forward_hook(recorder.record):
            for fast in (for_training(model, CPU, "fp32", True, False), for_inference(model, CPU, "fp32")):
                recorder.outputs = []
                fast(batch)
                assert [each.shape for each in recorder.outputs] == [each.shape for each in plain[key].outputs], key


@pytest.mark.parametrize("name", FAMILIES)
@torch.no_grad()
def test_layer_states_are_the_plain_models(folders, name):
    model = load_checkpoint(folders[name]).model
    batch = make_batch([noise(40_000), noise(9000, 1)], [[5, 6, 7], [5, 6]])
    plain, frames = model(batch, layer_states=True).layer_states, model.encode(batch.audio, batch.audio_lengths)[1]
    real = torch.arange(plain[0].shape[1]) < frames[:, None]
    for fast in (for_training(model, CPU, "fp32", True, False), for_inference(model, CPU, "fp32")):
        found = fast(batch, layer_states=True).layer_states
        torch.testing.assert_close([each[real] for each in found], [each[real] for each in plain], atol=1e-4, rtol=1e-4)


@torch.no_grad()
def test_float32_holds_no_rounded_logit(folders):
    model = load_checkpoint(folders["whisper"]).model
    model.proj_out = nn.Linear(32, 30_000, bias=False)
    torch.testing.assert_close(logits_of(for_inference(model, CPU, "fp32")), logits_of(model), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", FAMILIES)
def test_fast_training_gives_the_same_gradients(folders, name, monkeypatch):
    monkeypatch.setattr("minasr.fast.kernels.SMALL_MATMUL", 0)
    monkeypatch.setattr("minasr.fast.training.CACHED_SCORES", 50_000)  # one head at a time, but for short clips
    monkeypatch.setattr("minasr.fast.training.mkl_is_slow", kernels.has_onednn)
    # In float32, CTC's own rounding over hundreds of frames would be far larger than the difference between the paths.
    monkeypatch.setattr(
        F, "ctc_loss", lambda log_probs, *rest, real=F.ctc_loss, **named: real(log_probs.double(), *rest, **named)
    )
    checkpoint = load_checkpoint(folders[name])
    checkpoint.model.config.apply_spec_augment = False
    for module in checkpoint.model.modules():
        if getattr(module, "p", 0):
            module.p = 1e-12  # takes the paths with dropout, and drops nothing
        module.layerdrop = 0
    batch = make_batch(RAGGED[:3], [targets_of(checkpoint, Clip("", text, 1.0)) for text in ("do re", "mi", "fa")])

    def gradients(fast, frozen_keys):
        checkpoint.model.zero_grad()
        for key, parameter in checkpoint.model.named_parameters():
            parameter.requires_grad_(key not in frozen_keys)
        loss = for_training(checkpoint.model, CPU, "fp32", fast, False).train()(batch)
        (loss.loss_sum / loss.count).backward()
        return {key: each.grad for key, each in checkpoint.model.named_parameters() if each.grad is not None}

    plain = gradients(False, [])  # freezing some weights does not change the others' gradients
    for frozen in (None, "front-end", "encoder"):
        keys = [
            key
            for key in checkpoint.model.state_dict()
            if frozen and re.match(checkpoint.family.freezable[frozen], key)
        ]
        expected = {key: gradient for key, gradient in plain.items() if key not in keys}
        torch.testing.assert_close(gradients(True, keys), expected, atol=2e-4, rtol=1e-3)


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


@pytest.mark.parametrize("cpu", CPUS)
@torch.no_grad()
def test_each_cpus_attention_counts_merged_frames_alike(folders, cpu):
    plain = load_checkpoint(folders["whisper-deep"]).model.encoder.layers[0].self_attn
    x, mask = torch.randn(1, 600, 32), torch.randint(1, 5, (1, 1, 1, 600)).log()
    expected = plain(x, mask)
    with pretending_to_be(cpu):
        torch.testing.assert_close(PackedAttention(plain, "fp32")(x, mask), expected, atol=1e-5, rtol=1e-4)
    assert not torch.allclose(plain(x, None), expected, atol=1e-5, rtol=1e-4)


@pytest.mark.slow
def test_compiling_on_a_cpu_is_right_and_soon_stops(folders, quick):
    from torch._dynamo.utils import counters

    model = load_checkpoint(folders["layer"]).model
    compiled = for_inference(model, CPU, "fp32", compiled=True)
    torch.testing.assert_close(logits_of(compiled), logits_of(model), atol=1e-4, rtol=1e-4)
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


@pytest.mark.parametrize("exact", [True, False])
def test_a_conformer_layers_training_parts_give_its_gradients(monkeypatch, exact):
    if not (exact or int8.cpu_supports("bf16")):
        pytest.skip("this CPU has no bf16")
    monkeypatch.setattr("minasr.fast.training.NARROWEST_ROUNDED", 16)
    sizes = {"hidden_size": 32, "num_attention_heads": 2, "intermediate_size": 48, "left_max_position_embeddings": 5}
    layer, x = w2v_bert.Layer(w2v_bert.W2vBertConfig(**sizes)).eval(), torch.randn(2, 37, 32, requires_grad=True)
    faster = training.convert(copy_sharing_weights(layer), exact).eval()
    assert training.has_bf16_layers(faster) != exact
    weights = torch.randn(2, 20, 32)
    wanted, found = (
        torch.autograd.grad((each(x, torch.tensor([37, 20]))[:, :20] * weights).sum(), [x, *layer.parameters()])
        for each in (layer, faster)
    )
    for own, plain in zip(found, wanted, strict=True):
        assert (own - plain).norm() <= (1e-5 if exact else 0.03) * (plain.norm() + 1)


@pytest.mark.slow
def test_granites_layers_are_compiled_too(folders):
    model = load_checkpoint(folders["granite"]).model
    compiled = for_inference(model, CPU, "fp32", compiled=True)
    torch.testing.assert_close(logits_of(compiled), logits_of(model), atol=1e-4, rtol=1e-4)
    assert [layer.failures for layer in compiled.encoder.layers] == [[], []]
