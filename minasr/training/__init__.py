"""The training loop (loop.py), and the run that is wrapped around it (run.py)."""
