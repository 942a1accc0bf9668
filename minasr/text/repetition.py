"""Repetition loops: a decoder that writes the same words again and again, until it runs out of positions."""

import re
import zlib

COMPRESSION_RATIO_THRESHOLD = 2.4  # Whisper's value: a sentence or two of ordinary text stays below 2
FASTEST_SPEECH = 25  # characters in a second of sound; reading aloud has about 17


def compression_ratio(text: str) -> float:
    """How many times smaller zlib makes the text."""
    # One byte a character. In UTF-8 a script's letters share their first bytes, so any text in it would shrink.
    data = bytes(ord(character) % 256 for character in text)
    return len(data) / len(zlib.compress(data))


def is_loop(text: str, reference: str = "") -> bool:
    """A reference raises the threshold if it is repetitive itself, or long enough to compress well."""
    return compression_ratio(text) > max(COMPRESSION_RATIO_THRESHOLD, 1.5 * compression_ratio(reference))


def outside_repeats(tokens: list[int], size: int) -> list[int]:
    """The positions to keep, if every run of `size` tokens that has come before is left out."""
    seen, repeats = set(), set[int]()
    for start in range(len(tokens) - size + 1):
        run = tuple(tokens[start : start + size])
        if run in seen:
            repeats.update(range(start, start + size))
        seen.add(run)
    return [position for position in range(len(tokens)) if position not in repeats]


def is_runaway(text: str, speech_seconds: float) -> bool:
    """A loop that the audio has no room for. People do repeat themselves, but no faster than they can speak."""
    letters = len(text) + 2 * len(re.findall("[\u3040-\u9fff\uac00-\ud7af]", text))  # each of those is a syllable
    return is_loop(text) and letters > FASTEST_SPEECH * speech_seconds
