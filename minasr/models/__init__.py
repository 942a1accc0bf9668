"""The neural networks. They take plain values, do no I/O, and use Hugging Face's parameter names."""
