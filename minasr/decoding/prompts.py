"""What an encoder-decoder is told before it writes: its prompt, Whisper's language, and its logit filters."""

import torch
from torch import Tensor

from minasr.decoding.logit_filters import suppress
from minasr.decoding.token_search import LogitFilter
from minasr.families.checkpoint import Checkpoint
from minasr.text.whisper_bpe import WhisperTokenizer
from minasr.types import DecodeOptions, UserError


def prompt_for(
    checkpoint: Checkpoint, language: str | None, options: DecodeOptions, timestamps: bool = False
) -> list[int]:
    tokenizer = checkpoint.tokenizer
    if not isinstance(tokenizer, WhisperTokenizer):
        return [tokenizer.start]
    context = tokenizer.encode(" ".join([options.prompt or "", ", ".join(options.hotwords)]))
    room = checkpoint.model.max_length // 2 - 1
    if len(context) > room:
        raise UserError(f"The prompt and hotwords take {len(context)} tokens. Shorten them to {room}.")
    return tokenizer.prompt(language or "en", options.task or checkpoint.generation.task, timestamps, context)


def filters_for(checkpoint: Checkpoint) -> list[LogitFilter]:
    generation, device = checkpoint.generation, checkpoint.device
    return [
        suppress(generation.suppress_tokens, device),
        suppress(generation.begin_suppress_tokens, device, first_only=True),
    ]


def known_language(checkpoint: Checkpoint, asked: str | None) -> str | None:
    """The language that was asked for, or else the one that a Whisper was fine-tuned on, as its code."""
    language = asked or checkpoint.generation.language
    if language and isinstance(checkpoint.tokenizer, WhisperTokenizer):
        return checkpoint.tokenizer.resolve_language(language)
    return language


def detect_language(checkpoint: Checkpoint, memory: Tensor, frames: Tensor) -> tuple[list[str], list[float]]:
    """Each clip's likeliest language, and the probability of no speech: Whisper predicts both after its start token."""
    model, tokenizer = checkpoint.model, checkpoint.tokenizer
    start = torch.full((len(memory), 1), tokenizer.start, device=memory.device)
    cache = model.decoder.new_cache(memory, frames, capacity=1)
    probs = model.next_logits(start, cache).float().softmax(dim=-1).cpu()  # (B, V)
    languages = tokenizer.languages if tokenizer.multilingual else {"en": 0}
    best = probs[:, list(languages.values())].argmax(dim=-1).tolist()
    return [list(languages)[index] for index in best], probs[:, tokenizer.no_speech].tolist()
