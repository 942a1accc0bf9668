"""`--language` for Parakeet and Granite, which cannot be told one, and may guess wrongly from a word or two.

A transcript that comes out in another script is searched again, with only the tokens of the language's own.
"""

from functools import lru_cache

import torch
from torch import Tensor

from minasr.core.languages import language_code
from minasr.decoding.scorers import pieces_of
from minasr.models.checkpoint import Checkpoint
from minasr.models.subwords import SubwordTokenizer
from minasr.options import DecodeOptions
from minasr.text.normalizers import scripts_of_letters

LANGUAGES = {  # each script by the name that Unicode gives it
    "LATIN": "ca cs da de en es et fi fr hr hu it lt lv mt nl no pl pt ro sk sl sv tr",
    "CYRILLIC": "be bg mk ru uk",
    "GREEK": "el",
}


def script_for(checkpoint: Checkpoint, options: DecodeOptions) -> str | None:
    """The script that a transcript must be in, if any."""
    if not (options.language and options.guards and isinstance(checkpoint.tokenizer, SubwordTokenizer)):
        return None
    code = language_code(options.language)
    return next((script for script, codes in LANGUAGES.items() if code in codes.split()), None)


def tokens_to_ban(text: str, checkpoint: Checkpoint, options: DecodeOptions) -> Tensor | None:
    """(V,) True for each token of another script; or None if this text is in the right one."""
    if not (script := script_for(checkpoint, options)):
        return None
    scripts = scripts_of_letters(text)
    # Every language writes some names in Latin letters, so those are wrong only if they are most of the text.
    is_right = set(scripts) <= {script, "LATIN"} and 2 * scripts.count(script) >= len(scripts)
    return None if is_right else _foreign_tokens(pieces_of(checkpoint), script)


@lru_cache(maxsize=2)
def _foreign_tokens(pieces: tuple[bytes, ...], script: str) -> Tensor:
    return torch.tensor([bool(set(scripts_of_letters(each.decode(errors="ignore"))) - {script}) for each in pieces])


def without_tokens(log_probs: Tensor, banned: Tensor, blank: int) -> Tensor:
    """(N, V) -> the same with no banned token. The other tokens share their probability, or the blank would win."""
    is_blank = torch.arange(len(banned), device=log_probs.device) == blank
    tokens = log_probs.masked_fill(is_blank, -torch.inf)
    allowed = tokens.masked_fill(banned.to(log_probs.device), -torch.inf).log_softmax(dim=1)
    return torch.where(is_blank, log_probs, allowed + tokens.logsumexp(dim=1, keepdim=True))
