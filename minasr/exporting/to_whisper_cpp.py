"""`--to whisper.cpp`: one file in ggml's format. It has the sizes, the mel filters, the tokens and the tensors."""

import struct
from pathlib import Path
from typing import Any

import numpy as np
import torch

from minasr.core.features import slaney_filters
from minasr.core.whisper import Whisper
from minasr.decoding.scorers import pieces_of
from minasr.exporting.to_faster_whisper import whisper_prompt
from minasr.models.checkpoint import Checkpoint

MAGIC = 0x67676D6C  # "ggml"
F32, F16, Q8_0 = 0, 1, 8  # ggml's types of tensor
# Its types of file: "mostly F16", since whisper.cpp cannot run one in float32; and version 2 of "mostly Q8_0".
FILE_TYPES = {"fp32": 1, "int8": 2007}
BLOCK = 32  # in Q8_0, so many weights share a scale

# Parts of Hugging Face's names for the tensors -> OpenAI's. They are replaced in this order.
RENAMED = {
    "encoder.layer_norm": "encoder.ln_post",
    "decoder.layer_norm": "decoder.ln",
    "embed_positions.weight": "positional_embedding",
    "embed_tokens": "token_embedding",
    "layers": "blocks",
    "final_layer_norm": "mlp_ln",
    "_layer_norm": "_ln",
    "self_attn": "attn",
    "encoder_attn": "cross_attn",
    "q_proj": "query",
    "k_proj": "key",
    "v_proj": "value",
    "out_proj": "out",
    "fc1": "mlp.0",
    "fc2": "mlp.2",
}


def write(checkpoint: Checkpoint, folder: Path, precision: str) -> dict[str, Any]:
    model, tokenizer, prompt = checkpoint.model, checkpoint.tokenizer, whisper_prompt(checkpoint)
    config = model.config
    encoder = config.max_source_positions, config.d_model, config.encoder_attention_heads, config.encoder_layers
    decoder = config.max_target_positions, config.d_model, config.decoder_attention_heads, config.decoder_layers
    filters = slaney_filters(config.num_mel_bins, torch.device("cpu")).T.numpy()
    tokens = pieces_of(checkpoint)[: tokenizer.end]

    with open(folder / "ggml-model.bin", "wb") as file:
        file.write(integers(MAGIC, config.vocab_size, *encoder, *decoder, config.num_mel_bins, FILE_TYPES[precision]))
        file.write(integers(*filters.shape) + filters.tobytes())
        file.write(integers(len(tokens)) + b"".join(integers(len(token)) + token for token in tokens))
        for name, tensor in model.model.state_dict().items():
            file.write(tensor_record(name, tensor.numpy(), precision))
    return prompt


def tensor_record(name: str, values: np.ndarray, precision: str) -> bytes:
    for ours, theirs in RENAMED.items():
        name = name.replace(ours, theirs)
    if name.startswith("encoder.conv") and name.endswith("bias"):
        values = values[:, None]

    # whisper.cpp works out each tensor's type from the file's, and these are its rules.
    if precision == "int8" and name.endswith("weight") and values.ndim == 2:
        kind, data = Q8_0, quantized(values)
    elif name.endswith("weight") and values.ndim > 1:
        kind, data = F16, values.astype(np.float16).tobytes()
    else:
        kind, data = F32, values.tobytes()
    return integers(values.ndim, len(name), kind, *reversed(values.shape)) + name.encode() + data


def quantized(weights: np.ndarray) -> bytes:
    """Q8_0: for each block of weights, a float16 scale and then the weights as int8."""
    blocks = weights.reshape(-1, BLOCK)
    scales = np.abs(blocks).max(axis=1, keepdims=True) / 127
    steps = np.round(blocks / np.where(scales, scales, 1))
    return np.hstack([scales.astype(np.float16).view(np.int8), steps.astype(np.int8)]).tobytes()


def integers(*values: int) -> bytes:
    return struct.pack(f"<{len(values)}i", *values)


WRITERS = {Whisper: write}
