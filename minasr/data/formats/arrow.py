"""To be deleted once nothing imports it: see minasr.data.audio."""

from minasr.data.audio import CHUNK_ROWS as BLOCK_ROWS  # noqa: F401
