import logging
from pathlib import Path

import onnx
import onnxruntime
import pytest
import torch
from torch import nn

from minasr.core.types import UserError
from minasr.exporting.to_onnx import quantize, save_graph
from minasr.models.conformer import PointwiseConv

pytestmark = pytest.mark.slow


def test_int8_is_small_and_a_loud_frame_does_not_blur_the_others():
    model, path = nn.Sequential(nn.Linear(384, 512), PointwiseConv(512, 384), nn.Linear(384, 8)), Path("model.onnx")
    save_graph(model, path, {"x": torch.zeros(1, 5, 384)}, ["y"], {"x": {1: "frames"}})
    size, handlers = path.stat().st_size, list(logging.root.handlers)
    quantize(path)
    kinds = [node.op_type for node in onnx.load(path).graph.node]
    assert kinds.count("MatMulNBits") == 2 and kinds.count("MatMul") == 1 and path.stat().st_size < 0.3 * size
    assert logging.root.handlers == handlers

    x = torch.randn(1, 9, 384)
    x[0, 0] *= 1000
    (found,) = onnxruntime.InferenceSession(path).run(None, {"x": x.numpy()})
    torch.testing.assert_close(torch.from_numpy(found)[:, 1:], model(x)[:, 1:], atol=0.02, rtol=0)


def test_a_model_that_branches_on_its_input_is_refused():
    class Branching(nn.Module):
        def forward(self, x):
            return x if x.sum() > 0 else -x

    with pytest.raises(UserError, match="cannot make a graph"):
        save_graph(Branching(), Path("model.onnx"), {"x": torch.ones(1, 5)}, ["y"], {"x": {1: "frames"}})
