"""`minasr average`: one model whose weights are a mean of several."""

from argparse import Namespace

from minasr.cli.text import say
from minasr.core.types import UserError
from minasr.families.averaging import average


def run(options: Namespace) -> int:
    if options.out.exists() and (not options.out.is_dir() or any(options.out.iterdir())):
        raise UserError(f"{options.out} exists already. Choose a new or empty --out.")
    checkpoint = average(options.checkpoints, options.weights or [1.0] * len(options.checkpoints))
    try:
        checkpoint.save(options.out)
    except OSError as error:
        raise UserError(f"{options.out} cannot be written: {error.strerror}. Choose another --out.") from None
    say(f"Wrote {options.out}. It has not been scored: compare it with its parts by `minasr eval --compare`.")
    return 0
