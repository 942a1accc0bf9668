"""What Whisper adds to encoder-decoder decoding: a prompt, languages, and --long-form timestamps.

With timestamps, its own output says where the next 30 s window begins: Radford et al., 2022, "Robust Speech
Recognition via Large-Scale Weak Supervision", section 3.8.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import count

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from minasr.core.features import HOP, LOG_MEL_FLOOR, WINDOW, log_mel, whisper_scale
from minasr.core.seq2seq_decoding import LogitFilter, encode
from minasr.core.types import UserError
from minasr.core.whisper_tokenizer import WhisperTokenizer
from minasr.decoding.decoder import seconds_that_fit
from minasr.decoding.recordings import Piece, StreamReader
from minasr.decoding.seq2seq import Seq2SeqDecoder
from minasr.decoding.word_times import from_attention, shifted
from minasr.models.checkpoint import Checkpoint
from minasr.models.whisper import detect_language
from minasr.options import DecodeOptions
from minasr.records import AudioStream, Decoded, Progress, Recording, Results, TimedWarning

NO_SPEECH_THRESHOLD = 0.6
MIN_DETECTION_SECONDS = 4.0  # a shorter segment of a recording takes the language of its first
MAX_GPU_CLIPS = 256
# Off CUDA, a batch has this many clips, or fewer if their cross-attention keys and values would be larger.
MAX_BATCH_CLIPS, MAX_CACHE_BYTES = 25, 1.5e9
HALF_WINDOW = WINDOW // 2  # samples: how far a feature frame reaches to either side


class WhisperDecoder(Seq2SeqDecoder):
    unsupported_options = ()
    logprob_threshold = -1.0

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        self.window_seconds = self.model.window_seconds

    def check(self, options: DecodeOptions) -> None:
        self.prompt(self.known_language(options.language), options)  # refuses a wrong language, task or prompt
        super().check(options)
        if options.long_form == "timestamps" and self.tokenizer.added:
            raise UserError("This model's added tokens cannot be told from timestamps. Use --long-form pauses.")

    def cost(self, seconds: float) -> float:
        return self.window_seconds if self.model.padded else seconds + 5  # the 5 limits the rows of a batch

    def default_batch_seconds(self) -> float:
        config, device, window = self.model.config, self.checkpoint.device, self.window_seconds
        cache_bytes = 2 * config.decoder_layers * config.max_source_positions * config.d_model * 4  # of one clip
        if device.type != "cuda":
            return window * min(max(MAX_CACHE_BYTES // cache_bytes, 4), MAX_BATCH_CLIPS)
        self_attention_bytes = cache_bytes * config.max_target_positions / config.max_source_positions
        temporaries = 4 * config.max_source_positions * config.encoder_ffn_dim * 4
        clip_bytes = cache_bytes + self_attention_bytes + temporaries
        return seconds_that_fit(device, clip_bytes / window, at_least=window, at_most=MAX_GPU_CLIPS * window)

    def prompt(self, language: str | None, options: DecodeOptions, timestamps: bool = False) -> list[int]:
        context, room = self.tokenizer.encode(options.prompt or ""), self.model.max_length // 2 - 1
        if len(context) > room:
            raise UserError(f"The prompt takes {len(context)} tokens. Shorten it to {room}.")
        return self.tokenizer.prompt(language or "en", options.task or self.model.generation.task, timestamps, context)

    def predicts_no_speech(self, memory: Tensor, frames: Tensor) -> bool:
        _, no_speech_probs = detect_language(self.checkpoint, memory, frames)
        return no_speech_probs[0] > NO_SPEECH_THRESHOLD

    def known_language(self, asked: str | None) -> str | None:
        """The one that is asked for, or that the model was fine-tuned on. None leaves it to be detected."""
        language = asked or self.model.generation.language
        return language and self.tokenizer.resolve_language(language)

    def stored_options(self) -> dict[str, str | None]:
        generation = self.model.generation
        task = None if generation.task == "transcribe" else generation.task
        return {"language": generation.language, "task": task} if self.tokenizer.multilingual else {"language": "en"}

    def language_for(self, own: str | None, asked: str | None) -> str | None:
        """A language that Whisper lacks takes the token of --language, or else the one that it was fine-tuned with."""
        stand_in = asked or self.model.generation.language
        return stand_in if stand_in and self.tokenizer.lacks(own) else own or asked

    def languages(self, batch: Sequence[Piece], memory: Tensor, frames: Tensor) -> list[str | None]:
        languages = [self.known_language(piece.language) for piece in batch]
        if unsure := [row for row, piece in enumerate(batch) if piece.language_is_guess or not languages[row]]:
            detected, _ = detect_language(self.checkpoint, memory, frames, expected=languages)
            for row in unsure:
                languages[row] = detected[row]
        return languages

    def segments(self, index: int, recording: Recording) -> Iterator[Piece]:
        """If the language is not known, that of the first segment is the guess for all of them."""
        language = known = self.known_language(recording.language)
        for piece in super().segments(index, recording):
            if not language:
                (language,), _ = detect_language(self.checkpoint, *encode(self.model, [piece.wave]))
            is_guess = not known and piece.seconds > MIN_DETECTION_SECONDS
            yield replace(piece, language=language, language_is_guess=is_guess)

    def decode_long(self, recordings: dict[int, Recording], options: DecodeOptions, progress: Progress) -> Results:
        if options.long_form != "timestamps":
            yield from super().decode_long(recordings, options, progress)
            return
        options = replace(options, guards=True)
        for index, recording in recordings.items():
            try:
                language = next((piece.language for piece in self.segments(index, recording)), None)
                yield index, self.decode_by_timestamps(recording.stream, language, options, progress)
            except UserError as error:
                yield index, Decoded("", error=str(error))

    def decode_by_timestamps(
        self, stream: AudioStream, language: str | None, options: DecodeOptions, progress: Progress
    ) -> Decoded:
        checkpoint, model, tokenizer = self.checkpoint, self.model, self.tokenizer
        bins, size = model.config.num_mel_bins, 2 * model.config.max_source_positions
        filters = [timestamp_rules(tokenizer, model.generation.max_initial_timestamp_index)]
        prompt = self.prompt(language, options, timestamps=True)
        peak = _max_log_mel(stream, bins, size)

        result, all_tokens = Decoded("", language=language), []
        reader, seek = StreamReader(_reflect_padded(stream)), 0  # in mel frames, 100 a second
        while len(samples := _read_frames(reader, seek, size)) >= WINDOW:
            mel = log_mel(torch.from_numpy(samples)[None], bins)
            advance = mel.shape[1]
            features = F.pad(whisper_scale(mel, peak), (0, 0, 0, size - advance))
            memory, frames = model.encoder(features.to(checkpoint.device), torch.tensor([size]))
            ((hypotheses, warnings),) = self.guarded_search([samples], memory, frames, [prompt], options, filters)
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


def _reflect_padded(stream: AudioStream) -> Iterator[np.ndarray]:
    """The recording with a reflection at each end, which centres the frames."""
    reader, size = StreamReader(stream()), 1000 * HOP
    tail = np.zeros(0, np.float32)
    for position in count(0, size):
        if not len(block := reader.read(position, size)):
            break
        yield np.pad(block, (0 if position else HALF_WINDOW, 0), "reflect")
        tail = np.concatenate([tail, block])[-HALF_WINDOW - 1 :]
    yield tail[-2::-1][: WINDOW - HOP - HALF_WINDOW]  # a whole reflection would add the frame that Whisper drops


def _read_frames(reader: StreamReader, first_frame: int, frames: int) -> np.ndarray:
    return reader.read(first_frame * HOP, (frames - 1) * HOP + WINDOW)


def _max_log_mel(stream: AudioStream, bins: int, frames: int) -> Tensor:
    """The features' floor is set by the loudest moment of the whole recording, which takes a pass to find."""
    reader, seek, peak = StreamReader(_reflect_padded(stream)), 0, torch.tensor(LOG_MEL_FLOOR)
    while len(samples := _read_frames(reader, seek, frames)) >= WINDOW:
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
