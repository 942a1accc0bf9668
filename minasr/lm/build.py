"""`minasr lm`: from text to sentences in a checkpoint's own tokens, to an n-gram model with a tuned weight."""

import gzip
import re
import tempfile
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from itertools import chain, islice
from pathlib import Path
from typing import Any

from minasr import devices
from minasr.align.transcripts import SUBTITLES, read_lines
from minasr.core.text import basic
from minasr.core.types import UserError
from minasr.data.corpus import Corpus
from minasr.data.formats.folders import files_named_as, transcript_of, walk, with_dot
from minasr.data.formats.sources import has_manifest, is_plain_text, open_corpus
from minasr.data.formats.textfile import without_timestamps
from minasr.decoding.ngrams import UNKNOWN, is_by_characters, token_name
from minasr.decoding.recognizer import Recognizer
from minasr.decoding.scorers import pieces_of
from minasr.files import write_output
from minasr.lm import kneser_ney
from minasr.models.checkpoint import Checkpoint
from minasr.options import HardwareOptions, ReadOptions
from minasr.records import Clip
from minasr.scoring.error_rates import Evaluation
from minasr.scoring.evaluation import score_corpus
from minasr.scoring.terms import words_of
from minasr.text.labels import commonest, in_style, style_of, without_tags
from minasr.text.normalizers import join_texts, written_without_spaces
from minasr.training.activation_cache import with_cached_layers
from minasr.utils import log, plural

CHARACTER_ORDER, SUBWORD_ORDER = 7, 4  # the default lengths of n-grams
Units = tuple[str, ...]
FEWEST_WORDS, FEWEST_GRAPHEMES = 3, 6  # a shorter validation sentence is left out only where it is a whole line
MOST_LISTED = 20  # of the validation sentences that the text holds
SMALLEST_STEP, MOST_TRIALS = 0.1, 14  # where the search for the weight and the bonus stops


def lines_of(source: str, options: ReadOptions) -> Iterator[str]:
    """A text file has a sentence or a paragraph on each line. A corpus gives its labels, and a folder all its text."""
    path = Path(source).expanduser()
    if is_plain_text(path):
        yield from _lines_in(path, options)
        return
    is_corpus = not path.is_dir() or has_manifest(path, options)
    if is_corpus:
        yield from (clip.text for clip in open_corpus(source, "train", replace(options, needs_audio=False)))
    usual = (".txt", *SUBTITLES) if is_corpus else (".eaf", ".TextGrid", ".txt", *SUBTITLES)  # in order of preference
    endings = (with_dot(options.text_suffix),) if options.text_suffix else usual
    files = walk(path) if path.is_dir() else []
    texts = [file for file in files if file.name.lower().endswith(tuple(map(str.lower, endings)))]
    if not (texts or is_corpus):
        raise UserError(f"{path} has no text files in it, and is not a corpus. Check the path.")
    for file in texts:
        is_transcript = bool(files_named_as(file, exactly=True))
        if is_corpus and (is_transcript or file.name.endswith(".trans.txt")):
            continue  # a label: it has been read, or is of a split that is held out
        if is_transcript and (preferred := transcript_of(file, endings)) not in (file, None):
            log.info("Reading %s, and not %s.", preferred, file.name)
        elif is_transcript:
            yield from without_timestamps(list(_lines_in(file, options)))[0]
        else:
            yield from _lines_in(file, options)


def _lines_in(path: Path, options: ReadOptions) -> Iterator[str]:
    lines = read_lines(path, options.encoding, options.tier)
    if "\\data\\" not in (first := list(islice(lines, 50))):
        return chain(first, lines)
    log.warning("Leaving out %s: it is a language model, not text.", path)
    return iter(())


@lru_cache(maxsize=2**16)
def _units_of_word(word: str) -> list[str]:
    return basic(word).split()


def _units(text: str) -> Units:
    """Its normalised words, or the graphemes of a script without spaces."""
    return tuple(unit for word in words_of(without_tags(text)) for unit in _units_of_word(word))


def _places_of_units(line: str) -> list[tuple[int, int]]:
    """For each of a line's units, the start and the end of the word that it comes from."""
    places, end = [], 0
    for word in words_of(line):
        end = line.index(word, end) + len(word)
        places += [(end - len(word), end)] * len(_units_of_word(word))
    return places


class Sentences:
    """The texts' sentences, as token ids. After the last, it says what was left out."""

    def __init__(self, checkpoint: Checkpoint, sources: list[str], options: ReadOptions, valid: Iterable[Clip]) -> None:
        self.checkpoint, self.sources, self.options, self.valid = checkpoint, sources, options, valid
        self.lines_read = 0
        self.unspellable = Counter[str]()  # words that the model cannot write
        self.leaked = set[Units]()  # the validation sentences that the texts hold
        self._valid_by_start = defaultdict[Units, set[Units]](set)
        for units in filter(None, (_units(clip.text) for clip in valid)):
            self._valid_by_start[units[:FEWEST_WORDS]].add(units)

    def __iter__(self) -> Iterator[list[int]]:
        for source in self.sources:
            yield from self._tokens(source)
        if words := self.unspellable:
            count = plural(words.total(), "word")
            log.warning("Leaving out %s that the model cannot write, such as %s.", count, commonest(words))
        if leaked := [clip for clip in self.valid if _units(clip.text) in self.leaked]:
            count = plural(len(leaked), "validation sentence")
            listed = "".join(f"\n  {clip.where}: {clip.text[:100]}" for clip in leaked[:MOST_LISTED])
            log.warning("Leaving out of the text %s, which would flatter the score, such as:%s", count, listed)

    def _tokens(self, source: str) -> Iterator[list[int]]:
        lines = filter(None, (" ".join(without_tags(line).split()) for line in lines_of(source, self.options)))
        first = list(islice(lines, 2000))
        style, letters = self.checkpoint.meta.label_style or "written", self.checkpoint.meta.orthography.letters
        restyles = self.checkpoint.has_own_style and first and style_of(first, letters) != style
        if restyles:
            example = in_style(first[0], style, letters)
            log.info("%s is put into the model's style: %r -> %r", source, first[0][:60], example[:60])
        for line in chain(first, lines):
            self.lines_read += 1
            for part in self._without_leaks(line):
                yield from filter(None, self._encoded(in_style(part, style, letters) if restyles else part))

    def _without_leaks(self, line: str) -> list[str]:
        """The parts of a line around its validation sentences, whatever their case and punctuation there."""
        units, parts, kept_from = _units(line) if self._valid_by_start else (), [], 0
        for first in range(len(units)):
            for sentence in self._valid_by_start.get(units[first : first + FEWEST_WORDS], ()):
                fewest = FEWEST_GRAPHEMES if written_without_spaces("".join(sentence)) else FEWEST_WORDS
                if units[first : first + len(sentence)] == sentence and len(sentence) >= min(fewest, len(units)):
                    self.leaked.add(sentence)
                    places = _places_of_units(line)[first : first + len(sentence)]
                    parts.append(line[kept_from : places[0][0]])
                    kept_from = max(kept_from, places[-1][1])
        if not parts:
            return [line]
        return [re.sub(r"^\W+", "", part).strip() for part in (*parts, line[kept_from:]) if basic(part)]

    def _encoded(self, line: str) -> list[list[int]]:
        """A word that the model cannot write ends a sentence, and the words after it begin another."""
        encode = self.checkpoint.tokenizer.encode
        with suppress(UserError):
            return [encode(line)]
        parts: list[list[str]] = [[]]
        for word in words_of(line):
            try:
                encode(word)
                parts[-1].append(word)
            except UserError:
                self.unspellable[word] += 1
                parts.append([])
        return [encode(join_texts(part)) for part in parts]


@dataclass
class LanguageModel:
    """The text of an ARPA file, and the weight and insertion bonus to use it with in shallow fusion."""

    arpa: str
    order: int
    ngrams: int
    by_characters: bool
    weight: float
    bonus: float

    def save(self, path: Path) -> None:
        header = kneser_ney.header_line({"weight": self.weight, "bonus": self.bonus, "characters": self.by_characters})
        data = (header + self.arpa).encode()
        write_output(path, "out", gzip.compress(data, 3) if path.suffix == ".gz" else data)


def estimate(checkpoint: Checkpoint, sentences: Iterable[list[int]], order: int | None) -> LanguageModel:
    """An n-gram model of the sentences, with the default weight and bonus."""
    if not checkpoint.family.needs_text:
        source = checkpoint.files.source
        raise UserError(f"{source} has no tokens yet. Fine-tune it first: train --model ctc --init ...")
    pieces = pieces_of(checkpoint)
    by_characters, highest = is_by_characters(pieces), 64 // kneser_ney.bits_for(len(pieces))
    order = order or min(CHARACTER_ORDER if by_characters else SUBWORD_ORDER, highest)
    if not 2 <= order <= highest:
        raise UserError(f"--order must be from 2 to {highest} for this model's {len(pieces):,} tokens, not {order}.")

    # Two ids may write the same piece, and are then one word of the model.
    names = [token_name(piece) or UNKNOWN for piece in pieces]
    first_id = {name: token for token, name in reversed(list(enumerate(names)))}
    merged = ([first_id[names[token]] for token in sentence if pieces[token]] for sentence in sentences)
    model = kneser_ney.estimate(merged, len(names), order)
    if model is None:
        raise UserError(
            "The text holds nothing that this model can write, besides any --valid sentences. Add other text."
        )
    arpa, ngrams = "".join(kneser_ney.arpa_lines(model, names)), sum(len(each.keys) for each in model.orders)
    weight = default_weight(by_characters)
    return LanguageModel(arpa, order, ngrams, by_characters, weight, default_bonus(weight, by_characters))


def default_weight(by_characters: bool) -> float:
    """A model that writes subwords has learnt much of the language itself, and needs less help."""
    return 0.6 if by_characters else 0.4


def default_bonus(weight: float, by_characters: bool) -> float:
    """The insertion bonus. Each token lowers the log probability (a character, by about 2), which favours deletions."""
    return round(weight * (1.5 if by_characters else 3.0), 3)


def tune(
    model: LanguageModel, checkpoint: Checkpoint, valid: Corpus, hardware: HardwareOptions, **decoding: Any
) -> tuple[Evaluation, Evaluation]:
    """Give `model` its best weight and bonus. Returns the scores without it and with it."""
    device = devices.choose_device(hardware.device)
    checkpoint.model.to(device)
    # Every trial decodes the same clips, so the encoder's output is cached.
    asr = Recognizer(with_cached_layers(checkpoint, 0, device, hardware.fast), device, fast=hardware.fast)
    before = score_corpus(asr, valid, asr.options(language=decoding.get("language")), None, max_unusable=1.0)
    log.info("No language model: WER %.2f%%, CER %.2f%%", 100 * before.wer, 100 * before.cer)

    @cache
    def scores(weight: float, bonus: float) -> Evaluation:
        options = asr.options(lm=draft, lm_weight=weight, lm_bonus=bonus, **decoding)
        result = score_corpus(asr, valid, options, before.normalizer, max_unusable=1.0, warn=False)
        log.info("Weight %g, bonus %g: WER %.2f%%, CER %.2f%%", weight, bonus, 100 * result.wer, 100 * result.cer)
        return result

    with tempfile.TemporaryDirectory() as scratch:
        model.save(draft := Path(scratch, "lm.arpa"))
        model.weight, model.bonus = best_settings(lambda *tried: ranking(scores(*tried)), model.by_characters)
    return before, scores(model.weight, model.bonus)


def ranking(result: Evaluation) -> tuple[float, float]:
    """Lower is better. The CER breaks ties."""
    return getattr(result, f"capped_{result.main_metric}"), result.capped_cer


def best_settings(error_rate: Callable[[float, float], Any], by_characters: bool) -> tuple[float, float]:
    """A compass search: move while a neighbour is better, and then take smaller steps.

    The bonus is searched as a multiple of its default for the weight, since the two rise and fall together.
    """

    def settings(point: tuple[float, float]) -> tuple[float, float]:
        return point[0], round(point[1] * default_bonus(point[0], by_characters), 3)

    best, step = (default_weight(by_characters), 1.0), 0.2
    tried = {best: error_rate(*settings(best))}
    while step >= SMALLEST_STEP and len(tried) < MOST_TRIALS:
        weight, multiple = best
        for along_weight, along_bonus in ((1, 0), (-1, 0), (0, 2.5), (0, -2.5)):
            point = round(weight + along_weight * step, 3), round(multiple + along_bonus * step, 3)
            if point[0] > 0 and point not in tried and len(tried) < MOST_TRIALS:
                tried[point] = error_rate(*settings(point))
                if tried[point] < tried[best]:
                    best = point
                    break
        else:
            step /= 2
    return settings(best)
