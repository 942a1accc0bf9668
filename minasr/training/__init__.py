"""A training run, built on the core's loop. Start at train.py for its stages, and trainer.py for a step."""
