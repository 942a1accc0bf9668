"""Shallow fusion: `--lm` and `--hotwords` add to the scores of any family's search. Start at scorers.py."""
