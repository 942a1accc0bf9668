"""`--to onnx`: a CTC model as one graph, from samples to log-probabilities. The features are computed inside it."""

from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from minasr.core.ctc import CTCModel
from minasr.core.types import SAMPLE_RATE
from minasr.decoding.word_times import token_bytes
from minasr.exporting.graphs import save_graph
from minasr.exporting.target import Target
from minasr.files import write_json
from minasr.models.checkpoint import Checkpoint

FEWEST_SAMPLES = SAMPLE_RATE // 2  # a graph does not keep the special cases for one frame or none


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


ONNX = Target("onnx", "onnxruntime", ("onnxscript", "onnxruntime"), {CTCModel: write})
