"""`minasr export`."""

from argparse import Namespace

from minasr.cli.flags import ExportFlags, given, parsed
from minasr.cli.text import say
from minasr.exporting.export import export
from minasr.options import CorpusOptions
from minasr.utils import shell_command


def run_export(arguments: Namespace) -> int:
    flags = parsed(arguments, ExportFlags)
    proof = export(
        flags.checkpoint,
        to=flags.to,
        out=flags.out,
        data=flags.data,
        precision=flags.precision,
        language=arguments.language,
        **given(arguments, CorpusOptions),
    )
    say("\n".join([f"Wrote {flags.out}, and ran it in {flags.to}.", *proof.lines()]))
    say("\nNext:\n  " + shell_command("python", flags.out / "transcribe.py", "AUDIO"))
    return 0
