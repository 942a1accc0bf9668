"""Text alone: normalisers, the style of labels, and repetition loops."""
