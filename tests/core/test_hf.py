"""Hugging Face folders."""

import json
from pathlib import Path

import pytest
import torch
import transformers as hf
from safetensors.torch import save_file

import minasr
from minasr.core.masking import pad
from minasr.core.types import UserError
from minasr.models.loading import load_checkpoint
from minasr.records import Clip

from helpers import (
    copy_of,
    edit_json,
    logits_of,
    noise,
    save_wav2vec2,
    targets_of,
    weights_of,
)


def test_both_weight_norm_spellings_and_shards(folders, tmp_path, caplog):
    folder = copy_of(folders["group"])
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
def test_a_missing_extra_or_misshapen_tensor_is_named(folders, name):
    folder = copy_of(folders[name])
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
def test_an_unimplemented_option_is_named(folders, name, file, option, value):
    folder = copy_of(folders[name])
    edit_json(folder / file, **{option: value})
    with pytest.raises(UserError, match=option):
        minasr.load(folder)


def test_other_architectures_and_headless_models_are_refused(folders):
    folder = copy_of(folders["group"])
    edit_json(folder / "config.json", model_type="bert")
    with pytest.raises(UserError, match="'bert'"):
        minasr.load(folder)
    with pytest.raises(UserError, match="no CTC head"):
        minasr.load(folders["pretrained"])


class RunsCode:
    def __reduce__(self):
        return Path.touch, (Path("was-run"),)


def test_a_bin_file_cannot_run_code(folders):
    folder = copy_of(folders["pretrained"])
    torch.save({"weight": RunsCode()}, folder / "pytorch_model.bin")
    with pytest.raises(UserError, match="more than tensors"):
        load_checkpoint(folder, model="pretrain")
    assert not Path("was-run").exists()


def test_a_published_whisper_layout_gives_the_same_tokens(folders):
    folder = copy_of(folders["whisper"])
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


def test_a_tied_head_that_is_stored_only_as_the_head(folders):
    folder = copy_of(folders["whisper"])
    weights = weights_of(folder)
    weights["proj_out.weight"] = weights.pop("model.decoder.embed_tokens.weight")
    save_file(weights, folder / "model.safetensors")
    assert torch.equal(logits_of(load_checkpoint(folder).model), logits_of(load_checkpoint(folders["whisper"]).model))


def test_saving_keeps_an_edited_config_and_no_file_of_an_earlier_model(folders):
    folder, checkpoint = copy_of(folders["whisper"]), load_checkpoint(folders["group"])
    checkpoint.model.config.layerdrop, checkpoint.model.config.do_normalize = 0.25, False
    checkpoint.save(folder), checkpoint.save("new")
    assert {path.name for path in folder.iterdir()} == {path.name for path in Path("new").iterdir()}
    assert load_checkpoint(folder).model.config == checkpoint.model.config
    assert hf.AutoConfig.from_pretrained(folder).layerdrop == 0.25
    assert not hf.AutoFeatureExtractor.from_pretrained(folder).do_normalize


def test_a_fault_in_the_program_is_not_blamed_on_a_file(folders, monkeypatch):
    def broken(*_):
        raise NameError("a typing mistake")

    monkeypatch.setattr("minasr.core.wav2vec2.FeatureProjection.__init__", broken)
    with pytest.raises(NameError):
        load_checkpoint(folders["group"])
