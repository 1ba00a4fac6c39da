"""Pools that share a source."""

import copy
import random
import warnings

import pytest
import torch

from envpool_svc import AsyncEnvPool, ReplayBuffer
from tests.replay.model import Envs, Model, batch, plain
from tests.replay.test_buffer import numbers


def links(buffer):
    """Return the pairs of indices in which the second row follows the first."""
    contents = buffer._contents
    following = contents.ring.following
    pairs = ((index, following[index % buffer.capacity]) for index in contents.stored)
    return {(index, int(contents.indices(slot))) for index, slot in pairs if slot >= 0}


def true_links(model):
    return {(i, model.all.index(model.ahead(i, 2)[1])) for i in model.starts(2)}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("steps", "joined"), [(1, False), (1, True), (7, False)])
def test_two_real_pools_keep_all_their_own_links_and_no_others(steps, joined):
    shared, apart = (ReplayBuffer(300, n_step=3, seed=0) for _ in range(2))
    with AsyncEnvPool("CartPole-v1", 0, num_envs=2) as one, AsyncEnvPool("CartPole-v1", 0, num_envs=2) as two:
        one.reset(seed=0)
        two.reset(seed=10)
        for _ in range(84 // steps):
            rollouts = [pool.rollout(steps) for pool in (one, two)]
            for source, rollout in enumerate(rollouts):
                apart.extend(rollout, source)
            for rollout in [torch.cat(rollouts)] if joined else rollouts:
                shared.extend(rollout)
            assert links(shared) == links(apart)
    assert plain(shared.sample(500)) == plain(apart.sample(500))


@pytest.mark.filterwarnings("ignore:The transitions of source")
@pytest.mark.parametrize("seed", range(25))
def test_no_link_crosses_pools_in_any_order_of_writes(seed, tmp_path):
    generator = random.Random(seed)
    capacity, pools = generator.choice([15, 200]), generator.choice([2, 3, 10])
    envs, model, buffer = Envs(), Model(capacity), ReplayBuffer(capacity, n_step=3, gamma=0.5, seed=0)
    events = [""] * 12 + ["terminated", "restarted", "reset"]
    for write in range(25):
        pool = generator.randrange(pools)
        steps = [envs.step(generator.randrange(2), generator.choice(events), pool) for _ in range(4)]
        model.extend(steps)
        twin = copy.deepcopy(buffer)
        if write % 8 == 7:
            buffer.save(tmp_path)
            buffer = ReplayBuffer.load(tmp_path)
        for each in (buffer, twin):
            each.extend(batch(steps))
        assert links(twin) == links(buffer) <= true_links(model)
    assert len(links(buffer)) >= 0.7 * len(true_links(model))


def labelled(pool, start, count, observe):
    transitions = numbers(count, start).set("pool", torch.full([count], pool))
    steps = transitions["step_count"].float()
    transitions["is_init"] = steps == 0
    transitions["observation"] = observe(steps, pool, start)
    return transitions.set(("next", "observation"), observe(steps + 1, pool, start))


@pytest.mark.parametrize("count", [1, 4])
@pytest.mark.parametrize(
    "observe",
    [lambda steps, pool, start: steps, lambda steps, pool, start: (steps + 100 * pool) / (start + 1)],
    ids=["equal", "rescaled"],
)
def test_pools_that_observations_cannot_tell_apart_are_cut_and_warned_of_once(observe, count):
    buffer, pools = ReplayBuffer(100), []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for start in range(0, 5 * count, count):
            for pool in range(2):
                buffer.extend(labelled(pool, start, count, observe))
                pools += [pool] * count
            assert all(pools[first] == pools[second] for first, second in links(buffer))
    assert len(links(buffer)) == 10 * (count - 1)
    assert [(each.filename, "its own source" in str(each.message)) for each in caught] == [(__file__, True)]


@pytest.mark.filterwarnings("ignore:The transitions of source")
def test_a_pool_that_joins_at_the_next_step_of_another_is_cut_off_once_that_goes_on():
    buffer = ReplayBuffer(20, seed=0)
    for pool, start in ((0, 0), (1, 2), (0, 2), (1, 4)):
        buffer.extend(labelled(pool, start, 2, lambda steps, pool, start: steps + 100 * pool))
    assert links(buffer) == {(0, 1), (2, 3), (4, 5), (6, 7), (3, 6)}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "observe", [lambda steps, pool, start: steps, lambda steps, pool, start: steps / (start + 1)]
)
def test_one_pool_with_resets_and_gaps_is_not_taken_for_several(observe):
    buffer, expected, generator = ReplayBuffer(1000), set(), random.Random(0)
    for _ in range(30):
        steps = [step for step in range(generator.randint(1, 9)) if not step or generator.random() < 0.8]
        for step in steps:
            if step - 1 in steps:
                expected.add((len(buffer) - 1, len(buffer)))
            buffer.extend(labelled(0, step, 1, observe))
    assert links(buffer) == expected
