"""`minasr score`: score transcripts that are already written, by minasr or by any other system."""

from argparse import Namespace
from itertools import chain

from minasr.cli import scores
from minasr.cli.flags import READING, picked
from minasr.cli.outputs import check_outputs
from minasr.data.checks import warn_of_model_labels
from minasr.options import ReadOptions
from minasr.scoring.result import score_pairs
from minasr.scoring.transcript_files import paired, read_hypotheses, read_references
from minasr.text.normalizers import Orthography
from minasr.utils import log


def run(options: Namespace) -> int:
    reading, asked = ReadOptions(**picked(options, READING)), options.hypothesis_column
    references = read_references(options.references, reading)
    columns = scores.group_columns(options, references.clips)
    systems = [
        read_hypotheses(options.hypotheses or options.references, reading, asked, references, not options.hypotheses)
    ]
    if options.compare:
        systems.append(read_hypotheses(options.compare, reading, asked, references))
    check_outputs(chain(references.clips, *(system.clips for system in systems)), report=options.report)
    title = [f"Transcripts: {' and '.join(system.origin for system in systems)}", f"References: {references.origin}"]
    log.info("%s", "\n".join(title))
    warn_of_model_labels(references.clips)

    orthography, results = Orthography(options.letters or "", bool(options.keep_case)), []
    for system in systems:
        is_same_file = system is systems[0] and not options.hypotheses
        texts = (clip.text for clip in (system.clips if is_same_file else paired(references.clips, system.clips)))
        results.append(
            score_pairs(zip(references.clips, texts, strict=True), options.normalizer or "basic", orthography)
        )
    scores.show(options, title, columns, *results)
    return 0
