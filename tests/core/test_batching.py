"""Bucketing."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from minasr.core.batching import plan_epoch


@given(st.lists(st.floats(0.1, 40), min_size=1, max_size=200), st.floats(1, 100), st.integers(0, 9), st.integers(0, 9))
def test_the_plan_has_every_clip_once_within_the_budget(costs, budget, seed, epoch):
    costs = np.array(costs)
    batches = plan_epoch(costs, budget, seed, epoch)
    assert sorted(np.concatenate(list(batches))) == list(range(len(costs)))
    assert all(len(batch) == 1 or len(batch) * costs[batch].max() <= budget for batch in batches)
    assert [list(batch) for batch in batches] == [list(batch) for batch in plan_epoch(costs, budget, seed, epoch)]


def test_the_plan_mixes_each_epoch_and_pads_little():
    costs = np.random.default_rng(0).uniform(1, 20, 2000)
    first, second = ({frozenset(batch) for batch in plan_epoch(costs, 100, 0, epoch)} for epoch in (0, 1))
    assert len(first & second) < 5
    assert costs.sum() / sum(len(batch) * costs[list(batch)].max() for batch in first) > 0.9
