"""Train Whisper as it was pre-trained: on 30 s windows of several clips, with timestamps and earlier text.

A window of short clips costs the same as one clip, which Whisper pads to 30 s anyway. And a model that is never shown
timestamps forgets them. Radford et al., 2022, section 2.3; Gandhi et al., 2023, "Distil-Whisper".
"""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from minasr.core.batching import Groups
from minasr.core.types import SAMPLE_RATE
from minasr.core.whisper import FEWEST_POSITIONS, TRAILING_POSITIONS
from minasr.core.whisper_tokenizer import WhisperTokenizer
from minasr.data.corpus import Corpus
from minasr.data.loader import Example, Loader, Random
from minasr.data.sampler import EpochPlan
from minasr.models.checkpoint import Checkpoint
from minasr.models.family import Examples
from minasr.models.whisper.prompts import commonest_language
from minasr.records import Clip

# Shares of the windows:
SINGLE_SHARE = 0.1  # hold one clip, as a short recording does in use
SHORT_SHARE = 0.1  # close at a random length
TIMESTAMP_SHARE = 0.5
CONTEXT_SHARE = 0.25  # have earlier text as their prompt

MAX_CLIPS = 16  # in a window
OPEN_WINDOWS = 8  # a clip goes into the first of this many that has room
CONTROL_TOKENS = 4  # of the decoder's positions, for the prompt
TIMESTAMP_SECONDS = 0.02
LATEST_FIRST_TIMESTAMP = 50  # decoding allows no later one, so a label must not have it
LOUD = 10 ** (-30 / 10)  # a frame within 30 dB of the clip's loudest counts as speech


@dataclass
class _Window:
    seconds: float  # the room that is left
    tokens: int
    max_clips: int
    clips: list[int] = field(default_factory=list)


class Windows(Examples):
    """Whisper's examples: windows of one clip, or with --packing of several."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        self.noise_only_seconds = min(10.0, checkpoint.model.window_seconds)

    def longest(self, max_seconds: float | None) -> float:
        return self.checkpoint.model.window_seconds  # which may hold several clips

    def cost(self, seconds: np.ndarray) -> np.ndarray:
        model = self.checkpoint.model
        silence = model.window_seconds if self.checkpoint.meta.padding else TRAILING_POSITIONS * model.frame_seconds
        return np.clip(seconds + silence, FEWEST_POSITIONS * model.frame_seconds, model.window_seconds)

    def packer(self, clips: Corpus, room: float = 1.0) -> Callable[..., EpochPlan]:
        """Each window has clips of one language and one corpus."""
        model, numbers = self.checkpoint.model, dict[tuple[str | None, int], int]()
        kinds = np.array([numbers.setdefault((self.language(clip), clip.corpus), len(numbers)) for clip in clips])
        tokens = np.array([len(self.checkpoint.tokenizer.encode(clip.text)) for clip in clips])
        # A little is held back, since a length from a header or a manifest can be slightly short.
        max_seconds = model.window_seconds * room - 0.2

        def windows(indices: np.ndarray, random: Random | None) -> EpochPlan:
            rows = indices % len(clips)
            sizes = clips.seconds[rows], tokens[rows], kinds[rows]
            groups = pack(indices, *sizes, max_seconds, model.config.max_target_positions, random)
            seconds = np.add.reduceat(clips.seconds[groups.order % len(clips)], groups.bounds[:, 0])
            return EpochPlan(groups, self.cost(seconds))

        return windows

    def packed_loader(self, loader: Loader) -> Loader:
        return WindowLoader(**vars(loader), checkpoint=self.checkpoint)

    def language(self, clip: Clip) -> str:
        checkpoint = self.checkpoint
        own = None if checkpoint.tokenizer.lacks(clip.language) else clip.language
        language = own or checkpoint.meta.label_language or checkpoint.model.generation.language
        if not language:
            warnings.warn("Whisper's prompt says English. To choose, pass language= to load_checkpoint.", stacklevel=4)
        return checkpoint.tokenizer.resolve_language(language or "en")

    def with_languages(self, clips: Corpus) -> Corpus:
        if not self.checkpoint.tokenizer.multilingual or all(clip.language for clip in clips):
            return clips
        language = commonest_language(self.checkpoint, clips)
        return Corpus(clip._replace(language=clip.language or language) for clip in clips)


def pack(
    indices: np.ndarray,
    seconds: np.ndarray,
    tokens: np.ndarray,
    kinds: np.ndarray,
    max_seconds: float,
    max_tokens: int,
    random: Random | None,
) -> Groups:
    """First-fit packing of the clips at `indices`, whose lengths and kinds are in the next three arrays.

    A window holds clips of one kind, such as one language. With no `random`, clips keep their order.
    """

    def new_window() -> _Window:
        draw = random.random() if random else 1.0
        short = random is not None and SINGLE_SHARE <= draw < SINGLE_SHARE + SHORT_SHARE
        limit = max_seconds * (random.random() if random and short else 1.0)
        return _Window(limit, max_tokens - CONTROL_TOKENS, 1 if draw < SINGLE_SHARE else MAX_CLIPS)

    windows: list[_Window] = []
    recent: dict[int, list[_Window]] = {}  # for each kind, the windows that are still open
    for row in (random.permutation(len(indices)) if random else np.arange(len(indices))).tolist():
        length, size = seconds[row], tokens[row] + 2  # with its two timestamps
        candidates = recent.setdefault(kinds[row], [])
        with_room = (w for w in candidates if length <= w.seconds and size <= w.tokens and len(w.clips) < w.max_clips)
        window = next(with_room, None)
        if window is None:  # a new window always takes its first clip
            windows.append(window := new_window())
            candidates[:] = [*candidates, window][-(OPEN_WINDOWS if random else 1) :]
        window.clips.append(indices[row])
        window.seconds -= length
        window.tokens -= size
    ends = np.cumsum([len(window.clips) for window in windows])
    order = np.array([index for window in windows for index in window.clips])
    return Groups(order, np.stack([np.append(0, ends[:-1]), ends], axis=1))


def speech_span(wave: np.ndarray) -> tuple[float, float]:
    """The seconds at which a clip's first loud frame starts, and its last one ends."""
    frame = round(TIMESTAMP_SECONDS * SAMPLE_RATE)
    power = np.pad(wave, (0, frame - len(wave) % frame)).reshape(-1, frame).var(axis=1)
    loud = np.flatnonzero(power >= power.max() * LOUD)
    return loud[0] * TIMESTAMP_SECONDS, min((loud[-1] + 1) * TIMESTAMP_SECONDS, len(wave) / SAMPLE_RATE)


def timed_tokens(tokenizer: WhisperTokenizer, clips: list[Clip], waves: list[np.ndarray], stretch: float) -> list[int]:
    """<start time> text <end time> for each clip that has text. `stretch` is the effect of speed perturbation."""
    tokens: list[int] = []
    offset, previous_end = 0.0, 0
    for clip, wave in zip(clips, waves, strict=True):
        if text := tokenizer.encode(clip.text):
            start, end = (int((offset + time) * stretch / TIMESTAMP_SECONDS + 0.5) for time in speech_span(wave))
            start = max(start, previous_end) if tokens else min(start, LATEST_FIRST_TIMESTAMP)
            previous_end = end = max(end, start)
            tokens += [tokenizer.first_timestamp + start, *text, tokenizer.first_timestamp + end]
        offset += len(wave) / SAMPLE_RATE
    return tokens


@dataclass(kw_only=True)
class WindowLoader(Loader):
    """A loader whose labels take one of Whisper's formats at random."""

    checkpoint: Checkpoint

    def labelled(self, indices: list[int], waves: list[np.ndarray], wave: np.ndarray, random: Random) -> Example:
        plain = super().labelled(indices, waves, wave, random)  # which also checks that the window fits
        clips, model, tokenizer = plain.clips, self.checkpoint.model, self.checkpoint.tokenizer
        max_tokens = model.config.max_target_positions
        timed = timed_tokens(tokenizer, clips, waves, stretch=len(wave) / max(sum(map(len, waves)), 1))
        targets = plain.targets
        if timed and random.random() < TIMESTAMP_SHARE:
            language = Windows(self.checkpoint).language(clips[0])
            with_times = [*tokenizer.prompt(language, model.generation.task, timestamps=True), *timed, tokenizer.end]
            targets = with_times if len(with_times) - 1 <= max_tokens else targets

        context: list[int] = []
        room = min(max_tokens // 2 - 1, max_tokens - len(targets))
        if room > 0 and random.random() < CONTEXT_SHARE and (earlier := self.text_before(indices)):
            context = [tokenizer.control["startofprev"], *tokenizer.encode(earlier)[-room:]]
        return Example(clips, wave, context + targets, context_length=len(context))

    def text_before(self, indices: list[int]) -> str:
        """That of the two rows above the window's first clip: in a recording cut into rows, what was said before it."""
        first = self.clips[indices[0]]
        above = (self.clips[index] for index in range(max(indices[0] - 2, 0), indices[0]) if index not in indices)
        return " ".join(clip.text for clip in above if (clip.language, clip.corpus) == (first.language, first.corpus))
