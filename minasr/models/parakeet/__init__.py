"""Parakeet: `--model transducer`, and its CTC form. Read encoder.py, transducer.py, loss.py and search.py."""
