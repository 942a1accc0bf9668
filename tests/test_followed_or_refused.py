"""A model or a call is followed, or refused."""

import json
import shutil
import signal
from contextlib import closing
from pathlib import Path

import huggingface_hub
import pytest
import soundfile
import torch
import transformers as hf
from safetensors.torch import load_file, save_file

import minasr
from minasr import devices
from minasr.decoding import ctc_pipeline
from minasr.training import memory
from minasr.types import UserError

from helpers import edit_json, noise, read_jsonl, run_training, same_weights


def copy_of(folder):
    return Path(shutil.copytree(folder, "model"))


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
    found = minasr.load_checkpoint(folder).generation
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

    def download(name, allow_patterns, **_):
        assert all(pattern.endswith("config.json") for pattern in allow_patterns)
        if files is None:
            raise Gated
        for file, content in files.items():
            (tmp_path / file).write_text(json.dumps(content))
        return tmp_path

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    with pytest.raises(UserError, match=message):
        minasr.load("someone/something")


def test_weights_that_are_not_contiguous_train_the_same(quick):
    folder = copy_of(quick["init"])
    weights = load_file(folder / "model.safetensors")
    torch.save(
        {name: each.mT.contiguous().mT if each.dim() > 1 else each for name, each in weights.items()},
        folder / "pytorch_model.bin",
    )
    (folder / "model.safetensors").unlink()
    run_training(**quick), run_training(**quick | {"init": folder, "out": "other"})
    assert same_weights(quick["out"] / "last", "other/last")


def test_a_processor_with_a_language_model_is_saved_as_one_without(quick):
    folder = copy_of(quick["init"])
    for file in ("tokenizer_config.json", "processor_config.json"):
        edit_json(folder / file, processor_class="Wav2Vec2ProcessorWithLM")
    run_training(**quick | {"init": folder, "max_steps": 1})
    assert type(hf.AutoProcessor.from_pretrained(quick["out"] / "last")) is hf.Wav2Vec2Processor


def test_signals_are_the_callers_between_reports_and_closing_frees_the_folder(quick):
    handlers = signal.getsignal(signal.SIGTERM), signal.getsignal(signal.SIGINT)
    with closing(minasr.train(minasr.TrainConfig(**quick))) as reports:
        for report in reports:
            assert (signal.getsignal(signal.SIGTERM), signal.getsignal(signal.SIGINT)) == handlers
            if report.step == 4:
                break
    assert run_training(**quick)[0].step == 3


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_training_learns_whatever_the_callers_grad_mode(quick, mode):
    run_training(**quick)
    with mode():
        for _ in minasr.train(minasr.TrainConfig(**quick | {"out": "other", "device": "cpu"})):
            assert not torch.is_grad_enabled()
    assert same_weights(quick["out"] / "last", "other/last")


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"lora": 2, "freeze": "encoder"}, "nothing to adapt"), ({"language": "de"}, "--language has no effect"),
     ({"valid_share": 0.2}, "--valid-share has no effect")],
)  # fmt: skip
def test_a_setting_that_does_nothing_gets_a_warning(quick, settings, message, caplog):
    assert run_training(**quick | {"max_steps": 1}, **settings)[-1].step == 1 and message in caplog.text


@pytest.mark.parametrize(
    ("name", "flags"),
    [("group", "--language de"), ("group", "--lm-weight 2"), ("group", "--length-penalty 2"), ("s2t", "--language de"),
     ("whisper", "--hotword-weight 2"), ("whisper", "--nbest 2 --beam 2"), ("group", "--line-width 30")],
)  # fmt: skip
def test_a_flag_that_does_nothing_gets_a_warning(folders, cli, name, flags):
    soundfile.write("a.wav", noise(8000), 16000)
    command = "transcribe", "a.wav", "--checkpoint", folders[name], "--no-guards"
    status, _, err = cli(*command, *flags.split())
    assert status == 0 and flags.split()[0] in err and "no effect" in err and "no effect" not in cli(*command)[2]


def test_splitting_in_pretraining_claims_no_equal_gradient(quick, folders, caplog):
    run_training(**quick | {"model": "pretrain", "init": folders["pretrained"], "max_steps": 1}, split_seconds=1)
    assert "diversity loss" in caplog.text and "gradient is the same" not in caplog.text


def test_a_million_epochs_are_not_planned_first(quick, monkeypatch):
    planned, plan = [], minasr.data.batching.plan_epoch
    monkeypatch.setattr("minasr.data.batching.plan_epoch", lambda *args: planned.append(args) or plan(*args))
    reports = run_training(**quick | {"max_steps": None, "lr": 1e-12}, epochs=1_000_000, patience=2)
    assert reports[-1].step == 6 and reports[-1].total_steps > 1_000_000 and len(planned) < 20


def test_a_launchers_variables_do_not_silence_transcribe(folders, cli, monkeypatch):
    monkeypatch.setenv("RANK", "1"), monkeypatch.setenv("WORLD_SIZE", "2")
    soundfile.write("a.wav", noise(8000), 16000)
    assert cli("transcribe", "a.wav", "--checkpoint", folders["group"])[1].strip()


def test_decoding_halves_a_batch_that_does_not_fit(quick, monkeypatch, caplog):
    decode, expected = ctc_pipeline.decode_batch, run_training(**quick | {"out": "roomy"})[-1].metrics["best"]

    def small_memory(checkpoint, waves, *rest):
        if len(waves) > 3:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return decode(checkpoint, waves, *rest)

    monkeypatch.setattr(ctc_pipeline, "decode_batch", small_memory)
    assert run_training(**quick)[-1].metrics["best"] == expected and "ran out of memory" in caplog.text


def test_the_trial_step_uses_every_layer(quick, monkeypatch):
    seen, count = [], memory._activation_bytes
    monkeypatch.setattr(memory, "_activation_bytes", lambda *args: seen.append(count(*args)) or seen[-1])
    for layerdrop in (0.0, 0.9):
        run_training(**quick | {"out": f"run{layerdrop}", "max_steps": 1}, layerdrop=layerdrop)
    assert seen[0] == seen[1]


def test_fp16_loses_no_step_to_an_overflow(quick, monkeypatch):
    scaler = torch.amp.GradScaler
    monkeypatch.setattr(
        torch.amp, "GradScaler", lambda *args, **kwargs: scaler(*args, **kwargs | {"init_scale": 2.0**20})
    )
    run_training(**quick | {"max_steps": 2}, precision="fp16")
    assert [line["skipped"] for line in read_jsonl(quick["out"] / "steps.jsonl")] == [False, False]
    assert torch.load(quick["out"] / "last/training_state.pt", weights_only=True)["scaler"]["scale"] < 2**20


def test_cudnns_attention_is_left_out():
    with devices.cuda_settings(tf32=False):
        assert not torch.backends.cuda.cudnn_sdp_enabled()
    assert torch.backends.cuda.cudnn_sdp_enabled()


def test_a_gpu_that_is_too_old_for_this_torch_is_named(monkeypatch, caplog):
    answers = {"is_available": True, "device_count": 1, "get_device_capability": (7, 0), "get_device_name": "V100"}
    for name, answer in (answers | {"get_arch_list": ["sm_75", "sm_100", "compute_120"]}).items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)
    assert devices.choose_device("auto").type == "cpu" and "no kernels for the V100" in caplog.text
    with pytest.raises(UserError, match="older CUDA"):
        devices.choose_device("cuda")
