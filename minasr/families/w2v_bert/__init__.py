"""w2v-BERT 2.0: `--model ctc` for a language that no recogniser knows."""
