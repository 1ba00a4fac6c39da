"""Seeded random programs run on a pool, and on a model that knows the one right value of every row."""

import os
import random
import signal
from collections import Counter, deque
from functools import partial

import pytest
import torch
from tensordict import TensorDict

from envpool_svc import AsyncEnvPool, EnvError, PoolStateError
from envpool_svc.protocol import signals
from tests.engine.test_lifetime import interrupt_at
from tests.model.env import BRITTLE, FAIL, ModelEnv, episode_length, truncates
from tests.processes import eventually, is_gone
from tests.templates import pool_with_torch

SHARES = [range(2), range(2, 4), range(4, 5)]
ALL = list(range(5))
WAYS = [{}, {"min_get": 1}, {"min_get": 3}, {"groups": 2}, {"groups": 3}]


class Model:
    """One env, as the caller must see it."""

    def __init__(self, index):
        self.index, self.level = index, 0
        self.sent = deque()  # The action, level and number of each step that has not come back.
        self.sends = self.last_failure = 0
        self.may_be_lost = ()  # After a kill, exactly one of the steps with these numbers is marked.
        self.needs_reset = True

    def reset(self):
        self.observation, self.needs_reset, self.may_be_lost = [self.index, self.level, 0, -1], False, ()
        self.sent.clear()

    def send(self, action):
        self.sends += 1
        self.sent.append((action, self.level, self.sends))

    def check_input(self, row):
        count = self.observation[2]
        assert observed(row) == self.observation
        assert (row["env_index"], row["step_count"], row["is_init"]) == (self.index, count, count == 0)

    def check_transition(self, row, autoreset):
        action, level, number = self.sent.popleft()
        self.check_input(row)
        after, count = row["next"], self.observation[2] + 1
        is_lost = bool(after.get("restarted", False))
        if number in self.may_be_lost and action != FAIL:
            assert is_lost or number != self.may_be_lost[-1]
            self.may_be_lost = () if is_lost else self.may_be_lost
        else:
            assert is_lost == (action == FAIL)
        if is_lost:
            reward, terminated, truncated = 0, False, True
        else:
            self.observation, ends = [self.index, level, count, action], count == episode_length(self.index)
            reward, truncated = 10 * count + action, ends and truncates(self.index)
            terminated = ends and not truncated
        assert (row["action"], observed(after), after["reward"]) == (action, self.observation, reward)
        done = terminated or truncated
        assert (after["terminated"], after["truncated"], after["done"]) == (terminated, truncated, done)
        if done and autoreset:
            self.observation = [self.index, level, 0, -1]
        self.needs_reset = done and not autoreset


def observed(row):
    seen = row["observation"]
    return seen.tolist() if torch.is_tensor(seen) else seen["who"].tolist() + seen["when"].tolist()


class Program:
    """Each method in CALLS makes one random call of the pool, and checks what comes back."""

    CALLS = ("reset", "step", "step", "send", "send", "recv", "recv", "rollout", "remote", "move", "misuse")

    def __init__(self, pool, restarts, seed, in_workers=False):
        self.in_workers = in_workers
        self.planned = False  # Whether the steps in `sent` are those of a rollout that the workers run.
        self.pool, self.restarts, self.chance = pool, restarts, random.Random(seed)
        self.models = [Model(env) for env in ALL]
        self.seen = Counter()
        self.given = None  # The last input batch of all envs, while it is current.

    def run(self, length):
        self.recover()
        for _ in range(length):
            call, trouble = getattr(self, self.chance.choice(self.CALLS)), self.chance.random()
            line = self.chance.randrange(self.chance.choice([60, 400]))
            if trouble < 0.06:
                if interrupt_at(line, call):
                    self.seen["interrupt"] += 1
                    self.recover()
            elif trouble < 0.2 and self.restarts and call in (self.step, self.send, self.recv, self.rollout):
                self.with_kill(line, call)
            else:
                call()
        return self.seen

    def recover(self):
        self.pool.set_attr("level", 0)
        for model in self.models:
            model.level = 0
        self.reset(ALL)

    def with_kill(self, line, call):
        worker = self.chance.randrange(len(SHARES))
        victims = [self.models[env] for env in SHARES[worker]]
        # Two faults of one env may share a mark, and then its rows would have more than one right value.
        if any(model.may_be_lost or any(sent[0] >= FAIL for sent in model.sent) for model in victims):
            return
        if call == self.rollout and any(model.needs_reset for model in self.models):
            return
        pid = self.pool.worker_pids[worker]

        def kill():
            os.kill(pid, signal.SIGKILL)
            assert eventually(lambda: is_gone(pid))
            self.seen["kill"] += 1
            for model in victims:
                under_way = len(model.sent) if self.planned else bool(model.sent)
                model.may_be_lost = tuple(range(model.sends + 1 - under_way, model.sends + 2))

        interrupt_at(line, partial(call, may_fail=False), kill)
        if is_gone(pid):
            # This returns once the replacement is up, so that the next kill knows its pid.
            assert self.pool.get_attr("index") == ALL

    def some(self, envs):
        if not envs or self.chance.random() < 0.5:
            return envs
        return self.chance.sample(envs, self.chance.randint(1, len(envs)))

    def idle(self):
        return [model.index for model in self.models if not (model.sent or model.needs_reset)]

    def in_flight(self):
        return [model.index for model in self.models if model.sent]

    def act(self, td, may_fail):
        actions = []
        for env in td["env_index"].tolist():
            model = self.models[env]
            # Neighbours that fail by turns have their worker replaced, which would mark other rows too.
            is_settled = not model.may_be_lost and model.sends > model.last_failure + 4
            fails = may_fail and is_settled and self.chance.random() < 0.04
            model.last_failure = model.sends if fails else model.last_failure
            actions.append(FAIL if fails else self.chance.randrange(FAIL))
            # With restarts, a failed automatic reset must change no row at all.
            if self.restarts and may_fail and is_settled and env == ALL[-1] and self.chance.random() < 0.15:
                actions[-1] = actions[-1] if fails else BRITTLE
            model.send(actions[-1])
            self.seen["error"] += fails
        return td.set("action", torch.tensor(actions))

    def input_for(self, envs, may_fail):
        given, self.given = self.given, None
        td = self.act(given if envs == ALL and given is not None else self.pool.observe(envs), may_fail)
        form = self.chance.random()
        if form < 0.7:
            return td
        return td["action"] if envs == ALL and form < 0.85 else td.select("action", "env_index")

    def check(self, transition, following=None):
        for at, env in enumerate(transition["env_index"].tolist()):
            self.models[env].check_transition(transition[at], autoreset=following is not None)
            if following is not None:
                self.models[env].check_input(following[at])
            self.seen["row"] += 1
        if following is not None and following["env_index"].tolist() == ALL:
            self.given = following

    def check_error(self, error):
        assert not self.restarts and error.env_indices
        for env in error.env_indices:
            assert self.models[env].sent.pop()[0] == FAIL
            self.models[env].needs_reset = True

    def reset(self, envs=None):
        envs, self.given = envs or self.some(ALL), None
        td = self.pool.reset(env_indices=envs)
        for at, env in enumerate(envs):
            self.models[env].reset()
            self.models[env].check_input(td[at])

    def step(self, may_fail=True):
        if not (envs := self.some(self.idle())):
            return
        td = self.input_for(envs, may_fail)
        try:
            result = (
                self.pool.step_and_maybe_reset(td) if self.chance.random() < 0.8 else [self.pool.step(td)]
            )
        except EnvError as error:
            self.check_error(error)
        else:
            assert result[0]["env_index"].tolist() == envs
            self.check(*result)

    def send(self, may_fail=True):
        if envs := self.some(self.idle()):
            self.pool.send(self.input_for(envs, may_fail))

    def recv(self, may_fail=True):
        if not (waiting := len(self.in_flight())):
            return
        least = self.chance.choice([waiting, self.chance.randint(1, waiting)])
        most = self.chance.choice([None, least])
        try:
            transition, following = self.pool.recv(least, max_get=most)
        except EnvError as error:
            self.check_error(error)
            return
        assert least <= len(transition) <= (most or waiting)
        # A step that was left over from a failed `step` call had no autoreset.
        for at, env in enumerate(transition["env_index"].tolist()):
            self.models[env].check_transition(transition[at], autoreset=bool(following["is_init"][at]))
            self.models[env].check_input(following[at])

    def rollout(self, may_fail=True):
        if self.in_flight():
            return
        self.given, steps = None, self.chance.randint(1, 4)
        for model in self.models:
            if model.needs_reset:
                model.reset()
        policy = partial(self.act, may_fail=may_fail and self.restarts)
        if self.in_workers and self.chance.random() < 0.7:
            batch = self.rollout_in_workers(steps, policy)
        else:
            batch = self.pool.rollout(steps, policy, **self.chance.choice(WAYS))
        assert batch.batch_size == (len(ALL), steps)
        for model in self.models:
            for step in range(steps):
                model.check_transition(batch[model.index, step], autoreset=True)
                self.seen["row"] += 1

    def rollout_in_workers(self, steps, act):
        plan = torch.stack([act(TensorDict(env_index=torch.tensor(ALL)))["action"] for _ in range(steps)])
        first = 10 * self.seen["in workers"]
        self.seen["in workers"] += 1

        def policy(td):
            # A carried key counts the steps, since a replacement gets the policy as it was at the call.
            turn = td.get("turn", torch.zeros_like(td["env_index"])).clamp(min=first)
            return td.update({"action": plan[turn - first, td["env_index"]], ("next", "turn"): turn + 1})

        self.planned = True
        try:
            return self.pool.rollout(steps, policy, in_workers=True)
        finally:
            self.planned = False

    def remote(self):
        envs, level = self.some(ALL), self.chance.randrange(100)
        self.pool.set_attr("level", level, envs)
        for env in envs:
            self.models[env].level = level
        assert self.pool.get_attr("level") == [model.level for model in self.models]

    def move(self):
        if envs := self.idle()[:1]:
            self.given, self.models[envs[0]].needs_reset = None, True
            self.pool.call("reset", seed=None, env_indices=envs)

    def misuse(self):
        if unfit := [env for env in ALL if env not in self.idle()]:
            with pytest.raises(PoolStateError):
                self.pool.send({"env_index": torch.tensor(unfit[:1]), "action": torch.tensor([0])})


@pytest.mark.parametrize("observation", ["array", "dict"])
@pytest.mark.parametrize(
    ("workers", "signalling", "restarts"),
    [(0, "none", False)]
    + [(len(SHARES), kind, restarts) for kind in ("x86", "portable") for restarts in (False, True)],
)
def test_every_row_of_a_random_program_has_its_one_right_value(
    monkeypatch, workers, signalling, restarts, observation
):
    if signalling == "portable":
        monkeypatch.setattr(signals, "IS_AVAILABLE", False)
    # The programs' rollouts are short. With this, the workers record some of them, and the parent the others.
    monkeypatch.setattr("envpool_svc.pool.rollouts._rollout._MIN_SHARED_STEPS", 2)
    make = partial(ModelEnv, observation == "dict")
    with AsyncEnvPool(make, workers, num_envs=len(ALL), max_restarts=10**6 * restarts) as pool:
        seeds = range(int(os.environ.get("MODEL_PROGRAMS", 3)))
        seen = sum((Program(pool, restarts, seed).run(250) for seed in seeds), Counter())
    assert seen["row"] > 300 and seen["error"] and seen["interrupt"] and bool(seen["kill"]) == restarts


@pytest.mark.parametrize(("workers", "restarts"), [(0, False), (len(SHARES), True)])
def test_so_it_has_with_rollouts_in_the_workers(workers, restarts):
    options = {"num_envs": len(ALL), "max_restarts": 10**6 * restarts}
    with pool_with_torch(partial(ModelEnv, True), workers, **options) as pool:
        seeds = range(int(os.environ.get("MODEL_PROGRAMS", 3)))
        seen = sum((Program(pool, restarts, seed, in_workers=True).run(250) for seed in seeds), Counter())
    assert seen["in workers"] > 5 and seen["error"] and seen["interrupt"] and bool(seen["kill"]) == restarts
