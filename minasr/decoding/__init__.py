"""From audio to text. recognizer.py is the one path that every command takes, and decoder.py what it asks of a model.

ctc.py, transducer.py, seq2seq.py and whisper.py each decode one kind of model.
"""
