"""`--to sherpa-onnx`: graphs from features on, since it computes those itself. It binds their inputs by position.

Shapes: B batch, F frames of features, T encoder frames, J joint width, V vocabulary size, K durations.
"""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from minasr.core.features import HOP
from minasr.core.masking import zero_padding
from minasr.decoding.word_times import token_bytes
from minasr.exporting.to_onnx import save_graph
from minasr.models.checkpoint import Checkpoint
from minasr.models.parakeet.encoder import Encoder, ParakeetForCTC, layer_inputs
from minasr.models.parakeet.transducer import Transducer
from minasr.models.w2v_bert import W2vBertForCTC, adapter_lengths

EXAMPLE_LENGTHS = torch.tensor([300, 200])


class Graph(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model


def encode(encoder: Encoder, features: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
    """Parakeet's (B, bins, F) -> (B, T, its width) and (B,) frame counts."""
    x, frames = encoder.subsampling(zero_padding(features.transpose(1, 2), lengths), lengths)
    x = x * encoder.input_scale
    return encoder.layers(x, *layer_inputs(x, frames)), frames


class TransducerEncoder(Graph):
    def forward(self, features: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """(B, bins, F) -> (B, J, T) and (B,) frame counts."""
        hidden, frames = encode(self.model.encoder, features, lengths)
        return self.model.encoder_projector(hidden).transpose(1, 2), frames


class TransducerDecoder(Graph):
    def forward(self, tokens: Tensor, lengths: Tensor, hidden: Tensor, cell: Tensor) -> tuple[Tensor, ...]:
        """One step: (B, 1) tokens and the LSTM's two (layers, B, J) states -> (B, J, 1) and the new states."""
        predicted, state = self.model.decoder.step(tokens[:, 0], torch.stack([hidden, cell], dim=2).transpose(0, 1))
        return predicted[:, :, None], lengths.clone(), *state.transpose(0, 1).unbind(2)


class TransducerJoiner(Graph):
    def forward(self, encoded: Tensor, predicted: Tensor) -> Tensor:
        """Two (B, J, 1) -> (B, 1, 1, V + K)."""
        return self.model.joint(encoded[:, :, 0], predicted[:, :, 0])[:, None, None]


class ParakeetCTC(Graph):
    def forward(self, features: Tensor, lengths: Tensor) -> Tensor:
        """(B, bins, F) -> (B, T, V)."""
        hidden, _ = encode(self.model.encoder, features, lengths)
        return self.model.classify(hidden).log_softmax(dim=-1)


class W2vBertCTC(Graph):
    def forward(self, features: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """(B, F, 2 * bins), with two filterbank frames in each -> (B, T, V) and (B,) frame counts."""
        hidden = self.model.wav2vec2_bert.from_features(features, 2 * lengths)
        _, frames = adapter_lengths(self.model.config, 2 * lengths)[-1]
        return self.model.classify(hidden).log_softmax(dim=-1), frames


def save_parakeet_graph(graph: Graph, path: Path, outputs: list[str], **metadata: Any) -> None:
    sizes = graph.model.config.encoder
    inputs = {"audio_signal": torch.zeros(2, sizes.num_mel_bins, 300), "length": EXAMPLE_LENGTHS}
    varying = {"audio_signal": {0: "batch", 2: "frames"}, "length": {0: "batch"}}
    metadata |= {"normalize_type": "per_feature", "feat_dim": sizes.num_mel_bins}
    save_graph(graph, path, inputs, outputs, varying, metadata | {"subsampling_factor": sizes.subsampling_factor})


def write_transducer(checkpoint: Checkpoint, folder: Path, precision: str) -> dict[str, Any]:
    model, config = checkpoint.model, checkpoint.model.config
    layers, width = config.num_decoder_layers, config.decoder_hidden_size
    save_parakeet_graph(
        TransducerEncoder(model),
        folder / "encoder.onnx",
        ["outputs", "encoded_lengths"],
        model_type="EncDecRNNTBPEModel",  # NeMo's class
        url=config.model_type,  # sherpa-onnx expects durations if this has "tdt" in it
        vocab_size=config.vocab_size - 1,  # without the blank
        pred_rnn_layers=layers,
        pred_hidden=width,
    )

    inputs = {"targets": torch.zeros(2, 1, dtype=torch.int32), "target_length": torch.ones(2, dtype=torch.int32)}
    states = {"hidden": torch.zeros(layers, 2, width), "cell": torch.zeros(layers, 2, width)}
    varying = {name: {0: "batch"} for name in inputs} | {name: {1: "batch"} for name in states}
    outputs = ["outputs", "output_lengths", "next_hidden", "next_cell"]
    save_graph(TransducerDecoder(model), folder / "decoder.onnx", inputs | states, outputs, varying)

    inputs = {"encoder_outputs": torch.zeros(2, width, 1), "decoder_outputs": torch.zeros(2, width, 1)}
    varying = {name: {0: "batch"} for name in inputs}
    save_graph(TransducerJoiner(model), folder / "joiner.onnx", inputs, ["outputs"], varying)

    write_tokens(checkpoint, folder)
    graphs = {name: f"{name}.onnx" for name in ("encoder", "decoder", "joiner")}
    settings = {"model_type": "nemo_transducer", "feature_dim": config.encoder.num_mel_bins}
    return {"kind": "transducer", "graphs": graphs, "settings": settings}


def write_parakeet_ctc(checkpoint: Checkpoint, folder: Path, precision: str) -> dict[str, Any]:
    config = checkpoint.model.config
    metadata = {"model_type": "EncDecCTCModelBPE", "vocab_size": config.vocab_size}
    save_parakeet_graph(ParakeetCTC(checkpoint.model), folder / "model.onnx", ["logprobs"], **metadata)
    write_tokens(checkpoint, folder)
    settings = {"feature_dim": config.encoder.num_mel_bins}
    return {"kind": "nemo_ctc", "graphs": {"model": "model.onnx"}, "settings": settings}


def write_w2v_bert(checkpoint: Checkpoint, folder: Path, precision: str) -> dict[str, Any]:
    model, config = checkpoint.model, checkpoint.model.config
    features = torch.zeros(2, 300, config.feature_projection_input_dim)
    inputs = {"input_features": features, "input_lengths": EXAMPLE_LENGTHS}
    varying = {"input_features": {0: "batch", 1: "frames"}, "input_lengths": {0: "batch"}}
    metadata = {"model_type": "w2v-bert-ctc", "version": 2, "vocab_size": config.vocab_size}
    metadata["subsampling_factor"] = model.hop // HOP
    save_graph(W2vBertCTC(model), folder / "model.onnx", inputs, ["log_probs", "log_probs_lengths"], varying, metadata)
    write_tokens(checkpoint, folder)
    return {"kind": "w2v_bert_ctc", "graphs": {"model": "model.onnx"}, "settings": {}}


def write_tokens(checkpoint: Checkpoint, folder: Path) -> None:
    """Each line has a token and its id. A token that adds nothing to the text needs a name too, and gets <|id|>."""
    pieces = token_bytes(checkpoint.tokenizer, checkpoint.model.config.vocab_size)
    names = [piece.replace(b" ", "▁".encode()) or b"<|%d|>" % token for token, piece in enumerate(pieces)]
    names[checkpoint.tokenizer.blank] = b"<blk>"
    (folder / "tokens.txt").write_bytes(b"".join(b"%s %d\n" % (name, token) for token, name in enumerate(names)))


WRITERS = {Transducer: write_transducer, ParakeetForCTC: write_parakeet_ctc, W2vBertForCTC: write_w2v_bert}
