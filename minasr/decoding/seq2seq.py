"""Encoder-decoder decoding: encode the audio once, then search for the text token by token.

Shapes: B clips, T encoder frames, D model width.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from minasr.decoding.token_search import Hypothesis, LogitFilter, Step, token_search
from minasr.models.masking import pad
from minasr.models.seq2seq import Seq2Seq
from minasr.types import DecodeOptions, Tokenizer, Transcript


@torch.inference_mode()
def decode(
    model: Seq2Seq,
    tokenizer: Tokenizer,
    waves: Sequence[np.ndarray],
    prompts: list[list[int]],
    filters: Sequence[LogitFilter],
    options: DecodeOptions,
) -> list[Transcript]:
    """One batch of 16 kHz clips, with a prompt of the same length for each -> their transcripts."""
    memory, frames = encode(model, waves)
    results = search(model, tokenizer, memory, frames, prompts, filters, options)
    return [to_transcript(model, tokenizer, hypotheses, options.nbest) for hypotheses in results]


def encode(model: Seq2Seq, waves: Sequence[np.ndarray]) -> tuple[Tensor, Tensor]:
    """-> the (B, T, D) encoder output, and (B,) frame counts."""
    audio, lengths = pad(waves)
    return model.encode(audio.to(next(model.parameters()).device), lengths)


def search(
    model: Seq2Seq,
    tokenizer: Tokenizer,
    memory: Tensor,
    frames: Tensor,
    prompts: list[list[int]],
    filters: Sequence[LogitFilter],
    options: DecodeOptions,
    temperature: float = 0.0,
) -> list[list[Hypothesis]]:
    """Each clip's hypotheses, best first. A temperature above 0 samples one instead, the same at every call."""
    beam = 1 if temperature else options.beam
    cache = model.decoder.new_cache(memory, frames, beam, capacity=model.max_length)
    cache.cross_queries = [] if options.words else None
    results = token_search(
        model.next_logits,
        cache,
        torch.tensor(prompts, device=memory.device),
        tokenizer.end,
        max_tokens=model.max_length - len(prompts[0]),
        beam=beam,
        length_penalty=options.length_penalty,
        filters=filters,
        temperature=temperature,
        generator=torch.Generator(memory.device).manual_seed(round(10 * temperature)) if temperature else None,
    )
    if queries := cache.cross_queries:  # the decoder has appended each layer's, step after step
        layers = len(model.decoder.layers)
        by_step = [torch.stack(queries[at : at + layers], dim=1) for at in range(0, len(queries), layers)]
        for best, *_ in results:
            best.steps = _steps(best, by_step)
    return results


def _steps(hypothesis: Hypothesis, queries: list[Tensor]) -> list[Step]:
    """Follow one hypothesis through each step's (rows, layers, D) queries."""
    steps, log_prob_before = [], 0.0
    for candidate, of_all_rows in zip(hypothesis.path, queries, strict=False):
        steps.append(Step(math.exp(candidate.log_prob - log_prob_before), of_all_rows[candidate.row]))
        log_prob_before = candidate.log_prob
    if hypothesis.truncated:  # it has no end token, so its last step stands in
        steps += steps[-1:]
    return steps


def to_transcript(model: Seq2Seq, tokenizer: Tokenizer, hypotheses: list[Hypothesis], nbest: int) -> Transcript:
    alternatives = [(tokenizer.decode(each.tokens), each.score) for each in hypotheses[:nbest]]
    text, score = alternatives[0]
    warnings = [f"the transcript reached the limit of {model.max_length} tokens"] if hypotheses[0].truncated else []
    return Transcript(text, score=score, alternatives=alternatives, warnings=warnings)
