"""`--model transducer`, and `--model ctc` for Parakeet: its folders, labels and recipe."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch import Tensor

from minasr.config import TrainConfig
from minasr.core.features import HOP, WINDOW
from minasr.core.hf_files import ModelFiles
from minasr.core.hf_weights import Weights, build_model
from minasr.core.types import SAMPLE_RATE, Batch, UserError
from minasr.data.corpus import Corpus
from minasr.models.checkpoint import Checkpoint
from minasr.models.ctc import CTCFamily
from minasr.models.family import UNKNOWN_LANGUAGE, Recipe
from minasr.models.frozen import EncoderParts
from minasr.models.parakeet import vocabulary
from minasr.models.parakeet.encoder import (
    FFT_SIZE,
    PREEMPHASIS,
    EncoderConfig,
    ParakeetConfig,
    ParakeetForCTC,
    layer_inputs,
)
from minasr.models.parakeet.transducer import Transducer, TransducerConfig
from minasr.models.subwords import SubwordFamily, SubwordTokenizer, read_subwords
from minasr.records import Clip
from minasr.text.labels import survey_folding, survey_labels, survey_markup

# config.json's model_type -> Transformers' class for it, and what its processor calls that kind
ARCHITECTURES = {"parakeet_tdt": ("ParakeetForTDT", "tdt"), "parakeet_rnnt": ("ParakeetForRNNT", "rnnt")}


def load_parakeet(
    model_class: Callable[[Any], Any], config: ParakeetConfig, blank: int, files: ModelFiles, weights: Weights | None
) -> tuple[Any, SubwordTokenizer]:
    nested = ModelFiles(files.source, {})  # so that the encoder's settings are checked as any others are
    nested.set("config.json", config.encoder_config)
    nested.require(
        "config.json", subsampling_conv_kernel_size=3, subsampling_conv_stride=2, subsampler_hidden_act="relu"
    )
    bins = nested.config(EncoderConfig).num_mel_bins
    settings = {"feature_size": bins, "n_fft": FFT_SIZE, "win_length": WINDOW, "hop_length": HOP}
    files.require("preprocessor_config.json", **settings, preemphasis=PREEMPHASIS)
    files.update("preprocessor_config.json", (), **settings, feature_extractor_type="ParakeetFeatureExtractor")
    tokenizer = read_subwords(files, blank, config.vocab_size)
    return build_model(lambda: model_class(config), files, weights), tokenizer


class ParakeetFamily(SubwordFamily):
    """What the transducer and the CTC model share."""

    freezable = {"front-end": r"encoder\.subsampling\.", "encoder": r"encoder\."}
    space = {"dropout": {"low": 0.0, "high": 0.2}}
    token_weights: tuple[str, ...] = ()  # those with a row for each token

    def start(self, files: ModelFiles, weights: Weights | None, corpus: Corpus, config: TrainConfig) -> Checkpoint:
        checkpoint = self.build(files, weights)
        if not (missing := vocabulary.missing_characters((clip.text for clip in corpus), checkpoint.tokenizer)):
            return checkpoint
        if weights is not None:
            vocabulary.refuse_new_script((clip.text for clip in corpus), missing, files.source)
        first = vocabulary.add_tokens(files, missing)
        if weights is not None:
            vocabulary.add_rows(weights, self.token_weights, first, missing, checkpoint.tokenizer)
        return replace(self.build(files, weights), has_new_letters=True)

    def encoder_parts(self, model: Any) -> EncoderParts:
        return EncoderParts("encoder", layer_inputs)


class TransducerFamily(ParakeetFamily):
    name = "transducer"
    model_types = tuple(ARCHITECTURES)
    default_init = "nvidia/parakeet-tdt-0.6b-v3"
    freezable = ParakeetFamily.freezable | {"decoder": r"decoder\.|joint\."}
    heads = ("encoder_projector",)
    token_weights = ("joint.head.weight", "joint.head.bias", "decoder.embedding.weight")

    def load(self, files: ModelFiles, weights: Weights | None) -> tuple[Any, Any]:
        config = files.config(TransducerConfig)
        architecture, decoder_type = ARCHITECTURES[config.model_type]
        files.update("config.json", architectures=[architecture])
        files.update("processor_config.json", decoder_type=decoder_type, processor_class="ParakeetProcessor")
        return load_parakeet(Transducer, config, config.blank_token_id, files, weights)

    def adapt(self, checkpoint: Checkpoint, corpus: Corpus, config: TrainConfig) -> None:
        survey_markup(clip.text for clip in corpus)
        survey_folding((clip.text for clip in corpus), checkpoint.tokenizer.fold)

    def recipe(
        self, checkpoint: Checkpoint, corpus: Corpus, config: TrainConfig, error_rate: Callable[[], float]
    ) -> Recipe:
        chosen = super().recipe(checkpoint, corpus, config, error_rate)
        if checkpoint.has_new_letters:  # their rows are in the decoder
            return chosen
        if chosen.train_layers and config.train_layers != 0 and error_rate() < UNKNOWN_LANGUAGE:
            chosen.freeze = "decoder"  # the prediction network would memorise a small corpus's sentences
            if config.lora is None and config.freeze is None:
                # LoRA learns nearly as much, and leaves the large matrices frozen, so a CPU can use them in int8.
                chosen.lora, chosen.lr = 32, 5e-5
        return chosen

    def targets(self, checkpoint: Checkpoint, clip: Clip) -> list[int]:
        model, label = checkpoint.model, checkpoint.tokenizer.encode(clip.text)
        if clip.text and not label:
            raise UserError("the transcript has no letters; write one")
        frames = model.frame_count(round((clip.seconds or 0) * SAMPLE_RATE))
        max_tokens = frames * model.config.max_symbols_per_step if 0 in model.durations else frames - 1
        if not frames or len(label) > max_tokens:
            raise UserError(
                f"the label has {len(label)} tokens and the audio {frames} frames; check that they belong together"
            )
        return label

    def teacher_logits(self, teacher: Any, batch: Batch, output: Any) -> Tensor:
        encoded, _ = teacher.encode(batch.audio, batch.audio_lengths)
        return teacher.logits_at(encoded, teacher.predict(batch.targets), output.positions)  # of the student's cells


class ParakeetCTCFamily(ParakeetFamily, CTCFamily):
    """Unlike most CTC models, it writes subwords."""

    model_types = ("parakeet_ctc",)
    heads = ("ctc_head",)
    token_weights = ("ctc_head.weight", "ctc_head.bias")

    def load(self, files: ModelFiles, weights: Weights | None) -> tuple[Any, Any]:
        config = files.config(ParakeetConfig)
        files.update("config.json", architectures=["ParakeetForCTC"])
        return load_parakeet(ParakeetForCTC, config, config.pad_token_id, files, weights)

    def start(self, files: ModelFiles, weights: Weights | None, corpus: Corpus, config: TrainConfig) -> Checkpoint:
        checkpoint = super().start(files, weights, corpus, config)
        survey_labels((clip.text for clip in corpus), checkpoint.tokenizer)
        return checkpoint
