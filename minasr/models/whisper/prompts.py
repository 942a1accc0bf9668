"""What Whisper is told before it writes: its language and its task, in training and in decoding alike."""

from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor

from minasr.core.hf import GENERATION
from minasr.core.seq2seq_decoding import encode
from minasr.core.types import SAMPLE_RATE, UserError
from minasr.data import audio
from minasr.data.corpus import Corpus
from minasr.models.checkpoint import Checkpoint
from minasr.options import DecodeOptions
from minasr.utils import log, plural

DETECTION_CLIPS = 16
SURE_OF_LANGUAGE = 0.9


def prompt_for(
    checkpoint: Checkpoint, language: str | None, options: DecodeOptions, timestamps: bool = False
) -> list[int]:
    tokenizer, room = checkpoint.tokenizer, checkpoint.model.max_length // 2 - 1
    context = tokenizer.encode(options.prompt or "")
    if len(context) > room:
        raise UserError(f"The prompt takes {len(context)} tokens. Shorten it to {room}.")
    return tokenizer.prompt(language or "en", options.task or checkpoint.model.generation.task, timestamps, context)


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
    if None in languages and not default:
        default = commonest_language(checkpoint, corpus)
    default = default and tokenizer.resolve_language(default)
    if asked and (others := languages - {None, default}):
        log.warning("Rows with a language of their own (%s) keep it, whatever --language says.", min(map(str, others)))
    trained = {language or default for language in languages}
    only_language = trained.pop() if len(trained) == 1 else None
    set_prompt(checkpoint, only_language, task or generation.task)
    checkpoint.meta.label_language = only_language or default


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
            sure_of_another = language_probs[row].max() > SURE_OF_LANGUAGE * language_probs[row].sum()
            language_probs[row, list(languages).index(language)] += 0 if sure_of_another else 1
    best = language_probs.argmax(dim=-1).tolist()
    return [list(languages)[index] for index in best], probs[:, tokenizer.no_speech].tolist()
