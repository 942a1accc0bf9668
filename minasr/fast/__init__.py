"""Optional transforms that make a loaded model faster on a CPU. The rest of the package works without them.

In reading order:

    replace.py               which modules may be replaced
    kernels.py               matmuls and convolutions on the fastest back end
    int8.py                  quantised linear layers
    wav2vec2.py, whisper.py  the replacements that only one model needs
    conformer.py             Parakeet's and Granite's layers, without their padding
    inference.py             `for_inference`, which puts them into a copy of a model
    training.py              `for_training`, and the replacements that have gradients
"""
