"""Make an n-gram model over a checkpoint's own tokens, and choose its weight and bonus on a validation set."""

import gzip
import tempfile
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from minasr import devices
from minasr.core.types import UserError
from minasr.data.corpus import Corpus
from minasr.decoding.language_models import UNKNOWN, is_by_characters, token_name
from minasr.decoding.recognizer import Recognizer
from minasr.decoding.scorers import pieces_of
from minasr.files import write_output
from minasr.lm import kneser_ney
from minasr.models.checkpoint import Checkpoint
from minasr.options import HardwareOptions
from minasr.scoring.evaluation import score_corpus
from minasr.scoring.result import Evaluation
from minasr.training.activation_cache import with_cached_layers
from minasr.utils import log

CHARACTER_ORDER, SUBWORD_ORDER = 7, 4
SMALLEST_STEP, MOST_TRIALS = 0.1, 14


@dataclass
class LanguageModel:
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
    """With the usual weight and bonus."""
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
        raise UserError("The text holds nothing that this model can write. Check that it is of its language.")
    arpa, ngrams = "".join(kneser_ney.arpa_lines(model, names)), sum(len(each.keys) for each in model.orders)
    weight = usual_weight(by_characters)
    return LanguageModel(arpa, order, ngrams, by_characters, weight, usual_bonus(weight, by_characters))


def usual_weight(by_characters: bool) -> float:
    """A model that writes subwords has learnt much of the language itself, and needs less help."""
    return 0.6 if by_characters else 0.4


def usual_bonus(weight: float, by_characters: bool) -> float:
    """A model charges about 2 for a character, and more for a subword. Without a bonus, words would be left out."""
    return round(weight * (1.5 if by_characters else 3.0), 3)


def tune(
    model: LanguageModel, checkpoint: Checkpoint, valid: Corpus, hardware: HardwareOptions, **decoding: Any
) -> tuple[Evaluation, Evaluation]:
    """Give `model` its best weight and bonus. Returns the scores without it and with it."""
    device = devices.choose_device(hardware.device)
    checkpoint.model.to(device)
    # Every trial decodes the same clips, so the encoder's output is cached.
    asr = Recognizer(with_cached_layers(checkpoint, 0, device, hardware.fast), device, fast=hardware.fast)
    before = score_corpus(asr, valid, asr.options(language=decoding.get("language")), None)
    log.info("No language model: WER %.2f%%, CER %.2f%%", 100 * before.wer, 100 * before.cer)

    @cache
    def scores(weight: float, bonus: float) -> Evaluation:
        options = asr.options(lm=draft, lm_weight=weight, lm_bonus=bonus, **decoding)
        result = score_corpus(asr, valid, options, None, warn=False)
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

    The bonus is searched as a multiple of its usual size for the weight, since the two rise and fall together.
    """

    def settings(point: tuple[float, float]) -> tuple[float, float]:
        return point[0], round(point[1] * usual_bonus(point[0], by_characters), 3)

    best, step = (usual_weight(by_characters), 1.0), 0.2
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
