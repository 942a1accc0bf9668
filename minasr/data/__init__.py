"""From a user's files to checked clips, 16 kHz audio and batches."""
