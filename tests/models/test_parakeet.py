"""Parakeet against Transformers, its loss against enumeration, and its searches."""

import itertools
import json
import math
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
import transformers as hf
from hypothesis import given
from hypothesis import strategies as st

import minasr
from minasr.core.seq2seq_decoding import encode
from minasr.decoding import transducer
from minasr.models.parakeet.transducer import BLANK, TOKEN, forward_algorithm

from helpers import (
    SPEECH,
    assert_same_gradients,
    copy_of,
    edit_json,
    flags_of,
    make_batch,
    noise,
    read_jsonl,
    run_training,
    same_weights,
    sung,
    tone_corpus,
    weights_of,
)

CLASSES = {"tdt": hf.ParakeetForTDT, "rnnt": hf.ParakeetForRNNT, "parakeet-ctc": hf.ParakeetForCTC}
WAVES = [SPEECH[:30_001], noise(11_111, 1), SPEECH[20_000:24_000]]
TEXTS = ["do re mi the dog", "fa fa", "mi"]


def theirs_of(folder, name):
    return CLASSES[name].from_pretrained(folder).eval(), hf.AutoProcessor.from_pretrained(folder)


def their_text(model, processor, wave):
    limit = {} if isinstance(model, hf.ParakeetForCTC) else {"max_new_tokens": 1000}
    found = model.generate(**processor(wave, sampling_rate=16000), **limit)
    return processor.decode(getattr(found, "sequences", found)[0], skip_special_tokens=True).strip()


@pytest.mark.parametrize("name", CLASSES)
def test_logits_loss_and_gradients_equal_transformers_alone_and_padded(folders, name):
    checkpoint, (theirs, processor) = minasr.load_checkpoint(folders[name]), theirs_of(folders[name], name)
    ours, batch = checkpoint.model, checkpoint.collate(WAVES, TEXTS)
    output, wanted_loss = ours(batch), 0
    for row, (wave, text) in enumerate(zip(WAVES, TEXTS, strict=True)):
        inputs, frames = processor(wave, text, sampling_rate=16000), output.lengths[row]
        assert inputs["labels"][0].tolist() == checkpoint.tokenizer.encode(text) and frames == ours.frame_count(
            len(wave)
        )
        if name == "parakeet-ctc":
            del inputs["decoder_input_ids"]
            theirs.config.ctc_loss_reduction = "sum"
            wanted, found = theirs(**inputs), output.logits[row, :frames]
        else:
            wanted, predicted = theirs(**inputs, reduction="sum"), ours.predict(inputs["labels"])
            found = ours.joint(output.hidden_states[row, :frames, None], predicted)
        torch.testing.assert_close(found, wanted.logits[0, :frames], atol=1e-4, rtol=0)
        alone = ours(checkpoint.collate([wave], [text])).loss_sum
        torch.testing.assert_close(alone, wanted.loss, atol=1e-4, rtol=1e-5)
        wanted_loss += wanted.loss
    torch.testing.assert_close(output.loss_sum, wanted_loss, atol=1e-4, rtol=1e-5)
    output.loss_sum.backward(), wanted_loss.backward()
    assert_same_gradients(ours, theirs)


def paths(arcs, durations, t, u):
    """The log-probability of each way to go on from a cell to the end."""
    frames, positions = arcs.shape[:2]
    for (k, duration), kind in itertools.product(enumerate(durations), (BLANK, TOKEN)):
        score, later = float(arcs[t, u, kind, k]), (t + duration, u + kind)
        if kind == BLANK and later == (frames, positions - 1):
            yield score
        elif later != (t, u) and later[0] < frames and later[1] < positions:
            yield from (score + rest for rest in paths(arcs, durations, *later))


@given(
    st.integers(1, 4), st.integers(0, 3), st.sampled_from([(0, 1), (0, 1, 2, 3), (1, 2), (0, 2, 1)]), st.integers(0, 99)
)
def test_the_loss_equals_enumeration(frames, tokens, durations, seed):
    arcs = torch.randn(1, 6, 5, 2, len(durations), generator=torch.Generator().manual_seed(seed)).double()  # padded
    wanted = sum(map(math.exp, paths(arcs[0, :frames, : tokens + 1], durations, 0, 0)))
    found, _ = forward_algorithm(arcs, torch.tensor([frames]), torch.tensor([tokens]), durations)
    assert float(found.exp()) == pytest.approx(wanted, rel=1e-6)


def test_the_loss_never_holds_all_the_logits(folders, monkeypatch):
    monkeypatch.setattr("minasr.models.parakeet.transducer.CHUNK_CELLS", 64)
    checkpoint, rows, kept = minasr.load_checkpoint(folders["tdt"]), [], []
    checkpoint.model.joint.register_forward_hook(lambda module, inputs, logits: rows.append(len(logits)))
    batch, outputs = checkpoint.collate([noise(64_000)], ["do re mi fa " * 8]), checkpoint.model.joint.head.out_features
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor.shape) or tensor, lambda x: x):
        output = checkpoint.model(batch)
    output.loss_sum.backward()
    frames = int(output.lengths)
    assert max(rows) == 64 and sum(rows) > frames * int(batch.target_lengths)
    assert sum(shape[0] for shape in kept if shape[1:] in ((outputs,), (outputs - 5,)) and shape[0] != 24) <= frames


@pytest.mark.parametrize("name", CLASSES)
def test_training_mode_leaves_batch_norm_alone(folders, name):
    checkpoint = minasr.load_checkpoint(folders[name])
    norm, x = checkpoint.model.encoder.layers[0].conv.norm, torch.randn(2, 9, 32)
    assert torch.equal(norm.eval()(x), norm.train()(x)) and not norm.num_batches_tracked


@pytest.mark.parametrize("name", CLASSES)
def test_transformers_gives_the_same_text_from_a_fine_tune(folders, quicker, name):
    run_training(**quicker | {"init": folders[name], "max_steps": 2, "lr": 1e-4})
    folder = quicker["out"] / "last"
    assert not same_weights(folder, folders[name])
    assert {name: each.dtype for name, each in weights_of(folder).items()} == {
        name: each.dtype for name, each in weights_of(folders[name]).items()
    }
    wanted = [their_text(*theirs_of(folder, name), wave) for wave in WAVES]
    assert wanted[0] and [each.text for each in minasr.load(folder).transcribe(WAVES, 16000, guards=False)] == wanted


@pytest.mark.parametrize("name", ["tdt", "rnnt"])
@torch.inference_mode()
def test_greedy_search_finds_the_same_in_a_batch_as_alone(folders, name):
    model = minasr.load_checkpoint(folders[name]).model
    encoded, frames = encode(model, [*WAVES, noise(100)])
    together = transducer.greedy_search(model, encoded, frames)
    alone = [transducer.greedy_search(model, encoded[row : row + 1], frames[row : row + 1])[0] for row in range(4)]
    assert together[0].tokens and not together[3].tokens
    for one, other in zip(alone, together, strict=True):
        assert [each[:3] for each in one.emissions] == [each[:3] for each in other.emissions]
        assert one.score == pytest.approx(other.score, abs=1e-3)


@torch.inference_mode()
def test_a_wide_beam_scores_each_label_as_the_loss_does(folders, monkeypatch):
    checkpoint, wave = minasr.load_checkpoint(folders["rnnt"]), noise(3800)
    monkeypatch.setattr(transducer, "BEAM_WIDTH", 14.0)
    found = transducer.beam_search(checkpoint.model, encode(checkpoint.model, [wave])[0][0], beam=60)
    assert len(found) == 60 == len({each.tokens for each in found})
    for hypothesis in found[:4]:
        wanted = -checkpoint.model(make_batch([wave], [list(hypothesis.tokens)])).loss_sum
        assert hypothesis.score == pytest.approx(float(wanted), abs=0.02)


def test_a_transducer_learns_from_scratch_and_times_its_words(folders, tmp_path):
    start = copy_of(folders["tdt"])
    (start / "model.safetensors").unlink()
    edit_json(start / "config.json", architectures=None)
    corpora = {"train": tone_corpus(tmp_path, "train", 100), "valid": tone_corpus(tmp_path, "valid", 12, 1)}
    settings = {"max_steps": 240, "eval_every": 240, "batch_seconds": 4, "lr": 4e-3, "dropout": 0.0, "layerdrop": 0.0}
    assert run_training(init=start, **corpora, **settings, out="run")[-1].wer < 0.15
    asr = minasr.load("run")
    for beam in (1, 3):
        words = asr.transcribe(sung("do mi re", gap=0.08), 16000, beam=beam).words
        assert [word.text for word in words] == ["do", "mi", "re"]
        assert all(before.start < after.start for before, after in itertools.pairwise(words)) and words[-1].end <= 0.8


def test_labels_are_folded_to_the_vocabulary_or_refused(folders):
    tokenizer = minasr.load_checkpoint(folders["tdt"]).tokenizer
    assert tokenizer.decode(tokenizer.encode('“Do re”, THE dog’s; "fa".')) == "Do re, the dog's fa."
    for text in ("do é", "<blank>"):
        with pytest.raises(minasr.UserError, match="is not in the model's vocabulary"):
            tokenizer.encode(text)


def with_labels(corpus, name, old, new):
    rows = [row | {"audio": str(corpus.parent / row["audio"])} for row in read_jsonl(corpus)]
    Path(name).write_text("".join(json.dumps(row | {"text": row["text"].replace(old, new)}) + "\n" for row in rows))
    return name


@pytest.mark.parametrize("name", CLASSES)
def test_the_vocabulary_grows_by_what_the_labels_need(folders, quicker, cli, name):
    train = with_labels(quicker["train"], "new.jsonl", "do", "Ðé&")
    settings = quicker | {"init": folders[name], "train": train, "max_steps": 2, "start_share": 0.25, "max_unusable": 0}
    run_training(**settings | {"max_steps": 0, "out": "untrained"})
    run_training(**settings)
    run_training(**settings | {"max_steps": 3})  # which resumes
    assert cli("average", "run/last", folders[name], "--out", "mean")[0] == 0
    start, untrained, tuned, mean = map(minasr.load_checkpoint, (folders[name], "untrained/last", "run/last", "mean"))

    added = sorted(tuned.tokenizer.characters - start.tokenizer.characters)
    assert added == list("&éð" if name == "parakeet-ctc" else "&Ðéð")
    assert tuned.tokenizer.blank == tuned.model.config.vocab_size - 1
    new = [tuned.tokenizer.vocabulary[character] for character in added]
    for weight in tuned.family.token_weights:
        rows = [each.model.get_parameter(weight) for each in (start, untrained, tuned, mean)]
        old = [row for row in range(len(rows[1])) if row not in new]
        assert torch.equal(rows[1][old], rows[0]) and not torch.equal(rows[2][new], rows[1][new])
        torch.testing.assert_close(rows[3][old], (rows[0] + rows[2][old]) / 2)
        torch.testing.assert_close(rows[3][new], rows[2][new])

    model, processor = theirs_of("run/last", name)
    label = tuned.tokenizer.fold("Ðé& re")
    assert processor(WAVES[0], label, sampling_rate=16000)["labels"][0].tolist() == tuned.tokenizer.encode(label)
    wanted = [their_text(model, processor, wave) for wave in WAVES]
    assert [each.text for each in minasr.load("run/last").transcribe(WAVES, 16000, guards=False)] == wanted


def test_a_new_script_is_told_which_model_fits(folders, quick, cli):
    Path("hindi.jsonl").write_text(json.dumps({"audio": str(quick["train"].with_name("train0.wav")), "text": "नमस्ते"}))
    status, _, err = cli("check", "--init", folders["tdt"], "hindi.jsonl")
    assert status == 2 and "openai/whisper-small" in err


def test_a_nemo_file_is_told_the_way_to_convert_it(cli, tmp_path):
    (tmp_path / "model.nemo").write_bytes(b"tar")
    status, _, err = cli("train", "--model", "transducer", "--init", "model.nemo")
    assert status == 2 and "convert_nemo_to_hf.py" in err


@pytest.mark.parametrize("name", ["tdt", "parakeet-ctc", "granite", "w2v-bert"])
def test_every_command_and_option_takes_the_conformers(folders, quick, cli, noises, name):
    general = tone_corpus(Path("general").absolute(), "g", 8, seed=7)
    settings = quick | {"init": folders[name], "max_steps": 1}
    options = {"lora": 2, "retain": general, "augment": True, "speed_perturb": True, "noise": noises}
    assert run_training(**settings | options)[-1].metrics["retain"]["best"]["utterances"]
    soundfile.write("long.wav", np.tile(sung("do re mi fa", gap=0.4), 26), 16000)
    heard = minasr.load(folders[name]).transcribe("general/g0.wav").text
    Path("script.txt").write_text(heard.replace("<unk>", "unk"))  # a script's tags are not spoken
    commands = [
        ["check", "--init", folders[name], quick["train"]],
        ["average", "run/last", folders[name], "--out", "mean"],
        ["transcribe", "--checkpoint", "mean", "long.wav", "--format", "srt,json", "--out", "."],
        ["transcribe", "--checkpoint", folders[name], "general/g0.wav", "--align", "script.txt"],
        ["prepare", "long.wav", "--checkpoint", "mean", "--min-confidence", 0, "--out", "rows.jsonl"],
        ["tune", "--trials", 1, *flags_of(**settings | {"out": "search", "lr": None})],
    ]
    for command in commands:
        status, _, err = cli(*command)
        assert status == 0 or (command[0] == "prepare" and Path("rows.left-out.txt").exists()), err
    assert json.loads(Path("long.json").read_text())["words"][-1]["end"] > 60
