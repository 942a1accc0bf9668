"""Whisper's sequential long-form decoding: its own timestamps say where the next 30 s window begins.

Radford et al., 2022, "Robust Speech Recognition via Large-Scale Weak Supervision", section 3.8.
"""

from collections.abc import Iterator
from itertools import count

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from minasr.core.features import HOP, LOG_MEL_FLOOR, WINDOW, log_mel, whisper_scale
from minasr.core.seq2seq_decoding import LogitFilter
from minasr.core.whisper_tokenizer import WhisperTokenizer
from minasr.decoding.segmentation import Reader
from minasr.decoding.seq2seq import search
from minasr.decoding.word_times import from_attention
from minasr.decoding.words import shifted
from minasr.models.checkpoint import Checkpoint
from minasr.models.seq2seq import Seq2SeqFamily
from minasr.models.whisper.prompts import prompt_for
from minasr.options import DecodeOptions
from minasr.records import AudioStream, Decoded, Progress, TimedWarning

EDGE = WINDOW // 2


def timestamp_rules(tokenizer: WhisperTokenizer, max_initial_timestamp: int) -> LogitFilter:
    """Text must come as <start time> words <end time>, again and again, and time never goes back."""
    zero = tokenizer.first_timestamp

    def apply(log_probs: Tensor, histories: list[list[int]]) -> None:
        log_probs[:, tokenizer.no_timestamps] = -torch.inf
        for row, history in zip(log_probs, histories, strict=True):
            if not history:
                row[:zero] = -torch.inf  # the first token is a timestamp, and an early one
                row[zero + max_initial_timestamp + 1 :] = -torch.inf
                continue
            just_closed = history[-1] >= zero and len(history) > 1 and history[-2] < zero
            if just_closed:
                row[: tokenizer.end] = -torch.inf  # open the next segment, or end
            elif history[-1] >= zero:
                row[zero:] = -torch.inf  # a segment was opened, and needs words
            latest = max(history)
            row[zero : latest if just_closed else latest + 1] = -torch.inf
        # The probability of a timestamp is spread over many tokens, so they compete with text as one.
        due = log_probs[:, zero:].logsumexp(dim=1) > log_probs[:, :zero].amax(dim=1)
        log_probs[:, :zero].masked_fill_(due[:, None], -torch.inf)

    return apply


def _mirrored(stream: AudioStream) -> Iterator[np.ndarray]:
    """The recording with a reflection at each end, which centres the frames."""
    reader, size = Reader(stream()), 1000 * HOP
    tail = np.zeros(0, np.float32)
    for position in count(0, size):
        if not len(block := reader.read(position, size)):
            break
        yield np.pad(block, (0 if position else EDGE, 0), "reflect")
        tail = np.concatenate([tail, block])[-EDGE - 1 :]
    yield tail[-2::-1][: WINDOW - HOP - EDGE]  # a whole reflection would add the frame that Whisper drops


def _window(reader: Reader, first_frame: int, frames: int) -> np.ndarray:
    return reader.read(first_frame * HOP, (frames - 1) * HOP + WINDOW)


def _loudest(stream: AudioStream, bins: int, frames: int) -> Tensor:
    """The features' floor is set by the loudest moment of the whole recording, which takes a pass to find."""
    reader, seek, peak = Reader(_mirrored(stream)), 0, torch.tensor(LOG_MEL_FLOOR)
    while len(samples := _window(reader, seek, frames)) >= WINDOW:
        peak = peak.maximum(log_mel(torch.from_numpy(samples)[None], bins).max())
        seek += frames
    return peak


def closed_segments(tokens: list[int], zero: int, window_frames: int) -> tuple[list[int], int]:
    """The tokens to keep from a window, and the mel frames to move on by. `zero` is the first timestamp."""
    is_time = [token >= zero for token in tokens]
    boundaries = [at for at in range(1, len(tokens)) if is_time[at - 1] and is_time[at]]
    if not boundaries or is_time[-2:] == [False, True]:
        return tokens, window_frames
    # The last segment was cut off by the window's edge, so the next window starts where it does.
    advance = 2 * (tokens[boundaries[-1] - 1] - zero)
    return (tokens[: boundaries[-1]], advance) if advance > 0 else (tokens, window_frames)


def decode_sequentially(
    family: Seq2SeqFamily,
    checkpoint: Checkpoint,
    stream: AudioStream,
    language: str | None,
    options: DecodeOptions,
    progress: Progress,
) -> Decoded:
    model, tokenizer = checkpoint.model, checkpoint.tokenizer
    bins, size = model.config.num_mel_bins, 2 * model.config.max_source_positions
    filters = [timestamp_rules(tokenizer, model.generation.max_initial_timestamp_index)]
    prompt = prompt_for(checkpoint, language, options, timestamps=True)
    peak = _loudest(stream, bins, size)

    result, all_tokens = Decoded("", language=language), []
    reader, seek = Reader(_mirrored(stream)), 0  # in mel frames, 100 a second
    while len(samples := _window(reader, seek, size)) >= WINDOW:
        mel = log_mel(torch.from_numpy(samples)[None], bins)
        advance = mel.shape[1]
        features = F.pad(whisper_scale(mel, peak), (0, 0, 0, size - advance))
        memory, frames = model.encoder(features.to(checkpoint.device), torch.tensor([size]))
        (hypotheses,) = search(checkpoint, memory, frames, [prompt], options, filters)
        hypotheses, warnings = family.guarded(checkpoint, hypotheses, samples, memory, frames, prompt, options, filters)
        result.warnings += [TimedWarning(seek / 100, warning) for warning in warnings]
        tokens, advance = closed_segments(hypotheses[0].tokens, tokenizer.first_timestamp, advance)
        text = hypotheses[0].keeping([at for at, token in enumerate(tokens) if token < tokenizer.end])
        all_tokens += text.tokens
        if options.words:
            wave = samples[: (advance - 1) * HOP + WINDOW]
            result.words += shifted(from_attention(checkpoint, memory, text, wave), seek / 100)
        seek += advance
        progress(advance / 100)
    result.text = tokenizer.decode(all_tokens)
    return result
