"""The tiny models that shared tests run over, by their names in the `folders` fixture.

tests/models/test_registry.py fails if a registered family has none here.
"""

CTC_MODELS = ["group", "layer", "wavlm", "mms", "w2v-bert", "parakeet-ctc", "granite"]
RECOGNIZERS = [*CTC_MODELS, "tdt", "rnnt", "s2t", "whisper-deep"]
EVERY_FAMILY = [*RECOGNIZERS, "pretrained"]
