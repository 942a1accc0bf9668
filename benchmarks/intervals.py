"""How often --compare calls a difference real, for simulated models: python benchmarks/intervals.py

Speakers differ in how hard they are, and each model suits some speakers more than others.
"""

import argparse

import numpy as np

from minasr.core.wer import Errors
from minasr.scoring.error_rates import paired_difference

from harness import print_table

CLIPS = 400
SPREAD_OF_SPEAKERS, SPREAD_OF_SUITING = 0.5, 0.25  # standard deviations of the logarithm of an error rate


def is_called_real(
    random: np.random.Generator, speakers: int, size_spread: float, ratio: float, by_speaker: bool
) -> bool:
    """One corpus, on which the second model has `ratio` times the first one's errors on average."""
    shares = random.lognormal(0, size_spread, speakers)
    speaker_of = np.repeat(np.arange(speakers), 1 + random.multinomial(CLIPS - speakers, shares / shares.sum()))
    lengths = random.integers(3, 25, CLIPS)
    difficulty = 0.15 * random.lognormal(0, SPREAD_OF_SPEAKERS, speakers)
    systems = []
    for scale in (1, ratio):
        rates = np.minimum(scale * difficulty * random.lognormal(0, SPREAD_OF_SUITING, speakers), 1)
        counts = random.binomial(lengths, rates[speaker_of])
        systems.append([Errors(count, 0, 0, length) for count, length in np.stack([counts, lengths], 1).tolist()])
    return paired_difference(*systems, speaker_of.tolist() if by_speaker else ()).real


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--trials", type=int, default=1000)
    trials, random = parser.parse_args().trials, np.random.default_rng(0)
    cases = {
        "equal skill": (0.0, 1.0, True),
        "equal skill, unequal sizes": (1.0, 1.0, True),
        "equal skill, speakers not named": (0.0, 1.0, False),
        "a quarter fewer errors": (0.0, 0.75, True),
    }
    table = []
    for speakers in (2, 3, 5, 10, 20, 50):
        counts = [sum(is_called_real(random, speakers, *case) for _ in range(trials)) for case in cases.values()]
        table.append([speakers, *(f"{count / trials:.1%}" for count in counts)])
    print_table(["speakers", *cases], table)


if __name__ == "__main__":
    main()
