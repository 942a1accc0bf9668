"""`minasr lm`: make a language model for a checkpoint, and with --valid choose how much it counts."""

import gzip
import tempfile
from argparse import Namespace
from functools import cache
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from minasr.cli.flags import READING, picked
from minasr.cli.outputs import check_outputs, write_output
from minasr.cli.text import percent, say, table
from minasr.cli.train import command
from minasr.config import TrainConfig
from minasr.core.text import basic
from minasr.core.types import UserError
from minasr.data.checks import measure
from minasr.data.corpus import Corpus
from minasr.data.formats.sources import open_corpus
from minasr.decoding.language_models import UNKNOWN, is_by_characters, token_name
from minasr.decoding.scorers import pieces_of
from minasr.lm import kneser_ney, tuning
from minasr.lm.kneser_ney import arpa_lines, header_line
from minasr.lm.texts import Sentences
from minasr.models.checkpoint import Checkpoint
from minasr.models.loading import load_trained
from minasr.options import ReadOptions
from minasr.records import Clip
from minasr.scoring.evaluation import score_corpus
from minasr.scoring.result import Evaluation
from minasr.utils import log, plural

CHARACTER_ORDER, SUBWORD_ORDER = 7, 4


def run(options: Namespace) -> int:
    reading = ReadOptions(**picked(options, READING))
    check_outputs(map(Clip, [*options.text, *(options.valid or ())]), out=options.out)
    valid = open_corpus(options.valid, "valid", reading) if options.valid else None
    checkpoint = load_trained(options.checkpoint, language=options.language)
    if not checkpoint.family.needs_text:
        raise UserError(f"{options.checkpoint} has no tokens yet. Fine-tune it first: train --model ctc --init ...")
    pieces = pieces_of(checkpoint)
    by_characters, highest = is_by_characters(pieces), 64 // kneser_ney.bits_for(len(pieces))
    order = options.order or min(CHARACTER_ORDER if by_characters else SUBWORD_ORDER, highest)
    if not 2 <= order <= highest:
        raise UserError(f"--order must be from 2 to {highest} for this model's {len(pieces):,} tokens, not {order}.")

    # Two ids may write the same piece, and are then one word of the model.
    names = [token_name(piece) or UNKNOWN for piece in pieces]
    first_id = {name: token for token, name in reversed(list(enumerate(names)))}
    same = [first_id[name] for name in names]
    sentences = Sentences(checkpoint, {basic(clip.text) for clip in valid or ()} - {""})
    tokens = chain.from_iterable(sentences.tokens(source, reading) for source in options.text)
    model = kneser_ney.estimate(
        ([same[token] for token in each if pieces[token]] for each in tokens), len(names), order
    )
    if model is None:
        raise UserError("The text holds nothing that this model can write. Check that it is of its language.")
    _warn_of_text(sentences, valid)

    body = "".join(arpa_lines(model, names))
    weight = tuning.usual_weight(by_characters)
    settings: dict[str, Any] = {"weight": weight, "bonus": tuning.usual_bonus(weight, by_characters)}
    settings["characters"] = by_characters
    lines = ["Its weight and bonus are only defaults. --valid chooses them, and shows what the model gains."]
    if valid is not None:
        with tempfile.TemporaryDirectory() as scratch:
            (draft := Path(scratch, "lm.arpa")).write_text(header_line(settings) + body, encoding="utf-8")
            chosen, lines = _tuned(checkpoint, options, valid, str(draft), by_characters)
        settings |= chosen
    data = (header_line(settings) + body).encode()
    write_output(options.out, "out", gzip.compress(data, 3) if options.out.suffix == ".gz" else data)

    size = plural(sum(len(each.keys) for each in model.orders), "n-gram")
    unit = "characters" if by_characters else "subwords"
    say(f"Wrote {options.out}: {size} of up to {order} {unit}, from {plural(sentences.count, 'line')}.")
    say("\n".join(lines))
    say("\nNext:\n  " + command("transcribe", "--checkpoint", options.checkpoint, "--lm", str(options.out), "AUDIO"))
    return 0


def _warn_of_text(sentences: Sentences, valid: Corpus | None) -> None:
    if words := sentences.unspellable:
        commonest = ", ".join(f"{word!r} ({count})" for word, count in words.most_common(8))
        log.warning("Leaving out %s that the model cannot write, such as %s.", plural(words.total(), "word"), commonest)
    if leaked := [clip for clip in valid or () if basic(clip.text) in sentences.found]:
        listed = "".join(f"\n  {clip.where}: {clip.text[:100]}" for clip in leaked)
        log.warning(
            "The text holds %s, so the gain will look larger than it is:%s",
            plural(len(leaked), "validation sentence"),
            listed,
        )


def _tuned(
    checkpoint: Checkpoint, options: Namespace, valid: Corpus, draft: str, by_characters: bool
) -> tuple[dict[str, float], list[str]]:
    measure(valid, "none")
    config = TrainConfig(device=options.device, fast=options.fast, precision="fp32")
    asr = tuning.on_shared_encoder(checkpoint, config, float(np.nansum(valid.seconds)))

    @cache
    def scores(weight: float | None = None, bonus: float | None = None) -> Evaluation:
        fusion = {} if weight is None else {"lm": draft, "lm_weight": weight, "lm_bonus": bonus, "beam": options.beam}
        result = score_corpus(asr, valid, asr.options(language=options.language, **fusion), None, warn=weight is None)
        trial = "No language model" if weight is None else f"Weight {weight:g}, bonus {bonus:g}"
        log.info("%s: WER %s, CER %s", trial, percent(result.wer), percent(result.cer))
        return result

    def rank(result: Evaluation) -> tuple[float, float]:
        return getattr(result, f"capped_{result.main_metric}"), result.capped_cer

    before = scores()
    weight, bonus = tuning.best_settings(lambda *settings: rank(scores(*settings)), by_characters)
    after = scores(weight, bonus)
    rows = [[name.upper(), percent(getattr(before, name)), percent(getattr(after, name))] for name in ("wer", "cer")]
    lines = [f"It has a weight of {weight:g} and a bonus of {bonus:g}.", table([["", "before", "after"], *rows])]
    lines.append("  Those were chosen on these clips, so expect a little less gain on others.")
    if rank(after) >= rank(before):
        lines.append("It does not help. It needs more text, or text that is more like this speech.")
    return {"weight": weight, "bonus": bonus}, lines
