"""Parakeet: `--model transducer`, and its CTC form. Read encoder.py, and then transducer.py."""
