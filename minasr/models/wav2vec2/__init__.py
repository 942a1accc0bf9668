"""wav2vec2 and its variants: `--model ctc` and `--model pretrain`."""
