"""Read the corpora, and check them into training, validation and test sets. `minasr check` uses this too."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from minasr.config import TrainConfig
from minasr.core.types import UserError
from minasr.data import audio, leaks
from minasr.data.checks import Digests, Unusable, is_model_labelled, measure, warn_of_model_labels
from minasr.data.corpus import Corpus, hold_out, into_regions
from minasr.data.formats.rows import are_rows
from minasr.data.formats.sources import as_list, open_corpus, own_validation_split
from minasr.data.loader import check_duration
from minasr.decoding.vad import speech_in_clip
from minasr.distributed import World
from minasr.models.checkpoint import Checkpoint
from minasr.models.registry import family_named
from minasr.options import ReadOptions
from minasr.records import Clip
from minasr.text.labels import count_tags, without_tags
from minasr.utils import digest, log, plural

LOSS_CLIPS = 48  # of the validation set, for the loss that is logged beside the WER
VAD_CLIPS = 50
SHORTEST_CROP = 0.25  # seconds, unless --min-seconds says otherwise


@dataclass
class Data:
    """A run's clips. Its `checker` lists those that were left out."""

    train: Corpus
    valid: Corpus
    valid_names: list[str]  # of the corpora that `valid` came from
    loss_clips: Corpus  # the validation clips that the loss is measured on
    vocabulary_source: Corpus  # the rows that the starting model was built for
    noises: Corpus | None
    fingerprint: str
    channels_key: str  # changes with a row's channel or track, which the fingerprint leaves out
    checker: "Checker"
    rows_read: int
    test: "TestSet | None"
    shared_clips: int = 0  # training clips that were left out, since validation or the test has their audio
    label_style: str | None = None  # of the labels as they are trained on, if the model has a style of its own

    @property
    def held_out(self) -> Corpus:
        return Corpus(chain(self.valid, self.test.clips if self.test else ()))


class TestSet(NamedTuple):
    clips: Corpus
    skipped: int  # how many more were listed, but cannot be read


def label_problem(checkpoint: Checkpoint, clip: Clip, max_seconds: float | None = None) -> str | None:
    """Why the model cannot train on a clip, or None if it can."""
    try:
        check_duration(clip, checkpoint.family.examples(checkpoint).longest(max_seconds))
        checkpoint.family.targets(checkpoint, clip)
    except UserError as error:
        return str(error).rstrip(".")
    return None


class Checker:
    """Reads corpora, and keeps a list of the rows that it leaves out."""

    def __init__(
        self, config: TrainConfig, listing: Path | None, decode: str = "brief", world: World | None = None
    ) -> None:
        self.config, self.listing, self.decode, self.world = config, listing, decode, world or World()
        family = family_named(config.model)
        self.needs_text = family.needs_text
        self.crop_seconds = None if family.needs_text else config.max_seconds or family.max_seconds
        self.unusable, self.digests = Unusable(), Digests()  # only the first rank has digests
        self.rows_read = self.unusable_before = 0  # of the corpus that was read last, and of those before it

    def read(self, sources: Any, use: str) -> Corpus:
        """The rows whose audio can be used. The first rank scans them for all."""
        self.unusable_before = len(self.unusable.rows)
        is_in_memory = sources.is_in_memory if isinstance(sources, Corpus) else are_rows(sources)
        if self.world.size == 1 or is_in_memory:  # rows in memory cannot be sent, so each rank scans its own
            return self._scan(sources, use)
        scan = cache(lambda: self._scan(sources, use).to_bytes())
        self.world.on_rank_zero(lambda: len(scan()))  # so that every rank gets its error, if it has one
        packed = self.world.broadcast_bytes(scan() if self.world.rank == 0 else b"")
        self.rows_read, unusable = self.world.on_rank_zero(lambda: (self.rows_read, vars(self.unusable)))
        self.unusable = Unusable(**unusable)
        return Corpus.from_bytes(packed)

    def _scan(self, sources: Any, use: str) -> Corpus:
        corpus = open_corpus(sources, use, self.config.read_options(self.needs_text))
        needs_text = use == "train" and self.needs_text and not self.config.keep_empty
        problems, digests = measure(corpus, self.decode, needs_text)
        self.digests |= digests
        self.rows_read = len(corpus)
        return self.unusable.remove_from(corpus, problems)

    def within_limits(self, corpus: Corpus) -> Corpus:
        """Apply --min-seconds and --max-seconds. The clips that they leave out are not counted as unusable."""
        shortest = self.config.min_seconds or (0 if self.needs_text else SHORTEST_CROP)
        longest = (self.config.max_seconds or np.inf) if self.needs_text else np.inf
        keep = (corpus.seconds >= shortest) & (corpus.seconds <= longest)
        limits = {f"under {shortest:g} s": shortest > 0, f"over {longest:g} s": longest < np.inf}
        outside = " or ".join(words for words, applies in limits.items() if applies)
        if not keep.any():
            raise UserError(f"Every clip lasts {outside}. Change --min-seconds or --max-seconds.")
        if not keep.all():
            log.info("Leaving out %s %s.", plural(int((~keep).sum()), "clip"), outside)
        corpus = corpus.select(keep)
        return into_regions(corpus, self.crop_seconds) if self.crop_seconds else corpus

    def trainable(self, corpus: Corpus, checkpoint: Checkpoint) -> Corpus:
        problems = (label_problem(checkpoint, clip, self.config.max_seconds) for clip in corpus)
        return self.unusable.remove_from(corpus, {index: problem for index, problem in enumerate(problems) if problem})

    def enforce_limit(self, what: str, usable: int, final: bool = True) -> None:
        """Stop if too many rows of the last corpus are unusable. When `final`, also warn of fewer."""
        if self.listing and self.unusable.rows:
            self.unusable.write(self.listing)
        total = max(self.rows_read, usable)  # cropping makes several rows of one
        if final or not usable or self.unusable.share(self.unusable_before, total) > self.config.max_unusable:
            self.unusable.enforce_limit(self.unusable_before, total, self.config.max_unusable, what, self.listing)

    def without_held_out(self, clips: Corpus, held_out: Corpus, name: str) -> Corpus:
        """The clips that share no audio with `held_out`. All that is trained on passes through this."""
        shared = self.world.on_rank_zero(lambda: [at for at, _ in leaks.overlaps(clips, held_out, self.digests)])
        if shared and len(shared) == len(clips) and self.config.max_steps != 0:
            raise UserError(
                f"Every clip of {name} has audio that is held out for validation or the test, so none is left to "
                f"train on. The first is {clips[0].where}. Give other recordings."
            )
        if 0 < len(shared) < len(clips):
            count, first = plural(len(shared), "clip"), clips[shared[0]].where
            log.info("Leaving out %s of %s whose audio is held out. The first is %s.", count, name, first)
            return clips.select(np.delete(np.arange(len(clips)), shared))
        return clips


def validation_sources(config: TrainConfig) -> list[str]:
    """--valid, or else the validation splits that come with the training folders."""
    if config.valid or config.valid_share:
        return as_list(config.valid)
    if found := [split for source in as_list(config.train) if (split := own_validation_split(source))]:
        log.info("With no --valid, validating on %s.", ", ".join(found))
    return found


def read_corpora(
    config: TrainConfig,
    rows: dict[str, Any],
    listing: Path | None,
    world: World | None = None,
    by_row: bool = False,
    run: Path | None = None,
) -> Data:
    """The clips whose audio can be used. `rows` may hold "train" and "valid" rows, in place of the config's.

    With no validation set some clips are held out: `by_row` with no regard to their audio, or to who labelled them.
    The `run`'s folder says what its starting model was trained on, and those clips are never scored.
    """
    checker = Checker(config, listing, world=world)
    if listing:
        listing.unlink(missing_ok=True)  # an earlier attempt's rows may have been mended
    valid_sources = rows["valid"] if "valid" in rows else validation_sources(config) or None
    valid = None if valid_sources is None else read_validation_set(valid_sources, checker)
    valid_rows_read = checker.rows_read

    train = checker.read(rows.get("train", config.train), "train")
    checker.enforce_limit("training", len(train), final=False)
    train = checker.within_limits(train)
    test = read_test_set(config, checker)  # now, since a wrong path should not wait until the run's end to be noticed
    if valid is None:
        total = plural(len(train), "clip")
        if by_row:
            train, valid, how = hold_out(train, config.valid_share, config.seed)
        else:
            train, valid, how = _split(train, test, checker, run)
        log.info("With no --valid, holding out %d of %s for validation: %s.", len(valid), total, how)
    valid = _not_trained_before(valid, "validation", checker, run)
    test = test and test._replace(clips=_not_trained_before(test.clips, "test", checker, run))

    fingerprint = f"training: {train.fingerprint()}, validation: {valid.fingerprint()}"
    noises = _read_noises(config, checker.digests) if config.noise else None
    if noises is not None:
        fingerprint += f", noise: {noises.fingerprint()}"
    if config.retain:
        fingerprint += f", retained: {open_corpus(config.retain, 'train', config.read_options()).fingerprint()}"
    choices = ((list(clip.channels), clip.track) for clip in chain(train, valid))
    channels = digest([(at, choice) for at, choice in enumerate(choices) if choice != ([], None)])
    valid_names = [] if "valid" in rows else as_list(valid_sources or config.train)
    loss_clips = valid.sample(LOSS_CLIPS) if checker.needs_text else valid
    rows_read = valid_rows_read + checker.rows_read
    return Data(train, valid, valid_names, loss_clips, train, noises, fingerprint, channels, checker, rows_read, test)


def _split(corpus: Corpus, test: TestSet | None, checker: Checker, run: Path | None) -> tuple[Corpus, Corpus, str]:
    """Hold out people's labels, if there are any, and no audio of the test set. Keep each clip with its copies."""
    config, on_rank_zero, digests = checker.config, checker.world.on_rank_zero, checker.digests
    eligible = np.array([not is_model_labelled(clip) for clip in corpus])
    eligible |= not eligible.any()
    if test:
        eligible[on_rank_zero(lambda: [at for at, _ in leaks.overlaps(corpus, test.clips, digests)])] = False
    firsts = on_rank_zero(lambda: leaks.first_of_each_group(corpus, digests))

    def split() -> tuple[Corpus, Corpus, str]:
        return hold_out(corpus, config.valid_share, config.seed, eligible if eligible.any() else None, firsts)

    # The same corpus splits as it did for the starting model. One that has changed must avoid what that has learnt.
    if run and on_rank_zero(lambda: leaks.listed_in(run / leaks.TRAINED_BEFORE, split()[1], digests)):
        eligible[on_rank_zero(lambda: leaks.listed_in(run / leaks.TRAINED_BEFORE, corpus, digests))] = False
    return split()


def _not_trained_before(clips: Corpus, use: str, checker: Checker, run: Path | None) -> Corpus:
    """Without those that the starting model was trained on, which would flatter it."""
    known = checker.world.on_rank_zero(lambda: leaks.listed_in(run / leaks.TRAINED_BEFORE, clips)) if run else []
    if not known:
        return clips
    if len(known) == len(clips):
        flag = "--test" if use == "test" else "--valid"
        raise UserError(f"{checker.config.init} was trained on every {use} clip. Give other recordings as {flag}.")
    log.info("Leaving out %s that the starting model was trained on.", plural(len(known), f"{use} clip"))
    return clips.select(np.delete(np.arange(len(clips)), known))


def read_validation_set(sources: Any, checker: Checker) -> Corpus:
    valid = checker.read(sources, "valid")
    checker.enforce_limit("validation", len(valid))
    warn_of_model_labels(valid)
    if not checker.needs_text:
        return checker.within_limits(valid)
    if blank := sum(not clip.text for clip in valid):
        log.warning("The text is empty for %s, so any word there is an error.", plural(blank, "validation clip"))
    return valid


def for_training(data: Data) -> Data:
    """The data with no held-out audio in what is trained on, and no tags in its labels. The fingerprint stays."""
    train, noises = data.checker.without_held_out(data.train, data.held_out, "--train"), data.noises
    shared = len(data.train) - len(train)
    if noises is not None:
        noises = data.checker.without_held_out(noises, data.held_out, "--noise")
        shared += len(data.noises or ()) - len(noises)
    train, loss_clips = untagged(train, data.checker.config.keep_empty), untagged(data.loss_clips, True, quietly=True)
    return replace(
        data, train=train, vocabulary_source=train, loss_clips=loss_clips, noises=noises, shared_clips=shared
    )


def untagged(corpus: Corpus, keep_empty: bool = False, quietly: bool = False) -> Corpus:
    """A row with only a tag goes whole: [inaudible] is speech, and an empty label would say that it is not."""
    if not (tags := sum(count_tags(clip.text) for clip in corpus)):
        return corpus
    plain = Corpus(clip._replace(text=without_tags(clip.text)) for clip in corpus)
    keep = np.array([keep_empty or bool(clip.text) for clip in plain])
    keep |= not keep.any()  # which is refused later, with its cause
    if not quietly:
        rows = "" if keep.all() else f", and {plural(int((~keep).sum()), 'row')} with no other text"
        log.info("Leaving %s, such as [noise] or <unk>, out of the labels%s.", plural(tags, "tag"), rows)
    return plain.select(keep)


def labelled_sample(corpus: Corpus, count: int) -> list[int]:
    """The indices of up to `count` rows that have a text, evenly spread."""

    def spread(indices: Sequence[int], most: int) -> list[int]:
        return [indices[round(at)] for at in np.linspace(0, len(indices) - 1, min(most, len(indices)))]

    return spread([index for index in spread(range(len(corpus)), 2000) if corpus[index].text], count)


def is_heard_by_vad(train: Corpus) -> bool:
    """Decoding skips what the VAD takes for no speech. A model that learns from such audio must not skip it."""
    clips = [train[index] for index in labelled_sample(train, VAD_CLIPS)]
    missed = 0
    for clip in clips:
        with suppress(UserError):  # a large corpus's bad clips are named when training meets them
            missed += not speech_in_clip(audio.read(clip))
    if missed <= len(clips) / 10:
        return True
    log.info("The VAD hears no speech in %d of %d labelled clips, so this model does without it.", missed, len(clips))
    return False


def usable_by(checkpoint: Checkpoint, data: Data, config: TrainConfig) -> Data:
    """The data without the clips whose labels this model cannot train on."""
    checker = data.checker
    train = checker.trainable(data.train, checkpoint)
    checker.enforce_limit("training", len(train))
    if checker.needs_text and not any(clip.text for clip in train):
        raise UserError("No training row has a transcript. Check the text column.")
    if config.weights and not config.unlabelled:  # a second round's weights are not the user's
        _check_each_corpus_has_rows(config, train)
    # Validation decodes every clip, but only those with a usable label have a loss.
    has_loss = np.array([not label_problem(checkpoint, clip, config.max_seconds) for clip in data.loss_clips])
    return replace(data, train=train, loss_clips=data.loss_clips.select(has_loss))


def _check_each_corpus_has_rows(config: TrainConfig, train: Corpus) -> None:
    present = {clip.corpus for clip in train}
    for number, (name, weight) in enumerate(zip(as_list(config.train), config.weights or (), strict=False)):
        if weight and number not in present:
            raise UserError(
                f"{name} has a weight, but all its rows were held out or left out. Give --valid, or check its clips."
            )


def _read_noises(config: TrainConfig, digests: Digests) -> Corpus:
    noises, unusable = open_corpus(config.noise, "train", ReadOptions(needs_text=False)), Unusable()
    problems, own_digests = measure(noises, "brief", needs_sound=True)
    digests |= own_digests
    usable = unusable.remove_from(noises, problems)
    unusable.enforce_limit(0, len(noises), config.max_unusable, "noise", None)
    return usable


def read_test_set(config: TrainConfig, others: Checker) -> TestSet | None:
    """Its unusable rows are counted apart. Its audio digests are added to `others`, to find leaks into training."""
    if not config.test:
        return None
    checker = Checker(config, None, world=others.world)
    corpus = checker.read(config.test, "test")
    checker.enforce_limit("test", len(corpus), final=False)
    if not any(clip.text for clip in corpus):
        raise UserError("No row of --test has a transcript, so it cannot be scored. Check its text column.")
    others.digests |= checker.digests
    return TestSet(corpus, len(checker.unusable.rows))
