"""`minasr train`: all that a real run adds to the core's loop. Start at train.py."""
