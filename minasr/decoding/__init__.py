"""`minasr transcribe`: recordings of any length in, and text, word times and subtitles out."""
