"""Names that lm/ and cli/ still import from here. This file goes when they import them from scorers.py."""

from minasr.decoding.scorers import END, HEADER, START, UNKNOWN, TokenModel, is_by_characters, read_header, token_name

__all__ = ["END", "HEADER", "START", "UNKNOWN", "TokenModel", "is_by_characters", "read_header", "token_name"]
