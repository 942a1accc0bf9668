"""Moved."""

from minasr.training.request import check_options, completed, with_model  # noqa: F401
