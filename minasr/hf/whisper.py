"""The bundle for Whisper."""

from collections import Counter
from typing import Any, Self

import numpy as np

from minasr.corpus import audio
from minasr.decoding.whisper import WhisperDecoder
from minasr.hf.bundle import Regularization, Start, TokenBundle
from minasr.hf.files import ModelFiles, Weights
from minasr.interfaces import SAMPLE_RATE, Clip, UserError
from minasr.models.features import HOP, WINDOW
from minasr.models.whisper import FEWEST_POSITIONS, TRAILING_POSITIONS, Whisper, WhisperConfig
from minasr.support import log
from minasr.text.languages import language_code
from minasr.text.whisper_bpe import WhisperTokenizer

GENERATION = "generation_config.json"
ENGLISH_ONLY_VOCABULARY = 51_864
DETECTION_CLIPS = 16


class WhisperBundle(TokenBundle):
    architecture = "WhisperForConditionalGeneration"
    parts = {"front-end": "model.encoder.conv", "encoder": "model.encoder."}
    has_own_style = True

    def __init__(self, files: ModelFiles, weights: Weights | None) -> None:
        super().__init__(files, weights)
        config = files.config(WhisperConfig)
        files.require("preprocessor_config.json", n_fft=WINDOW, hop_length=HOP, dither=0.0)
        self.load(Whisper, config, weights)
        self.max_train_seconds = 2 * config.max_source_positions * HOP / SAMPLE_RATE
        self.model.padded = self.notes.get("padding", True)

        stored = files.json("config.json")
        inherited: dict[str, Any] = {
            key: stored[key] for key in ("suppress_tokens", "begin_suppress_tokens") if key in stored
        }
        generation: dict[str, Any] = files.json(GENERATION) or inherited
        multilingual = generation.get("is_multilingual", config.vocab_size != ENGLISH_ONLY_VOCABULARY)
        self.tokenizer = tokenizer = _read_tokenizer(files, multilingual)
        # Transformers needs these to build the same prompt, and drops them if `_from_model_config` is set.
        needed = {"is_multilingual": multilingual, "no_timestamps_token_id": tokenizer.no_timestamps}
        needed |= {"decoder_start_token_id": tokenizer.start, "max_length": config.max_target_positions}
        needed |= {"eos_token_id": tokenizer.end, "pad_token_id": tokenizer.end}
        if multilingual:
            needed["lang_to_id"] = {f"<|{code}|>": index for code, index in tokenizer.languages.items()}
            needed["task_to_id"] = {task: tokenizer.control[task] for task in ("transcribe", "translate")}
        generation.pop("_from_model_config", None)
        files.set(GENERATION, needed | generation)
        self.task = generation.get("task") or "transcribe"

    @classmethod
    def from_scratch(cls, start: Start) -> Self:
        raise UserError(
            "Whisper's vocabulary comes with its checkpoint, so it cannot start from scratch. "
            "To train an encoder-decoder with no download, use --model s2t."
        )

    @classmethod
    def for_training(cls, files: ModelFiles, weights: Weights, start: Start) -> Self:
        """Settle the language and the task, and record them so that decoding gives the same prompt."""
        bundle = cls(files, weights)
        tokenizer, bundle.task = bundle.tokenizer, start.task or bundle.task
        first_rows = {clip.language: clip for clip in start.corpus}
        languages = set()
        for language, clip in first_rows.items():
            try:
                languages.add(language and tokenizer.resolve_language(language))
            except UserError as error:
                raise UserError(f"{clip.where}: {error}") from None
        fallback = start.language or files.json(GENERATION).get("language")
        if None in languages and not fallback:
            fallback = bundle.detect_language(start) if tokenizer.multilingual else "en"
        fallback = fallback and tokenizer.resolve_language(fallback)
        if start.language and (others := languages - {None, fallback}):
            log.warning(
                "Rows with a language of their own (%s) keep it, whatever --language says.", min(map(str, others))
            )
        languages = {language or fallback for language in languages}
        only = next(iter(languages)) if len(languages) == 1 else None
        tokenizer.prompt(only or "en", bundle.task)  # refuses a task that this model cannot do
        bundle.notes["label_language"] = fallback if None in first_rows else only
        bundle.notes["train_padding"] = bundle.model.padded if start.padding is None else start.padding
        if tokenizer.multilingual:
            files.update(GENERATION, ("forced_decoder_ids",), language=only, task=bundle.task)
            files.update("config.json", ("forced_decoder_ids",))
        return bundle

    def detect_language(self, start: Start) -> str:
        decoder = self.decoder(self.model.to(start.device))
        clips = start.corpus.select(start.corpus.seconds <= self.max_train_seconds).sample(DETECTION_CLIPS)
        waves = (audio.read(clip)[: int(self.max_train_seconds * SAMPLE_RATE)] for clip in clips)
        votes = Counter(map(decoder.detect_language, waves)) or Counter(["en"])
        ((language, count),) = votes.most_common(1)
        say = log.info if count > 0.7 * len(clips) else log.warning
        say(
            "Detected the language %r in %d of %d clips, and will use it for all. To choose, set --language, "
            "or give each row a language.",
            *(language, count, len(clips)),
        )
        return language

    def configure(self, settings: Regularization) -> None:
        super().configure(settings)
        self.model.padded = self.notes["train_padding"]

    def training_notes(self, seconds: np.ndarray) -> dict[str, Any]:
        return super().training_notes(seconds) | {"timestamps": False, "padding": self.notes["train_padding"]}

    def targets(self, clip: Clip) -> list[int]:
        prompt = self.tokenizer.prompt(clip.language or self.notes.get("label_language") or "en", self.task)
        return self.fit_decoder([*prompt, *self.tokenizer.encode(clip.text), self.tokenizer.end])

    def longest_clip(self, asked: float | None) -> float:
        return self.max_train_seconds  # the encoder has no positions beyond it

    def cost(self, seconds: Any) -> Any:
        silence = self.max_train_seconds if self.notes["train_padding"] else TRAILING_POSITIONS * 0.02
        return np.clip(seconds + silence, FEWEST_POSITIONS * 0.02, self.max_train_seconds)

    def decoder(self, model: Any) -> WhisperDecoder:
        model.padded = self.notes.get("padding", True)
        decoder = WhisperDecoder(model, self.tokenizer, self.files.json(GENERATION))
        decoder.knows_timestamps = self.notes.get("timestamps", True)
        decoder.trained_seconds = self.notes.get("trained_seconds")
        return decoder

    def default_normalizer(self, languages: list[str | None], task: str | None = None) -> str:
        """Whisper's own only for English text, since it deletes other scripts' marks."""
        known = [language for each in languages if (language := each or self.notes.get("label_language"))]
        english = sum(language_code(language) == "en" for language in known)
        return "whisper-english" if (task or self.task) == "translate" or english > 0.9 * len(known) else "basic"


def _read_tokenizer(files: ModelFiles, multilingual: bool) -> WhisperTokenizer:
    if whole := files.json("tokenizer.json"):
        vocabulary, merges = whole["model"]["vocab"], whole["model"]["merges"]
        vocabulary |= {entry["content"]: entry["id"] for entry in whole["added_tokens"]}
    else:
        files.bytes("vocab.json" if "merges.txt" in files.contents else "tokenizer.json")
        vocabulary = files.json("vocab.json") | files.added_tokens()
        merges = [line for line in files.bytes("merges.txt").decode().splitlines() if line[:8] not in ("", "#version")]
    pairs = [tuple(merge.split(" ") if isinstance(merge, str) else merge) for merge in merges]
    return WhisperTokenizer(vocabulary, pairs, multilingual)  # type: ignore[arg-type]
