"""Hold out part of a corpus, and crop long recordings for pre-training."""

from collections.abc import Iterator

import numpy as np

from minasr.core.types import UserError
from minasr.corpus.corpus import Corpus
from minasr.records import Clip

MOST_HELD_OUT = 2000  # clips: more would only make validation slower


def hold_out(corpus: Corpus, share: float | None, seed: int) -> tuple[Corpus, Corpus, str]:
    """-> training clips, validation clips, and how they were told apart."""
    if len(corpus) < 2:
        raise UserError("One usable clip is too few to train and validate on. Add more, or give --valid.")
    wanted = share * len(corpus) if share else min(0.1 * len(corpus), MOST_HELD_OUT)
    wanted = min(max(round(wanted), 1), len(corpus) - 1)
    random = np.random.default_rng(seed)
    numbers: dict[str | None, int] = {}
    speakers = np.fromiter((numbers.setdefault(clip.speaker, len(numbers)) for clip in corpus), int)
    sizes = np.bincount(speakers)

    chosen, total = [], 0
    for speaker in random.permutation(len(sizes)):
        fits = total + sizes[speaker] <= min(2 * wanted, len(corpus) // 2)
        if total < wanted and fits and speaker != numbers.get(None):
            chosen.append(speaker)
            total += sizes[speaker]
    if 2 * total >= wanted:
        held, how = np.isin(speakers, chosen), f"all the clips of {len(chosen)} of {len(sizes)} speakers"
    else:
        held = random.permutation(len(corpus)) < wanted
        how = "at random, so the same speakers may be on both sides"
    return corpus.select(~held), corpus.select(held), how


def into_regions(corpus: Corpus, crop: float) -> Corpus:
    """One row for each crop that a recording can give, so that an epoch covers about all of it."""

    def regions() -> Iterator[Clip]:
        for clip in corpus:
            assert clip.seconds is not None
            if clip.seconds <= crop:
                yield clip._replace(end=clip.end or clip.start + crop)  # in case the length given is too low
                continue
            edges = np.linspace(clip.start, clip.start + clip.seconds, int(clip.seconds // crop) + 1).tolist()
            for start, end in zip(edges, edges[1:], strict=False):
                yield clip._replace(start=start, end=end, seconds=crop)

    return Corpus(regions())


def random_crop(region: Clip, crop: float, random: np.random.Generator) -> Clip:
    assert region.end is not None
    start = region.start + random.uniform(0, max(region.end - region.start - crop, 0))
    return region._replace(start=start, end=min(start + crop, region.end))
