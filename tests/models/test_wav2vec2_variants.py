"""HuBERT, WavLM and MMS against Transformers at batch size 1."""

import json

import pytest
import soundfile
import torch
import torch.nn.functional as F
import transformers as hf

import minasr
from minasr.core.masking import pad
from minasr.fast.inference import for_inference
from minasr.fast.training import for_training

from helpers import (
    LABELS,
    assert_same_gradients,
    flags_of,
    make_batch,
    noise,
    run_training,
    wav2vec2_inputs,
    weights_of,
)

CPU = torch.device("cpu")
WAVES = [noise(9000, 1) + 0.05, noise(40_000, 2), noise(4321, 3)]
every_variant = pytest.mark.parametrize("name", ["hubert", "hubert-layer", "wavlm", "wavlm-layer", "mms"])
both_paths = pytest.mark.parametrize("fast", [False, True], ids=["plain", "fast"])
alone_and_padded = pytest.mark.parametrize("rows", [[1], [0, 1, 2]], ids=["alone", "padded"])


@every_variant
@both_paths
@alone_and_padded
@torch.no_grad()
def test_logits(folders, name, fast, rows):
    ours = for_inference(minasr.load_checkpoint(folders[name]).model, CPU, "fp32", fast)
    theirs = hf.AutoModelForCTC.from_pretrained(folders[name])
    logits, frames = ours.logits(*pad([WAVES[row] for row in rows]))
    for found, count, row in zip(logits, frames, rows, strict=True):
        torch.testing.assert_close(found[:count], theirs(wav2vec2_inputs(WAVES[row])).logits[0], atol=1e-4, rtol=0)


@every_variant
@both_paths
@alone_and_padded
def test_loss_and_gradients(folders, name, fast, rows, monkeypatch):
    # In float32, CTC's own rounding over a hundred frames is larger than any difference between the models.
    monkeypatch.setattr(F, "ctc_loss", lambda x, *rest, real=F.ctc_loss, **named: real(x.double(), *rest, **named))
    ours = minasr.load_checkpoint(folders[name]).model
    theirs = hf.AutoModelForCTC.from_pretrained(folders[name], ctc_loss_reduction="sum")
    batch = make_batch([WAVES[row] for row in rows], [LABELS[row] for row in rows])
    found = for_training(ours, CPU, "fp32", fast, False).eval()(batch).loss_sum
    wanted = sum(theirs(wav2vec2_inputs(WAVES[row]), labels=torch.tensor([LABELS[row]])).loss for row in rows)
    torch.testing.assert_close(found, wanted, atol=1e-4, rtol=1e-6)
    found.backward(), wanted.backward()
    assert_same_gradients(ours, theirs)


def assert_transformers_agrees(folder, **options):
    theirs, report = hf.AutoModelForCTC.from_pretrained(folder, output_loading_info=True, **options)
    processor = hf.AutoProcessor.from_pretrained(folder)
    logits = theirs(**processor(WAVES[0], sampling_rate=16000, return_tensors="pt")).logits
    torch.testing.assert_close(
        minasr.load_checkpoint(folder).model.logits(*pad(WAVES[:1]))[0], logits, atol=1e-4, rtol=0
    )
    text = minasr.load(folder).transcribe(WAVES[0], 16000, guards=False).text
    assert not any(report.values()) and text and text == processor.batch_decode(logits.argmax(-1))[0]


@every_variant
def test_a_fine_tune_loads_in_transformers(folders, quicker, name):
    run_training(**quicker | {"init": folders[name], "max_steps": 2, "lr": 1e-4}, augment=True, layerdrop=0.5)
    assert_transformers_agrees(quicker["out"] / "last")


@pytest.mark.parametrize("name", ["hubert", "wavlm"])
def test_a_model_with_no_head_gets_one(folders, quick, name):
    hf.AutoModel.from_pretrained(folders[name]).save_pretrained("bare")
    run_training(**quick | {"init": "bare", "max_steps": 1, "lr": 1e-5})
    assert_transformers_agrees(quick["out"] / "last")


@torch.no_grad()
def test_a_language_picks_its_mms_adapter(folders, cli):
    theirs, processor = (
        hf.AutoModelForCTC.from_pretrained(folders["mms"]),
        hf.AutoProcessor.from_pretrained(folders["mms"]),
    )
    asr, texts = minasr.load(folders["mms"]), []
    soundfile.write("a.wav", WAVES[0], 16000, "FLOAT")
    for language in ("fra", "eng"):
        theirs.load_adapter(language), processor.tokenizer.set_target_lang(language)
        wanted = theirs(wav2vec2_inputs(WAVES[0])).logits
        ours = minasr.load_checkpoint(folders["mms"], language=language).model
        torch.testing.assert_close(ours.logits(*pad(WAVES[:1]))[0], wanted, atol=1e-4, rtol=0)
        texts.append(processor.batch_decode(wanted.argmax(-1))[0])
        assert asr.transcribe("a.wav", guards=False, language=language).text == texts[-1]
        assert (
            cli("transcribe", "--checkpoint", folders["mms"], "a.wav", "--no-guards", "--language", language)[1]
            == f"{texts[-1]}\n"
        )
    assert texts[0] != texts[1]
    with pytest.raises(minasr.UserError, match="no adapter for 'fr'.* fra"):
        asr.transcribe("a.wav", language="fr")


@pytest.mark.parametrize("language", ["fra", "tur"])
def test_mms_trains_only_the_adapter_and_head_of_a_known_or_new_language(folders, quicker, language, caplog):
    settings = quicker | {"init": folders["mms"], "max_steps": 1, "lr": 1e-4, "language": language, "layerdrop": 0.0}
    run_training(**settings), run_training(**settings | {"max_steps": 2})
    saved, start = quicker["out"] / "last", minasr.load_checkpoint(folders["mms"]).model.state_dict()
    changed = {name for name, tensor in weights_of(saved).items() if not torch.equal(tensor, start[name])}
    assert changed == {name for name in start if "adapter_layer" in name or "lm_head" in name}
    assert ("A new adapter" in caplog.text) == (language == "tur")
    assert list(json.loads((saved / "vocab.json").read_text())) == [language]
    assert_transformers_agrees(saved, target_lang=language)


def test_mms_can_be_tuned_with_lora_and_averaged_with_its_start(folders, quicker, cli):
    settings = quicker | {"init": folders["mms"], "max_steps": 2, "language": "fra", "lora": 2}
    run_training(**settings)
    start = minasr.load_checkpoint(folders["mms"], language="fra").model.state_dict()
    tuned = weights_of(quicker["out"] / "last")
    assert any("attention" in name and not torch.equal(tensor, start[name]) for name, tensor in tuned.items())
    assert cli("average", folders["mms"], quicker["out"] / "last", "--out", "mean")[0] == 0
    name = next(name for name in start if "adapter_layer" in name)
    torch.testing.assert_close(weights_of("mean")[name], (start[name] + tuned[name]) / 2)
    assert "nothing to adapt" in cli("train", *flags_of(**settings | {"out": "frozen"}, freeze="all-but-adapter"))[2]


def test_freezing_all_but_the_adapter_needs_an_adapter(quick):
    with pytest.raises(minasr.UserError, match="has no adapters"):
        run_training(**quick, freeze="all-but-adapter")
