"""Speed on a GPU, with no network: generated audio, and random weights of the real sizes.

    python benchmarks/gpu.py [--compile]

Random weights never stop writing, so every Whisper transcript is cut to the same number of tokens.
"""

import argparse
import time
from collections.abc import Callable
from functools import partial

import torch

from minasr import devices
from minasr.core.loop import autocast
from minasr.core.seq2seq_decoding import token_search
from minasr.core.types import Batch
from minasr.core.wav2vec2 import Wav2Vec2Config, Wav2Vec2ForCTC
from minasr.core.whisper import Whisper, WhisperConfig
from minasr.fast.inference import for_inference
from minasr.fast.training import for_training

from harness import print_table, spread

SECONDS, TOKENS = 10, 32
_SMALL = {"d_model": 768} | {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in (("layers", 12), ("attention_heads", 12), ("ffn_dim", 3072))
}
MODELS: dict[str, Callable[[], Wav2Vec2ForCTC | Whisper]] = {
    "wav2vec2-base": lambda: Wav2Vec2ForCTC(Wav2Vec2Config()),
    "whisper-tiny": lambda: Whisper(WhisperConfig()),
    "whisper-small": lambda: Whisper(WhisperConfig(**_SMALL)),  # type: ignore[arg-type]
}


@torch.inference_mode()
def decode(model: Wav2Vec2ForCTC | Whisper, batch: Batch, precision: str) -> None:
    device = batch.audio.device
    with autocast(device, precision):
        if isinstance(model, Wav2Vec2ForCTC):
            model.logits(batch.audio, batch.audio_lengths)[0].argmax(-1).tolist()
            return
        cache = model.decoder.new_cache(*model.encode(batch.audio, batch.audio_lengths), capacity=TOKENS + 4)
        token_search(
            model.next_logits,
            cache,
            batch.targets[:, :4],
            -1,
            TOKENS,
        )


def train_step(model: torch.nn.Module, optimizer: torch.optim.Optimizer, batch: Batch, precision: str) -> None:
    with autocast(batch.audio.device, precision):
        loss = model(batch).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    loss.item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--precisions", nargs="+", default=["fp32", "tf32", "bf16", "fp16"])
    parser.add_argument("--clips", type=int, default=16)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--compile", action="store_true")
    options = parser.parse_args()
    device, clips = devices.choose_device(options.device), options.clips
    audio, targets = (
        torch.randn(clips, SECONDS * 16000, device=device),
        torch.randint(1, 32, (clips, TOKENS), device=device),
    )
    batch, table = (Batch(audio, torch.full((clips,), audio.shape[1]), targets, torch.full((clips,), TOKENS)), [])

    def speed(work: Callable[[], None]) -> str:
        speeds = []
        for _ in range(options.repeats + 1):  # the first is a warm-up
            began = time.perf_counter()
            work()
            speeds.append(clips * SECONDS / (time.perf_counter() - began))
        return spread(speeds[1:], 0)

    for name in options.models:
        model = MODELS[name]().to(device)
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.0, fused=True)
        for precision in options.precisions:
            with devices.cuda_settings(precision == "tf32"):
                inner = "fp32" if precision == "tf32" else precision
                decoder = for_inference(model, device, inner, compiled=options.compile)
                learner = for_training(model, device, inner, True, options.compile).train()
                table.append(
                    [
                        name,
                        precision,
                        speed(partial(decode, decoder, batch, precision)),
                        speed(partial(train_step, learner, optimizer, batch, precision)),
                    ]
                )
    print_table([devices.describe(device), "precision", "decoding, audio s/s", "training, audio s/s"], table)


if __name__ == "__main__":
    main()
