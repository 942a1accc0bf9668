"""A name that cli/ still imports from here. This file goes when it is imported from recognizer.py."""

from minasr.decoding.recognizer import Transcript

__all__ = ["Transcript"]
