"""Speech2Text and Whisper against Transformers at batch size 1."""

import numpy as np
import pytest
import torch
import transformers as hf

import minasr
from minasr.core import seq2seq_decoding
from minasr.core.masking import pad
from minasr.core.seq2seq_decoding import encode
from minasr.decoding.recognizer import decoder_for
from minasr.decoding.seq2seq import search
from minasr.models.loading import load_checkpoint
from minasr.models.whisper import detect_language
from minasr.options import DecodeOptions
from minasr.records import Clip

from helpers import assert_same_gradients, make_batch, noise, run_training, sung, targets_of

WAVES = [sung("do re mi") + noise(11520), noise(20000, 2), sung("fa")]
TEXTS = ["do re mi", "the lazy dog", "fa"]
every_layout = pytest.mark.parametrize("name", ["s2t", "s2t-untied", "whisper-deep", "whisper-en", "whisper-turbo"])


def both(folder):
    return (
        load_checkpoint(folder),
        hf.AutoModelForSpeechSeq2Seq.from_pretrained(folder),
        hf.AutoProcessor.from_pretrained(folder),
    )


def features(processor, wave):
    return processor.feature_extractor(wave, sampling_rate=16000, return_tensors="pt").input_features


def language_of(name):
    return {"language": "de", "task": "transcribe"} if name in ("whisper", "whisper-deep", "whisper-turbo") else {}


def targets_for(checkpoint, name):
    return [targets_of(checkpoint, Clip("", text, 1.0, language=language_of(name).get("language"))) for text in TEXTS]


@every_layout
@torch.no_grad()
def test_features_encoder_and_logits(folders, name):
    checkpoint, theirs, processor = both(folders[name])
    model, targets = checkpoint.model, targets_for(checkpoint, name)
    ours, lengths = model.features(*pad(WAVES))
    memory, frames = model.encode(*pad(WAVES))
    logits = model.head(model.decoder(pad(targets, torch.long)[0], model.decoder.new_cache(memory, frames)))
    for row, wave in enumerate(WAVES):
        wanted = features(processor, wave)
        torch.testing.assert_close(
            ours[row, : lengths[row]], wanted[0].T if "whisper" in name else wanted[0], atol=1e-4, rtol=0
        )
        output = theirs(wanted, decoder_input_ids=torch.tensor([targets[row]]))
        torch.testing.assert_close(
            memory[row, : frames[row]], output.encoder_last_hidden_state[0], atol=1e-4, rtol=1e-4
        )
        torch.testing.assert_close(logits[row, : len(targets[row])], output.logits[0], atol=1e-4, rtol=1e-4)


@every_layout
def test_labels_loss_and_gradients(folders, name):
    checkpoint, theirs, processor = both(folders[name])
    targets = targets_for(checkpoint, name)
    if "whisper" in name:
        theirs.model.encoder.embed_positions.requires_grad_(False)
        processor.tokenizer.set_prefix_tokens(**language_of(name))
        assert targets == processor.tokenizer([" " + text for text in TEXTS]).input_ids
    else:
        assert [target[1:] for target in targets] == processor.tokenizer(TEXTS).input_ids
    # In float64 and from the same features, or rounding can put a ReLU on the other side of its kink.
    ours, lengths = checkpoint.model.features(*pad(WAVES))
    checkpoint.model.features = lambda *_: (ours.double(), lengths)
    inputs = [row[None, :length].double() for row, length in zip(ours, lengths, strict=True)]
    inputs = [each.transpose(1, 2) if "whisper" in name else each for each in inputs]
    theirs.double()
    loss = checkpoint.model.double()(make_batch(WAVES, targets))
    labels = [torch.tensor([target[1:]]) for target in targets]
    wanted = sum(theirs(each, labels=label).loss * label.numel() for each, label in zip(inputs, labels, strict=True))
    torch.testing.assert_close(loss.loss_sum, wanted.float())
    assert loss.count == sum(label.numel() for label in labels)
    loss.loss_sum.backward()
    wanted.backward()
    assert_same_gradients(checkpoint.model, theirs)


@every_layout
@pytest.mark.parametrize(("beam", "penalty"), [(1, 1.0), (5, 1.0), (3, 0.2)])
@torch.no_grad()
def test_greedy_and_beam_tokens(folders, name, beam, penalty):
    checkpoint, theirs, processor = both(folders[name])
    options = DecodeOptions(beam=beam, length_penalty=penalty)
    prompts = [decoder_for(checkpoint).prompt(language_of(name).get("language"), options)] * 3
    encoded = encode(checkpoint.model, WAVES)
    found = search(checkpoint, *encoded, prompts, options)
    assert any(best.tokens for best, *_ in found)
    if penalty == 1:
        by_the_core = seq2seq_decoding.decode(checkpoint.model, checkpoint.tokenizer, WAVES, prompts[0], beam)
        assert by_the_core == [checkpoint.tokenizer.decode(best.tokens) for best, *_ in found]
    for wave, (best, *_) in zip(WAVES, found, strict=True):
        wanted = theirs.generate(
            features(processor, wave), num_beams=beam, length_penalty=penalty, **language_of(name)
        )[0].tolist()
        assert best.tokens == [token for token in wanted if token != checkpoint.tokenizer.end]
        assert (
            checkpoint.tokenizer.decode(best.tokens)
            == processor.decode(wanted, skip_special_tokens=True).replace("\ufffd", "").strip()
        )


@pytest.mark.parametrize(
    ("options", "context"),
    [
        ({"prompt": "do re mi"}, "do re mi"),
        ({"task": "translate"}, None),
    ],
    ids=["prompt", "translation"],
)
def test_whispers_prompt_and_translation(folders, options, context):
    _, theirs, processor = both(folders["whisper-64-deep"])
    extra = {"prompt_ids": processor.get_prompt_ids(context, return_tensors="pt")} if context else {}
    task = options.get("task", "transcribe")
    tokens = theirs.generate(features(processor, WAVES[0]), language="de", task=task, max_new_tokens=30, **extra)[0]
    wanted = processor.decode(tokens, skip_special_tokens=True).replace("\ufffd", "").strip()
    asr = minasr.load(folders["whisper-64-deep"])
    found, plain = (asr.transcribe(WAVES[0], 16000, guards=False, language="de", **each) for each in (options, {}))
    assert wanted and found.text.startswith(wanted) and not plain.text.startswith(wanted)


def test_language_detection(folders):
    checkpoint, theirs, processor = both(folders["whisper"])
    for wave in WAVES:
        detected = detect_language(checkpoint, *encode(checkpoint.model, [wave]))[0][0]
        assert checkpoint.tokenizer.languages[detected] == theirs.detect_language(features(processor, wave)).item()


@torch.inference_mode()
def test_timestamp_decoding_of_a_long_recording(folders):
    checkpoint, theirs, processor = both(folders["whisper-deep"])
    wave = np.concatenate([noise(400_000, 1), 0.01 * noise(300_011, 2), sung("do re mi " * 30)])
    inputs = processor.feature_extractor(
        wave, sampling_rate=16000, truncation=False, padding="longest", return_tensors="pt", return_attention_mask=True
    )
    wanted = theirs.generate(**inputs, language="de", task="transcribe", return_timestamps=True)[0].tolist()
    ours = decoder_for(checkpoint).decode_by_timestamps(
        lambda: iter(np.array_split(wave, 7)),
        "de",
        DecodeOptions(guards=False),
        lambda seconds: None,
    )
    assert len(ours.text) > 20 and ours.text == checkpoint.tokenizer.decode(wanted)


@pytest.mark.parametrize(
    ("model", "init"), [("s2t", "s2t"), ("s2t", "scratch"), ("whisper", "whisper"), ("whisper", "whisper-en")]
)
def test_transformers_loads_what_training_saves(folders, quicker, model, init):
    settings = {
        "model": model,
        "init": init if init == "scratch" else folders[init],
        "max_steps": 2,
        "batch_seconds": 60,
    }
    language = {"whisper": "de", "whisper-en": "en"}.get(init)
    run_training(**quicker | settings, ctc_weight=0.3, restyle=False, language=language)
    saved = quicker["out"] / "last"
    theirs, report = hf.AutoModelForSpeechSeq2Seq.from_pretrained(saved, output_loading_info=True)
    assert not any(report.values())
    processor = hf.AutoProcessor.from_pretrained(saved)
    wanted = processor.batch_decode(theirs.generate(features(processor, WAVES[0])), skip_special_tokens=True)[0]
    assert minasr.load(saved).transcribe(WAVES[0], 16000, guards=False).text == wanted.replace("\ufffd", "").strip()
