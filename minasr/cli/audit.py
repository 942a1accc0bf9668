"""`minasr audit`."""

from argparse import Namespace

from minasr.auditing.audit import audit
from minasr.cli.flags import AuditFlags, given, parsed
from minasr.cli.scores import load_recognizer
from minasr.cli.text import say
from minasr.options import CorpusOptions, DecodeOptions


def run_audit(arguments: Namespace) -> int:
    flags = parsed(arguments, AuditFlags)
    result = audit(
        load_recognizer(arguments),
        flags.corpus,
        out=flags.out,
        report=flags.report,
        normalizer=arguments.normalizer,
        letters=arguments.letters,
        keep_case=arguments.keep_case,
        **given(arguments, DecodeOptions),
        **given(arguments, CorpusOptions),
    )
    say("\n".join(result.summary()))
    return 0
