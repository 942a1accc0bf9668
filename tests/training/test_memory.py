"""Fitting a batch into memory."""

import math

import numpy as np
import pytest
import torch

from minasr.core.types import UserError
from minasr.data.sampler import one_clip_each
from minasr.training import memory

from helpers import NO_RANDOMNESS, run_training, set_up_trainer


def test_splitting_in_pretraining_claims_no_equal_gradient(quick, folders, caplog):
    with set_up_trainer(**quick | {"model": "pretrain", "init": folders["pretrained"]}, split_seconds=1) as trainer:
        memory.split_batches_to_fit(trainer)
    assert "diversity loss" in caplog.text and "gradient is the same" not in caplog.text


def test_the_trial_step_uses_every_layer(quick, monkeypatch):
    seen, count = [], memory._activation_bytes
    monkeypatch.setattr(memory, "_activation_bytes", lambda *args: seen.append(count(*args)) or seen[-1])
    for layerdrop in (0.0, 0.9):
        with set_up_trainer(**quick, layerdrop=layerdrop) as trainer:
            memory.split_batches_to_fit(trainer)
    assert seen[0] == seen[1]


def test_a_batch_that_does_not_fit_is_split_to_the_same_gradient(quicker, monkeypatch, caplog):
    settings = quicker | NO_RANDOMNESS | {"batch_seconds": 8, "max_steps": 1}
    whole = run_training(**settings)[2].metrics
    monkeypatch.setattr(memory, "available_memory", lambda: 3e6)
    split = run_training(**settings | {"out": "split"})[2].metrics
    assert "go through in parts" in caplog.text and split == pytest.approx(whole, rel=1e-5)
    monkeypatch.setattr(memory, "available_memory", lambda: 1e3)
    with pytest.raises(UserError, match="does not fit in memory"):
        run_training(**settings | {"out": "hopeless"})


@pytest.mark.parametrize(("room", "seconds"), [(480, math.inf), (479, 240), (100, 60), (31, 30), (29, None)])
def test_the_largest_batch_that_fits_a_fake_memory_count(room, seconds):
    assert memory.largest_that_fits(lambda tried: tried <= room, wanted=480, longest=30) == seconds


def test_a_resumed_run_does_not_reserve_adamws_moments_again():
    weight = torch.nn.Parameter(torch.zeros(10))
    optimizer = torch.optim.AdamW([weight])
    assert memory.moments_to_come(optimizer) == 80
    weight.sum().backward(), optimizer.step()
    assert memory.moments_to_come(optimizer) == 0


def test_the_probe_tries_the_longest_clip_and_the_fullest_batch():
    examples = one_clip_each(np.array([5.0, 11.0, 5.0, 5.0, 1.0, 5.0]))
    tried = [examples.costs[rows].tolist() for rows in memory.heaviest_batches(examples, 20)]
    assert tried == [[11], [5, 5, 5, 5]]


@pytest.mark.parametrize(("room", "seconds"), [(600, math.inf), (500, 240), (100, 60), (31, 30)])
def test_sharded_ranks_never_try_a_batch_that_does_not_fit(room, seconds):
    def share_used(tried):
        assert tried <= room
        return tried / room

    assert memory.largest_by_growing(share_used, wanted=480, longest=30) == seconds


def test_running_out_of_memory_before_step_one_gives_the_cure(quick, monkeypatch):
    def run_out(*arguments):
        raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr("minasr.training.memory.try_batch", run_out)
    with pytest.raises(UserError, match="--checkpointing"):
        run_training(**quick, split_seconds=1)
