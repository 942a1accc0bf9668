"""`minasr lm`: an n-gram language model over a checkpoint's own tokens, from plain text."""
