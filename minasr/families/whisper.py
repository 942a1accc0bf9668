"""`--model whisper`: Whisper's folders, labels and recipe."""

import warnings
from collections import Counter
from collections.abc import Callable

import numpy as np
import torch

from minasr.config import TrainConfig
from minasr.data import audio
from minasr.data.batching import check_duration
from minasr.data.corpus import Corpus
from minasr.decoding.prompts import detect_language
from minasr.decoding.seq2seq import encode
from minasr.families import seq2seq
from minasr.families.checkpoint import Checkpoint, Family, Generation, Meta, Recipe
from minasr.families.files import META, ModelFiles
from minasr.families.weights import Weights
from minasr.models.features import HOP, WINDOW
from minasr.models.whisper import FEWEST_POSITIONS, TRAILING_POSITIONS, Whisper, WhisperConfig
from minasr.text.label_survey import survey_markup
from minasr.text.whisper_bpe import TASKS, WhisperTokenizer
from minasr.types import SAMPLE_RATE, Clip, UserError
from minasr.utils import log, plural

GENERATION = "generation_config.json"
ENGLISH_ONLY_VOCABULARY = 51_864
DETECTION_CLIPS = 16


def build(files: ModelFiles, weights: Weights, language: str | None = None) -> Checkpoint:
    files.require("preprocessor_config.json", n_fft=WINDOW, hop_length=HOP, dither=0.0)
    files.update("config.json", architectures=["WhisperForConditionalGeneration"])
    config = files.config(WhisperConfig)
    model = seq2seq.load_model(Whisper, config, files, weights)
    multilingual = files.json(GENERATION).get("is_multilingual", config.vocab_size != ENGLISH_ONLY_VOCABULARY)
    tokenizer = _read_tokenizer(files, multilingual, config.vocab_size)
    _complete_generation_config(files, tokenizer, config)
    _follow_forced_ids(files, tokenizer)

    generation = files.record(Generation, GENERATION)
    for name in ("suppress_tokens", "begin_suppress_tokens"):
        setattr(generation, name, [token for token in getattr(generation, name) if 0 <= token < config.vocab_size])
    meta = files.record(Meta, META, padding=True, timestamps=True)
    model.padded = meta.padding
    checkpoint = Checkpoint(model, tokenizer, files, meta, FAMILY, generation)
    if language or not multilingual:
        meta.label_language = tokenizer.resolve_language(language or "en")
        _set_prompt(checkpoint, meta.label_language, generation.task)
    return checkpoint


def _read_tokenizer(files: ModelFiles, multilingual: bool, outputs: int) -> WhisperTokenizer:
    name = (
        "merges.txt" if "merges.txt" in files.contents and "tokenizer.json" not in files.contents else "tokenizer.json"
    )
    with files.reading(name):
        if name == "merges.txt":
            vocabulary = files.json("vocab.json", required=True) | files.added_tokens()
            merges = [
                line for line in files.bytes(name).decode().splitlines() if line and not line.startswith("#version")
            ]
        else:
            stored = files.json(name, required=True)
            vocabulary = stored["model"]["vocab"] | {entry["content"]: entry["id"] for entry in stored["added_tokens"]}
            merges = stored["model"]["merges"]
        pairs = [tuple(merge.split(" ") if isinstance(merge, str) else merge) for merge in merges]
        tokenizer = WhisperTokenizer(vocabulary, pairs, multilingual)  # type: ignore[arg-type]
        if len(merges) < tokenizer.end - 258:  # each token but a byte has one
            raise ValueError("some of its merges are missing")
    # Older files do not list the timestamps.
    timestamps = range(tokenizer.first_timestamp, min(tokenizer.first_timestamp + 1501, outputs))
    files.check_vocabulary(name, {*vocabulary.values(), *timestamps}, outputs)
    return tokenizer


def _follow_forced_ids(files: ModelFiles, tokenizer: WhisperTokenizer) -> None:
    """The older way to name a language and a task. Fine-tunes often keep a stale copy of it in config.json."""
    stored = files.json(GENERATION)
    if stored.get("language") or stored.get("task") or not tokenizer.multilingual:
        return
    forced = stored.get("forced_decoder_ids") or files.json("config.json").get("forced_decoder_ids") or ()
    names = {index: name for name, index in tokenizer.control.items()}
    for name in (names.get(token) for _, token in forced):
        if name in TASKS:
            files.update(GENERATION, task=name)
        elif name in tokenizer.languages:
            files.update(GENERATION, language=name)


def _complete_generation_config(files: ModelFiles, tokenizer: WhisperTokenizer, config: WhisperConfig) -> None:
    """Add what Transformers needs to build the same prompt. It drops these keys if `_from_model_config` is set."""
    needed: dict[str, object] = {
        "is_multilingual": tokenizer.multilingual,
        "no_timestamps_token_id": tokenizer.no_timestamps,
        "decoder_start_token_id": tokenizer.start,
        "eos_token_id": tokenizer.end,
        "pad_token_id": tokenizer.end,
        "max_length": config.max_target_positions,
    }
    if tokenizer.multilingual:
        needed["lang_to_id"] = {f"<|{code}|>": index for code, index in tokenizer.languages.items()}
        needed["task_to_id"] = {task: tokenizer.control[task] for task in ("transcribe", "translate")}
    in_old_place = {key: value for key, value in files.json("config.json").items() if key.endswith("suppress_tokens")}
    stored = files.json(GENERATION) or in_old_place
    stored.pop("_from_model_config", None)
    files.set(GENERATION, needed | stored)


def _set_prompt(checkpoint: Checkpoint, language: str | None, task: str) -> None:
    """Record the language and the task, so that decoding gives the prompt that training gave."""
    checkpoint.tokenizer.prompt(language or "en", task)  # refuses a task that this model cannot do
    checkpoint.generation.language, checkpoint.generation.task = language, task
    if checkpoint.tokenizer.multilingual:
        checkpoint.files.update(GENERATION, ("forced_decoder_ids",), language=language, task=task)
        checkpoint.files.update("config.json", ("forced_decoder_ids",))


def start(stored: tuple[ModelFiles, Weights] | None, corpus: Corpus, config: TrainConfig) -> Checkpoint:
    if stored is None:
        raise UserError(
            "Whisper's vocabulary comes with its checkpoint, so it cannot start from scratch. "
            "To train an encoder-decoder with no download, use --model s2t."
        )
    checkpoint = build(*stored)
    tokenizer, meta = checkpoint.tokenizer, checkpoint.meta
    if config.dropout and not checkpoint.model.config.dropout:
        log.warning("Whisper was pre-trained with no dropout, and even 0.05 ruins whisper-tiny. Leave --dropout out.")
    survey_markup(clip.text for clip in corpus)
    languages = set()  # of the rows; None for those that name none
    for language, clip in {clip.language: clip for clip in corpus}.items():
        if tokenizer.lacks(language) and config.language:
            code = tokenizer.resolve_language(config.language)
            log.warning("Whisper has no language %r, so those rows take the token of --language, %r.", language, code)
            language = None
        try:
            languages.add(language and tokenizer.resolve_language(language))
        except UserError as error:
            cure = " Or name a related one with --language, whose token such rows then take." * tokenizer.multilingual
            raise UserError(f"{clip.where}: {str(error).rstrip('.')}.{cure}") from None

    default = config.language or checkpoint.generation.language
    if None in languages and not default:
        default = commonest_language(checkpoint, corpus)
    default = default and tokenizer.resolve_language(default)
    if config.language and (others := languages - {None, default}):
        log.warning("Rows with a language of their own (%s) keep it, whatever --language says.", min(map(str, others)))
    trained = {language or default for language in languages}
    only_language = trained.pop() if len(trained) == 1 else None
    _set_prompt(checkpoint, only_language, config.task or checkpoint.generation.task)
    meta.label_language = only_language or default
    meta.train_padding = meta.padding if config.padding is None else config.padding
    return checkpoint


@torch.no_grad()
def commonest_language(checkpoint: Checkpoint, corpus: Corpus) -> str:
    window = checkpoint.model.window_seconds
    clips = corpus.select(corpus.seconds <= window).sample(DETECTION_CLIPS)
    votes = Counter[str]()
    for clip in clips:
        wave = audio.read(clip)[: int(window * SAMPLE_RATE)]
        votes.update(detect_language(checkpoint, *encode(checkpoint.model, [wave]))[0])
    ((language, count),) = votes.most_common(1) or [("en", 0)]
    say = log.info if count > 0.7 * len(clips) else log.warning
    say(
        f"Detected the language {language!r} in {count} of {plural(len(clips), 'clip')}, and will use it for all. "
        "To choose, set --language, or give each row a language."
    )
    return language


def language_of(checkpoint: Checkpoint, clip: Clip) -> str:
    """The language in a training clip's prompt."""
    own = None if checkpoint.tokenizer.lacks(clip.language) else clip.language
    language = own or checkpoint.meta.label_language or checkpoint.generation.language
    if not language:
        warnings.warn("Whisper's prompt says English. To choose, pass language= to load_checkpoint.", stacklevel=4)
    return checkpoint.tokenizer.resolve_language(language or "en")


def targets(checkpoint: Checkpoint, clip: Clip) -> list[int]:
    tokenizer = checkpoint.tokenizer
    check_duration(clip, checkpoint.model.window_seconds)
    prompt = tokenizer.prompt(language_of(checkpoint, clip), checkpoint.generation.task)
    return checkpoint.model.check_length([*prompt, *tokenizer.encode(clip.text), tokenizer.end])


def cost(checkpoint: Checkpoint, seconds: np.ndarray) -> np.ndarray:
    model = checkpoint.model
    silence = model.window_seconds if checkpoint.meta.train_padding else TRAILING_POSITIONS * model.frame_seconds
    return np.clip(seconds + silence, FEWEST_POSITIONS * model.frame_seconds, model.window_seconds)


def recipe(checkpoint: Checkpoint, corpus: Corpus, config: TrainConfig, error_rate: Callable[[], float]) -> Recipe:
    """The further the starting model is from the data, the higher the learning rate and the longer the run."""
    if not config.packing:
        return _recipe_without_packing(checkpoint, corpus)
    # Two windows a step up to two hours, and then more: many small steps suit a small corpus.
    hours = corpus.seconds.sum() / 3600
    batch_seconds = int(np.clip(2 * np.sqrt(hours / 2), 2, 16)) * checkpoint.model.window_seconds
    # The token embeddings are also the output layer, where each step pushes down every word that the corpus lacks.
    if error_rate() < 0.15:  # there is little to gain, and much to lose
        chosen = Recipe(5e-6, batch_seconds, epochs=1, min_steps=40, freeze="embeddings")
    elif error_rate() < 0.7 or checkpoint.meta.label_language == "en":  # an accent, a domain, or a poor recording
        chosen = Recipe(2e-5, batch_seconds, epochs=2, min_steps=40, freeze="embeddings", start_share=0.25)
    else:  # a language that it barely knows
        chosen = Recipe(9e-5, batch_seconds, epochs=4, min_steps=40, start_share=0.1)
    chosen.lr *= 384 / checkpoint.model.config.d_model  # the rates above are whisper-tiny's
    return chosen


def _recipe_without_packing(checkpoint: Checkpoint, corpus: Corpus) -> Recipe:
    hours = corpus.seconds.sum() / 3600
    # A few hours cannot teach the encoder much, and freezing it more than halves the work. Doing without the
    # padding is the exception: that is the encoder's to learn.
    freeze = "encoder" if hours < 5 and checkpoint.meta.train_padding else "none"
    clips_in_a_batch = 8 if hours < 20 else 16
    batch_seconds = round(clips_in_a_batch * float(cost(checkpoint, corpus.seconds).mean()))
    lr = 2e-5 * 384 / checkpoint.model.config.d_model
    return Recipe(lr, batch_seconds, epochs=2 if hours < 1 else 3, min_steps=40, freeze=freeze)


FAMILY = Family(
    model_types=("whisper",),
    default_init="openai/whisper-tiny",
    build=build,
    start=start,
    targets=targets,
    cost=cost,
    recipe=recipe,
    export=seq2seq.export,
    freezable=seq2seq.FREEZABLE,
    max_seconds=30.0,
    options=(*seq2seq.OPTIONS, "task", "padding", "packing"),
    space={"augment": [False, True]},
)
