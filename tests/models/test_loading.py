"""A model folder's settings are followed, or refused by name."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file

import minasr
from minasr.core.types import UserError

from helpers import SPEECH, copy_of, edit_json, run_training, same_weights, save_wav2vec2, weights_of


class NotOnHub(huggingface_hub.errors.RemoteEntryNotFoundError):
    def __init__(self):
        self.response = SimpleNamespace(status_code=404)


@pytest.mark.parametrize(
    ("generation", "config", "expected"),
    [(["de", "translate"], ["en", "transcribe"], ("de", "translate")),
     (None, ["es", "transcribe"], ("es", "transcribe")),
     ([None, "transcribe"], ["en", "translate"], (None, "transcribe"))],
)  # fmt: skip
def test_forced_decoder_ids_are_followed(folders, generation, config, expected):
    folder, control = copy_of(folders["whisper"]), minasr.load_checkpoint(folders["whisper"]).tokenizer.control
    for file, names in (("generation_config.json", generation), ("config.json", config)):
        edit_json(
            folder / file, forced_decoder_ids=names and [[at, control.get(name)] for at, name in enumerate(names, 1)]
        )
    found = minasr.load_checkpoint(folder).model.generation
    assert (found.language, found.task) == expected


def test_whispers_added_tokens_are_text(folders):
    processor, model = (
        hf.AutoProcessor.from_pretrained(folders["whisper"]),
        hf.AutoModelForSpeechSeq2Seq.from_pretrained(folders["whisper"]),
    )
    processor.tokenizer.add_tokens(["ɓ", "ɗé"])
    model.resize_token_embeddings(len(processor.tokenizer), mean_resizing=False)
    model.save_pretrained("model"), processor.save_pretrained("model")
    tokenizer = minasr.load_checkpoint("model").tokenizer
    ids = tokenizer.encode("doɓo ɗé")
    assert (
        ids == processor.tokenizer(" doɓo ɗé", add_special_tokens=False).input_ids
        and tokenizer.decode(ids) == "doɓo ɗé"
    )


def set_nan(folder, name="lm_head.weight"):
    weights = load_file(folder / "model.safetensors")
    save_file(weights | {name: weights[name] * torch.nan}, folder / "model.safetensors")


def resize_vocabulary(folder, count):
    vocabulary = list(json.loads((folder / "vocab.json").read_text())) + list("абвгдежзик")
    (folder / "vocab.json").write_text(json.dumps({token: at for at, token in enumerate(vocabulary[:count])}))


@pytest.mark.parametrize(
    ("name", "spoil", "file"),
    [
        ("group", set_nan, "model.safetensors"),
        ("group", lambda folder: resize_vocabulary(folder, 20), "vocab.json"),
        ("group", lambda folder: resize_vocabulary(folder, 40), "vocab.json"),
        ("s2t", lambda folder: resize_vocabulary(folder, 20), "vocab.json"),
        ("s2t", lambda folder: (folder / "sentencepiece.bpe.model").write_bytes(b"\n\x0e"), "sentencepiece.bpe.model"),
        ("whisper", lambda folder: edit_json(folder / "tokenizer.json", model={}), "tokenizer.json"),
        ("whisper", lambda folder: edit_json(folder / "config.json", d_model="32"), "config.json"),
        ("whisper", lambda folder: edit_json(folder / "config.json", decoder_attention_heads=5), "config.json"),
        ("group", lambda folder: edit_json(folder / "config.json", num_attention_heads=0), "config.json"),
        ("group", lambda folder: edit_json(folder / "config.json", conv_kernel=[10]), "config.json"),
        ("group", lambda folder: edit_json(folder / "config.json", hidden_dropout=7), "config.json"),
    ],
)
def test_a_spoilt_file_is_named(folders, name, spoil, file):
    spoil(copy_of(folders[name]))
    with pytest.raises(UserError, match=file):
        minasr.load("model")


def test_an_uninitialised_mask_embedding_is_harmless(folders):
    set_nan(copy_of(folders["group"]), "wav2vec2.masked_spec_embed")
    assert all(weight.isfinite().all() for weight in minasr.load_checkpoint("model").model.parameters())


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"config.json": {"model_type": "moonshine"}}, "'moonshine' model"),
        (
            {"adapter_config.json": {"base_model_name_or_path": "openai/whisper-small"}},
            "adapter for openai/whisper-small",
        ),
        (None, "is gated"),
    ],
)
def test_a_model_that_cannot_be_used_is_refused_before_its_weights_are_fetched(files, message, monkeypatch, tmp_path):
    class Gated(huggingface_hub.errors.GatedRepoError):
        def __init__(self):
            pass

    def download(name, file, **_):
        assert file.endswith("config.json")
        if files is None:
            raise Gated
        if file not in files:
            raise NotOnHub
        (tmp_path / file).write_text(json.dumps(files[file]))
        return tmp_path / file

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    with pytest.raises(UserError, match=message):
        minasr.load("someone/something")


def test_a_mistyped_path_is_not_sent_to_the_hub(monkeypatch):
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda *_, **__: pytest.fail("the hub was asked"))
    Path("runs").mkdir()
    with pytest.raises(UserError, match="runs/my-secret-project does not exist"):
        minasr.load("runs/my-secret-project")


@pytest.mark.parametrize(("status", "failing"), [(429, "config.json"), (503, "minasr.json")])
def test_a_busy_hub_is_an_error_and_not_a_missing_file(folders, monkeypatch, status, failing):
    def download(name, file, **_):
        if file == failing:  # as the hub's client reports it
            cause = OSError()
            cause.response = SimpleNamespace(status_code=status)
            raise huggingface_hub.errors.LocalEntryNotFoundError("not in the cache") from cause
        if not (folders["group"] / file).exists():
            raise NotOnHub
        return folders["group"] / file

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    with pytest.raises(UserError, match=f"HTTP error {status}"):
        minasr.load("someone/something")


def test_weights_that_are_not_contiguous_train_the_same(quicker):
    folder = copy_of(quicker["init"])
    weights = load_file(folder / "model.safetensors")
    torch.save(
        {name: each.mT.contiguous().mT if each.dim() > 1 else each for name, each in weights.items()},
        folder / "pytorch_model.bin",
    )
    (folder / "model.safetensors").unlink()
    run_training(**quicker), run_training(**quicker | {"init": folder, "out": "other"})
    assert same_weights(quicker["out"] / "last", "other/last")


def test_a_processor_with_a_language_model_is_saved_as_one_without(quick):
    folder = copy_of(quick["init"])
    for file in ("tokenizer_config.json", "processor_config.json"):
        edit_json(folder / file, processor_class="Wav2Vec2ProcessorWithLM")
    run_training(**quick | {"init": folder, "max_steps": 1})
    assert type(hf.AutoProcessor.from_pretrained(quick["out"] / "last")) is hf.Wav2Vec2Processor


@pytest.mark.parametrize("name", ["layer", "whisper"])
def test_a_trainer_checkpoint_finds_its_tokenizer_one_folder_up(folders, name):
    step = copy_of(folders[name]) / "checkpoint-500"
    step.mkdir()
    for file in ("config.json", "generation_config.json", "model.safetensors"):
        if (step.parent / file).exists():
            (step.parent / file).rename(step / file)
    (step / "trainer_state.json").write_text("{}")
    found, wanted = (minasr.load(each).transcribe(SPEECH, 16000, guards=False) for each in (step, folders[name]))
    assert found.text == wanted.text


def test_a_vocabulary_that_disagrees_with_the_configs_blank_is_refused(folders):
    edit_json(copy_of(folders["layer"]) / "config.json", pad_token_id=29)
    with pytest.raises(UserError, match="blank"):
        minasr.load("model")


def test_a_tied_head_may_be_stored_under_the_heads_name_alone(folders):
    weights = weights_of(copy_of(folders["s2t"]))
    weights["lm_head.weight"] = weights.pop("model.decoder.embed_tokens.weight")
    save_file(weights, "model/model.safetensors")
    assert torch.equal(minasr.load_checkpoint("model").model.decoder.embed_tokens.weight, weights["lm_head.weight"])


def test_saving_keeps_an_edit_to_the_config_and_leaves_no_other_models_files(folders):
    checkpoint = minasr.load_checkpoint(folders["layer"])
    checkpoint.model.config.layerdrop = 0.37
    checkpoint.save(copy_of(folders["whisper"]))
    assert minasr.load_checkpoint("model").model.config.layerdrop == 0.37 and not Path("model/tokenizer.json").exists()


def test_a_sharded_model_comes_from_the_hub_file_by_file(folders, monkeypatch, tmp_path):
    hub, cache = save_wav2vec2(tmp_path / "hub", shard="40KB"), tmp_path / "commit"
    cache.mkdir()

    def download(name, file, revision="main"):
        if not (hub / file).exists():
            raise NotOnHub
        return shutil.copy(hub / file, cache)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    found, wanted = (minasr.load(each).transcribe(SPEECH, 16000) for each in ("someone/something", folders["group"]))
    assert found.text == wanted.text and len(list(cache.glob("model-*.safetensors"))) > 1
