"""What every encoder-decoder shares."""
