"""`--model whisper`: its recipe, the language in its prompt, and its training examples.

With --packing it trains as it was pre-trained: on 30 s windows of several clips, with timestamps and earlier text. A
window of short clips costs the same as one clip, which Whisper pads to 30 s anyway. And a model that is never shown
timestamps forgets them. Radford et al., 2022, section 2.3; Gandhi et al., 2023, "Distil-Whisper".
"""

import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor

from minasr.config import TrainConfig
from minasr.core.batching import Groups
from minasr.core.hf import GENERATION, load_whisper
from minasr.core.hf_files import META, ModelFiles
from minasr.core.hf_weights import Weights
from minasr.core.seq2seq_decoding import encode
from minasr.core.types import SAMPLE_RATE, UserError
from minasr.core.whisper import FEWEST_POSITIONS, TRAILING_POSITIONS
from minasr.core.whisper_tokenizer import WhisperTokenizer
from minasr.data import audio
from minasr.data.checks import identity
from minasr.data.corpus import Corpus
from minasr.data.loader import Example, Loader, Random, check_duration
from minasr.data.sampler import EpochPlan
from minasr.models.checkpoint import Checkpoint, Meta
from minasr.models.family import UNKNOWN_LANGUAGE, Examples, Recipe, Seq2SeqFamily
from minasr.records import Clip
from minasr.text.labels import looks_english
from minasr.utils import log

DETECTION_CLIPS = 10  # so many vote on a corpus's language, with as many again whose spelling stands out
LANGUAGE_SWITCH_PROB = 0.9  # another language than the expected one must be this likely

# With --packing, the shares of the windows that:
SINGLE_SHARE = 0.1  # hold one clip, as a short recording does in use
SHORT_SHARE = 0.1  # end at a random length
TIMESTAMP_SHARE = 0.5  # have timestamps in their label
CONTEXT_SHARE = 0.25  # have earlier text as their prompt

MAX_CLIPS = 16  # in a window
OPEN_WINDOWS = 8  # a clip goes into the first of this many that has room
CONTROL_TOKENS = 4  # of the decoder's positions, for the prompt
TIMESTAMP_SECONDS = 0.02
LATEST_FIRST_TIMESTAMP = 50  # decoding allows no later one, so a label must not have it
SPEECH_LEVEL = 10 ** (-30 / 10)  # a frame within 30 dB of the clip's loudest counts as speech


class WhisperFamily(Seq2SeqFamily):
    name = "whisper"
    model_types = ("whisper",)
    default_init = "openai/whisper-tiny"
    options = (*Seq2SeqFamily.options, "task", "packing")
    space = {"augment": [False, True]}

    def load(self, files: ModelFiles, weights: Weights | None) -> tuple[Any, Any]:
        return load_whisper(files, weights)

    def build(self, files: ModelFiles, weights: Weights | None, language: str | None = None) -> Checkpoint:
        checkpoint = replace(super().build(files, weights), takes_language=True, has_own_style=True)
        checkpoint.meta = files.record(Meta, META, padding=True, timestamps=True)
        if language or not checkpoint.tokenizer.multilingual:
            checkpoint.meta.label_language = checkpoint.tokenizer.resolve_language(language or "en")
            set_prompt(checkpoint, checkpoint.meta.label_language, checkpoint.model.generation.task)
        return checkpoint

    def new_files(self, corpus: Corpus, config: TrainConfig) -> ModelFiles:
        raise UserError(
            "Whisper's vocabulary comes with its checkpoint, so it cannot start from scratch. "
            "To train an encoder-decoder with no download, use --model s2t."
        )

    def adapt(self, checkpoint: Checkpoint, corpus: Corpus, config: TrainConfig) -> None:
        super().adapt(checkpoint, corpus, config)
        choose_languages(checkpoint, corpus, config.language, config.task)

    def check(self, checkpoint: Checkpoint, train: Corpus, valid: Corpus, config: TrainConfig) -> None:
        super().check(checkpoint, train, valid, config)
        if config.dropout and not checkpoint.model.config.dropout and checkpoint.random_weights == "none":
            raise UserError("Whisper was pre-trained with no dropout, and even 0.05 ruins it. Leave --dropout out.")
        if checkpoint.tokenizer.multilingual and checkpoint.meta.label_language and not config.language:
            common_language(checkpoint, valid, checkpoint.meta.label_language)  # which validation decodes them in

    def recipe(
        self, checkpoint: Checkpoint, corpus: Corpus, config: TrainConfig, error_rate: Callable[[], float]
    ) -> Recipe:
        """The further the starting model is from the data, the higher the learning rate and the longer the run."""
        can_pack = bool(checkpoint.meta.padding) and not config.ctc_weight
        packing, hours = can_pack if config.packing is None else config.packing, corpus.seconds.sum() / 3600
        # Two windows a step up to two hours, and then more: many small steps suit a small corpus.
        batch_seconds = int(np.clip(2 * np.sqrt(hours / 2), 2, 16)) * checkpoint.model.window_seconds
        if checkpoint.random_weights == "all":
            chosen = Recipe(5e-4, batch_seconds, epochs=25, min_steps=1200)
        elif not packing:
            # A few hours cannot teach the encoder much, and freezing it more than halves the work. Doing without the
            # padding is the exception: that is the encoder's to learn.
            freeze = "encoder" if hours < 5 and checkpoint.meta.padding and not config.train_layers else "none"
            batch_seconds = round((8 if hours < 20 else 16) * float(Windows(checkpoint).cost(corpus.seconds).mean()))
            chosen = Recipe(2e-5, batch_seconds, epochs=2 if hours < 1 else 3, min_steps=40, freeze=freeze)
        # The token embeddings are also the output layer, where each step pushes down every word that the corpus lacks.
        elif error_rate() < 0.15:  # there is little to gain, and much to lose
            chosen = Recipe(5e-6, batch_seconds, epochs=1, min_steps=40, freeze="embeddings")
        elif error_rate() < UNKNOWN_LANGUAGE or checkpoint.meta.label_language == "en":  # an accent, or a domain
            chosen = Recipe(2e-5, batch_seconds, epochs=2, min_steps=40, freeze="embeddings", start_share=0.25)
        else:  # a language that it barely knows
            chosen = Recipe(9e-5, batch_seconds, epochs=4, min_steps=40, start_share=0.1)
        chosen.lr *= 384 / checkpoint.model.config.d_model  # the rates above are whisper-tiny's
        return replace(chosen, packing=packing)

    def targets(self, checkpoint: Checkpoint, clip: Clip) -> list[int]:
        tokenizer = checkpoint.tokenizer
        check_duration(clip, checkpoint.model.window_seconds)
        prompt = tokenizer.prompt(Windows(checkpoint).language(clip), checkpoint.model.generation.task)
        return checkpoint.model.check_length([*prompt, *tokenizer.encode(clip.text), tokenizer.end])

    def examples(self, checkpoint: Checkpoint) -> Examples:
        return Windows(checkpoint)

    def record_training(self, checkpoint: Checkpoint, config: TrainConfig, seconds: np.ndarray) -> None:
        super().record_training(checkpoint, config, seconds)
        meta = checkpoint.meta
        if meta.step:
            meta.timestamps = bool(meta.timestamps and config.packing)


# The language and the task in the prompt


def set_prompt(checkpoint: Checkpoint, language: str | None, task: str) -> None:
    """Record the language and the task, so that decoding gives the prompt that training gave."""
    checkpoint.tokenizer.prompt(language or "en", task)  # refuses a task that this model cannot do
    checkpoint.model.generation.language, checkpoint.model.generation.task = language, task
    if checkpoint.tokenizer.multilingual:
        checkpoint.files.update(GENERATION, ("forced_decoder_ids",), language=language, task=task)
        checkpoint.files.update("config.json", ("forced_decoder_ids",))


def choose_languages(checkpoint: Checkpoint, corpus: Corpus, asked: str | None, task: str | None) -> None:
    """Before training: settle the language of rows that name none, and the prompt that the model will remember."""
    tokenizer, generation = checkpoint.tokenizer, checkpoint.model.generation
    languages = set()  # of the rows; None for those that name none
    for language, clip in {clip.language: clip for clip in corpus}.items():
        if tokenizer.lacks(language) and asked:
            code = tokenizer.resolve_language(asked)
            log.warning("Whisper has no language %r, so those rows take the token of --language, %r.", language, code)
            language = None
        try:
            languages.add(language and tokenizer.resolve_language(language))
        except UserError as error:
            raise UserError(f"{clip.where}: {error}") from None

    default = asked or generation.language
    if None in languages and not asked and tokenizer.multilingual:
        default = common_language(checkpoint, corpus, default and tokenizer.resolve_language(default), task)
        log.info("The rows that name no language are taken to be in %r. --language chooses.", default)
    default = default and tokenizer.resolve_language(default)
    if asked and (others := languages - {None, default}):
        log.warning("Rows with a language of their own (%s) keep it, whatever --language says.", min(map(str, others)))
    trained = {language or default for language in languages}
    only_language = trained.pop() if len(trained) == 1 else None
    set_prompt(checkpoint, only_language, task or generation.task)
    checkpoint.meta.label_language = only_language or default


@torch.no_grad()
def common_language(checkpoint: Checkpoint, corpus: Corpus, expected: str | None, task: str | None = None) -> str:
    """The one language of the rows that name none. If they seem to have several, the user is asked.

    A row with the wrong language token teaches the model to translate.
    """
    unnamed = corpus.select(np.array([not clip.language for clip in corpus], bool))
    is_transcript = (task or checkpoint.model.generation.task) == "transcribe"
    texts = [clip.text for clip in unnamed.sample(2000) if clip.text]
    if is_transcript and texts and looks_english(texts):
        expected = expected or "en"
    if is_transcript and expected == "en":  # Whisper often takes an accent for another language, so the text decides
        unnamed = unnamed.select(np.array([not _may_be_english(clip.text) for clip in unnamed], bool))

    clips, encoded = dict[tuple, Clip](), []
    for clip in (*unnamed.sample(DETECTION_CLIPS), *_oddly_spelt(unnamed.sample(5000))):
        if identity(clip) not in clips:
            with suppress(audio.AudioError):  # training names the clip when it meets it
                wave = audio.read(clip)[: int(checkpoint.model.window_seconds * SAMPLE_RATE)]
                encoded.append(encode(checkpoint.model, [wave]))
                clips[identity(clip)] = clip
    if not expected:
        votes = Counter(detect_language(checkpoint, *each)[0][0] for each in encoded)
        expected = max(votes, key=votes.__getitem__, default="en")
    for clip, each in zip(clips.values(), encoded, strict=True):
        (language,), _ = detect_language(checkpoint, *each, expected=[expected])
        if language != expected:
            raise UserError(
                f"{clip.where} seems to be in the language {language!r}, and the run in {expected!r}. Give each row "
                "its `language` in a column; or if all are in one language, name that with --language."
            )
    return expected


def _may_be_english(text: str) -> bool:
    """A word or two say too little, and so does their audio."""
    return looks_english([text]) or (text.isascii() and len(text.split()) <= 2)


def _oddly_spelt(clips: Corpus) -> list[Clip]:
    """The sentences whose letter trigrams are rarest in the corpus, as those of a second language are."""
    texts = {at: clip.text.lower() for at, clip in enumerate(clips) if len(clip.text) >= 20}
    trigrams = {at: [text[start : start + 3] for start in range(len(text) - 2)] for at, text in texts.items()}
    counts = Counter(chain.from_iterable(trigrams.values()))
    rarest_first = sorted(trigrams, key=lambda at: np.log([counts[each] for each in trigrams[at]]).mean())
    return [clips[at] for at in rarest_first[:DETECTION_CLIPS]]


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
            sure_of_another = language_probs[row].max() > LANGUAGE_SWITCH_PROB * language_probs[row].sum()
            language_probs[row, list(languages).index(language)] += 0 if sure_of_another else 1
    best = language_probs.argmax(dim=-1).tolist()
    return [list(languages)[index] for index in best], probs[:, tokenizer.no_speech].tolist()


# Training examples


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
        group_ids = np.array([numbers.setdefault((self.language(clip), clip.corpus), len(numbers)) for clip in clips])
        tokens = np.array([len(self.checkpoint.tokenizer.encode(clip.text)) for clip in clips])
        # A little is held back, since a length from a header or a manifest can be slightly short.
        max_seconds = model.window_seconds * room - 0.2

        def windows(indices: np.ndarray, random: Random | None) -> EpochPlan:
            rows = indices % len(clips)
            sizes = clips.seconds[rows], tokens[rows], group_ids[rows]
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
        language = common_language(self.checkpoint, clips, None)
        return Corpus(clip._replace(language=clip.language or language) for clip in clips)


@dataclass
class _OpenWindow:
    """A window that is being filled."""

    seconds: float  # the room that is left
    tokens: int  # the same, in the decoder
    max_clips: int
    clips: list[int] = field(default_factory=list)


def pack(
    indices: np.ndarray,
    seconds: np.ndarray,
    tokens: np.ndarray,
    group_ids: np.ndarray,
    max_seconds: float,
    max_tokens: int,
    random: Random | None,
) -> Groups:
    """First-fit packing of the clips at `indices`, whose lengths and groups are in the next three arrays.

    A window holds clips of one group, such as one language. With no `random`, clips keep their order.
    """

    def new_window() -> _OpenWindow:
        draw = random.random() if random else 1.0
        short = SINGLE_SHARE <= draw < SINGLE_SHARE + SHORT_SHARE
        limit = max_seconds * (random.random() if random and short else 1.0)
        return _OpenWindow(limit, max_tokens - CONTROL_TOKENS, 1 if draw < SINGLE_SHARE else MAX_CLIPS)

    windows: list[_OpenWindow] = []
    recent: dict[int, list[_OpenWindow]] = {}  # for each group, the windows that are still open
    for row in (random.permutation(len(indices)) if random else np.arange(len(indices))).tolist():
        length, size = seconds[row], tokens[row] + 2  # with its two timestamps
        candidates = recent.setdefault(group_ids[row], [])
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
    loud = np.flatnonzero(power >= power.max() * SPEECH_LEVEL)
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
        """The text of the two rows above the first clip. In a recording cut into rows, it is what was said before."""
        first = self.clips[indices[0]]
        above = (self.clips[index] for index in range(max(indices[0] - 2, 0), indices[0]) if index not in indices)
        return " ".join(clip.text for clip in above if (clip.language, clip.corpus) == (first.language, first.corpus))
