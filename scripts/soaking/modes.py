"""The ways in which the soak test drives its pool."""

import contextlib
import random

import numpy as np

from envpool_svc import WorkerDiedError
from soaking.env import RAISE

HANG_SECONDS = 60
MODES = ("first_ready", "groups", "in_workers", "stream", "episodes", "checkpoint")
_MAX_ROLLOUT_STEPS = 40
# This is longer than any true episode, so that a wrong one ends too.
_MAX_EPISODE_STEPS = 100


class Modes:
    """Has a method for each of MODES. Each takes one short turn, and leaves no step in flight.

    Args:
        policy: what rollouts run, or None for random actions. Both sometimes give the action RAISE.
    """

    def __init__(self, pool, verifier, saboteur, seed, policy):
        self._pool, self._verifier, self._saboteur, self._policy = pool, verifier, saboteur, policy
        self._chance = random.Random(seed)

    def first_ready(self):
        batch = self._exposed(self._pool.observe)
        for _ in range(self._chance.randint(1, 200)):
            self._send(batch)
            batch = self._recv(self._chance.randint(1, self._pool.num_envs // 3))
        if self._verifier.in_flight:
            self._recv(len(self._verifier.in_flight))

    def groups(self):
        steps, groups = self._chance.randint(1, _MAX_ROLLOUT_STEPS), self._chance.randint(1, 3)
        batch = self._exposed(self._pool.rollout, steps, self._policy, groups=groups)
        self._verifier.rollout(batch, steps, self._policy)

    def in_workers(self):
        for _ in range(self._chance.randint(1, 4)):
            steps = self._chance.randint(1, _MAX_ROLLOUT_STEPS)
            batch = self._exposed(self._pool.rollout, steps, self._policy, in_workers=True)
            self._verifier.rollout(batch, steps, self._policy)

    def stream(self):
        steps = self._chance.randint(1, _MAX_ROLLOUT_STEPS)
        with contextlib.closing(self._pool.stream(steps, self._policy)) as batches:
            for _ in range(self._chance.randint(2, 5)):
                self._verifier.rollout(self._exposed(next, batches), steps, self._policy)
        # Closing the stream has discarded a batch, so the verifier no longer knows where the envs are.
        self.reset()

    def episodes(self):
        first = self._chance.randrange(10**6)
        tasks = [{"episode": first + index} for index in range(self._chance.randint(1, 30))]
        sent, played = {task["episode"]: [] for task in tasks}, []

        def policy(batch):
            actions = self._actions(len(batch))
            for episode, action in zip(batch["observation", "numbers"][:, 3].tolist(), actions, strict=True):
                sent.setdefault(episode, []).append(action)
            return np.array(actions)

        least = self._chance.randint(1, 4)
        episodes = self._pool.episodes(policy, tasks, min_get=least, max_steps=_MAX_EPISODE_STEPS)
        while (episode := self._exposed(next, episodes, None)) is not None:
            played.append(index := int(episode["task_index"][0]))
            self._verifier.episode(episode, first + index, sent[first + index])
        self._verifier.played(played, len(tasks))
        self.reset()

    def checkpoint(self):
        self._save_and_load()
        # Loaded envs report the pids of the workers that saved them, until they are reset.
        self.reset()

    def lockstep(self, steps):
        batch = self._exposed(self._pool.observe)
        for _ in range(steps):
            self._send(batch)
            batch = self._recv(self._pool.num_envs)

    def reset(self):
        self._verifier.reset(self._exposed(self._pool.reset, options={"episode": 1}))

    def _save_and_load(self):
        # A worker that dies in saving or loading fails that call, and leaves the pool usable.
        try:
            state, expected = self._exposed(self._pool.state_dict), self._verifier.state_dict()
        except WorkerDiedError:
            return
        self.lockstep(self._chance.randint(1, 10))
        try:
            self._exposed(self._pool.load_state_dict, state)
        except WorkerDiedError:
            return
        self._verifier.load_state_dict(expected)
        self.lockstep(self._chance.randint(1, 10))

    def _actions(self, count):
        actions = [self._chance.randrange(RAISE) for _ in range(count)]
        if self._saboteur.raises_due:
            self._saboteur.raises_due -= 1
            actions[self._chance.randrange(count)] = RAISE
        return actions

    def _send(self, batch):
        actions = self._actions(len(batch))
        if self._chance.random() < 0.5:
            batch = batch.select("env_index")  # The pool then supplies the transition's root itself.
        batch["action"] = np.array(actions)
        self._verifier.sent(batch["env_index"].tolist(), actions)
        self._exposed(self._pool.send, batch)

    def _recv(self, least):
        transition, following = self._exposed(self._pool.recv, least, timeout=HANG_SECONDS)
        self._verifier.received(transition, following)
        return following

    def _exposed(self, call, *args, **kwargs):
        self._saboteur.has_interrupted, self._saboteur.may_interrupt = False, True
        try:
            return call(*args, **kwargs)
        finally:
            self._saboteur.may_interrupt = False
