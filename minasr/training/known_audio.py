"""Take out of the unlabelled audio whatever people have labelled, so that validation and test audio stay unheard."""

from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from itertools import chain
from math import inf
from typing import Any

from minasr.data.checks import identity, shared_audio
from minasr.data.corpus import Corpus
from minasr.distributed import World
from minasr.records import Clip
from minasr.training.model_labels import LONGEST_WHOLE_CLIP
from minasr.utils import log, plural

SHORTEST_GAP = 1.0  # seconds between two labelled stretches, for what lies there to be worth labelling


def without_known_audio(
    clips: Corpus, known: dict[str, Corpus], digests: dict[Any, bytes], world: World
) -> tuple[Corpus, list[str]]:
    """The audio that is in no `known` corpus, and the names of the clips that had validation or test audio.

    A short clip or a copy is left out whole. A long recording loses only the stretches that are known.
    """
    shared, names = set(), []
    for use, corpus in known.items():
        if found := world.on_rank_zero(partial(_overlapping, clips, corpus, digests)):
            shared.update(found)
            names += [] if use == "train" else [clips[index].where for index in found]
            say = log.info if use == "train" else log.warning
            count, first = plural(len(found), "unlabelled clip"), "; ".join(clips[index].where for index in found[:3])
            say("Leaving out the audio of %s that --%s has too, such as %s.", count, use, first)
    if not shared:
        return clips, names

    stretches, copied = defaultdict(list), set()
    for clip in chain.from_iterable(known.values()):
        stretches[clip.audio].append((clip.start, clip.end or inf))
        copied.add(digests.get(identity(clip), b""))

    def unknown_parts(index: int, clip: Clip) -> Iterator[Clip]:
        clip = clip._replace(seconds=float(clips.seconds[index]))
        if index not in shared:
            yield clip
        elif clips.seconds[index] > LONGEST_WHOLE_CLIP and digests.get(identity(clip)) not in copied:
            yield from _gaps(clip, stretches[clip.audio])

    return Corpus(part for index, clip in enumerate(clips) for part in unknown_parts(index, clip)), names


def _overlapping(clips: Corpus, known: Corpus, digests: dict[Any, bytes]) -> list[int]:
    found = {identity(clip) for clip in shared_audio(known, clips, digests)}
    return [index for index, clip in enumerate(clips) if identity(clip) in found]


def _gaps(clip: Clip, stretches: list[tuple[float, float]]) -> Iterator[Clip]:
    now, last = clip.start, clip.start + (clip.seconds or 0.0)
    for start, end in [*sorted(stretches), (last, last)]:
        if (until := min(start, last)) - now >= SHORTEST_GAP:
            yield clip._replace(start=now, end=until, seconds=until - now)
        now = max(now, end)
