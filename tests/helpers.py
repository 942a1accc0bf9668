"""Tiny random models in Transformers' own folders, and synthetic corpora."""

import json
import os
import runpy
import shutil
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import sentencepiece
import soundfile
import tokenizers
import torch
import transformers as hf
from safetensors.torch import load_file, save_file

import minasr
from minasr.core.masking import pad
from minasr.core.text import basic
from minasr.core.types import Batch
from minasr.training.request import make_request
from minasr.training.train import held_folder, set_up

ROOT = Path(__file__).parent.parent
SAMPLE = ROOT / "data" / "sample"
ALPHABET = ["<pad>", "<s>", "</s>", "<unk>", "|", *"ETAONIHSRDLUMWCFGYPBVK'XJQZ"]
WORDS = {"do": 300, "re": 700, "mi": 1500, "fa": 2900}  # in the synthetic corpus, each word is a tone


def noise(samples, seed=0):
    return (0.1 * np.random.default_rng(seed).standard_normal(samples)).astype(np.float32)


def tone(hertz, seconds, rate=16000):
    return (0.3 * np.sin(2 * np.pi * hertz * np.arange(round(seconds * rate)) / rate)).astype(np.float32)


def sung(text, gap=0.06):
    silence = np.zeros(round(gap * 16000), np.float32)
    wave = np.concatenate([silence, *(part for word in text.split() for part in (tone(WORDS[word], 0.16), silence))])
    return wave + 0.01 * noise(len(wave), len(text))


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows), encoding="utf-8")
    return path


def read_jsonl(path):
    return [json.loads(line) for line in Path(path).read_text(encoding="utf-8").splitlines()]


def tone_corpus(folder, name, count, seed=0):
    random, rows = np.random.default_rng(seed), []
    folder.mkdir(parents=True, exist_ok=True)
    for number in range(count):
        text = " ".join(random.choice(list(WORDS), random.integers(1, 4)))
        soundfile.write(folder / f"{name}{number}.wav", sung(text, random.uniform(0.05, 0.1)), 16000)
        rows.append({"audio": f"{name}{number}.wav", "text": text, "speaker": f"s{number % 3}"})
    return write_jsonl(folder / f"{name}.jsonl", rows)


def targets_of(checkpoint, clip):
    return checkpoint.family.targets(
        checkpoint, clip._replace(language=clip.language or checkpoint.meta.label_language or "en")
    )


def make_batch(waves, targets):
    return Batch(*pad(waves), *pad(targets, torch.long))


def scrambled(model, scale=0.1):
    """Fresh models have zero biases and unit norms, which would hide a mistake in using them."""
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.add_(scale * torch.randn_like(parameter))
    return model.eval()


def wav2vec2_config(norm="group", model_type="wav2vec2", **changes):
    layer = norm == "layer"
    settings = {"vocab_size": len(ALPHABET), "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    settings |= {
        "intermediate_size": 48,
        "conv_dim": [16] * 7,
        "num_conv_pos_embeddings": 16,
        "num_conv_pos_embedding_groups": 4,
    }
    settings |= {"feat_extract_norm": norm, "do_stable_layer_norm": layer, "conv_bias": layer}
    settings |= {"num_codevectors_per_group": 12, "codevector_dim": 16, "proj_codevector_dim": 16, "num_negatives": 7}
    return hf.AutoConfig.for_model(model_type, **settings | changes)


def save_wav2vec2(folder, norm="group", shard="50GB", **changes):
    torch.manual_seed(0)
    scrambled(hf.AutoModelForCTC.from_config(wav2vec2_config(norm, **changes))).save_pretrained(
        folder, max_shard_size=shard
    )
    (folder / "vocab.json").write_text(json.dumps({token: index for index, token in enumerate(ALPHABET)}))
    tokenizer = hf.Wav2Vec2CTCTokenizer(str(folder / "vocab.json"))
    hf.Wav2Vec2Processor(hf.Wav2Vec2FeatureExtractor(), tokenizer).save_pretrained(folder)
    return folder


def save_mms(folder):
    """The layout of facebook/mms-1b-all: English in the main weights, and a file and an alphabet for each language."""
    save_wav2vec2(folder, "layer", adapter_attn_dim=4)
    alphabets = {"eng": ALPHABET, "fra": [*ALPHABET[:5], *"abcdefimoré"]}
    english = {
        name: tensor for name, tensor in weights_of(folder).items() if "adapter_layer" in name or "lm_head" in name
    }
    french = {name: tensor + 0.1 * torch.randn_like(tensor) for name, tensor in english.items()}
    french |= {name: french[name][: len(alphabets["fra"])].clone() for name in ("lm_head.weight", "lm_head.bias")}
    save_file(english, folder / "adapter.eng.safetensors"), save_file(french, folder / "adapter.fra.safetensors")
    vocabularies = {code: {token: index for index, token in enumerate(tokens)} for code, tokens in alphabets.items()}
    (folder / "vocab.json").write_text(json.dumps(vocabularies))
    edit_json(folder / "tokenizer_config.json", target_lang="eng")
    return folder


def save_pretrained_wav2vec2(folder, **changes):
    """The layout of facebook/wav2vec2-base: pre-training heads, no CTC head, and only a .bin."""
    torch.manual_seed(0)
    scrambled(hf.Wav2Vec2ForPreTraining(wav2vec2_config(**changes))).save_pretrained(folder)
    hf.Wav2Vec2FeatureExtractor().save_pretrained(folder)
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    return folder


_LAYERS = {"d_model": 32, "encoder_layers": 2, "decoder_layers": 2, "encoder_ffn_dim": 48, "decoder_ffn_dim": 48}
_LAYERS |= {"encoder_attention_heads": 2, "decoder_attention_heads": 2}


def save_s2t(folder, **changes):
    """The layout of s2t-small-librispeech-asr, whose vocab.json numbers the pieces its own way."""
    folder.mkdir(exist_ok=True)
    lines = ["do re mi fa", "the quick brown fox jumps over the lazy dog"] * 5
    with open(folder / "sentencepiece.bpe.model", "wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(lines), model_writer=file, vocab_size=40, model_type="bpe", minloglevel=2
        )
    splitter = sentencepiece.SentencePieceProcessor(str(folder / "sentencepiece.bpe.model"))
    pieces = ["<s>", "<pad>", "</s>", "<unk>", *sorted(splitter.id_to_piece(index) for index in range(3, 40))]
    (folder / "vocab.json").write_text(json.dumps({piece: index for index, piece in enumerate(pieces)}))
    tokenizer = hf.Speech2TextTokenizer(str(folder / "vocab.json"), str(folder / "sentencepiece.bpe.model"))
    hf.Speech2TextProcessor(hf.Speech2TextFeatureExtractor(), tokenizer).save_pretrained(folder)
    torch.manual_seed(0)
    sizes = {"vocab_size": len(pieces), "conv_channels": 32, "max_target_positions": 24}  # it writes until that limit
    config = hf.Speech2TextConfig(**sizes | _LAYERS | changes)
    model = scrambled(hf.Speech2TextForConditionalGeneration(config), 0.12)
    with torch.no_grad():  # large tied embeddings would only repeat the start token, which also ends the text
        model.model.decoder.embed_tokens.weight.mul_(0.2)
    model.generation_config.max_length = 14
    model.save_pretrained(folder)
    return folder


def save_whisper(folder, multilingual=True, **changes):
    """One token a byte, and a few merges. The English-only layout has no language or task in its prompt."""
    vocabulary = {byte: index for index, byte in enumerate(sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()))}
    merges = [("Ġ", "d"), ("Ġd", "o"), ("r", "e")]
    vocabulary |= {"".join(pair): 256 + index for index, pair in enumerate(merges)}
    names = "endoftext startoftranscript en zh de es ru ko fr ja pt tr pl ca nl ar sv it id hi"
    names += " translate transcribe startoflm startofprev nocaptions notimestamps"
    control = {f"<|{name}|>": len(vocabulary) + index for index, name in enumerate(names.split())}
    tokenizer = hf.WhisperTokenizer(vocab=vocabulary | {"<|endoftext|>": len(vocabulary)}, merges=merges)
    tokenizer.add_special_tokens({"additional_special_tokens": list(control)[1:]})
    tokenizer.add_tokens([f"<|{step * 0.02:.2f}|>" for step in range(1501)])
    end, start = control["<|endoftext|>"], control["<|startoftranscript|>"]
    ids = {"bos_token_id": end, "eos_token_id": end, "pad_token_id": end, "decoder_start_token_id": start}
    ids |= {"suppress_tokens": [1, 2, 7, *list(control.values())[1:-1]], "begin_suppress_tokens": [220, end]}
    config = hf.WhisperConfig(**{"vocab_size": len(tokenizer), "max_target_positions": 24, **_LAYERS, **ids, **changes})
    torch.manual_seed(0)
    model = scrambled(hf.WhisperForConditionalGeneration(config), 0.3)
    with torch.no_grad():  # so that it writes text, and sometimes ends, as a trained model would
        norm, preference = model.model.decoder.layer_norm, model.proj_out.weight[:, 0]
        norm.weight[0], norm.bias[0] = 0, 5
        preference[:], preference[94:256], preference[end:], preference[end] = (0, -2, -1, 0.5)  # 94 up: not ASCII
    extra = {"is_multilingual": multilingual, "no_timestamps_token_id": control["<|notimestamps|>"]}
    if multilingual:
        extra["lang_to_id"] = {name: index for name, index in control.items() if len(name) == 6}
        extra["task_to_id"] = {task: control[f"<|{task}|>"] for task in ("translate", "transcribe")}
    model.generation_config = hf.GenerationConfig(
        **ids, **extra, max_length=config.max_target_positions, max_initial_timestamp_index=50
    )
    model.save_pretrained(folder)
    hf.WhisperProcessor(hf.WhisperFeatureExtractor(feature_size=config.num_mel_bins), tokenizer).save_pretrained(folder)
    return folder


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def run_training(**settings):
    return list(minasr.train(minasr.TrainConfig(**{"device": "cpu", **settings})))


def with_wer(result, wer):
    return replace(result, wer=wer, capped_wer=wer)


def weights_of(folder):
    return load_file(Path(folder) / "model.safetensors")


def same_weights(first, second):
    first, second = weights_of(first), weights_of(second)
    return first.keys() == second.keys() and all(torch.equal(first[name], second[name]) for name in first)


def flags_of(**settings):
    return minasr.TrainConfig(**{"device": "cpu", **settings}).as_flags()


def child_environment(**changes):
    return os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "tests")]), **changes}


def run_python(*arguments, prefix=(), cwd=None, timeout=300, **environment):
    command = [*prefix, sys.executable, *map(str, arguments)]
    return subprocess.run(
        command, capture_output=True, text=True, env=child_environment(**environment), cwd=cwd, timeout=timeout
    )


LABELS = [[5, 6, 6, 4, 7], [8, 9, 4, 10, 11, 12], [13]]


def wav2vec2_inputs(wave):
    return hf.Wav2Vec2FeatureExtractor()(wave, sampling_rate=16000, return_tensors="pt").input_values


def assert_same_gradients(ours, theirs):
    wanted = {
        name.replace("parametrizations.weight.original0", "weight_g").replace(
            "parametrizations.weight.original1", "weight_v"
        ): parameter.grad
        for name, parameter in theirs.named_parameters()
        if parameter.grad is not None
    }
    found = {name: parameter.grad for name, parameter in ours.named_parameters() if parameter.grad is not None}
    torch.testing.assert_close(
        found, wanted, atol=1e-4 * max(float(grad.abs().max()) for grad in wanted.values()) / 10, rtol=1e-3
    )


NO_RANDOMNESS = {"dropout": 0.0, "layerdrop": 0.0, "augment": False, "restyle": False}


MODELS = [("ctc", "group"), ("s2t", "s2t"), ("whisper", "whisper-3s")]


# Sends itself a signal at the Nth call of a function, once training is under way.
DYING = """
import importlib, os, sys
from minasr.cli.main import main
module, name, calls, number = sys.argv[1:5]
owner, left = importlib.import_module(module), [int(calls)]
real = getattr(owner, name)
def counted(*args, **options):
    left[0] -= 1
    if left[0] == 0:
        os.kill(os.getpid(), int(number))
    return real(*args, **options)
setattr(owner, name, counted)
main(["train", *sys.argv[5:]])
"""


posix_only = pytest.mark.skipif(sys.platform == "win32", reason="sends POSIX signals")


SPEECH = soundfile.read(SAMPLE / "audio" / "test-000.ogg", dtype="float32")[0]


def copy_of(folder):
    return Path(shutil.copytree(folder, "model"))


FAMILIES = ["group", "layer", "wavlm", "mms", "s2t", "whisper-deep"]


CPU = torch.device("cpu")


RAGGED = [noise(100_000) + 0.02, noise(30_011, 1), noise(9000, 2), noise(500, 3)]


@torch.no_grad()
def logits_of(model):
    """Each clip's logits, on its own frames."""
    if hasattr(model, "logits"):
        logits, frames = model.logits(*pad(RAGGED))
        return torch.cat([row[:count] for row, count in zip(logits, frames, strict=True)])
    tokens = torch.arange(5, 11).expand(len(RAGGED), -1)
    return model.head(model.decoder(tokens, model.decoder.new_cache(*model.encode(*pad(RAGGED)))))


@contextmanager
def set_up_trainer(**settings):
    """A run's trainer, as it is before step 0's validation."""
    request = make_request(minasr.TrainConfig(**{"device": "cpu", **settings}))
    with held_folder(request.config) as folder:
        yield set_up(folder, request)


def plan_of(**settings):
    with set_up_trainer(**settings) as trainer:
        return trainer.plan


def run_example(name, monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
    runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")


def save_parakeet(folder, kind="tdt", **changes):
    """Pieces with capitals and punctuation; or for CTC only lower case, as the published ones have."""
    bpe = tokenizers.Tokenizer(tokenizers.models.BPE(unk_token="<unk>"))
    bpe.pre_tokenizer, bpe.decoder = tokenizers.pre_tokenizers.Metaspace(), tokenizers.decoders.Metaspace()
    text = "Do re mi fa. do Re Mi Fa, the quick brown fox jumps over the lazy dog's"
    text = basic(text) + " '" if kind == "ctc" else text
    special = ["<unk>"] if kind == "ctc" else ["<unk>", "<|nospeech|>", "<pad>"]
    bpe.train_from_iterator([text], tokenizers.trainers.BpeTrainer(vocab_size=46, special_tokens=special))
    bpe.add_special_tokens(["<pad>" if kind == "ctc" else "<blank>"])
    tokenizer = hf.ParakeetTokenizer(tokenizer_object=bpe, unk_token="<unk>", pad_token="<pad>")
    hf.ParakeetProcessor(hf.ParakeetFeatureExtractor(feature_size=32), tokenizer).save_pretrained(folder)

    encoder = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 48}
    encoder |= {"num_mel_bins": 32, "subsampling_conv_channels": 8, "conv_kernel_size": 5}
    encoder |= dict.fromkeys(("attention_bias", "convolution_bias", "scale_input"), kind != "tdt") | changes
    blank, sizes = len(tokenizer) - 1, {"encoder_config": encoder, "vocab_size": len(tokenizer)}
    torch.manual_seed(0)
    if kind == "ctc":
        model = hf.ParakeetForCTC(hf.ParakeetCTCConfig(**sizes, pad_token_id=blank))
    else:
        config = getattr(hf, f"Parakeet{kind.upper()}Config")(**sizes, blank_token_id=blank, decoder_hidden_size=24)
        model = getattr(hf, f"ParakeetFor{kind.upper()}")(config)
        durations = list(range(blank + 1, model.joint.head.out_features))
        model.generation_config.update(decoder_start_token_id=blank, suppress_tokens=durations or None)
    scrambled(model, 0.2)
    with torch.no_grad():
        for layer in model.encoder.layers:
            layer.conv.norm.running_mean.normal_(0, 0.3), layer.conv.norm.running_var.uniform_(0.5, 2)
        if kind != "ctc":  # so that it writes tokens and blanks, and moves on, as a trained model would
            model.joint.head.bias[: len(special)] -= 5
            model.joint.head.bias[blank] += 1.5 if kind == "tdt" else 1.9
            model.joint.head.bias[blank + 1 : blank + 2] -= 0.5
    model.save_pretrained(folder)
    return folder


def save_granite(folder, layers=2, **changes):
    """Blocks of six frames, so that a short clip has several. Its pieces fall back to bytes."""
    bpe = tokenizers.Tokenizer(tokenizers.models.BPE(unk_token="<unk>"))
    bpe.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    text = "do re mi fa " * 3 + "Do Re Mi Fa. the quick brown fox, jumps over the lazy dog's"
    bpe.train_from_iterator([text], tokenizers.trainers.BpeTrainer(vocab_size=46, special_tokens=["<unk>", "<pad>"]))
    stored = json.loads(bpe.to_str())
    stored["model"]["vocab"] |= {f"<0x{byte:02X}>": 46 + byte for byte in range(256)}
    stored["model"]["byte_fallback"] = True
    bpe, steps = tokenizers.Tokenizer.from_str(json.dumps(stored)), tokenizers.decoders
    bpe.decoder = steps.Sequence([steps.Replace("▁", " "), steps.ByteFallback(), steps.Fuse(), steps.Strip(" ", 1)])
    tokenizer = hf.ParakeetTokenizer(tokenizer_object=bpe, unk_token="<unk>", pad_token="<unk>")
    hf.GraniteSpeech5Processor(hf.GraniteSpeech5FeatureExtractor(num_mel_bins=16), tokenizer).save_pretrained(folder)

    encoder = {"hidden_size": 32, "num_hidden_layers": layers, "num_attention_heads": 2, "intermediate_size": 48}
    encoder |= {"subsample_layers": list(range(layers // 2))}
    encoder |= {"num_mel_bins": 16, "context_size": 6, "max_position_embeddings": 8, "vocab_size": len(tokenizer)}
    encoder |= changes
    torch.manual_seed(0)
    model = hf.GraniteSpeech5ForCTC(hf.GraniteSpeech5CTCConfig(encoder_config=encoder, vocab_size=len(tokenizer)))
    scrambled(model, 0.2)
    with torch.no_grad():
        for layer in model.encoder.layers:
            layer.conv.norm.running_mean.normal_(0, 0.3), layer.conv.norm.running_var.uniform_(0.5, 2)
        model.ctc_head.bias[46:] -= 5  # a trained model seldom writes bytes
        model.ctc_head.bias[:2] -= 2
    model.save_pretrained(folder)
    return folder


def w2v_bert_config(**changes):
    settings = {"vocab_size": len(ALPHABET), "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    settings |= {"intermediate_size": 48, "conv_depthwise_kernel_size": 7, "left_max_position_embeddings": 6}
    return hf.Wav2Vec2BertConfig(**settings | {"right_max_position_embeddings": 2} | changes)


def save_w2v_bert(folder, head=True, **changes):
    """Without a head, it has the layout of facebook/w2v-bert-2.0."""
    torch.manual_seed(0)
    if not head:
        scrambled(hf.Wav2Vec2BertModel(w2v_bert_config(vocab_size=None, **changes))).save_pretrained(folder)
        hf.SeamlessM4TFeatureExtractor(padding_value=1).save_pretrained(folder)
        return folder
    scrambled(hf.Wav2Vec2BertForCTC(w2v_bert_config(**changes))).save_pretrained(folder)
    (folder / "vocab.json").write_text(json.dumps({token: index for index, token in enumerate(ALPHABET)}))
    tokenizer = hf.Wav2Vec2CTCTokenizer(str(folder / "vocab.json"))
    hf.Wav2Vec2BertProcessor(hf.SeamlessM4TFeatureExtractor(), tokenizer).save_pretrained(folder)
    return folder


# The folders that each release's runs name
WRITTEN_AT = {"f6c5dc1": "/tmp/format-1", "410c177": "/tmp/410c177", "f01b6a7": "/tmp/f01b6a7"}


def stored_copy(release, parent):
    """What a release stored, as if it had been written where the copy is."""
    folder = Path(shutil.copytree(ROOT / "tests" / "released" / release, parent / "stored"))
    for path in [*folder.rglob("*.json"), *folder.rglob("*.jsonl")]:
        path.write_bytes(path.read_bytes().replace(WRITTEN_AT[release].encode(), folder.as_posix().encode()))
    return folder


def stored_settings(stored, name):
    corpora = {use: stored / "corpus" / f"{use}.jsonl" for use in ("train", "valid")}
    own = json.loads((stored / "expected.json").read_text())[name]["settings"]
    own.pop("padding", None)  # as the changelog says to
    start = stored / "start" / {"unpadded": "whisper", "two-rounds": "ctc"}.get(name, name)
    if name == "two-rounds":
        own |= {"teacher": stored / "teacher" / "run", "unlabelled": stored / "corpus" / "raw"}
    return corpora | {"init": start, "lr": 1e-2, "eval_every": 2, "fast": False} | own
