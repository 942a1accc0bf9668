"""An evaluation's figures as sentences and tables, for the terminal and for the report."""

from collections.abc import Sequence
from typing import Any

from minasr.scoring.terms import errors_of
from minasr.utils import human_time, plural

ENOUGH_GROUPS = 10  # with fewer speakers, recordings or clips, an interval is too wide to show a small difference


def percent(fraction: float | None) -> str:
    return "n/a" if fraction is None else f"{100 * fraction:.2f}%"


def span(interval: Sequence[float] | None) -> str:
    return f" (95% interval {100 * interval[0]:.2f} to {100 * interval[1]:.2f})" if interval else ""


def rate_name(figures: dict[str, Any], metric: str) -> str:
    """A difference from a model's labels need not be an error."""
    disagreement = "word disagreement" if metric == "wer" else "character disagreement"
    return disagreement if figures.get("model_labelled") else metric.upper()


def loops(figures: dict[str, Any], metric: str) -> str:
    """Such as "1 of 20 clips looped; without it the WER is 35.10%"."""
    count, rest = figures["looped"], percent(figures[f"{metric}_without_loops"])
    them, name = "it" if count == 1 else "them", rate_name(figures, metric)
    return f"{count} of {plural(figures['utterances'], 'clip')} looped; without {them} the {name} is {rest}"


def headline(figures: dict[str, Any], compared: str | None) -> list[str]:
    metric = figures["main_metric"]
    names = sorted(("wer", "cer"), key=lambda name: name != metric)
    counts = [plural(figures[f"{noun}s"], noun) for noun in ("substitution", "deletion", "insertion", "word")]
    size = plural(figures["utterances"], "clip")
    if figures["decode_seconds"]:
        speed = figures["audio_seconds"] / figures["decode_seconds"]
        size += f", {human_time(figures['audio_seconds'])} of audio, at {speed:.1f}x real time"
    spelling = f", counting {figures['letters']} as letters" if figures.get("letters") else ""
    spelling += ", keeping case" if figures.get("keep_case") else ""
    rates = (
        f"{rate_name(figures, name)} {percent(figures[name])}{span(figures[f'{name}_interval'])}" for name in names
    )
    agreement = (
        f"Agreement with a model's labels {percent(figures['agreement'])}: " if figures["model_labelled"] else ""
    )
    lines = [
        agreement + ", ".join(rates),
        "{}, {} and {} in {}, with the {} normaliser{}.".format(*counts, figures["normalizer"], spelling),
        f"{size}.",
    ]
    if figures["wer_interval"]:
        lines.append(_basis_of_intervals(**figures["intervals"]))
    if figures["looped"]:
        lines.append(f"{loops(figures, metric)}.")
    if figures["skipped"]:
        lines.append(f"The score leaves out {plural(figures['skipped'], 'more clip')} that could not be read.")
    if figures["trained_on"]:
        lines.append(f"The score leaves out {plural(figures['trained_on'], 'more clip')} that training had used.")
    if figures["tags"]:
        lines.append(f"The score leaves out {plural(figures['tags'], 'tag')}, such as [noise].")
    lines += _recall_and_precision(figures, "")
    if other := figures.get("comparison"):
        difference = other["difference"]
        better, worse = ("agrees more", "agrees less") if agreement else ("is better", "is worse")
        verdict = "Neither is clearly better: the difference could be chance."
        if difference["real"]:
            verdict = f"The difference is real: this model {better if difference['value'] < 0 else worse}."
        theirs = percent(other[metric]) + span(other[f"{metric}_interval"])
        gap = f"{100 * difference['value']:+.2f} points{span(figures['wer_interval'] and difference['interval'])}"
        lines.append(f"{compared} has a {rate_name(figures, metric)} of {theirs}.")
        if other["looped"]:
            lines.append(f"For that model, {loops(other, metric)}.")
        lines.append(f"This model minus that one: {gap}. {verdict}")
        lines += _recall_and_precision(other, " for that model")
        for word in ("better", "worse"):
            if changed := other.get(f"terms_{word}"):
                lines.append(f"This model is {word} at {plural(len(changed), 'term')}: {'; '.join(changed)}")
    return lines


def _recall_and_precision(figures: dict[str, Any], whose: str) -> list[str]:
    def line(name: str, counts: list[dict[str, Any]]) -> str:
        said, written, right = (sum(each[key] for each in counts) for key in ("said", "written", "right"))
        return f"{name}{whose}: recall {_share(right, said)}, precision {_share(right, written)}."

    lines = [line("Figures", [figures["numbers"]])] if "numbers" in figures else []
    return lines + ([line("Terms", figures["terms"])] if "terms" in figures else [])


def _share(count: int, total: int) -> str:
    return f"{percent(count / total)} ({count:,} of {total:,})" if total else "n/a"


def _basis_of_intervals(unit: str, count: int, only: str | None) -> str:
    scope = f", and hold for this {only} only" if only else ""
    too_few = " Those are too few to show a small difference." if count < ENOUGH_GROUPS else ""
    return f"The intervals are over {plural(count, unit)}{scope}.{too_few}"


def tables(figures: dict[str, Any]) -> dict[str, list[list[Any]]]:
    found = {}
    for column, groups in figures.get("by", {}).items():
        rows = [
            [
                each["value"],
                each["utterances"],
                percent(each["wer"]) + span(each["wer_interval"]),
                percent(each["cer"]),
            ]
            for each in groups
        ]
        found[f"By {column}"] = [[column, "clips", rate_name(figures, "wer"), rate_name(figures, "cer")], *rows]
    if errors := figures.get("confusions"):
        rows = [
            [each["reference"] or "(inserted)", each["hypothesis"] or "(deleted)", each["count"]] for each in errors
        ]
        found["The commonest errors"] = [["reference", "hypothesis", "times"], *rows]
    if terms := figures.get("terms"):
        found["Terms"] = _term_table(terms, figures.get("comparison", {}).get("terms"))
    return found


def _term_table(terms: list[dict[str, Any]], compared: list[dict[str, Any]] | None) -> list[list[Any]]:
    """The terms with the most errors come first."""

    def shares(term: dict[str, Any]) -> list[str]:
        return [_share(term["right"], term["said"]), _share(term["right"], term["written"])]

    theirs = {term["term"]: shares(term) for term in compared or ()}
    their_columns = ["compared recall", "compared precision"] if theirs else []
    rows = [["term", "recall", "precision", *their_columns, "written instead"]]
    for term in sorted(terms, key=errors_of, reverse=True):
        instead = ", ".join(f"{text or '(nothing)'} ({times})" for text, times in term["instead"].items())
        rows.append([term["term"], *shares(term), *theirs.get(term["term"], ()), instead])
    return rows
