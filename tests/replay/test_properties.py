import tempfile
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from envpool_svc import PoolStateError, ReplayBuffer
from envpool_svc.replay import saved
from tests.replay.model import Envs, Model, batch, plain

EVENTS = [""] * 8 + ["terminated", "truncated", "restarted", "reset", "gap", "unseen gap"]
moves = st.lists(st.tuples(st.integers(0, 2), st.sampled_from(EVENTS)), min_size=1, max_size=16)
writes = st.lists(st.tuples(st.sampled_from([0, "other"]), moves), min_size=1, max_size=6)
seeded = settings(derandomize=True, deadline=None, database=None)


def play(envs, source, moves):
    return [envs.step(env, event, source) for env, event in moves]


def check_slices(buffer, model, length, count):
    if not model.starts(length):
        with pytest.raises(PoolStateError):
            buffer.sample_slices(length, count)
        return set()
    slices = buffer.sample_slices(length, count)
    starts = slices["index"][:, 0].tolist()
    assert set(starts) <= model.starts(length)
    assert slices["action"].tolist() == [[step.id for step in model.ahead(at, length)] for at in starts]
    model.check(slices[0].to_tensordict(), 1, buffer.gamma)
    return set(starts)


@settings(seeded, max_examples=30)
@given(writes, st.integers(1, 23), st.integers(1, 4), st.booleans())
def test_samples_equal_the_list_model(writes, capacity, n_step, prioritized):
    buffer = ReplayBuffer(capacity, seed=0, n_step=n_step, gamma=0.5, prioritized=prioritized)
    envs, model = Envs(), Model(capacity)
    for source, moves in writes:
        steps = play(envs, source, moves)
        buffer.extend(batch(steps), source)
        model.extend(steps)
        assert len(buffer) == len(model.stored)
        if model.stored:
            model.check(buffer.sample(40), n_step, 0.5)
    if model.stored:
        assert set(buffer.sample(400)["index"].tolist()) == set(model.stored)


@settings(seeded, max_examples=30)
@given(writes, st.integers(1, 23), st.integers(1, 4), st.booleans())
def test_slices_are_exactly_those_of_the_list_model(writes, capacity, length, prioritized):
    buffer = ReplayBuffer(capacity, seed=0, n_step=2, prioritized=prioritized)
    envs, model = Envs(), Model(capacity)
    for source, moves in writes:
        steps = play(envs, source, moves)
        buffer.extend(batch(steps), source)
        model.extend(steps)
        check_slices(buffer, model, length, 2)
    assert check_slices(buffer, model, length, 300) == model.starts(length)


@settings(seeded, max_examples=20)
@given(writes, st.integers(1, 23), st.booleans(), st.sampled_from([1, 300, 2**20]))
def test_a_loaded_buffer_goes_on_as_the_saved_one(writes, capacity, prioritized, chunk_bytes):
    buffer = ReplayBuffer(capacity, 20, n_step=3, prioritized=prioritized, seed=1)
    envs, loaded = Envs(), None
    with tempfile.TemporaryDirectory() as path, mock.patch.object(saved, "CHUNK_BYTES", chunk_bytes):
        for source, moves in writes:
            buffer.save(path)
            loaded = ReplayBuffer.load(path)
            transitions = batch(play(envs, source, moves))
            samples = []
            for each in (buffer, loaded):
                each.extend(transitions, source)
                if len(each):
                    sample = each.sample()
                    samples.append(plain(sample))
                    if prioritized:
                        each.update_priority(sample["index"], sample["action"] % 7)
            assert samples[:1] == samples[1:]
            assert len(loaded) == len(buffer)


@settings(seeded, max_examples=20)
@given(st.lists(moves, min_size=1, max_size=6), st.integers(1, 40), st.integers(1, 3))
def test_a_streamed_run_equals_the_list_model(writes, capacity, batches_a_flush):
    envs, model = Envs(), Model(capacity)
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "run")
        with (
            mock.patch.object(saved, "_MAX_PENDING_BATCHES", batches_a_flush),
            saved.RunWriter(path) as run,
        ):
            for moves in writes:
                steps = play(envs, 0, moves)
                run.append(batch(steps))
                model.extend(steps)
        assert len(ReplayBuffer.load(path)) == run.rows == len(model.all)
        buffer = ReplayBuffer.load(path, capacity=capacity, n_step=3, gamma=0.5, seed=0)
    if model.stored:
        model.check(buffer.sample(100), 3, 0.5)
