"""Scripted envs that know the truth about their steps, and a plain list to compare the buffer with."""

import contextlib
import itertools
import sys
from dataclasses import dataclass

import pytest
import torch
from tensordict import NonTensorStack, TensorDict


@dataclass(frozen=True)
class Step:
    """`run` names an unbroken stretch of one episode. The buffer is never told it."""

    id: int
    run: int
    env: int
    count: int
    observation: float
    next_observation: float
    ending: str = ""


class Envs:
    def __init__(self):
        self.ids = itertools.count(1)
        self.states = {}

    def reset(self, env, source=0):
        self.states[source, env] = (next(self.ids), 0, float(next(self.ids)))

    def step(self, env, event="", source=0):
        if event == "reset" or (source, env) not in self.states:
            self.reset(env, source)
        run, count, observation = self.states[source, env]
        if event == "gap":
            run, count, observation = next(self.ids), count + 1, float(next(self.ids))
        if event == "unseen gap":
            run, observation = next(self.ids), float(next(self.ids))
        if event == "changed":
            observation = -observation
        ending = event if event in ("terminated", "truncated", "restarted") else ""
        step = Step(next(self.ids), run, env, count, observation, float(next(self.ids)), ending)
        self.states[source, env] = (run, count + 1, step.next_observation)
        if ending:
            self.reset(env, source)
        return step

    def steps(self, count, env=0):
        return [self.step(env) for _ in range(count)]


def batch(steps):
    def column(value, dtype):
        return torch.tensor([[value(step)] for step in steps], dtype=dtype)

    def observation(value):
        return {
            "position": column(value, torch.float32).repeat(1, 2),
            "mission": NonTensorStack(*(f"go to {value(step)}" for step in steps)),
        }

    return TensorDict(
        {
            "observation": observation(lambda step: step.observation),
            "env_index": torch.tensor([step.env for step in steps]),
            "step_count": column(lambda step: step.count, torch.int64),
            "is_init": column(lambda step: step.count == 0, torch.bool),
            "action": torch.tensor([step.id for step in steps]),
            "next": {
                "observation": observation(lambda step: step.next_observation),
                "reward": column(lambda step: step.id, torch.float32),
                "terminated": column(lambda step: step.ending == "terminated", torch.bool),
                "truncated": column(lambda step: step.ending in ("truncated", "restarted"), torch.bool),
                "done": column(lambda step: bool(step.ending), torch.bool),
                "restarted": column(lambda step: step.ending == "restarted", torch.bool),
            },
        },
        [len(steps)],
    )


class Model:
    def __init__(self, capacity):
        self.capacity = capacity
        self.all = []

    def extend(self, steps):
        self.all += [step for step in steps if step.ending != "restarted"]

    @property
    def stored(self):
        return range(len(self.all))[-self.capacity :]

    def ahead(self, index, length):
        return [step for step in self.all[index:] if step.run == self.all[index].run][:length]

    def starts(self, length):
        return {index for index in self.stored if len(self.ahead(index, length)) == length}

    def check(self, sample, n_step, gamma):
        assert set(sample["index"].tolist()) <= set(self.stored)
        windows = [self.ahead(index, n_step) for index in sample["index"].tolist()]
        expected = batch([window[0] for window in windows])
        expected["next"] = batch([window[-1] for window in windows])["next"]
        returns = [sum(gamma**k * step.id for k, step in enumerate(window)) for window in windows]
        discounts = [0 if window[-1].ending == "terminated" else gamma ** len(window) for window in windows]
        assert sample["next", "reward"][:, 0].tolist() == pytest.approx(returns)
        assert sample["discount"][:, 0].tolist() == pytest.approx(discounts)
        reward = ("next", "reward")
        assert plain(sample.exclude("index", "weight", "discount", reward)) == plain(expected.exclude(reward))


def plain(td, prefix=()):
    """Return a TensorDict as something that `==` compares exactly."""
    found = {prefix: tuple(td.batch_size)}
    for key, value in td.items():
        if isinstance(value, TensorDict):
            found.update(plain(value, (*prefix, key)))
        else:
            found[(*prefix, key)] = (value.dtype if torch.is_tensor(value) else None, repr(value.tolist()))
    return found


@contextlib.contextmanager
def ctrl_c_at_line(number):
    """Raise KeyboardInterrupt before that many-th line of the replay package, and catch it.

    Yields a list that is empty if the block ended first.
    """
    lines, fired = itertools.count(), []

    def trace(frame, event, argument):
        if not frame.f_globals.get("__name__", "").startswith("envpool_svc.replay"):
            return None
        if event == "line" and frame.f_code.co_name != "_remove" and next(lines) == number:
            fired.append(True)
            raise KeyboardInterrupt
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        yield fired
    except KeyboardInterrupt:
        assert fired
    else:
        assert not fired
    finally:
        sys.settrace(before)
