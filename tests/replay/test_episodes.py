"""Whole episodes, and the rows that only reset an env."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from envpool_svc import AsyncEnvPool, ReplayBuffer, SpecError
from envpool_svc.replay.saved import RunWriter
from tests.replay.labelled import Labelled
from tests.replay.model import Envs, Model, Step, batch, plain
from tests.replay.test_buffer import numbers
from tests.replay.test_properties import play, writes


@settings(max_examples=40)
@given(writes, st.integers(1, 60))
def test_episodes_are_exactly_the_whole_ones_of_the_list_model(writes, capacity):
    envs, model, buffer = Envs(), Model(capacity), ReplayBuffer(capacity, n_step=3)
    for source, moves in writes:
        steps = play(envs, source, moves)
        buffer.extend(batch(steps), source)
        model.extend(steps)
    runs = [model.ahead(index, 100) for index in model.stored if model.all[index].count == 0]
    assert list(map(plain, buffer.episodes())) == [plain(batch(run)) for run in runs if run[-1].ending]


def test_a_pools_episodes_come_whole_and_draw_nothing():
    buffer, twin = ReplayBuffer(24, seed=0), ReplayBuffer(24, seed=0)
    assert list(buffer.episodes()) == []
    with AsyncEnvPool(Labelled, 0, num_envs=2) as pool:
        rollout = pool.rollout(13)
    for each in (buffer, twin):
        each.extend(rollout)
    expected = [rollout[0, 5:10], rollout[1, :6], rollout[1, 6:12]]
    assert list(map(plain, buffer.episodes())) == list(map(plain, expected))
    assert plain(buffer.sample(9)) == plain(twin.sample(9))


def test_an_episode_that_is_overwritten_during_the_iteration_is_left_out():
    def episode(label):
        transitions = numbers(2).set("label", torch.full([2], label))
        transitions["next", "terminated"][1] = True
        return transitions

    buffer = ReplayBuffer(6)
    buffer.extend(torch.cat([episode(label) for label in range(3)]))
    episodes = buffer.episodes()
    first = next(episodes)
    buffer.extend(torch.cat([episode(3), episode(4)]))
    assert [each["label"].tolist() for each in (first, *episodes)] == [[0, 0], [2, 2]]


def next_step_autoreset(envs, env, events):
    """Return an env's rows, with one that only resets it after each episode's end."""
    rows = []
    for event in events:
        rows.append(step := envs.step(env, event))
        if step.ending:
            rows.append(Step(0, 0, env, step.count + 1, step.next_observation, envs.states[0, env][2]))
    return rows


def marked(steps):
    return batch(steps).set(("next", "skipped"), torch.tensor([[not step.id] for step in steps]))


@pytest.mark.parametrize("form", ["rollout", "steps", "rows"])
def test_skipped_rows_and_their_key_are_not_stored(form, tmp_path):
    envs, model = Envs(), Model(20)
    rows = [
        next_step_autoreset(envs, 0, ["terminated", "", "", "truncated", ""]),
        next_step_autoreset(envs, 1, ["truncated", "", "terminated", "", ""]),
    ]
    if form == "rollout":
        batches = [torch.stack([marked(steps) for steps in rows])]
        model.extend(step for steps in rows for step in steps if step.id)
    else:
        writes = list(zip(*rows, strict=True))
        model.extend(step for steps in writes for step in steps if step.id)
        writes = writes if form == "steps" else [[step] for steps in writes for step in steps]
        batches = [marked(steps) for steps in [[rows[0][1]], *writes]]
    settings = {"n_step": 3, "gamma": 0.5, "seed": 0}
    buffer = ReplayBuffer(20, **settings)
    with RunWriter(tmp_path) as run:
        for transitions in batches:
            buffer.extend(transitions)
            run.append(transitions)
            assert ("next", "skipped") in transitions
    for each in (buffer, ReplayBuffer.load(tmp_path, **settings)):
        assert len(each) == run.rows == 10
        model.check(each.sample(200), 3, 0.5)
        assert sorted(map(len, each.episodes())) == [1, 1, 2, 3]


def test_batches_with_and_without_the_key_go_together_and_a_bad_one_is_refused():
    envs, buffer = Envs(), ReplayBuffer(9)
    buffer.extend(batch(envs.steps(2)))
    buffer.extend(marked(envs.steps(2)))
    with pytest.raises(SpecError, match="'next/skipped'"):
        buffer.extend(batch(envs.steps(2)).set(("next", "skipped"), torch.zeros(2, 3)))
    assert len(buffer) == 4
    assert buffer.sample_slices(4, 1)["index"].tolist() == [[0, 1, 2, 3]]
