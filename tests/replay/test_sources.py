"""Which rows are joined: gaps, rewritten observations, and pools that share a source."""

import contextlib
import copy
import itertools
import pickle
import random

import numpy as np
import pytest
import torch
from tensordict import NonTensorData, NonTensorStack

from envpool_svc import AsyncEnvPool, ReplayBuffer
from envpool_svc.normalization import RunningNorm
from tests.replay.labelled import Blank, Labelled
from tests.replay.model import Envs, Model, batch, plain
from tests.replay.test_buffer import numbers


def links(buffer):
    """Return the pairs of indices in which the second row follows the first."""
    storage = buffer._storage
    following = storage.ring.following
    pairs = ((index, following[index % buffer.capacity]) for index in storage.stored)
    return {(index, int(storage.indices(slot))) for index, slot in pairs if slot >= 0}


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
def test_pools_that_observations_cannot_tell_apart_are_never_joined(observe, count):
    buffer, pools = ReplayBuffer(100), []
    for start in range(0, 5 * count, count):
        for pool in range(2):
            buffer.extend(labelled(pool, start, count, observe))
            pools += [pool] * count
        assert all(pools[first] == pools[second] for first, second in links(buffer))
    assert len(links(buffer)) == 10 * (count - 1)


def test_a_pool_that_joins_at_the_next_step_of_another_is_never_joined_to_it():
    buffer = ReplayBuffer(20, seed=0)
    for pool, start in ((0, 0), (1, 2), (0, 2), (1, 4)):
        buffer.extend(labelled(pool, start, 2, lambda steps, pool, start: steps + 100 * pool))
        assert (1, 2) not in links(buffer)
    assert links(buffer) == {(0, 1), (2, 3), (4, 5), (6, 7), (1, 4), (3, 6)}


def test_one_pool_with_resets_and_gaps_keeps_every_link():
    buffer, expected, generator = ReplayBuffer(1000), set(), random.Random(0)
    for episode in range(30):
        steps = [step for step in range(generator.randint(1, 9)) if not step or generator.random() < 0.8]
        for step in steps:
            if step - 1 in steps:
                expected.add((len(buffer) - 1, len(buffer)))
            buffer.extend(labelled(episode, step, 1, lambda steps, episode, start: steps + 100 * episode))
    assert links(buffer) == expected


@pytest.mark.parametrize(
    "observe", [lambda steps, pool, start: steps, lambda steps, pool, start: steps / (steps[0] + 1)]
)
def test_a_rollout_keeps_its_links_past_the_step_at_which_an_equal_episode_was_abandoned(observe):
    buffer = ReplayBuffer(9)
    for count in (2, 4):
        rollout = labelled(0, 0, count, lambda steps, pool, start: steps)
        buffer.extend(rollout.set("observation", observe(rollout["observation"] + 1, 0, 0) - 1).unsqueeze(0))
    assert {(2, 3), (3, 4), (4, 5)} <= links(buffer)


@pytest.mark.parametrize("steps", [1, 2])
@pytest.mark.parametrize("form", ["rollouts", "flat", "concatenated"])
def test_storing_that_resumes_at_the_next_step_of_another_episode_is_not_joined(form, steps):
    with AsyncEnvPool(Labelled, 0) as pool:
        before, _, *after = (pool.rollout(count) for count in (steps, 5, 1, 1))
    buffer = ReplayBuffer(9)
    for rollout in [torch.cat([before, *after], 1)] if form == "concatenated" else [before, *after]:
        buffer.extend(rollout.reshape(-1) if form == "flat" else rollout)
    assert links(buffer) == {(index, index + 1) for index in range(steps + 1)} - {(steps - 1, steps)}


@pytest.mark.parametrize("steps", [1, 2, 7])
@pytest.mark.parametrize("capacity", [5, 100])
def test_rows_whose_root_a_policy_normalised_are_joined_as_plain_ones_are(steps, capacity, tmp_path):
    norm, buffers = RunningNorm(3), [ReplayBuffer(capacity), ReplayBuffer(capacity)]

    def normalising(td):
        norm.update(td["observation"])
        return td.update({"observation": norm(td["observation"]), "action": td["env_index"] % 2})

    for number, policy in enumerate([None, normalising]):
        with AsyncEnvPool(Labelled, 0, num_envs=2) as pool:
            for write in range(14 // steps):
                buffers[number].extend(pool.rollout(steps, policy))
                if write == 1:
                    buffers[number].save(tmp_path)
                    buffers[number] = ReplayBuffer.load(tmp_path)
    assert (buffers[1].sample(50)["observation"] < 0).any()
    assert links(buffers[1]) == links(buffers[0]) != set()


@pytest.mark.parametrize("note", [str, lambda value: (value, [value])], ids=["text", "objects"])
def test_a_key_that_is_not_rewritten_shows_a_gap_between_rewritten_rows(note):
    buffer, parts = ReplayBuffer(9), []
    for episode, start in ((0, 0), (0, 3), (1, 6)):
        notes = [NonTensorData(note(100 * episode + step)) for step in range(start, start + 4)]
        rows = numbers(3, start)
        rows["observation"] = {"scaled": torch.zeros(3), "note": NonTensorStack(*notes[:3])}
        rows["next", "observation"] = {"scaled": torch.ones(3), "note": NonTensorStack(*notes[1:])}
        parts.append(rows)
    buffer.extend(torch.cat(parts).unsqueeze(0))
    assert links(buffer) == {(index, index + 1) for index in range(8)} - {(5, 6)}


def rewriting(td):
    return td.update({"observation": td["observation"] - 7, "action": td["env_index"] % 2})


def stepped(pool, count):
    return [pool.step_and_maybe_reset(rewriting(pool.observe()))[0] for _ in range(count)]


def received(pool, count):
    batches = []
    for _, env in itertools.product(range(count), (1, 0)):
        pool.send(rewriting(pool.observe([env])))
        batches.append(pool.recv()[0])
    return batches


def without_grad(pool, count):
    with torch.inference_mode():
        return [pool.rollout(count, rewriting).reshape(-1)]


WAYS = {
    "steps": stepped,
    "recv": received,
    "rollout": lambda pool, count: [pool.rollout(count, rewriting)],
    "groups": lambda pool, count: [pool.rollout(count, rewriting, groups=2)],
    "first ready": lambda pool, count: [pool.rollout(count, rewriting, min_get=1)],
    "in workers": lambda pool, count: [pool.rollout(count, rewriting, in_workers=True)],
    "columns": lambda pool, count: pool.rollout(count, rewriting).unbind(1),
    "time first": lambda pool, count: [pool.rollout(count, rewriting).transpose(0, 1).exclude("action")],
    "inference mode": without_grad,
}


def assert_exact(buffer):
    """Check that just those rows are joined whose infos name one pool and episode, and the next step."""
    slots = np.arange(len(buffer))
    keys = ("env_index",), ("next", "info", "episode"), ("step_count",)
    rows = list(zip(*(buffer._storage.ring.take(key, slots).ravel().tolist() for key in keys), strict=True))
    pairs = itertools.combinations(enumerate(rows), 2)
    assert links(buffer) == {(i, j) for (i, (*a, step)), (j, b) in pairs if (*a, step + 1) == b} != set()


def blank_pool(first_episode=0):
    pool = AsyncEnvPool(lambda: Blank(first_episode), 0, num_envs=2, info_keys=["episode"])
    pool.reset(seed=0)
    return pool


@pytest.mark.parametrize(
    ("way", "as_on_a_gpu"),
    [*((way, False) for way in WAYS), *((way, True) for way in ("steps", "recv", "groups"))],
)
def test_a_pools_batches_are_joined_exactly_whatever_their_observations(way, as_on_a_gpu, monkeypatch):
    """Two equally seeded pools share a source, and each resumes at the next step of another episode."""
    monkeypatch.setattr("envpool_svc.pool.tensors._device.is_accelerator", lambda device: as_on_a_gpu)
    buffer = ReplayBuffer(200)
    with blank_pool() as one, blank_pool(100) as two:
        for pool, skipped in ((one, 0), (two, 0), (one, 0), (two, 7), (one, 7), (two, 0), (two, 0), (one, 0)):
            stepped(pool, skipped)
            for transitions in WAYS[way](pool, 2):
                buffer.extend(transitions)
    assert_exact(buffer)


def test_streams_and_episodes_are_joined_exactly():
    buffer = ReplayBuffer(200)
    with blank_pool() as pool:
        buffer.extend(pool.rollout(2, rewriting))
        for _ in range(2):
            with contextlib.closing(pool.stream(7, rewriting)) as stream:
                for rollout in itertools.islice(stream, 2):
                    buffer.extend(rollout)
        for episode in pool.episodes(rewriting, [None] * 3):
            buffer.extend(episode.exclude("task_index", "repeat_index"))
    assert_exact(buffer)


def test_a_cloned_env_does_not_continue_its_old_episode():
    buffer = ReplayBuffer(20)
    with blank_pool() as pool:
        pool.reset(env_indices=[0])
        buffer.extend(pool.rollout(2))
        pool.clone(0, [1])
        buffer.extend(pool.rollout(2))
    assert_exact(buffer)


@pytest.mark.parametrize("streams", [False, True])
def test_a_loaded_pool_continues_the_saved_rows_but_not_those_of_its_twin(streams, tmp_path):
    def batches(pool):
        return pool.stream(1, rewriting) if streams else (pool.rollout(1, rewriting) for _ in range(9))

    buffer = ReplayBuffer(20)
    with blank_pool() as saved, blank_pool() as one, blank_pool() as two:
        buffer.extend(next(running := batches(saved))[0])
        buffer.save(tmp_path)
        for pool in (one, two):
            pool.load_state_dict(saved.state_dict())
        buffer, ours, twins = ReplayBuffer.load(tmp_path), batches(one), batches(two)
        for rollout in (next(ours), next(ours), list(itertools.islice(twins, 3))[-1]):
            buffer.extend(rollout[0])
        for each in (running, ours, twins):
            each.close()
    assert links(buffer) == {(0, 1), (1, 2)}


COPIES = {
    "steps": lambda rollout: [step.clone() for step in rollout.unbind(1)],
    "rows": lambda rollout: rollout.transpose(0, 1).reshape(-1).clone().split(1),
    "pickled rollout": lambda rollout: [pickle.loads(pickle.dumps(rollout))],
    "flat rollout": lambda rollout: [rollout.clone().reshape(-1)],
    "concatenated steps": lambda rollout: [torch.cat(rollout.unbind(1))],
    "time first": lambda rollout: [torch.stack(rollout.unbind(1))],
}


@pytest.mark.parametrize("capacity", [5, 500])
@pytest.mark.parametrize("form", COPIES)
def test_copies_with_rewritten_roots_are_joined_as_plain_ones_are(form, capacity, tmp_path):
    buffers = [ReplayBuffer(capacity), ReplayBuffer(capacity)]
    with AsyncEnvPool("CartPole-v1", 0, num_envs=3) as pool:
        pool.reset(seed=0)
        pool.rollout(3)
        for write, steps in enumerate((1, 1, 1, 2, 30, 2, 7)):
            for each in COPIES[form](pool.rollout(steps)):
                buffers[0].extend(each)
                buffers[1].extend(each.set("observation", each["observation"] - 7))
            if write == 1:
                buffers[1].save(tmp_path)
                buffers[1] = ReplayBuffer.load(tmp_path)
    assert links(buffers[1]) == links(buffers[0]) != set()


def test_a_gap_in_one_env_keeps_rewritten_copies_of_the_others_apart_too():
    buffer = ReplayBuffer(20)
    with blank_pool() as pool:
        buffer.extend(pool.rollout(4, rewriting).clone())
        pool.rollout(2)
        pool.reset(env_indices=[1])
        pool.rollout(5)
        buffer.extend(pool.rollout(1, rewriting).clone())
    assert buffer._storage.ring.values["step_count",][8] == 4
    assert_exact(buffer)


def test_unfinished_rows_are_not_remembered_without_end():
    buffer = ReplayBuffer(5)
    buffer.extend(numbers(400)[::2])
    assert buffer._storage.tails[0].shape[1] == 32


@pytest.mark.parametrize("capacity", [5, 6, 7, 8])
def test_a_write_larger_than_the_buffer_keeps_the_next_observations_of_rewritten_rows(capacity):
    episodes = [labelled(0, 0, 3, lambda steps, *_: steps.repeat(1, 2)) for _ in range(3)]
    transitions = torch.cat(episodes)
    transitions["observation"] = transitions["observation"] - 100
    buffer = ReplayBuffer(capacity, seed=0)
    buffer.extend(transitions)
    sample = buffer.sample(200)
    assert torch.equal(sample["next", "observation"], transitions["next", "observation"][sample["index"]])
