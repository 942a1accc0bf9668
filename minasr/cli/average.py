"""`minasr average`: one model whose weights are a mean of several."""

from argparse import Namespace
from pathlib import Path

from safetensors import SafetensorError

from minasr.cli.text import say
from minasr.core.types import UserError, cause_of
from minasr.files import replace_folder
from minasr.models.averaging import average


def run(options: Namespace) -> int:
    out = options.out.resolve()

    def refuse_if_taken() -> None:
        if out.exists() and (not out.is_dir() or any(out.iterdir())):
            raise UserError(f"{options.out} exists already. Choose a new or empty --out.")

    def fill(folder: Path) -> None:
        checkpoint.save(folder)
        refuse_if_taken()

    refuse_if_taken()
    checkpoint = average(options.checkpoints, options.weights or [1.0] * len(options.checkpoints))
    try:
        replace_folder(out, fill)
    except (OSError, SafetensorError) as error:
        cause = getattr(error, "strerror", None) or cause_of(error)
        raise UserError(f"{options.out} cannot be written: {cause}. Make room, or choose another --out.") from None
    say(f"Wrote {options.out}. It has not been scored: compare it with its parts by `minasr eval --compare`.")
    return 0
