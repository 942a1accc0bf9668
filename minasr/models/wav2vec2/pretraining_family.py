"""`--model pretrain`: wav2vec2 learns from audio alone. pretraining.py has the objective."""

import math
from collections.abc import Callable
from typing import Any

from minasr.config import TrainConfig
from minasr.core.hf import build_wav2vec2
from minasr.core.hf_files import ModelFiles
from minasr.core.hf_weights import Weights
from minasr.core.types import SAMPLE_RATE, UserError
from minasr.data.corpus import Corpus
from minasr.models.checkpoint import Checkpoint
from minasr.models.family import Family, Recipe, scaled_batch_seconds
from minasr.models.wav2vec2.folders import FREEZABLE, preset_files, with_prefix
from minasr.models.wav2vec2.pretraining import PretrainConfig, Wav2Vec2ForPreTraining
from minasr.records import Clip
from minasr.utils import log


class PretrainingFamily(Family):
    name = "pretrain"
    model_types = ("wav2vec2",)
    max_seconds = 10.0
    needs_text = False
    freezable = FREEZABLE
    heads = ("quantizer", "project_hid", "project_q")
    space = {"dropout": {"low": 0.0, "high": 0.2}}

    def load(self, files: ModelFiles, weights: Weights | None) -> tuple[Any, Any]:
        files.require("config.json", adapter_attn_dim=None)
        files.update("config.json", architectures=["Wav2Vec2ForPreTraining"])
        config = files.config(PretrainConfig)
        config.mask_time_prob = config.mask_time_prob or PretrainConfig.mask_time_prob  # or there is no mask embedding
        if weights is not None:
            weights = {name: tensor for name, tensor in weights.items() if not name.startswith("lm_head.")}
        return build_wav2vec2(lambda: Wav2Vec2ForPreTraining(config), config, files, weights), None

    def new_files(self, corpus: Corpus, config: TrainConfig) -> ModelFiles:
        return preset_files(corpus, config.size)

    def start(self, files: ModelFiles, weights: Weights | None, corpus: Corpus, config: TrainConfig) -> Checkpoint:
        files.update("config.json", apply_spec_augment=True)
        weights = weights and with_prefix(weights, "wav2vec2")
        if weights and "quantizer.codevectors" not in weights:
            log.warning("%s has no pre-training heads, so they start from random weights.", files.source)
            random = self.build(files, None).model.state_dict()
            weights = {name: tensor for name, tensor in random.items() if not name.startswith("wav2vec2.")} | weights
        return self.build(files, weights)

    def targets(self, checkpoint: Checkpoint, clip: Clip) -> list[int]:
        span = max(checkpoint.model.config.mask_time_length, 2)
        if checkpoint.model.config.frame_count(round((clip.seconds or 0) * SAMPLE_RATE)) < span:
            raise UserError(f"the audio is shorter than one mask of {span} frames; raise --min-seconds")
        return []

    def recipe(
        self, checkpoint: Checkpoint, corpus: Corpus, config: TrainConfig, error_rate: Callable[[], float]
    ) -> Recipe:
        from_scratch = checkpoint.random_weights == "all"
        lr = 1e-3 * math.sqrt(128 / checkpoint.model.config.hidden_size) if from_scratch else 5e-5
        return Recipe(lr, scaled_batch_seconds(corpus.seconds, 24, min_clips=3), epochs=15, min_steps=1000)

    def fault(self, checkpoint: Checkpoint, figures: dict[str, Any]) -> str | None:
        perplexity, groups = figures.get("perplexity"), checkpoint.model.config.num_codevector_groups
        if perplexity is None or perplexity > 1.5 * groups:
            return None
        return (
            f"The codebook has collapsed: its perplexity is {perplexity:.1f} over {groups} groups, so nearly "
            "every frame gets the same code and the loss means nothing. Start again with a lower --lr, a larger "
            "--batch-seconds, or more varied audio."
        )
