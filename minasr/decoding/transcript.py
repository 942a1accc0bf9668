"""The public `Transcript`: what was decoded, with segments and subtitles."""

from dataclasses import dataclass, field

from minasr.align import subtitles
from minasr.align.subtitles import LINE_WIDTH, MAX_CPS, MAX_SECONDS
from minasr.core.types import UserError
from minasr.records import Decoded, Segment


@dataclass
class Transcript(Decoded):
    segments: list[Segment] = field(default_factory=list)  # made from `words`

    def __post_init__(self) -> None:
        self.segments = self.segments or subtitles.cues(self.words, text=self.text)

    def srt(self, line_width: int = LINE_WIDTH, cue_seconds: float = MAX_SECONDS, max_cps: float = MAX_CPS) -> str:
        return subtitles.srt(self._cues(line_width, cue_seconds), line_width, cue_seconds, max_cps)

    def vtt(self, line_width: int = LINE_WIDTH, cue_seconds: float = MAX_SECONDS, max_cps: float = MAX_CPS) -> str:
        return subtitles.vtt(self._cues(line_width, cue_seconds), line_width, cue_seconds, max_cps)

    def _cues(self, line_width: int, cue_seconds: float) -> list[Segment]:
        if self.text and not self.words:
            raise UserError("Subtitles need word times. Transcribe with words=True.")
        return subtitles.cues(self.words, line_width, cue_seconds, self.text)
