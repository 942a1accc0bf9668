"""Granite Speech 5: a Conformer with CTC over subwords."""
