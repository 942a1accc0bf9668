"""What each runtime's file gives: the packages that it needs, and a writer for each kind of model that it runs."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from minasr.core.types import UserError
from minasr.models.checkpoint import Checkpoint

# Writes a model's files into a folder, in a precision, and returns the values that the runtime's templates need.
Writer = Callable[[Checkpoint, Path, str], dict[str, Any]]


@dataclass(frozen=True)
class Target:
    name: str  # for --to, and of its script in templates/
    package: str  # the runtime, as pip knows it
    modules: tuple[str, ...]  # that writing and running import
    writers: Mapping[type, Writer]  # by the model's class

    def writer_for(self, checkpoint: Checkpoint) -> Writer | None:
        return next((writer for kind, writer in self.writers.items() if isinstance(checkpoint.model, kind)), None)


def whisper_prompt(checkpoint: Checkpoint) -> dict[str, Any]:
    """The language and the task. Neither of Whisper's runtimes stores them with the model, so its script has them."""
    tokenizer, generation = checkpoint.tokenizer, checkpoint.model.generation
    if tokenizer.added:
        raise UserError(
            "This Whisper has added tokens, which other runtimes take for timestamps. "
            "Fine-tune one with the original vocabulary, which can spell any text."
        )
    language = generation.language and tokenizer.resolve_language(generation.language)
    return {"language": language, "task": generation.task}
