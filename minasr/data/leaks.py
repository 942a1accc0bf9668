"""Held-out audio stays held out: find the clips that share audio, whatever their files are called.

A clip is a stretch of a recording. Two clips share audio if their stretches of one recording overlap, and recordings
with the same samples count as one. Those must have the same length, so most files are told apart by their headers.
"""

import json
import os
from bisect import bisect
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path

import numpy as np

from minasr.data.checks import Digests, identity, measure
from minasr.data.corpus import Corpus
from minasr.files import FORMAT_VERSION, read_json, write_atomically
from minasr.records import Clip, Spans
from minasr.utils import digest

TRAINED_ON = "trained-on.json"  # in a run's folder
TRAINED_BEFORE = "trained-before.json"  # there too: a copy of that file from the run that it started from
TOUCHING = 0.1  # seconds: neighbouring segments often overlap by this much
SAME_LENGTH = 0.0015  # seconds: some containers give a length only to the millisecond
END = 1e9  # stands for the end of a recording

Stretches = dict[str, Spans]  # a recording's key -> stretches of it, which are in order and apart


def overlaps(clips: Corpus, held_out: Corpus, digests: Digests) -> list[tuple[int, Spans]]:
    """The index of each clip that shares audio with `held_out`, and the stretches of its recording that it shares.

    `digests` holds those that are known already, and gains those that are needed.
    """
    _digest_possible_copies(clips, held_out, digests)
    return _found_in(_joined(place for clip in held_out for place in _places(clip, digests)), clips, digests)


def first_of_each_group(clips: Corpus, digests: Digests) -> list[int]:
    """For each clip, the index of one that stands for it, its known copies, and the cuts that overlap them."""
    by_key = defaultdict(list)
    for index, clip in enumerate(clips):
        key, start, end = next(_places(clip, digests))
        by_key[key].append((start, end, index))
    firsts = list(range(len(clips)))
    for stretches in by_key.values():
        first, reach = 0, -END
        for start, end, index in sorted(stretches):
            first = first if start < reach - TOUCHING else index
            firsts[index], reach = first, max(reach, end)
    return firsts


def record_trained_on(run: Path, clips: Iterable[Clip], digests: Digests) -> None:
    """With all that its starting model was trained on."""
    before = _read(run / TRAINED_BEFORE)
    earlier = ((key, start, end) for key, spans in before.items() for start, end in spans)
    stretches = _joined(chain(earlier, (place for clip in clips for place in _places(clip, digests))))
    write_atomically(run / TRAINED_ON, json.dumps({"format": FORMAT_VERSION, "audio": stretches}))


def record_of(model: str | os.PathLike) -> Path:
    """Where the record would be, if `model` is a run's folder or a model folder in that."""
    path = Path(model).expanduser().resolve()
    if path.parent.name == "checkpoints":
        path = path.parent
    return (path.parent if path.name in ("best", "last", "checkpoints") else path) / TRAINED_ON


def trained_on(model: str | os.PathLike, corpus: Corpus) -> list[int]:
    """The indices of the clips that a run trained on."""
    return listed_in(record_of(model), corpus)


def listed_in(record: Path, corpus: Corpus, digests: Digests | None = None) -> list[int]:
    """The indices of the clips that a record has. Unless their `digests` are given, they are all decoded."""
    if not (stretches := _read(record)):
        return []
    if digests is None:
        _, digests = measure(Corpus(_sounds(corpus, set())), "all")
    # The run knew some recordings by their samples, and those that it had not decoded by their paths.
    return sorted({index for known in (digests, {}) for index, _ in _found_in(stretches, corpus, known)})


def _read(record: Path) -> Stretches:
    return read_json(record)["audio"] if record.is_file() else {}


def _recording(clip: Clip) -> Clip:
    return clip._replace(start=0.0, end=None, seconds=None)


def _is_cut(clip: Clip) -> bool:
    return bool(clip.start) or clip.end is not None


def _places(clip: Clip, digests: Digests) -> Iterator[tuple[str, float, float]]:
    """(key, start, end) in its recording. A cut is also a recording of its own, since it may have been saved as one."""
    whole = identity(_recording(clip))
    yield digests[whole].hex() if whole in digests else digest(whole), clip.start, clip.end or END
    if _is_cut(clip) and identity(clip) in digests:
        yield digests[identity(clip)].hex(), 0.0, END


def _joined(places: Iterable[tuple[str, float, float]]) -> Stretches:
    joined: Stretches = {}
    for key, start, end in sorted(places):
        spans = joined.setdefault(key, [])
        if spans and start <= spans[-1][1]:
            spans[-1] = spans[-1][0], max(end, spans[-1][1])
        else:
            spans.append((start, end))
    return joined


def _found_in(stretches: Stretches, clips: Corpus, digests: Digests) -> list[tuple[int, Spans]]:
    found = []
    for index, clip in enumerate(clips):
        shared = []
        for key, start, end in _places(clip, digests):
            spans = stretches.get(key, [])
            near = spans[bisect(spans, start, key=lambda span: span[1]) : bisect(spans, end, key=lambda span: span[0])]
            least = min(TOUCHING, (end - start) / 2)
            shared += [span for span in near if min(end, span[1]) - max(start, span[0]) > least]
        if shared:
            found.append((index, shared))
    return found


def _sounds(clips: Corpus, seen: set[int]) -> Iterator[Clip]:
    """Each cut and each whole recording, once. A listed length may be rounded or wrong, so it is dropped."""
    for clip in clips:
        for sound in (clip._replace(seconds=None), _recording(clip)):
            if (key := hash(identity(sound))) not in seen:
                seen.add(key)
                yield sound._replace(text="", columns=None)


def _digest_possible_copies(clips: Corpus, held_out: Corpus, digests: Digests) -> None:
    """Decode the sounds that are as long as another, where one of the two is held out and one is a whole recording."""
    seen = set[int]()
    held_sounds = list(_sounds(held_out, seen))
    sounds = Corpus(chain(held_sounds, _sounds(clips, seen)))
    is_unknown = np.array([identity(sound) not in digests for sound in sounds], bool)
    if not is_unknown.any():
        return
    measure(sounds, "none")  # which reads the headers

    def has_twin(among: np.ndarray) -> np.ndarray:
        lengths = np.sort(sounds.seconds[among])
        low, high = (np.searchsorted(lengths, sounds.seconds + margin) for margin in (-SAME_LENGTH, SAME_LENGTH))
        return high - low > among  # a sound is not its own twin

    is_held, is_whole = np.arange(len(sounds)) < len(held_sounds), np.array([not _is_cut(sound) for sound in sounds])
    may_be_copy = np.zeros(len(sounds), bool)
    for one, other in ((is_held, is_whole), (is_held & is_whole, np.ones(len(sounds), bool))):
        may_be_copy |= (one & has_twin(other)) | (other & has_twin(one))
    digests |= measure(sounds.select(may_be_copy & is_unknown), "all")[1]
