"""CTC decoding: one forward pass gives every frame's probabilities, and a search reads the text off them.

Shapes: T frames, V alphabet size.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from minasr.decoding.ctc_search import Scorer, greedy_search, prefix_beam_search
from minasr.models.masking import pad
from minasr.models.wav2vec2 import Wav2Vec2ForCTC
from minasr.text.characters import CharacterTokenizer
from minasr.types import DecodeOptions, Transcript

Labels = list[tuple[list[int], float]]  # (token ids, score), best first


@torch.inference_mode()
def decode(
    model: Wav2Vec2ForCTC,
    tokenizer: CharacterTokenizer,
    waves: Sequence[np.ndarray],
    options: DecodeOptions,
    scorers: Sequence[Scorer] = (),
) -> list[Transcript]:
    """One batch of 16 kHz clips -> their transcripts."""
    transcripts = []
    for log_probs in frame_log_probs(model, waves):
        labels = search(log_probs, tokenizer.blank, options.beam, scorers)
        transcripts.append(to_transcript(tokenizer, labels, options.nbest))
    return transcripts


def frame_log_probs(model: Wav2Vec2ForCTC, waves: Sequence[np.ndarray]) -> list[Tensor]:
    """For each clip, (T, V) on the CPU, without the padding."""
    audio, lengths = pad(waves)
    logits, frames = model.logits(audio.to(next(model.parameters()).device), lengths)
    log_probs = logits.float().log_softmax(dim=-1).cpu()
    return [row[:count] for row, count in zip(log_probs, frames.tolist(), strict=True)]


def search(log_probs: Tensor, blank: int, beam: int, scorers: Sequence[Scorer] = ()) -> Labels:
    if beam == 1 and not scorers:
        return [greedy_search(log_probs, blank)]
    return prefix_beam_search(log_probs, blank, beam, scorers)


def to_transcript(tokenizer: CharacterTokenizer, labels: Labels, nbest: int) -> Transcript:
    alternatives = [(tokenizer.decode(tokens), score) for tokens, score in labels[:nbest]]
    text, score = alternatives[0]
    return Transcript(text, score=score, alternatives=alternatives)
