"""`--model ctc`: the folders, alphabets and recipe of wav2vec2 and its variants with a CTC head."""

from collections import Counter
from collections.abc import Callable

import torch

from minasr.config import TrainConfig
from minasr.data.corpus import Corpus
from minasr.families import mms
from minasr.families.checkpoint import Checkpoint, Family, Meta, Recipe, scaled_batch_seconds
from minasr.families.files import META, ModelFiles
from minasr.families.wav2vec2 import FREEZABLE, load_model, new_files, with_prefix
from minasr.families.weights import Weights
from minasr.models.mms import MMSConfig, MMSEncoder
from minasr.models.wav2vec2 import Encoder, Wav2Vec2Config, Wav2Vec2ForCTC
from minasr.models.wavlm import WavLMConfig, WavLMEncoder
from minasr.text.characters import SPECIAL_TOKENS, CharacterTokenizer, frames_needed
from minasr.text.label_survey import survey_labels
from minasr.types import Clip, UserError
from minasr.utils import log, plural

# config.json's model_type -> Transformers' class for it, and minasr's config and encoder
ARCHITECTURES: dict[str, tuple[str, type[Wav2Vec2Config], type[Encoder]]] = {
    "wav2vec2": ("Wav2Vec2ForCTC", Wav2Vec2Config, Encoder),
    "hubert": ("HubertForCTC", Wav2Vec2Config, Encoder),
    "wavlm": ("WavLMForCTC", WavLMConfig, WavLMEncoder),
}
PRETRAINING_HEADS = ("quantizer.*", "project_q.*", "project_hid.*")


def build(files: ModelFiles, weights: Weights | None, language: str | None = None) -> Checkpoint:
    if weights is not None and "lm_head.weight" not in weights:
        raise UserError(
            f"{files.source} has no CTC head (lm_head.weight), so it cannot write text yet. "
            "Give it one by fine-tuning: train --model ctc --init ..."
        )
    architecture, config_type, encoder = ARCHITECTURES[files.json("config.json")["model_type"]]
    if weights is not None and mms.has_adapters(files):
        config_type, encoder = MMSConfig, MMSEncoder
        mms.load_adapter(files, weights, language)
    files.update("config.json", architectures=[architecture])
    config = files.config(config_type)
    tokenizer = _read_tokenizer(files)
    config.pad_token_id = tokenizer.blank
    model = load_model(lambda: Wav2Vec2ForCTC(config, encoder), config, files, weights, ignore=PRETRAINING_HEADS)
    random_weights = "all" if weights is None else "none"
    return Checkpoint(model, tokenizer, files, files.record(Meta, META), FAMILY, random_weights=random_weights)


def _read_tokenizer(files: ModelFiles) -> CharacterTokenizer:
    vocabulary = files.added_tokens() | mms.own_vocabulary(files)
    files.require("tokenizer_config.json", tokenizer_class="Wav2Vec2CTCTokenizer")
    settings = files.json("special_tokens_map.json") | files.json("tokenizer_config.json")

    def token(key: str, default: str) -> str:
        value = settings.get(key) or default
        return value["content"] if isinstance(value, dict) else value

    # Transformers decodes with the tokenizer's pad token as the blank, even where the config disagrees.
    blank = vocabulary.get(token("pad_token", "<pad>"), files.config(Wav2Vec2Config).pad_token_id)
    delimiter = token("word_delimiter_token", "|")
    with files.reading("vocab.json"):
        files.check_vocabulary("vocab.json", vocabulary.values(), files.config(Wav2Vec2Config).vocab_size)
        return CharacterTokenizer(vocabulary, blank, delimiter, lower=bool(settings.get("do_lower_case")))


def start(stored: tuple[ModelFiles, Weights] | None, corpus: Corpus, config: TrainConfig) -> Checkpoint:
    """Keep the head if it can spell the labels, extend it if it nearly can, and otherwise replace it."""
    if stored is None:
        files = new_files(corpus, config)
        _write_new_alphabet(files, corpus)
        return build(files, None)

    files, model_config = stored[0], stored[0].config(Wav2Vec2Config)
    weights = with_prefix(stored[1], model_config.model_type)
    keep_head = had_head = "lm_head.weight" in weights
    if mms.has_adapters(files):
        keep_head = mms.start_adapter(files, weights, config.language) and had_head
    if keep_head:
        tokenizer = _read_tokenizer(files)
        counts = survey_labels((clip.text for clip in corpus), tokenizer)
        missing = Counter({letter: count for letter, count in counts.items() if letter not in tokenizer.vocabulary})
        if 2 * missing.total() <= counts.total():
            if missing:
                _extend_head(files, weights, tokenizer, sorted(missing))
            return build(files, weights)
        log.info("Most letters of the labels are outside the model's alphabet, so its head is replaced.")

    size = _write_new_alphabet(files, corpus, surveyed=keep_head)
    files.contents.pop(META, None)
    weights["lm_head.weight"] = torch.randn(size, model_config.hidden_size) * 0.02
    weights["lm_head.bias"] = torch.zeros(size)
    checkpoint = build(files, weights)
    checkpoint.random_weights = "head"
    return checkpoint


def _write_new_alphabet(files: ModelFiles, corpus: Corpus, surveyed: bool = False) -> int:
    """The labels' characters become the model's alphabet. Returns its size."""
    empty_alphabet = CharacterTokenizer({"|": 0, "'": 1}, blank=0)
    letters = sorted(survey_labels((clip.text for clip in corpus), empty_alphabet, quietly=surveyed))
    log.info("A new alphabet of %s, from the labels: %s", plural(len(letters), "character"), "".join(letters)[:200])
    vocabulary = {token: index for index, token in enumerate([*SPECIAL_TOKENS, *letters])}

    for stale in ("added_tokens.json", "special_tokens_map.json", "tokenizer.json"):
        files.contents.pop(stale, None)
    roles = ("pad_token", "bos_token", "eos_token", "unk_token", "word_delimiter_token")
    settings = {"tokenizer_class": "Wav2Vec2CTCTokenizer", "clean_up_tokenization_spaces": False}
    settings |= {"target_lang": mms.adapter_language(files), **dict(zip(roles, SPECIAL_TOKENS, strict=True))}
    files.set("tokenizer_config.json", settings)
    mms.set_vocabulary(files, vocabulary)
    files.update("config.json", vocab_size=len(vocabulary), pad_token_id=0, bos_token_id=1, eos_token_id=2)
    return len(vocabulary)


def _extend_head(files: ModelFiles, weights: Weights, tokenizer: CharacterTokenizer, letters: list[str]) -> None:
    log.info("Adding %s to the model's alphabet: %s", plural(len(letters), "character"), " ".join(letters)[:400])
    old_size = len(weights["lm_head.weight"])
    first_id = max(old_size, max(tokenizer.vocabulary.values()) + 1)
    new_size = first_id + len(letters)
    mms.set_vocabulary(files, tokenizer.vocabulary | {letter: at for at, letter in enumerate(letters, first_id)})
    files.update("config.json", vocab_size=new_size)
    for name in ("lm_head.weight", "lm_head.bias"):
        # The mean row's score is never the highest, so the model's transcripts stay the same until it learns.
        new_rows = weights[name].mean(dim=0, keepdim=True).repeat_interleave(new_size - old_size, dim=0)
        weights[name] = torch.cat([weights[name], new_rows])


def targets(checkpoint: Checkpoint, clip: Clip) -> list[int]:
    label = checkpoint.tokenizer.encode(clip.text)
    if clip.text and not label:
        raise UserError("the transcript has no letters; write one")
    frames = checkpoint.model.config.frame_count(clip.seconds or 0)
    if 2 * len(label) > frames and frames_needed(label) > frames:  # the first test is the quick one
        raise UserError(
            f"the label needs {frames_needed(label)} frames (repeats need a blank between them) and the "
            f"audio has {frames}; check that they belong together"
        )
    return label


def recipe(checkpoint: Checkpoint, corpus: Corpus, config: TrainConfig, error_rate: Callable[[], float]) -> Recipe:
    width, long_run = checkpoint.model.config.hidden_size, corpus.seconds.sum() >= 3600
    batch_seconds = scaled_batch_seconds(corpus.seconds, 8, min_clips=2)
    if checkpoint.random_weights == "all":
        return Recipe(2e-3 * 128 / width, batch_seconds, epochs=25, min_steps=1500, augment=bool(long_run))
    # SpecAugment and LayerDrop pay off over many steps. In a short run they only slow learning down.
    if long_run:
        chosen = Recipe(1e-4, batch_seconds, epochs=10, min_steps=60, freeze="front-end", augment=True)
    else:
        chosen = Recipe(1e-4, batch_seconds, epochs=2, min_steps=60, freeze="front-end", layerdrop=0.0)
    if checkpoint.random_weights == "head":  # which writes only blanks for its first few hundred steps
        chosen.epochs, chosen.min_steps = 15, 1500
        chosen.lr = 1e-3 if width <= 256 else 1e-4
    if mms.has_adapters(checkpoint.files) and config.freeze in (None, "all-but-adapter") and not config.lora:
        chosen.freeze, chosen.lr = "all-but-adapter", 1e-3
    return chosen


FAMILY = Family(
    model_types=tuple(ARCHITECTURES),
    default_init="facebook/wav2vec2-base-960h",
    build=build,
    start=start,
    targets=targets,
    recipe=recipe,
    export=mms.export,
    freezable=FREEZABLE | {"all-but-adapter": r"(?!lm_head|.*\.adapter_layer\.)"},
    max_seconds=60.0,
    space={"dropout": {"low": 0.0, "high": 0.2}, "augment": [False, True]},
)
