"""`--retain`: keep a model good at general speech while it is fine-tuned on other speech.

Each step also takes a batch of the general speech, on which the model is pulled towards the starting model's outputs.
Li and Hoiem, 2016, "Learning without Forgetting". A held-out part of that speech is scored before and after.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from minasr.config import TrainConfig
from minasr.core.masking import valid_mask
from minasr.core.types import Batch, Output, UserError
from minasr.data.checks import Unusable, shared_audio
from minasr.data.corpus import Corpus, hold_out
from minasr.data.loader import Step
from minasr.data.sampler import Position
from minasr.distributed import World
from minasr.fast.inference import for_inference
from minasr.models.checkpoint import Checkpoint
from minasr.text.labels import restyle
from minasr.training.corpora import Checker, Data, label_problem, name_held_out_audio
from minasr.training.loaders import make_loader, make_sampler
from minasr.training.origin import FromInit
from minasr.utils import log, plural

KL_WEIGHT = 0.5
SCORED_CLIPS = 50


class GeneralBatch(Batch):
    """A batch of the general speech, on which the model learns the starting model's outputs and not the labels."""


class Distilling(nn.Module):
    """A model whose loss, on a `GeneralBatch`, is its divergence from the teacher."""

    def __init__(self, student: nn.Module, teacher_logits: Callable[[Batch, Output], Tensor]) -> None:
        super().__init__()
        self.student, self.teacher_logits = (
            student,
            teacher_logits,
        )  # the teacher is no submodule, and stays in eval mode

    def forward(self, batch: Batch) -> Output:
        # With dropout off, the pull is zero at the start and has no noise.
        is_general = isinstance(batch, GeneralBatch)
        output = self.student.train(not is_general)(batch)
        if not is_general:
            return output
        with torch.no_grad():
            wanted = self.teacher_logits(batch, output).float().log_softmax(dim=-1)  # (B, T, V)
        found = output.logits.float().log_softmax(dim=-1)
        divergence = F.kl_div(found, wanted, reduction="none", log_target=True).sum(dim=-1)  # (B, T)
        loss_sum = KL_WEIGHT * (divergence * valid_mask(output.lengths, divergence)).sum()
        return replace(output, loss_sum=loss_sum, count=0)  # the step's loss is still divided by its labels' tokens


@dataclass
class Retention:
    config: TrainConfig  # the run's, without what applies only to its own corpora
    teacher: Checkpoint  # the starting model
    rehearsed: Corpus
    scored: Corpus

    def wrap(self, model: nn.Module, world: World) -> nn.Module:
        teacher = for_inference(self.teacher.model.to(world.device), world.device, "fp32", self.config.fast)
        return Distilling(model, partial(self.teacher.family.teacher_logits, teacher))

    def added_to(self, steps: Iterator[Step], steps_done: int, world: World, split_seconds: float) -> Iterator[Step]:
        """The same steps, each with as much general speech again. Its position follows from the step's number."""
        sampler = replace(make_sampler(self.config, self.teacher, self.rehearsed, world), split_seconds=split_seconds)
        loader = make_loader(self.config, self.teacher, self.rehearsed, None, Unusable())
        general = loader.steps(islice(sampler.steps(Position()), steps_done, None))
        for step, extra in zip(steps, general, strict=False):
            batches = step.batches + [GeneralBatch(*batch) for batch in extra.batches]
            yield Step(batches, step.clips + extra.clips, step.position)


def open_retention(config: TrainConfig, origin: FromInit, data: Data, world: World, folder: Path) -> Retention:
    teacher = origin.start_again(config, data.vocabulary_source)
    if teacher.random_weights != "none":
        raise UserError(
            "--retain keeps what a model can do, and this run starts with a new output layer. Leave it out."
        )
    config = replace(config, weights=None, noise=None, speed_perturb=False, keep_empty=False, max_seconds=None)
    config = replace(config, in_order=False)
    checker = Checker(config, folder / "unusable-retain.jsonl" if world.rank == 0 else None, world=world)
    clips = checker.read(config.retain, "train")
    checker.enforce_limit("--retain", len(clips))
    rehearsed, scored, _ = hold_out(teacher.family.with_languages(teacher, clips), None, config.seed)
    if teacher.family.has_own_style(teacher):  # both models read the same label, so it need only be near their style
        rehearsed = Corpus(clip._replace(text=restyle(clip.text, "")) for clip in rehearsed)

    # A long clip would take more memory than the run's own batches do.
    longest = min(max(config.batch_seconds or 0, float(data.train.seconds.max()), 15), teacher.family.max_seconds)
    usable = Corpus(clip for clip in rehearsed if not label_problem(teacher, clip, longest))
    if not len(usable):
        raise UserError(
            f"--retain has no clip of up to {longest:g} s that this model can train on. Give another corpus."
        )
    digests = data.checker.digests | checker.digests
    if shared := shared_audio(usable, data.valid, {}):
        raise UserError(f"--retain holds validation audio, such as {shared[0].where}. Give other speech.")
    name_held_out_audio("--retain", usable, data, digests)
    scored = scored.sample(SCORED_CLIPS)
    log.info(
        "Of --retain, %s are rehearsed and %s held out for scoring. %d more are too long or do not fit the model.",
        *(plural(len(usable), "clip"), len(scored), len(rehearsed) - len(usable)),
    )
    return Retention(config, teacher, usable, scored)
