"""`--to onnx`: a CTC model as one graph, from samples to log-probabilities. The features are computed inside it.

torch records a module's operations once, with symbols in place of the sizes that vary. sherpa-onnx's graphs are saved
and quantised here too.
"""

import logging
import sys
import warnings
from contextlib import chdir
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from minasr.core.ctc import CTCModel
from minasr.core.types import SAMPLE_RATE, UserError, cause_of
from minasr.decoding.word_times import token_bytes
from minasr.files import write_json
from minasr.models.checkpoint import Checkpoint

FEWEST_SAMPLES = SAMPLE_RATE // 2  # a graph does not keep the special cases for one frame or none
LARGEST_FILE = 1.9e9  # bytes. ONNX's format ends at 2 GB, so a larger graph has its weights in a second file.
BLOCK = 128  # in int8, so many values share a scale
NARROWEST = 288  # a matrix with fewer rows or columns stays in float: the mel filters, or a head for an alphabet
INT8_ARITHMETIC = 4  # ONNX Runtime's `accuracy_level` at which inputs are quantised too, and not only the weights


class LogProbs(nn.Module):
    def __init__(self, model: CTCModel) -> None:
        super().__init__()
        self.model = model

    def forward(self, audio: Tensor) -> Tensor:
        """(1, S) -> (1, T, V). A very short clip is padded, which changes nothing."""
        samples = audio.shape[1]
        padded = F.pad(audio, (0, max(FEWEST_SAMPLES - samples, 0)))
        logits, frames = self.model.logits(padded, torch.full((1,), samples))
        return logits[:, : frames.item()].log_softmax(dim=-1)


def write(checkpoint: Checkpoint, folder: Path, precision: str) -> dict[str, Any]:
    inputs, varying = {"audio": torch.zeros(1, 30 * SAMPLE_RATE)}, {"audio": {1: "samples"}}
    save_graph(LogProbs(checkpoint.model), folder / "model.onnx", inputs, ["log_probs"], varying)

    # A token may be only a part of a character. JSON cannot hold that as text, so it is written as a list of bytes.
    def as_json(piece: bytes) -> str | list[int]:
        text = piece.decode(errors="ignore")
        return text if text.encode() == piece else list(piece)

    pieces = token_bytes(checkpoint.tokenizer, checkpoint.model.config.vocab_size)
    write_json(folder / "vocabulary.json", {"blank": checkpoint.tokenizer.blank, "tokens": list(map(as_json, pieces))})
    return {}


WRITERS = {CTCModel: write}


def save_graph(
    module: nn.Module,
    path: Path,
    inputs: dict[str, Tensor],
    outputs: list[str],
    varying: dict[str, dict[int, str]],
    metadata: dict[str, Any] | None = None,
) -> None:
    """`inputs` are examples, by name. `varying` names those of their axes that may have any size."""
    from onnxscript.optimizer import optimize_ir

    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    # One real pass comes first. Or else a cache, such as that of the mel filters, would keep the tracer's stand-ins.
    module.eval().requires_grad_(False)(*inputs.values())
    try:
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                module,
                tuple(inputs.values()),
                input_names=list(inputs),
                output_names=outputs,
                dynamic_shapes=[varying.get(name) for name in inputs],
                optimize=False,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        raise UserError(
            f"torch cannot make a graph of this model ({cause_of(error.__cause__ or error)}). In a model of your own, "
            "take sizes from a tensor's shape and never from its values, as in examples/own_encoder.py."
        ) from error
    assert program
    # Whatever depends on the weights alone, such as a transpose, is computed now. Only then can it be quantised.
    optimize_ir(program.model, input_size_limit=sys.maxsize, output_size_limit=sys.maxsize)
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with the user's paths in them
    program.model.metadata_props.update({key: str(value) for key, value in (metadata or {}).items()})
    program.save(path)


def quantize(path: Path) -> None:
    """Put a graph's linear layers into int8. Its features, convolutions and small matrices stay in float.

    The usual recipe gives all of a layer's input one scale, which a few large values set, so that the others lose most
    of their bits. Here each block of an input's row has a scale of its own, and so does each block of weights.
    """
    import onnx

    # As it is imported, the quantiser makes every library log to the console, unless logging has a handler already.
    logging.root.addHandler(placeholder := logging.NullHandler())
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    logging.root.removeHandler(placeholder)

    with chdir(path.parent):  # so that weights in a second file are found, and read one at a time
        model = onnx.load(path, load_external_data=False)
        large = {weight.name for weight in model.graph.initializer if min(weight.dims, default=0) >= NARROWEST}
        in_float = [node.name for node in model.graph.node if large.isdisjoint(node.input)]
        settings = {"block_size": BLOCK, "is_symmetric": True, "accuracy_level": INT8_ARITHMETIC}
        MatMulNBitsQuantizer(model, bits=8, nodes_to_exclude=in_float, **settings).process()
        onnx.load_external_data_for_model(model, str(path.parent))

    weights_file = path.with_name(f"{path.name}.data")
    weights_file.unlink(missing_ok=True)
    is_large = sum(len(weight.raw_data) for weight in model.graph.initializer) > LARGEST_FILE
    onnx.save(model, path, save_as_external_data=is_large, location=weights_file.name)
