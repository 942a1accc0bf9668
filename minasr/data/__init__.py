"""From files on disk to batches of 16 kHz audio."""
