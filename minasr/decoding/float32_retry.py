"""Rounding to int8 can tip a clip into a repetition loop of hundreds of words. So float32 decides on each loop."""

from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np

from minasr.core.types import UserError
from minasr.fast.inference import for_inference
from minasr.models.checkpoint import Checkpoint
from minasr.models.loading import load_trained
from minasr.models.surgery import weight_checksums
from minasr.options import DecodeOptions
from minasr.records import Decoded
from minasr.text.repetition import is_loop
from minasr.utils import log


class Float32Retry:
    """The float32 weights are read again at the first loop, so that they take no memory until then."""

    def __init__(self, rounded: Checkpoint, checksums: list[int]) -> None:
        self.rounded, self.checksums = rounded, checksums
        folder = Path(rounded.files.source).expanduser()
        self.source = folder.absolute() if folder.exists() else rounded.files.source

    @cached_property
    def exact(self) -> Checkpoint | None:
        try:
            model = load_trained(self.source).model
            if weight_checksums(model) != self.checksums:  # as when a run saves a new best/
                raise UserError(f"{self.source} has changed since it was loaded.")
        except UserError as error:
            log.warning("Transcripts that loop in int8 stay as they are: %s", error)
            return None
        return replace(self.rounded, model=for_inference(model, self.rounded.device, "fp32"))

    def retry_loops(
        self,
        transcripts: list[Decoded],
        waves: list[np.ndarray],
        languages: list[str | None],
        options: DecodeOptions,
    ) -> list[Decoded]:
        rows = [row for row, transcript in enumerate(transcripts) if is_loop(transcript.text)]
        if not rows or self.exact is None:
            return transcripts
        again = self.exact.family.decode_batch(
            self.exact, [waves[row] for row in rows], [languages[row] for row in rows], options
        )
        by_row = dict(zip(rows, again, strict=True))
        return [by_row.get(row, transcript) for row, transcript in enumerate(transcripts)]
