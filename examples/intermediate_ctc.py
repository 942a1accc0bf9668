"""Train with a loss of your own: python examples/intermediate_ctc.py CONFIG.toml

The file holds `TrainConfig`'s settings, for a CTC model. Bucketing, validation, resuming and torchrun work as usual.
Intermediate CTC also scores a middle layer with the model's own head, which regularises the layers below it.
Lee and Watanabe, 2021, "Intermediate Loss Regularization for CTC-based Speech Recognition".
"""

import dataclasses
import sys
import tomllib
from pathlib import Path

import torch

import minasr
from minasr.core.ctc import ctc_loss

WEIGHT = 0.3


def intermediate_ctc(model: torch.nn.Module, batch: minasr.Batch) -> minasr.Output:
    output = model(batch, layer_states=True)
    middle = output.layer_states[(len(output.layer_states) - 1) // 2]  # (B, T, D)
    logits = model.lm_head(middle)  # (B, T, V)
    inner = ctc_loss(logits, output.lengths, batch.targets, batch.target_lengths, blank=model.config.pad_token_id)
    # Both losses are sums over the batch. The loop divides by `output.count`, once a step.
    loss_sum = (1 - WEIGHT) * output.loss_sum + WEIGHT * inner
    return dataclasses.replace(output, loss_sum=loss_sum, metric_sums={"intermediate_loss": inner})


def main(path: str) -> None:
    config = minasr.TrainConfig(**tomllib.loads(Path(path).read_text(encoding="utf-8")))
    for report in minasr.train(config, loss=intermediate_ctc):
        if report.kind == "validation":
            inner = report.metrics["intermediate_loss"]  # validation logs each of `metric_sums`
            print(f"step {report.step}: WER {report.wer:.1%}, middle layer's loss {inner:.3f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
