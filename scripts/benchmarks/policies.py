"""The policies of the rows that collect rollouts. Importing this module does not import torch.

`on_tensordicts` returns the policy for a library that stores the rollout itself. `on_arrays` returns the
trainer's part of a loop around a NumPy pool: a function that is given a batch's observations, rewards and
ends, stores them in a rollout that it allocated once, and returns the next actions.
"""

import functools
import itertools
import time
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from benchmarks.workloads import action_batches


@dataclass
class Random:
    """Each library's own random actions, for rollouts of `steps`."""

    steps: int
    device: ClassVar = "cpu"
    is_central: ClassVar = False

    def on_tensordicts(self, make_env, num_envs):
        return None


@dataclass
class Waiting:
    """Sleeps `seconds` in each call, as a caller does that waits for a GPU, and takes the fixed actions.

    With `per_env`, it sleeps that long for each env of the batch.
    """

    steps: int
    seconds: float = 0.0
    per_env: bool = False
    device: ClassVar = "cpu"
    is_central: ClassVar = False

    def on_tensordicts(self, make_env, num_envs):
        return _WaitingPolicy(self, action_batches(make_env, num_envs))

    def on_arrays(self, make_env, observations):
        batches, count = action_batches(make_env, len(observations)), len(observations)
        actions, turns = itertools.cycle(batches), itertools.cycle(range(self.steps))
        samples = observations, np.zeros(count, np.float32), np.zeros(count, bool), batches[0]
        columns = [np.empty((self.steps, *sample.shape), sample.dtype) for sample in samples]

        def act(*results):
            time.sleep(self.seconds * count if self.per_env else self.seconds)
            turn, chosen = next(turns), next(actions)
            for column, value in zip(columns, (*results, chosen), strict=True):
                column[turn] = value
            return chosen

        return act


class _WaitingPolicy:
    def __init__(self, waiting, batches):
        self._seconds, self._per_env, self._batches = waiting.seconds, waiting.per_env, batches
        self._actions_by_count = {}

    def __call__(self, td):
        count = td.batch_size[0]
        if count not in self._actions_by_count:
            import torch

            self._actions_by_count[count] = itertools.cycle(torch.tensor(self._batches[:, :count]).unbind())
        if self._seconds:
            time.sleep(self._seconds * count if self._per_env else self._seconds)
        td["action"] = next(self._actions_by_count[count])
        return td


@dataclass
class Small:
    """The small MLP, on the CPU. A NumPy pool stores nothing with it, as the bare loops store nothing."""

    steps: int
    device: ClassVar = "cpu"
    is_central: ClassVar = False

    def on_tensordicts(self, make_env, num_envs):
        from benchmarks.networks import Mlp

        return Mlp(make_env)

    def on_arrays(self, make_env, observations):
        import torch

        mlp = self.on_tensordicts(make_env, len(observations))
        return lambda observations, rewards, ends: mlp.act(torch.from_numpy(observations)).numpy()


@dataclass
class OnDevice:
    """PPO's network on `device`, where the rollout is stored too, with log-probabilities and values."""

    steps: int
    device: str
    is_central: ClassVar = True

    def on_tensordicts(self, make_env, num_envs):
        from benchmarks.networks import ActorCritic

        return ActorCritic(make_env).to(self.device)

    def on_arrays(self, make_env, observations):
        import torch

        network, count = self.on_tensordicts(make_env, len(observations)), len(observations)
        first = torch.as_tensor(observations).to(self.device)
        empty = functools.partial(torch.empty, device=self.device)
        seen, *chosen = [empty((self.steps, *x.shape), dtype=x.dtype) for x in (first, *network.act(first))]
        # Rewards and ends gather on the CPU, and cross once for each rollout.
        outcomes, turns = np.empty((2, self.steps, count), np.float32), itertools.cycle(range(self.steps))
        stored_outcomes = empty(outcomes.shape)

        def act(observations, rewards, ends):
            turn = next(turns)
            outputs = network.act(seen[turn].copy_(torch.from_numpy(observations)))
            for column, value in zip(chosen, outputs, strict=True):
                column[turn] = value
            outcomes[0, turn], outcomes[1, turn] = rewards, ends
            if turn == self.steps - 1:
                stored_outcomes.copy_(torch.from_numpy(outcomes))
            return outputs[0].cpu().numpy()

        return act
