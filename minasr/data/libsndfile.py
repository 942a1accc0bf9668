"""To be deleted once nothing imports it: see minasr.data.decoders."""

from minasr.data.decoders import soundfile  # noqa: F401
