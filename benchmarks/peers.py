"""Make the files that a peer runs: python benchmarks/peers.py RUNTIME MODEL FOLDER MANIFEST. compare.py calls it.

OpenVINO's Whisper needs `optimum-cli` on the path. Install optimum-intel apart, since it wants an older Transformers.
"""

import os
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path
from typing import Any

import soundfile
import torch
import transformers as hf

import minasr
from minasr.fast.int8 import has_vnni

from harness import finish, read_manifest

CALIBRATION_CLIPS = 8  # on which OpenVINO measures the ranges of its activations
os.environ["CI"] = "true"  # which turns OpenVINO's telemetry off


def to_faster_whisper(model: str, folder: Path, waves: list[Any]) -> None:
    from ctranslate2.converters import TransformersConverter

    TransformersConverter(model, copy_files=["tokenizer.json", "preprocessor_config.json"]).convert(str(folder))


class EncoderOnly(torch.nn.Module):
    def __init__(self, model: str) -> None:
        super().__init__()
        self.encoder = hf.ParakeetForTDT.from_pretrained(model).encoder

    def forward(self, features: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        return self.encoder(features, mask).last_hidden_state


def network_and_inputs(model: str, waves: list[Any]) -> tuple[torch.nn.Module, list[dict[str, torch.Tensor]]]:
    """All of wav2vec2, or Parakeet's encoder; and its inputs for each clip."""
    extractor = hf.AutoFeatureExtractor.from_pretrained(model)
    inputs = [extractor(wave, sampling_rate=16000, return_tensors="pt") for wave in waves]
    if "parakeet" in model:
        named = [{"features": each.input_features, "mask": each.attention_mask.long()} for each in inputs]
        return EncoderOnly(model).eval(), named
    return hf.Wav2Vec2ForCTC.from_pretrained(model), [{"audio": each.input_values} for each in inputs]


def export_onnx(model: str, folder: Path, waves: list[Any]) -> list[dict[str, torch.Tensor]]:
    network, inputs = network_and_inputs(model, waves)
    hf.AutoTokenizer.from_pretrained(model).save_pretrained(folder)
    names = list(inputs[0])
    torch.onnx.export(
        network,
        tuple(inputs[0].values()),
        str(folder / "float32.onnx"),
        input_names=names,
        output_names=["output"],
        dynamic_axes={name: {0: "clips", 1: "frames" if name == "output" else "time"} for name in [*names, "output"]},
        dynamo=False,
    )
    return inputs


def in_dynamic_int8(graph: Path, out: Path) -> None:
    """ONNX Runtime's usual recipe, with one scale for all of a layer's input."""
    from onnxruntime.quantization import quantize_dynamic

    # Its integer convolutions are slower than its float ones, so only the matmuls are quantised.
    settings = {"op_types_to_quantize": ["MatMul"], "per_channel": True, "use_external_data_format": True}
    quantize_dynamic(graph, out, reduce_range=not has_vnni(), **settings)  # to 7 bits, or its sums overflow


def to_onnx_runtime(model: str, folder: Path, waves: list[Any]) -> None:
    export_onnx(model, folder, waves)
    in_dynamic_int8(folder / "float32.onnx", folder / "int8.onnx")


def to_export(target: str, model: str, folder: Path, waves: list[Any]) -> None:
    """Both precisions of `minasr export`, and its float32 graphs in dynamic int8, which is faster and less exact."""
    for precision in ("fp32", "int8"):
        minasr.export(model, to=target, out=folder / precision, precision=precision)
    shutil.copytree(folder / "fp32", folder / "dynamic-int8", ignore=shutil.ignore_patterns("*.onnx*"))
    for graph in (folder / "fp32").glob("*.onnx"):
        in_dynamic_int8(graph, folder / "dynamic-int8" / graph.name)


def to_openvino(model: str, folder: Path, waves: list[Any]) -> None:
    """`default` has float weights, and computes in bf16 where it can. `int8` has its activations quantised too."""
    import nncf
    import openvino

    def quantised(network: Any, inputs: list[Any]) -> Any:
        return nncf.quantize(
            network, nncf.Dataset(inputs), model_type=nncf.ModelType.TRANSFORMER, subset_size=len(inputs)
        )

    if "whisper" not in model:
        inputs = [{name: x.numpy() for name, x in each.items()} for each in export_onnx(model, folder, waves)]
        network = openvino.convert_model(folder / "float32.onnx")
        openvino.save_model(network, folder / "default.xml")
        return openvino.save_model(quantised(network, inputs), folder / "int8.xml")

    # The decoder keeps int8 weights, and OpenVINO rounds its activations as it runs.
    export = ["optimum-cli", "export", "openvino", "--model", model, "--task", "automatic-speech-recognition-with-past"]
    for name, weights in (("default", "fp16"), ("int8-weights", "int8")):
        subprocess.run([*export, "--weight-format", weights, folder / name], check=True, stdout=sys.stderr)
    shutil.copytree(folder / "int8-weights", folder / "int8")
    features = [
        hf.AutoFeatureExtractor.from_pretrained(model)(wave, sampling_rate=16000).input_features for wave in waves
    ]
    encoder = openvino.Core().read_model(folder / "default" / "openvino_encoder_model.xml")
    return openvino.save_model(quantised(encoder, features), folder / "int8" / "openvino_encoder_model.xml")


def main(runtime: str, model: str, folder: str, manifest: str) -> None:
    waves = [soundfile.read(row["audio"], dtype="float32")[0] for row in read_manifest(Path(manifest))]
    converters = {"faster-whisper": to_faster_whisper, "onnxruntime": to_onnx_runtime, "openvino": to_openvino}
    convert = converters.get(runtime, partial(to_export, runtime))
    unfinished = Path(f"{folder}.partial")
    shutil.rmtree(unfinished, ignore_errors=True)
    convert(model, unfinished, waves[:CALIBRATION_CLIPS])
    unfinished.rename(folder)
    finish()


if __name__ == "__main__":
    main(*sys.argv[1:])
