"""One contender on one job, in this process. compare.py runs it; each imports only what it needs.

minasr's own jobs use only its documented API, so that they also run with an earlier release as the baseline.
"""

import json
import os
import runpy
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any

import soundfile

from harness import finish, read_manifest, since_launch

Transcribe = Callable[[list[str]], list[str]]
PARAKEET, GRANITE = "nvidia/parakeet-tdt-0.6b-v3", "ibm-granite/granite-speech-5.0-470m-turboctc"
TRAINING = {"lr": 2e-5, "clips": 4}  # the same for both sides; minasr's budget is that many mean clips
BATCH_SECONDS = {PARAKEET: 33, GRANITE: 66}  # their defaults on 20 minutes of speech


def read(path: str) -> Any:
    return soundfile.read(path, dtype="float32")[0]


def with_minasr(model: str, beam: int, precision: str) -> Transcribe:
    import minasr

    asr = minasr.load(model, device="cpu", precision=precision)
    options = {"beam": beam, "guards": False} | ({"language": "en"} if "whisper" in model else {})
    return lambda paths: [result.text for result in asr.transcribe(paths, **options)]


def with_transformers(model: str, beam: int, batch: str) -> Transcribe:
    import torch
    import transformers as hf

    torch.set_grad_enabled(False)
    processor, whisper = hf.AutoProcessor.from_pretrained(model), "whisper" in model
    size, _, dtype = batch.partition(" in ")
    kind = hf.AutoModelForSpeechSeq2Seq if whisper else hf.ParakeetForTDT if "tdt" in model else hf.AutoModelForCTC
    network = kind.from_pretrained(model, dtype=dtype or "float32")

    def one_batch(paths: list[str]) -> list[str]:
        inputs = processor(
            [read(path) for path in paths],
            sampling_rate=16000,
            return_tensors="pt",
            padding="max_length" if whisper else True,
        ).to(network.dtype)
        if "parakeet" in model or "granite" in model:
            written = network.generate(**inputs)
            return processor.batch_decode(getattr(written, "sequences", written), skip_special_tokens=True)
        if whisper:
            return processor.batch_decode(
                network.generate(**inputs, num_beams=beam, language="en"), skip_special_tokens=True
            )
        return processor.batch_decode(network(**inputs).logits.argmax(-1))

    step = int(size)
    return lambda paths: [text for at in range(0, len(paths), step) for text in one_batch(paths[at : at + step])]


def with_faster_whisper(folder: str, beam: int, precision: str, batched: bool = False) -> Transcribe:
    sys.modules["torch"] = sys.modules["transformers"] = None  # type: ignore[assignment]  # it needs neither
    from faster_whisper import BatchedInferencePipeline, WhisperModel

    model = WhisperModel(folder, device="cpu", compute_type=precision, cpu_threads=os.cpu_count() or 1)
    options = {"beam_size": beam, "language": "en", "without_timestamps": True, "temperature": 0.0}
    model = BatchedInferencePipeline(model) if batched else model
    return lambda paths: ["".join(part.text for part in model.transcribe(read(path), **options)[0]) for path in paths]


def with_onnx_runtime(folder: str, beam: int, precision: str) -> Transcribe:
    import onnxruntime

    session = onnxruntime.InferenceSession(f"{folder}/{precision}.onnx")
    return around_network(folder, lambda inputs: session.run(None, inputs)[0])


def with_export(folder: str, beam: int, precision: str) -> Transcribe:
    """The script that `minasr export` wrote, which imports only its runtime."""
    os.environ.setdefault("OMP_NUM_THREADS", str(os.cpu_count()))
    transcribe = runpy.run_path(f"{folder}/{precision}/transcribe.py")["transcribe"]
    return lambda paths: [transcribe(read(path)) for path in paths]


def with_openvino(folder: str, beam: int, precision: str) -> Transcribe:
    os.environ["CI"] = "true"  # which turns its telemetry off
    threads = {"INFERENCE_NUM_THREADS": os.cpu_count(), "ENABLE_HYPER_THREADING": True}
    if "whisper" in folder:
        from openvino_genai import WhisperPipeline

        pipeline = WhisperPipeline(f"{folder}/{precision}", "CPU", **threads)
        options = {"language": "<|en|>", "task": "transcribe", "num_beams": beam}
        return lambda paths: [pipeline.generate(read(path), **options).texts[0] for path in paths]
    import openvino

    network = openvino.compile_model(f"{folder}/{precision}.xml", "CPU", threads)
    return around_network(folder, lambda inputs: network(inputs)[0])


def around_network(folder: str, run: Callable[[dict], Any]) -> Transcribe:
    if "parakeet" in folder:
        return around_encoder(run)
    letters = {index: token for token, index in json.loads(Path(folder, "vocab.json").read_text()).items()}

    def one(path: str) -> str:
        wave = read(path)
        logits = run({"audio": ((wave - wave.mean()) / (wave.var() + 1e-7) ** 0.5)[None]})
        return "".join(letters[token] for token, _ in groupby(logits[0].argmax(-1)) if token).replace("|", " ")

    return lambda paths: list(map(one, paths))


def around_encoder(run: Callable[[dict], Any]) -> Transcribe:
    """The peer runs Parakeet's encoder, with minasr's features, batches and search. So its memory is not its own."""
    import torch

    import minasr
    from minasr.models.parakeet.encoder import features

    class PeersEncoder(torch.nn.Module):
        def forward(self, audio: Any, lengths: Any, states: None = None) -> tuple[Any, Any]:
            x, frames = features(audio, lengths, 128)
            mask = (torch.arange(x.shape[1]) < frames[:, None]).long()
            return torch.tensor(run({"features": x.numpy(), "mask": mask.numpy()})), (frames + 7) // 8

    asr = minasr.load(PARAKEET, device="cpu", precision="bf16" if torch.cpu._is_avx512_bf16_supported() else "fp32")
    asr.checkpoint.model.encoder = PeersEncoder()
    return lambda paths: [result.text for result in asr.transcribe(paths, guards=False)]


def infer(runtime: str, variant: str, model: str, beam: str, manifest: str, warm_up: str, one_by_one: str) -> None:
    runtimes = {
        "minasr": with_minasr,
        "transformers": with_transformers,
        "faster-whisper": with_faster_whisper,
        "faster-whisper-batched": partial(with_faster_whisper, batched=True),
        "onnxruntime": with_onnx_runtime,
        "openvino": with_openvino,
        "onnx": with_export,
        "sherpa-onnx": with_export,
    }
    paths = [row["audio"] for row in read_manifest(Path(manifest))]
    transcribe = runtimes[runtime](model, int(beam), variant)
    transcribe([warm_up])
    first, began = since_launch(), time.perf_counter()
    texts = [transcribe([path])[0] for path in paths] if one_by_one else transcribe(paths)
    finish(seconds=time.perf_counter() - began, first=first, texts=[text.strip() for text in texts])


def seconds_of_steps(reports: Iterator[Any]) -> float:
    """From the last report before training to the last step, so without loading and validation."""
    for report in reports:
        if report.step == 0:
            began = time.perf_counter()
        elif report.step == report.total_steps:
            break
    return time.perf_counter() - began


def train_minasr(model: str, manifest: Path, out: str) -> float:
    import minasr

    rows = read_manifest(manifest)
    whisper = {"model": "whisper", "language": "en", "restyle": False, "freeze": "none"}
    settings: dict[str, Any] = whisper if "whisper" in model else {"freeze": "front-end"}
    budget = TRAINING["clips"] * sum(row["duration"] for row in rows) / len(rows)
    config = minasr.TrainConfig(
        init=model,
        train=str(manifest),
        valid=str(manifest.with_name("one.jsonl")),
        out=out,
        epochs=1,
        lr=TRAINING["lr"],
        batch_seconds=None if "whisper" in model else budget,  # Whisper packs its clips into windows
        eval_every=10**6,
        layerdrop=0.0,
        augment=False,
        device="cpu",
        **settings,
    )
    return seconds_of_steps(minasr.train(config))


def train_transformers(model: str, manifest: Path, out: str) -> float:
    import torch
    import transformers as hf

    processor, whisper = hf.AutoProcessor.from_pretrained(model), "whisper" in model
    if whisper:
        network = hf.WhisperForConditionalGeneration.from_pretrained(model)
        processor.tokenizer.set_prefix_tokens(language="en", task="transcribe")
    else:
        network = hf.Wav2Vec2ForCTC.from_pretrained(model, layerdrop=0.0, apply_spec_augment=False)
        network.freeze_feature_encoder()
    key = network.main_input_name
    # Its features are made beforehand and are not timed, as in its own examples.
    examples = [
        {
            key: torch.tensor(processor.feature_extractor(read(row["audio"]), sampling_rate=16000)[key][0]),
            "labels": torch.tensor(processor.tokenizer(" " * whisper + row["text"]).input_ids[int(whisper) :]),
        }
        for row in read_manifest(manifest)
    ]

    def collate(batch: list[dict]) -> dict:
        pad = torch.nn.utils.rnn.pad_sequence
        return {name: pad([row[name] for row in batch], True, filler) for name, filler in ((key, 0), ("labels", -100))}

    arguments = hf.TrainingArguments(
        out,
        per_device_train_batch_size=int(TRAINING["clips"]),
        num_train_epochs=1,
        learning_rate=TRAINING["lr"],
        train_sampling_strategy="group_by_length",
        save_strategy="no",
        report_to=[],
        use_cpu=True,
    )
    trainer = hf.Trainer(network, arguments, collate, examples, processing_class=processor.feature_extractor)
    return trainer.train().metrics["train_runtime"]


def conformer_minasr(model: str, manifest: Path, out: str) -> float:
    """Three epochs of the default recipe. The frozen layers' one pass over each clip is timed too."""
    import minasr

    one = manifest.with_name("one.jsonl")
    settings = {"epochs": 3, "batch_seconds": BATCH_SECONDS[model], "restyle": False, "eval_every": 10**6}
    config = minasr.TrainConfig(init=model, train=manifest, valid=one, out=out, device="cpu", **settings)
    return seconds_of_steps(minasr.train(config))


def conformer_transformers(model: str, manifest: Path, out: str) -> float:
    """The same layers, epochs and batch size, with bf16 autocast where the CPU has it."""
    import torch
    import transformers as hf

    from minasr.models.lora import LoraLinear
    from minasr.models.surgery import replace_modules

    kind = hf.ParakeetForTDT if model == PARAKEET else hf.GraniteSpeech5ForCTC
    processor, network = hf.AutoProcessor.from_pretrained(model), kind.from_pretrained(model, dtype=torch.float32)
    layers = network.requires_grad_(False).encoder.layers
    if model == PARAKEET:  # LoRA, as PEFT would add it
        replace_modules(layers[-6:], lambda each: LoraLinear(each, 32) if isinstance(each, torch.nn.Linear) else None)
        network.encoder_projector.requires_grad_()
    else:
        layers[-4:].requires_grad_()
    trained = [parameter for parameter in network.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, 1e-4, fused=True)
    rows = sorted(read_manifest(manifest), key=lambda row: row["duration"])
    size = round(BATCH_SECONDS[model] * len(rows) / sum(row["duration"] for row in rows))
    began = time.perf_counter()
    for some in [rows[at : at + size] for at in range(0, len(rows), size)] * 3:
        waves, texts = [read(row["audio"]) for row in some], [row["text"] for row in some]
        inputs = processor(waves, texts, sampling_rate=16000, padding=True, return_tensors="pt")
        with torch.autocast("cpu", enabled=torch.cpu._is_avx512_bf16_supported()):
            network(**inputs).loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
    return time.perf_counter() - began


def train(runtime: str, model: str, manifest: str) -> None:
    with tempfile.TemporaryDirectory() as out:
        if model in (PARAKEET, GRANITE):
            steps = conformer_minasr if "minasr" in runtime else conformer_transformers
            finish(seconds=steps(model, Path(manifest), out))
        elif "minasr" in runtime:
            finish(seconds=train_minasr(model, Path(manifest), out))
        else:
            finish(seconds=train_transformers(model, Path(manifest), out))


if __name__ == "__main__":
    {"infer": infer, "train": train}[sys.argv[1]](*sys.argv[2:])  # type: ignore[operator]
