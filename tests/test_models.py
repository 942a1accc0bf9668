"""Padding, edge cases and model folders."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file

import minasr
from minasr.families.table import load_checkpoint
from minasr.models.masking import pad, random_spans
from minasr.types import Clip, UserError

from helpers import edit_json, make_batch, noise, run_training, save_wav2vec2, targets_of, weights_of

FAMILIES = ["group", "layer", "wavlm", "mms", "s2t", "whisper"]


def encode(model, audio, lengths):
    return model.logits(audio, lengths) if hasattr(model, "logits") else model.encode(audio, lengths)


@pytest.mark.parametrize("name", [*FAMILIES, "unpadded"])
@torch.no_grad()
def test_padding_never_changes_a_result(folders, name):
    checkpoint = load_checkpoint(folders["whisper" if name == "unpadded" else name])
    model, waves = checkpoint.model, [noise(32_000), noise(480_000, 1)]
    model.padded = name != "unpadded"
    targets = [targets_of(checkpoint, Clip("", text, 2.0)) for text in ("do", "do re mi")]
    batch = make_batch(waves, targets)
    batch.audio[0, 32_000:] = 1e4 * torch.randn(448_000)
    batch.targets[0, len(targets[0]) :] = 9
    alone, frames = encode(model, *pad(waves[:1]))
    torch.testing.assert_close(
        encode(model, batch.audio, batch.audio_lengths)[0][:1, : frames[0]], alone, atol=1e-4, rtol=0
    )
    one_by_one = sum(model(make_batch([wave], [target])).loss_sum for wave, target in zip(waves, targets, strict=True))
    torch.testing.assert_close(model(batch).loss_sum, one_by_one)


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("fast", [True, False])
def test_batching_never_changes_the_text(folders, name, fast):
    asr, waves = minasr.load(folders[name], fast=fast), [noise(32_000), noise(200_000, 1), noise(9000, 2)]
    together = [result.text for result in asr.transcribe(waves, 16000, guards=False)]
    assert any(together) and together == [asr.transcribe(wave, 16000, guards=False).text for wave in waves]


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("samples", [0, 399, 400, 3280])
def test_silent_and_tiny_clips(folders, name, samples):
    waves = [np.zeros(samples, np.float32), noise(samples)]
    with torch.no_grad():
        assert encode(load_checkpoint(folders[name]).model, *pad(waves))[0].isfinite().all()
    for fast in (True, False):
        results = minasr.load(folders[name], fast=fast).transcribe(waves, 16000, guards=False, words=True, beam=2)
        assert [result.error for result in results] == [None, None]
        assert samples >= 400 or [result.text for result in results] == ["", ""]


@given(st.lists(st.integers(0, 300), min_size=1, max_size=5), st.floats(0, 0.7), st.integers(1, 12), st.integers(0, 3))
def test_spans_stay_inside_each_clip(lengths, share, span, min_spans):
    mask = random_spans(torch.tensor(lengths), max(lengths), share, span, min_spans)
    for row, length in zip(mask, lengths, strict=True):
        assert not row[length:].any()
        assert row.sum() <= max(share * length + span, length / 2)
        assert row.sum() >= span or not (min_spans and length >= 2 * span)


@pytest.fixture
def copy_of(folders, tmp_path):
    return lambda name: Path(shutil.copytree(folders[name], tmp_path / name))


def test_both_weight_norm_spellings_and_shards(copy_of, folders, tmp_path, caplog):
    folder = copy_of("group")
    old = {
        name.replace("parametrizations.weight.original0", "weight_g").replace(
            "parametrizations.weight.original1", "weight_v"
        ): tensor
        for name, tensor in weights_of(folder).items()
    }
    assert old.keys() != weights_of(folder).keys()
    del old["wav2vec2.masked_spec_embed"]  # as in wav2vec2-base-960h
    save_file(old, folder / "model.safetensors")
    sharded = save_wav2vec2(tmp_path / "sharded", shard="20KB")
    assert len(list(sharded.glob("*.safetensors"))) > 2
    first, *others = (
        load_checkpoint(each).model.logits(*pad([noise(5000)]))[0] for each in (folders["group"], folder, sharded)
    )
    assert all(torch.equal(first, other) for other in others) and not caplog.records


@pytest.mark.parametrize("name", ["group", "s2t", "whisper"])
def test_a_missing_extra_or_misshapen_tensor_is_named(copy_of, name):
    folder = copy_of(name)
    weights = {key: tensor.clone() for key, tensor in weights_of(folder).items()}
    victim = next(key for key in weights if key.endswith("q_proj.bias"))
    for changed, named in [
        ({key: tensor for key, tensor in weights.items() if key != victim}, f"{victim} is missing"),
        (weights | {"surprise.weight": torch.ones(1)}, "surprise.weight is unexpected"),
        (weights | {victim: torch.ones(3)}, f"{victim} has shape"),
    ]:
        save_file(changed, folder / "model.safetensors")
        with pytest.raises(UserError, match=named):
            minasr.load(folder)


@pytest.mark.parametrize(
    ("name", "file", "option", "value"),
    [
        ("group", "config.json", "add_adapter", True),
        ("group", "config.json", "hidden_act", "mish"),
        ("s2t", "config.json", "input_channels", 2),
        ("whisper", "generation_config.json", "repetition_penalty", 1.3),
    ],
)
def test_an_unimplemented_option_is_named(copy_of, name, file, option, value):
    folder = copy_of(name)
    edit_json(folder / file, **{option: value})
    with pytest.raises(UserError, match=option):
        minasr.load(folder)


def test_other_architectures_and_headless_models_are_refused(copy_of, folders):
    folder = copy_of("group")
    edit_json(folder / "config.json", model_type="bert")
    with pytest.raises(UserError, match="'bert'"):
        minasr.load(folder)
    with pytest.raises(UserError, match="no CTC head"):
        minasr.load(folders["pretrained"])


class RunsCode:
    def __reduce__(self):
        return Path.touch, (Path("was-run"),)


def test_a_bin_file_cannot_run_code(copy_of):
    folder = copy_of("pretrained")
    torch.save({"weight": RunsCode()}, folder / "pytorch_model.bin")
    with pytest.raises(UserError, match="more than tensors"):
        load_checkpoint(folder, model="pretrain")
    assert not Path("was-run").exists()


def test_a_published_whisper_layout_gives_the_same_tokens(copy_of, folders):
    folder = copy_of("whisper")
    whole = json.loads((folder / "tokenizer.json").read_text())
    (folder / "vocab.json").write_text(json.dumps(whole["model"]["vocab"]))
    (folder / "merges.txt").write_text(
        "#version: 0.2\n" + "\n".join(map(" ".join, whole["model"]["merges"])), encoding="utf-8"
    )
    (folder / "added_tokens.json").write_text(
        json.dumps({entry["content"]: entry["id"] for entry in whole["added_tokens"]})
    )
    (folder / "tokenizer.json").unlink()
    clip = Clip("", "do ré", language="hi")
    assert targets_of(load_checkpoint(folder), clip) == targets_of(load_checkpoint(folders["whisper"]), clip)


@pytest.mark.parametrize(
    ("model", "name", "freeze", "fixed"),
    [
        ("ctc", "group", "front-end", "wav2vec2.feature_extractor."),
        ("s2t", "s2t", "encoder", "model.encoder."),
        ("whisper", "whisper", "encoder", "model.encoder."),
        ("whisper", "whisper", "none", "model.encoder.embed_positions."),
    ],
)
def test_frozen_parts_and_position_tables_do_not_move(folders, quick, model, name, freeze, fixed):
    run_training(
        **quick | {"init": folders[name], "max_steps": 10, "eval_every": 10},
        model=model,
        freeze=freeze,
        restyle=False,
        weight_decay=0.1,
    )
    before, after = load_checkpoint(folders[name]).model.state_dict(), weights_of(quick["out"] / "last")
    unchanged = {key for key in after if torch.equal(before[key], after[key])}
    frozen = {key for key in before if key.startswith(fixed)}
    assert frozen and unchanged - {"wav2vec2.masked_spec_embed"} == frozen


@pytest.mark.parametrize("name", ["s2t", "whisper"])
@torch.no_grad()
def test_the_loss_is_what_cached_decoding_pays(folders, name):
    checkpoint, wave = load_checkpoint(folders[name]), noise(8000)
    model, tokenizer = checkpoint.model, checkpoint.tokenizer
    target = [tokenizer.start, 11, 12, tokenizer.end]
    memory, frames = model.encode(*pad([wave]))

    def all_logits(tokens):
        return model.head(model.decoder(torch.tensor([tokens]), model.decoder.new_cache(memory, frames)))[0]

    logits, loss = all_logits(target[:-1]), model(make_batch([wave], [target]))
    by_hand = sum(logits[at].exp().sum().log() - logits[at, token] for at, token in enumerate(target[1:]))
    cache = model.decoder.new_cache(memory, frames, capacity=3)
    stepwise = [model.next_logits(torch.tensor([[token]]), cache)[0].log_softmax(-1) for token in target[:-1]]
    assert loss.count == 3
    torch.testing.assert_close(loss.loss_sum, by_hand)
    torch.testing.assert_close(
        loss.loss_sum, -sum(step[token] for step, token in zip(stepwise, target[1:], strict=True))
    )
    changed = all_logits([*target[:2], 13])
    assert torch.equal(changed[:2], logits[:2]) and not torch.equal(changed[2], logits[2])

    model.label_smoothing, model.training = 0.1, True
    model.config.apply_spec_augment = False
    smoothed = 0.9 * by_hand - 0.1 * logits.log_softmax(-1).mean(-1).sum()
    torch.testing.assert_close(model(make_batch([wave], [target])).loss_sum, smoothed)
