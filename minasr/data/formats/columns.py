"""To be deleted once nothing imports it: see minasr.data.formats.rows."""

from minasr.data.formats.rows import FORMULA, ID_NAMES, NO_AUDIO, role_of, simplified  # noqa: F401
