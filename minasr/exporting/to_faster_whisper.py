"""`--to faster-whisper`: Whisper's weights, put into CTranslate2's description of the same network."""

from itertools import product
from pathlib import Path
from typing import Any

import torch
from torch import nn

from minasr.core.types import UserError
from minasr.core.whisper import Whisper
from minasr.files import write_json
from minasr.models.checkpoint import Checkpoint


def write(checkpoint: Checkpoint, folder: Path, precision: str) -> dict[str, Any]:
    from ctranslate2.specs import WhisperSpec

    model, tokenizer, prompt = checkpoint.model, checkpoint.tokenizer, whisper_prompt(checkpoint)
    config, generation = model.config, model.generation
    spec = WhisperSpec(
        config.encoder_layers, config.encoder_attention_heads, config.decoder_layers, config.decoder_attention_heads
    )
    set_weights(spec, model)

    upper_heads = product(range(config.decoder_layers // 2, config.decoder_layers), range(model.decoder.heads))
    spec.config.alignment_heads = list(generation.alignment_heads or upper_heads)  # for word times
    spec.config.suppress_ids = generation.suppress_tokens
    spec.config.suppress_ids_begin = generation.begin_suppress_tokens
    spec.config.lang_ids = sorted(tokenizer.languages.values())
    tokens = [tokenizer.bpe.id_to_token(token) for token in range(tokenizer.first_timestamp)]
    timestamps = [f"<|{step * model.frame_seconds:.2f}|>" for step in range(config.vocab_size - len(tokens))]
    spec.register_vocabulary(tokens + timestamps)

    compute_type = "int8" if precision == "int8" else "float32"
    spec.validate()
    spec.optimize(quantization=compute_type)
    spec.save(str(folder))
    tokenizer.bpe.save(str(folder / "tokenizer.json"))
    write_json(folder / "preprocessor_config.json", {"feature_size": config.num_mel_bins})
    return prompt | {"compute_type": compute_type}


def whisper_prompt(checkpoint: Checkpoint) -> dict[str, Any]:
    """The language and the task. Neither of Whisper's runtimes stores them with the model, so its script has them."""
    tokenizer, generation = checkpoint.tokenizer, checkpoint.model.generation
    if tokenizer.added:
        raise UserError(
            "This Whisper has added tokens, which other runtimes take for timestamps. "
            "Fine-tune one with the original vocabulary, which can spell any text."
        )
    language = generation.language and tokenizer.resolve_language(generation.language)
    return {"language": language, "task": generation.task}


def set_weights(spec: Any, model: Any) -> None:
    encoder, decoder = model.encoder, model.decoder
    set_linear(spec.encoder.conv1, encoder.conv1)
    set_linear(spec.encoder.conv2, encoder.conv2)
    set_stack(spec.encoder, encoder)

    spec.decoder.embeddings.weight = decoder.embed_tokens.weight.detach()
    spec.decoder.projection.weight = model.head.weight.detach()
    set_stack(spec.decoder, decoder)
    for layer_spec, layer in zip(spec.decoder.layer, decoder.layers, strict=True):
        attention = layer.encoder_attn
        set_norm(layer_spec.attention.layer_norm, layer.encoder_attn_layer_norm)
        set_linear(layer_spec.attention.linear[0], attention.q_proj)
        set_linear(layer_spec.attention.linear[1], attention.k_proj, attention.v_proj)
        set_linear(layer_spec.attention.linear[2], attention.out_proj)


def set_stack(spec: Any, stack: Any) -> None:
    """What the encoder and the decoder have in common."""
    spec.position_encodings.encodings = stack.embed_positions.weight.detach()
    set_norm(spec.layer_norm, stack.layer_norm)
    for layer_spec, layer in zip(spec.layer, stack.layers, strict=True):
        attention = layer.self_attn
        set_norm(layer_spec.self_attention.layer_norm, layer.self_attn_layer_norm)
        set_linear(layer_spec.self_attention.linear[0], attention.q_proj, attention.k_proj, attention.v_proj)
        set_linear(layer_spec.self_attention.linear[1], attention.out_proj)
        set_norm(layer_spec.ffn.layer_norm, layer.final_layer_norm)
        set_linear(layer_spec.ffn.linear_0, layer.fc1)
        set_linear(layer_spec.ffn.linear_1, layer.fc2)


def set_linear(spec: Any, *layers: nn.Linear) -> None:
    """Layers that read the same input become one. Whisper's keys have no bias, so they are given zeros."""
    biases = [torch.zeros(len(layer.weight)) if layer.bias is None else layer.bias.detach() for layer in layers]
    spec.weight, spec.bias = torch.cat([layer.weight.detach() for layer in layers]), torch.cat(biases)


def set_norm(spec: Any, norm: nn.LayerNorm) -> None:
    spec.gamma, spec.beta = norm.weight.detach(), norm.bias.detach()


WRITERS = {Whisper: write}
