"""`--retain`: replay general speech, to keep a model good at it while it is fine-tuned on other speech.

Each step also takes a batch of the general speech, on which the model is pulled towards the starting model's outputs.
Li and Hoiem, 2016, "Learning without Forgetting". A held-out part of that speech is scored before and after.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from minasr.core.masking import valid_mask
from minasr.core.types import Batch, Output, UserError
from minasr.data.checks import Unusable
from minasr.data.corpus import Corpus, hold_out
from minasr.data.loader import Step
from minasr.data.sampler import Position
from minasr.distributed import World
from minasr.fast.inference import for_inference
from minasr.models.checkpoint import Checkpoint
from minasr.text.labels import restyle
from minasr.training.batches import Batching, make_loader, make_sampler
from minasr.training.corpora import Checker, Data, label_problem, untagged
from minasr.training.folder import RunFolder
from minasr.training.initial import InitialModel
from minasr.training.parallel import ReplayBatch
from minasr.training.plan import Plan
from minasr.utils import log, plural

KL_WEIGHT = 0.5
SCORED_CLIPS = 50


class Distilling(nn.Module):
    """A model whose loss, on a `ReplayBatch`, is its KL divergence from the teacher."""

    def __init__(self, student: nn.Module, teacher_logits: Callable[[Batch, Output], Tensor]) -> None:
        super().__init__()
        self.student = student
        self.teacher_logits = teacher_logits  # the teacher is no submodule, and so stays in eval mode

    def forward(self, batch: Batch) -> Output:
        # With dropout off, the divergence is zero at the start and has no noise.
        is_replay = isinstance(batch, ReplayBatch)
        output = self.student.train(not is_replay)(batch)
        if not is_replay:
            return output
        with torch.no_grad():
            teacher = self.teacher_logits(batch, output).float().log_softmax(dim=-1)  # (B, T, V)
        student = output.logits.float().log_softmax(dim=-1)
        divergence = F.kl_div(student, teacher, reduction="none", log_target=True).sum(dim=-1)  # (B, T)
        loss_sum = KL_WEIGHT * (divergence * valid_mask(output.lengths, divergence)).sum()
        return replace(output, loss_sum=loss_sum, count=0)  # the step's loss is still divided by its labels' tokens


@dataclass
class Replay:
    batching: Batching
    teacher: Checkpoint  # the starting model
    replayed: Corpus
    scored: Corpus
    world: World
    fast: bool

    def wrap(self, model: nn.Module) -> nn.Module:
        device = self.world.device
        teacher = for_inference(self.teacher.model.to(device), device, "fp32", self.fast)
        return Distilling(model, partial(self.teacher.family.teacher_logits, teacher))

    def added_to(self, steps: Iterator[Step], steps_done: int, split_seconds: float) -> Iterator[Step]:
        """The same steps, each with as much general speech again. Its position follows from the step's number."""
        sampler = make_sampler(self.batching, self.teacher, self.replayed, self.world)
        sampler.split_seconds = split_seconds
        loader = make_loader(self.batching, self.teacher, self.replayed, Unusable())
        general = loader.steps(islice(sampler.steps(Position()), steps_done, None))
        for step, extra in zip(steps, general, strict=False):
            batches = step.batches + [ReplayBatch(*batch) for batch in extra.batches]
            yield Step(batches, step.clips + extra.clips, step.position)


def open_replay(plan: Plan, initial: InitialModel, data: Data, folder: RunFolder) -> Replay:
    config, own = plan.settings, plan.batching
    teacher = initial.load_copy(config, data.vocabulary_source)
    if teacher.random_weights != "none":
        raise UserError("--retain keeps what a model can do, and this run has a new output layer. Leave it out.")
    checker = Checker(replace(config, keep_empty=False), folder.listing("unusable-retain.jsonl"), world=folder.world)
    clips = checker.read(config.retain, "train")
    checker.enforce_limit("--retain", len(clips))
    general, scored, _ = hold_out(teacher.family.examples(teacher).with_languages(clips), None, config.seed)
    scored = scored.sample(SCORED_CLIPS)
    data.checker.digests |= checker.digests
    replayed = untagged(data.checker.without_held_out(general, Corpus(chain(data.held_out, scored)), "--retain"))
    data.shared_clips += len(general) - len(replayed)
    if teacher.has_own_style:  # both models read the same label, so it need only be near their style
        replayed = Corpus(clip._replace(text=restyle(clip.text, "")) for clip in replayed)

    # A long clip would take more memory than the run's own batches do.
    longest = min(max(own.batch_seconds, float(data.train.seconds.max()), 15), teacher.family.max_seconds)
    usable = Corpus(clip for clip in replayed if not label_problem(teacher, clip, longest))
    if not len(usable):
        raise UserError(f"--retain has no clip of up to {longest:g} s that this model can learn. Give another corpus.")
    log.info(
        "Of --retain, %s are replayed and %s held out for scoring. %d more are too long or do not fit the model.",
        *(plural(len(usable), "clip"), len(scored), len(replayed) - len(usable)),
    )
    batching = Batching(own.seed, own.batch_seconds, own.accumulate, own.packing, own.workers)  # with no augmentation
    return Replay(batching, teacher, usable, scored, folder.world, plan.hardware.fast)
