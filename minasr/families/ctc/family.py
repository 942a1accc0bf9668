"""The base of every CTC family: characters as labels, a recipe, and decoding. A subclass adds the model."""

from collections.abc import Callable, Iterator
from dataclasses import asdict, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from minasr.config import TrainConfig
from minasr.core.ctc import CTCModel
from minasr.core.ctc_decoding import frame_log_probs, search
from minasr.core.ctc_tokenizer import frames_needed
from minasr.core.hf import read_ctc_tokenizer
from minasr.core.hf_files import META, ModelFiles
from minasr.core.hf_weights import Weights, build_model
from minasr.core.types import SAMPLE_RATE, UserError, import_torchaudio
from minasr.corpus.corpus import Corpus
from minasr.corpus.normalizers import join_texts
from minasr.families.base import Family, Recipe, scaled_batch_seconds
from minasr.families.checkpoint import Checkpoint
from minasr.families.ctc import long_form
from minasr.families.ctc.alphabets import fit_head, write_new_alphabet
from minasr.families.fusion.scorers import scorers_for
from minasr.families.words import shifted, token_texts, words_of
from minasr.records import Clip, Decoded, DecodeOptions, Progress, Recording, Word, refuse_flags
from minasr.utils import warn_no_effect


class CTCFamily(Family):
    """A new encoder needs only `name`, `model_types`, `config_type` and `model_class`: see examples/own_encoder.py."""

    config_type: type  # a dataclass based on CTCConfig, whose fields are the keys of config.json
    model_class: Callable[[Any], CTCModel]

    name = "ctc"
    max_seconds = 60.0
    fusion_beam = 16
    freezable = {"encoder": r"(?!lm_head\.)"}
    heads: tuple[str, ...] = ("lm_head",)

    def load(self, files: ModelFiles, weights: Weights | None) -> tuple[Any, Any]:
        tokenizer = read_ctc_tokenizer(files)
        config: Any = files.config(self.config_type)
        return build_model(lambda: self.model_class(config), files, weights), tokenizer

    def new_files(self, corpus: Corpus, config: TrainConfig) -> ModelFiles:
        files = ModelFiles(f"a new {self.name} model", {})
        files.set("config.json", asdict(self.config_type()) | {"model_type": self.model_types[0]})
        return files

    def start(
        self, files: ModelFiles, weights: Weights | None, corpus: Corpus, config: TrainConfig, keep_head: bool = True
    ) -> Checkpoint:
        if weights is None:
            write_new_alphabet(files, corpus, config.orthography)
            return self.build(files, None)
        keep_head = keep_head and "lm_head.weight" in weights
        if keep_head and fit_head(files, weights, corpus, config.orthography):
            return self.build(files, weights)

        size = write_new_alphabet(files, corpus, config.orthography, surveyed=keep_head)
        files.contents.pop(META, None)
        with torch.device("meta"):  # a model that takes no memory, only to see how wide its head is
            width = self.load(files, None)[0].lm_head.in_features
        weights |= {"lm_head.weight": torch.randn(size, width) * 0.02, "lm_head.bias": torch.zeros(size)}
        return replace(self.build(files, weights), random_weights="head")

    def targets(self, checkpoint: Checkpoint, clip: Clip) -> list[int]:
        label = checkpoint.tokenizer.encode(clip.text)
        if clip.text and not label:
            raise UserError("the transcript has no letters; write one")
        frames = checkpoint.model.frame_count(round((clip.seconds or 0) * SAMPLE_RATE))
        if 2 * len(label) > frames and frames_needed(label) > frames:  # the first test is the quick one
            raise UserError(
                f"the label needs {frames_needed(label)} frames (repeats need a blank between them) and the "
                f"audio has {frames}; check that they belong together"
            )
        return label

    def recipe(
        self, checkpoint: Checkpoint, corpus: Corpus, config: TrainConfig, error_rate: Callable[[], float]
    ) -> Recipe:
        width = next(checkpoint.model.lm_head.parameters()).shape[1]
        long_run = bool(corpus.seconds.sum() >= 3600)
        batch_seconds = scaled_batch_seconds(corpus.seconds, 8, min_clips=2)
        if checkpoint.random_weights == "all":
            return Recipe(2e-3 * 128 / width, batch_seconds, epochs=25, min_steps=1500, augment=long_run)
        # SpecAugment and LayerDrop pay off over many steps. In a short run they only slow learning down.
        if long_run:
            chosen = Recipe(1e-4, batch_seconds, epochs=10, min_steps=60, augment=True)
        else:
            chosen = Recipe(1e-4, batch_seconds, epochs=2, min_steps=60, layerdrop=0.0)
        if "front-end" in self.freezable:
            chosen.freeze = "front-end"
        if checkpoint.random_weights == "head":  # which writes only blanks for its first few hundred steps
            chosen.epochs, chosen.min_steps = 15, 1500
            chosen.lr = 1e-3 if width <= 256 else 1e-4
        return chosen

    def check_options(self, checkpoint: Checkpoint, options: DecodeOptions) -> None:
        options.refuse("CTC", "prompt", "task")
        refuse_flags(options.given("long_form"), "a CTC model, which joins windows by frame")
        warn_no_effect(options.given("length_penalty"), "on a CTC model")
        super().check_options(checkpoint, options)

    def decode_batch(
        self, checkpoint: Checkpoint, waves: list[np.ndarray], languages: list[str | None], options: DecodeOptions
    ) -> list[Decoded]:
        tokenizer, scorers, results = checkpoint.tokenizer, scorers_for(checkpoint, options), []
        for log_probs in frame_log_probs(checkpoint.model, waves):
            labels = search(log_probs, tokenizer.blank, options.beam, scorers)[: options.nbest]
            results.append(Decoded.best_of([(tokenizer.decode(tokens), score) for tokens, score in labels]))
            if options.words:
                results[-1].words = timed_words(checkpoint, log_probs, labels[0][0])
        return results

    def decode_long(
        self, checkpoint: Checkpoint, recordings: dict[int, Recording], options: DecodeOptions, progress: Progress
    ) -> Iterator[tuple[int, Decoded]]:
        tokenizer, frame_seconds = checkpoint.tokenizer, self.frame_seconds(checkpoint)
        scorers = scorers_for(checkpoint, options)
        for index, recording in recordings.items():
            texts, words, first_frame = [], [], 0
            try:
                for log_probs in long_form.parts(checkpoint, recording, options):
                    best, _ = search(log_probs, tokenizer.blank, options.beam, scorers)[0]
                    texts.append(tokenizer.decode(best))
                    if options.words:
                        words += shifted(timed_words(checkpoint, log_probs, best), first_frame * frame_seconds)
                    first_frame += len(log_probs)
                    progress(len(log_probs) * frame_seconds)
            except UserError as error:
                yield index, Decoded("", error=str(error))
            else:
                yield index, Decoded(" ".join(join_texts(texts).split()), words)


def timed_words(checkpoint: Checkpoint, log_probs: Tensor, tokens: list[int]) -> list[Word]:
    """From each token's frames on the likeliest path that spells `tokens`: a forced alignment."""
    if not tokens:
        return []
    functional, blank = import_torchaudio().functional, checkpoint.tokenizer.blank
    path, scores = functional.forced_align(log_probs[None].contiguous(), torch.tensor([tokens]), blank=blank)
    spans = functional.merge_tokens(path[0], scores[0].exp(), blank=blank)
    texts, step = token_texts(checkpoint.tokenizer, log_probs.shape[1]), checkpoint.family.frame_seconds(checkpoint)
    return words_of([Word(texts[span.token], span.start * step, span.end * step, span.score) for span in spans])
