"""`--model ctc` for wav2vec2 and its variants: HuBERT, WavLM and MMS."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from minasr.config import TrainConfig
from minasr.core.hf import build_wav2vec2, read_ctc_tokenizer
from minasr.core.hf_files import ModelFiles
from minasr.core.hf_weights import Weights
from minasr.core.types import UserError
from minasr.core.wav2vec2 import Encoder, Wav2Vec2Config, Wav2Vec2ForCTC
from minasr.data.corpus import Corpus
from minasr.models.checkpoint import Checkpoint
from minasr.models.ctc import CTCFamily, alphabet_language
from minasr.models.family import Recipe
from minasr.models.frozen import EncoderParts
from minasr.models.wav2vec2.folders import FREEZABLE, preset_files, with_prefix
from minasr.models.wav2vec2.mms import MMSConfig, MMSEncoder, adapter_files, has_adapters, load_adapter, start_adapter
from minasr.models.wav2vec2.wavlm import WavLMConfig, WavLMEncoder
from minasr.text.labels import looks_english
from minasr.utils import log

# config.json's model_type -> Transformers' class for it, and minasr's config and encoder
ARCHITECTURES: dict[str, tuple[str, type[Wav2Vec2Config], type[Encoder]]] = {
    "wav2vec2": ("Wav2Vec2ForCTC", Wav2Vec2Config, Encoder),
    "hubert": ("HubertForCTC", Wav2Vec2Config, Encoder),
    "wavlm": ("WavLMForCTC", WavLMConfig, WavLMEncoder),
}


class Wav2Vec2Family(CTCFamily):
    model_types = tuple(ARCHITECTURES)
    default_init = "facebook/wav2vec2-base-960h"
    freezable = FREEZABLE | {"all-but-adapter": r"(?!lm_head|.*\.adapter_layer\.)"}
    outside_layers = ("rel_attn_embed",)
    space = {"dropout": {"low": 0.0, "high": 0.2}, "augment": [False, True]}

    def takes(self, weights: Weights) -> bool:
        return "lm_head.weight" in weights or "quantizer.codevectors" not in weights

    def build(self, files: ModelFiles, weights: Weights | None, language: str | None = None) -> Checkpoint:
        if weights is not None and "lm_head.weight" not in weights:
            raise UserError(
                f"{files.source} has no CTC head (lm_head.weight), so it cannot write text yet. "
                "Give it one by fine-tuning: train --model ctc --init ..."
            )
        if weights is not None and has_adapters(files):
            load_adapter(files, weights, language)
        checkpoint = super().build(files, weights)
        return replace(checkpoint, takes_language=has_adapters(files), adapter_language=alphabet_language(files))

    def load(self, files: ModelFiles, weights: Weights | None) -> tuple[Any, Any]:
        architecture, config_type, encoder = ARCHITECTURES[files.json("config.json")["model_type"]]
        if has_adapters(files):
            config_type, encoder = MMSConfig, MMSEncoder
        files.update("config.json", architectures=[architecture])
        tokenizer = read_ctc_tokenizer(files)
        config = files.config(config_type)
        return build_wav2vec2(lambda: Wav2Vec2ForCTC(config, encoder), config, files, weights), tokenizer

    def encoder_parts(self, model: Any) -> EncoderParts:
        name = model.config.model_type
        encoder = model.get_submodule(name).encoder
        return EncoderParts(
            name, encoder.attention_inputs, final_norm="encoder.layer_norm" if encoder.pre_norm else None
        )

    def other_weight_files(self, checkpoint: Checkpoint) -> dict[str, Weights]:
        return adapter_files(checkpoint)

    def new_files(self, corpus: Corpus, config: TrainConfig) -> ModelFiles:
        return preset_files(corpus, config.size)

    def start(
        self, files: ModelFiles, weights: Weights | None, corpus: Corpus, config: TrainConfig, keep_head: bool = True
    ) -> Checkpoint:
        if config.init in (None, self.default_init) and not looks_english(clip.text for clip in corpus.sample(2000)):
            log.warning(
                "The labels do not look like English, and %s knows no other language. "
                "Start from --init facebook/w2v-bert-2.0 instead.",
                self.default_init,
            )
        if weights is not None:
            weights = with_prefix(weights, files.json("config.json")["model_type"])
            keep_head = not has_adapters(files) or start_adapter(files, weights, config.language)
        return super().start(files, weights, corpus, config, keep_head)

    def recipe(
        self, checkpoint: Checkpoint, corpus: Corpus, config: TrainConfig, error_rate: Callable[[], float]
    ) -> Recipe:
        chosen = super().recipe(checkpoint, corpus, config, error_rate)
        is_trained_mms = has_adapters(checkpoint.files) and checkpoint.random_weights != "all"
        if is_trained_mms and config.freeze in (None, "all-but-adapter") and not config.lora:
            chosen.freeze, chosen.lr = "all-but-adapter", 1e-3
        return chosen

    def configure(self, checkpoint: Checkpoint, config: TrainConfig) -> None:
        if config.freeze == "all-but-adapter" and not has_adapters(checkpoint.files):
            raise UserError(f"{config.init} has no adapters. To train only its head, use --freeze encoder.")
