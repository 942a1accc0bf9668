"""The minimal kit: three models, their folders and tokenizers, bucketing, the training loop, search and the WER.

examples/minimal.py uses all of it, and nothing else. It imports nothing from the rest of the package.
"""
