"""Moved."""

from minasr.training.state import Report


def is_finished(report: Report) -> bool:
    return report.finished
