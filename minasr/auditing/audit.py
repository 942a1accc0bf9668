"""`minasr.audit`: decode a corpus once, judge each label by its transcript, and rank the rows."""

import os
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

from minasr.auditing.findings import (
    FINDINGS,
    Hypothesis,
    distance,
    finding_for,
    shifted_rows,
    transcribe,
    trust_in,
    word_distance,
)
from minasr.core.types import UserError
from minasr.data.checks import Digests, identity, measure
from minasr.data.formats.rows import Row
from minasr.data.formats.sources import Sources, open_corpus
from minasr.data.leaks import trained_on
from minasr.decoding.recognizer import Recognizer
from minasr.files import check_outputs, is_stream, write_atomically, write_output
from minasr.options import ReadOptions
from minasr.records import Clip
from minasr.scoring.error_rates import score_clip
from minasr.scoring.evaluation import orthography_for
from minasr.scoring.report import MAX_CLIPS, Entry, Section, render, seen_from
from minasr.scoring.table import as_csv, corpus_row
from minasr.text.normalizers import Orthography, default_normalizer, get_normalizer, normalized
from minasr.utils import log, plural

BAD_SCORE = 0.25  # a label with this score, or with a finding, counts as bad
WHOLLY_WRONG = ("shifted", "mismatch", "language", "unusable")  # these findings have a score of 1
POOR_JUDGE = 0.4  # the share of characters that differ in the median row, for a model that does not know the speech


class Verdict(NamedTuple):
    clip: Clip
    hypothesis: str
    score: float  # from 0 to 1: the share of words that differ, times the trust in the model
    finding: str
    right_text: str | None  # of a shifted row, if a neighbour has it

    def as_row(self) -> Row:
        results = {"hypothesis": self.hypothesis, "score": round(self.score, 4), "finding": self.finding}
        if self.right_text is None:
            return corpus_row(self.clip, results)
        return corpus_row(self.clip._replace(text=self.right_text), {"replaced_text": self.clip.text} | results)


@dataclass(repr=False)
class Audit:
    verdicts: list[Verdict]  # the likeliest to be wrong first

    @property
    def rows(self) -> list[Row]:
        """The table, which is a corpus."""
        return [verdict.as_row() for verdict in self.verdicts]

    @property
    def findings(self) -> dict[str, int]:
        return dict(Counter(verdict.finding for verdict in self.verdicts if verdict.finding).most_common())

    @property
    def bad_labels(self) -> int:
        """An estimate."""
        return sum(bool(verdict.finding) or verdict.score >= BAD_SCORE for verdict in self.verdicts)

    def summary(self) -> list[str]:
        lines = [f"{plural(count, 'row')}, {name}: {FINDINGS[name]}" for name, count in self.findings.items()]
        if mended := sum(verdict.right_text is not None for verdict in self.verdicts):
            lines.append(f"The table gives {plural(mended, 'shifted row')} the right text; replaced_text has the old.")
        total = len(self.verdicts)
        return lines + [
            f"An estimated {self.bad_labels:,} of {plural(total, 'label')} ({self.bad_labels / total:.1%}) are bad: "
            f"they have a finding, or a score of {BAD_SCORE} or more."
        ]


def audit(
    asr: Recognizer,
    data: Sources | Any,
    *,
    out: str | os.PathLike | None = None,
    report: str | os.PathLike | None = None,
    language: str | None = None,
    batch_seconds: float | None = None,
    normalizer: str | None = None,
    letters: str | None = None,
    keep_case: bool | None = None,
    **reading: Any,
) -> Audit:
    """Rank a corpus's rows by how likely the label is to be wrong. `reading` is as in `evaluate`: `encoding`, say."""
    corpus = open_corpus(data, "train", ReadOptions(**reading))
    table, page = (Path(path).expanduser() if path else None for path in (out, report))
    if table and table.is_file() and table.stat().st_size and not is_stream(table):
        raise UserError(f"{table} exists, and may hold corrections. Move it, or choose another --out.")
    check_outputs(corpus, out=table, report=page)
    get_normalizer(normalizer or "none")  # refuses a wrong name before the work is done
    if seen := trained_on(asr.checkpoint.files.source, corpus):
        log.warning("This model was trained on %s of these, and may repeat their mistakes.", plural(len(seen), "clip"))

    problems, digests = measure(corpus, decode="all")
    clips, usable = list(corpus), [index for index in range(len(corpus)) if index not in problems]
    if not usable:
        raise UserError(f"No row has audio that can be used. The first is {clips[0].where}: {problems[0]}.")
    hypotheses = [Hypothesis(error=problems.get(index)) for index in range(len(clips))]
    for at, hypothesis in transcribe(asr, [clips[index] for index in usable], "Decoding", language, batch_seconds):
        hypotheses[usable[at]] = hypothesis

    orthography = orthography_for(asr, normalizer, letters, keep_case)
    verdicts = judge(clips, hypotheses, digests, normalizer, orthography)
    result = Audit(sorted(verdicts, key=lambda verdict: -verdict.score))
    if table:
        columns = ["replaced_text"] if any(verdict.right_text is not None for verdict in verdicts) else []
        text = as_csv(result.rows, [*columns, "hypothesis", "score", "finding"], table)
        write_atomically(table, text, may_replace=lambda found: not found.stat().st_size)
        log.info("Wrote %s.", table)
    if page:
        lines = [f"Model: {seen_from(page, asr.checkpoint.files.source)}", *result.summary()]
        section = _doubtful_rows(result, normalizer or "basic", orthography)
        write_output(page, "report", render("Audit of labels", lines, {}, [section], page))
        log.info("Wrote %s.", page)
    return result


def judge(
    clips: list[Clip], hypotheses: list[Hypothesis], digests: Digests, normalizer: str | None, orthography: Orthography
) -> list[Verdict]:
    """A verdict for each row, in the corpus's order."""
    labels = [normalized(clip.text, normalizer or "basic", orthography) for clip in clips]
    texts = [normalized(hypothesis.text, normalizer or "basic", orthography) for hypothesis in hypotheses]
    shifted, duplicates = shifted_rows(labels, texts), _duplicates(clips, labels, digests)
    if not shifted and median(map(distance, labels, texts)) > POOR_JUDGE:
        log.warning("Most transcripts are far from their labels. If this model lacks the language, use another.")

    verdicts, trusts = [], trust_in(hypotheses, clips)
    for_figures = normalizer or ("basic" if orthography else default_normalizer(clips, written=True))
    for index, (clip, hypothesis) in enumerate(zip(clips, hypotheses, strict=True)):
        label, text = labels[index], texts[index]
        if any(map(str.isdecimal, label + text)):  # "20" and "twenty" are both right
            label, text = (normalized(each, for_figures, orthography) for each in (clip.text, hypothesis.text))
        if hypothesis.error:
            finding = "unusable"
        elif index in shifted:
            finding = "shifted"
        elif index in duplicates:
            finding = "duplicate"
        else:
            finding = finding_for(label, text, hypothesis.confidence)
        score = 1.0 if finding in WHOLLY_WRONG else trusts[index] * word_distance(label, text)
        source = shifted.get(index)
        verdicts.append(Verdict(clip, hypothesis.text, score, finding, None if source is None else clips[source].text))
    return verdicts


def _duplicates(clips: Sequence[Clip], labels: Sequence[str], digests: Digests) -> set[int]:
    """The rows whose samples another row has too, with another label."""
    copies = defaultdict(list)
    for index, clip in enumerate(clips):
        copies[digests.get(identity(clip), index)].append(index)
    return {index for rows in copies.values() if len({labels[row] for row in rows}) > 1 for index in rows}


def _doubtful_rows(result: Audit, normalizer: str, orthography: Orthography) -> Section:
    doubtful = [verdict for verdict in result.verdicts if verdict.finding or verdict.score]
    doubtful.sort(key=lambda verdict: not verdict.finding)
    entries = []
    for clip, hypothesis, score, finding, right_text in doubtful[:MAX_CLIPS]:
        remark = f"Score {score:.2f}. {FINDINGS.get(finding, '')}"
        remark += "" if right_text is None else f" The right text is: {right_text}"
        entries.append(Entry(score_clip(clip, hypothesis, normalizer, (), orthography), remark=remark))
    return Section("The doubtful rows", f"Up to {MAX_CLIPS} are shown, and those with a finding first.", entries)
