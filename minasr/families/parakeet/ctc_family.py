"""`--model ctc` for Parakeet, whose tokens are pieces of words. Its vocabulary comes with it, and stays as it is."""

from collections.abc import Callable
from typing import Any

from minasr.config import TrainConfig
from minasr.core.hf_files import ModelFiles
from minasr.core.hf_weights import Weights
from minasr.corpus.corpus import Corpus
from minasr.corpus.label_survey import survey_labels
from minasr.families.base import Recipe
from minasr.families.checkpoint import Checkpoint
from minasr.families.ctc.family import CTCFamily
from minasr.families.frozen import Anatomy
from minasr.families.parakeet.encoder import ParakeetConfig, ParakeetForCTC
from minasr.families.parakeet.folders import ANATOMY, FREEZABLE, load_parakeet, parakeet_recipe


class ParakeetCTCFamily(CTCFamily):
    model_types = ("parakeet_ctc",)
    freezable = FREEZABLE
    heads = ("ctc_head",)
    space = {"dropout": {"low": 0.0, "high": 0.2}}

    def load(self, files: ModelFiles, weights: Weights | None) -> tuple[Any, Any]:
        config = files.config(ParakeetConfig)
        files.update("config.json", architectures=["ParakeetForCTC"])
        return load_parakeet(ParakeetForCTC, config, config.pad_token_id, files, weights)

    def anatomy(self, model: Any) -> Anatomy:
        return ANATOMY

    def start(
        self, files: ModelFiles, weights: Weights | None, corpus: Corpus, config: TrainConfig, keep_head: bool = True
    ) -> Checkpoint:
        checkpoint = self.build(files, weights)
        survey_labels((clip.text for clip in corpus), checkpoint.tokenizer)
        return checkpoint

    def has_own_style(self, checkpoint: Checkpoint) -> bool:
        return checkpoint.tokenizer.has_capitals

    def recipe(
        self, checkpoint: Checkpoint, corpus: Corpus, config: TrainConfig, error_rate: Callable[[], float]
    ) -> Recipe:
        return parakeet_recipe(checkpoint, corpus, config)

    def default_batch_seconds(self, checkpoint: Checkpoint) -> float:
        return 2 * super().default_batch_seconds(checkpoint)  # it has so few frames
