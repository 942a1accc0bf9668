"""What an encoder-decoder is told before it writes: its prompt, Whisper's language, and its logit filters."""

from collections.abc import Sequence

import torch
from torch import Tensor

from minasr.decoding.logit_filters import suppress
from minasr.decoding.token_search import LogitFilter
from minasr.families.checkpoint import Checkpoint
from minasr.text.whisper_bpe import WhisperTokenizer
from minasr.types import DecodeOptions, UserError

SURE_OF_LANGUAGE = 0.9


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


def detect_language(
    checkpoint: Checkpoint, memory: Tensor, frames: Tensor, expected: Sequence[str | None] = ()
) -> tuple[list[str], list[float]]:
    """Each clip's likeliest language, and the probability of no speech: Whisper predicts both after its start token.

    A clip keeps the language that is `expected` of it, unless another is far likelier.
    """
    model, tokenizer = checkpoint.model, checkpoint.tokenizer
    start = torch.full((len(memory), 1), tokenizer.start, device=memory.device)
    cache = model.decoder.new_cache(memory, frames, capacity=1)
    probs = model.next_logits(start, cache).float().softmax(dim=-1).cpu()  # (B, V)
    languages = tokenizer.languages if tokenizer.multilingual else {"en": 0}
    language_probs = probs[:, list(languages.values())]
    for row, language in enumerate(expected):
        if language in languages:
            sure_of_another = language_probs[row].max() > SURE_OF_LANGUAGE * language_probs[row].sum()
            language_probs[row, list(languages).index(language)] += 0 if sure_of_another else 1
    best = language_probs.argmax(dim=-1).tolist()
    return [list(languages)[index] for index in best], probs[:, tokenizer.no_speech].tolist()
