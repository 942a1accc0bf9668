"""Match a loose transcript to a long recording: for `minasr prepare`, and for `--align`."""
