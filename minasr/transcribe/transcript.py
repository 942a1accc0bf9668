"""The public `Transcript`: what was decoded, with segments and subtitles."""

from dataclasses import dataclass, field

from minasr.core.types import UserError
from minasr.records import Decoded, Segment, Word
from minasr.transcribe import subtitles


@dataclass
class Transcript(Decoded):
    segments: list[Segment] = field(default_factory=list)  # made from `words`

    def __post_init__(self) -> None:
        self.segments = self.segments or subtitles.cues(self.words)

    def srt(self, line_width: int = subtitles.LINE_WIDTH, cue_seconds: float = subtitles.MAX_SECONDS) -> str:
        return subtitles.srt(self._timed_words(), line_width, cue_seconds)

    def vtt(self, line_width: int = subtitles.LINE_WIDTH, cue_seconds: float = subtitles.MAX_SECONDS) -> str:
        return subtitles.vtt(self._timed_words(), line_width, cue_seconds)

    def _timed_words(self) -> list[Word]:
        if self.text and not self.words:
            raise UserError("Subtitles need word times. Transcribe with words=True.")
        return self.words
