"""Steps counting envs first-ready while faults strike at random, and verifies every transition.

python scripts/soak.py                       ten minutes
python scripts/soak.py --seconds 30 --json

It exits with 1 after a bad row, an error or a hang. Ctrl-C ends it early, with the report so far.
"""

import argparse
import contextlib
import json
import logging
import os
import random
import signal
import sys
import time
from collections import Counter
from typing import NamedTuple

import gymnasium
import numpy as np
import psutil

from envpool_svc import AsyncEnvPool, EnvPoolError

WORKERS, ENVS = 4, 12
STEP_TIMEOUT = 0.5
HANG_SECONDS = 60
MEAN_GAP_SECONDS = 0.25
# Dealt in a shuffled order, again and again. A pause is a SIGSTOP that a SIGCONT soon follows.
DECK = {"kill": 6, "raise": 5, "interrupt": 3, "pause": 2, "stop": 1, "server_kill": 1}
RAISE = 1000  # The action that makes an env raise. Ordinary ones are below it.
WORDS = 1024
MOST_SHOWN = 10


class State(NamedTuple):
    """All that an observation says. `life` tells an env from the one that replaces it."""

    env: int
    life: int
    pid: int
    episode: int
    count: int
    action: int

    def observation(self):
        """Every word depends on the state, so a half-written row is no state's observation."""
        numbers = np.arange(WORDS) + hash(self) // 2
        numbers[: len(self)] = self
        return {"numbers": numbers, "label": f"{hash(self):x}"}

    def stepped(self, action):
        """Return the next state, the reward, terminated and truncated."""
        after = self._replace(count=self.count + 1, action=action)
        ends = after.count == 5 + 3 * self.env
        return after, action + 0.5, ends and self.episode % 2 == 0, ends and self.episode % 2 == 1

    def next_episode(self):
        return self._replace(episode=self.episode + 1, count=0, action=-1)


class CountingEnv(gymnasium.Env):
    """Observes its State, partly through shared memory and partly through the side channel."""

    def __init__(self, env_index):
        numbers = gymnasium.spaces.Box(-(2**63), 2**63 - 1, (WORDS,), np.int64)
        label = gymnasium.spaces.Text(17, charset="-0123456789abcdef")
        self.observation_space = gymnasium.spaces.Dict(numbers=numbers, label=label)
        self.action_space = gymnasium.spaces.Discrete(RAISE + 1)
        self.state = State(env_index, time.monotonic_ns(), os.getpid(), 0, 0, -1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = self.state.next_episode()
        return self.state.observation(), {}

    def step(self, action):
        if action == RAISE:
            raise RuntimeError("asked to raise")
        if self.np_random.random() < 0.1:
            time.sleep(0.002)  # So that envs overtake each other, and faults land inside steps.
        self.state, *outcome = self.state.stepped(int(action))
        return self.state.observation(), *outcome, {}

    def has_torch(self):
        return "torch" in sys.modules


def states(batch):
    """Return the State in each row, or None where the observation is not exactly some state's."""
    found = []
    rows = batch["observation", "numbers"].numpy()
    for numbers, label in zip(rows, batch["observation", "label"], strict=True):
        state = State(*numbers[: len(State._fields)].tolist())
        whole = state.observation()
        found.append(state if label == whole["label"] and np.array_equal(numbers, whole["numbers"]) else None)
    return found


def rows(batch, *keys):
    """Return each row's `observation`, as a State, and its values of `keys`."""
    columns = {"observation": states(batch)} | {key: batch[key].flatten().tolist() for key in keys}
    return [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]


INPUT_KEYS = ("env_index", "step_count", "is_init")
NEXT_KEYS = ("reward", "terminated", "truncated", "done", "restarted")


def input_row(state):
    return {
        "observation": state,
        "env_index": state.env,
        "step_count": state.count,
        "is_init": not state.count,
    }


class Verifier:
    """Follows each env from its reset, and knows the one transition that may come next.

    An env's life must change exactly at a marked transition. So a lost env with no mark, a second
    mark, and a mark on an env that was not lost are all bad rows.
    """

    def __init__(self):
        self.current = {}
        self.in_flight = {}
        self.transitions = self.marked = self.bad_rows = 0
        self.complaints = []

    def reset(self, batch):
        """Take the input batch of a reset of all envs."""
        self.in_flight.clear()
        for env, row in enumerate(rows(batch, *INPUT_KEYS)):
            self.current[env] = state = self._beginning(env, row["observation"])
            self._judge(env, {"reset": (row, input_row(state))})

    def sent(self, envs, actions):
        self.in_flight.update(zip(envs, actions, strict=True))

    def received(self, transition, following):
        """Take what `recv` returned."""
        roots, afters = rows(transition, *INPUT_KEYS, "action"), rows(transition["next"], *NEXT_KEYS)
        for root, after, then in zip(roots, afters, rows(following, *INPUT_KEYS), strict=True):
            self.transitions += 1
            env = root["env_index"]
            if env not in self.in_flight:
                self._complain(f"env {env}: a transition that was not in flight")
                continue
            before, action = self.current[env], self.in_flight.pop(env)
            if is_lost := after["restarted"] or action == RAISE:
                self.marked += after["restarted"]
                last, reward, terminated, truncated = before, 0.0, False, True
                state = self._beginning(env, then["observation"], unlike=before.life)
            else:
                last, reward, terminated, truncated = before.stepped(action)
                state = last.next_episode() if terminated or truncated else last
            outcome = (reward, terminated, truncated, terminated or truncated, is_lost)
            parts = {
                "root": (root, input_row(before) | {"action": action}),
                "next": (after, {"observation": last, **dict(zip(NEXT_KEYS, outcome, strict=True))}),
                "next input": (then, input_row(state)),
            }
            self._judge(env, parts)
            # Going on from what was seen keeps one fault from counting on every later step.
            self.current[env] = then["observation"] or state

    def _beginning(self, env, seen, unlike=None):
        """Return the first state of an episode, with the life and pid that only `seen` can tell."""
        if seen is None or seen.life == unlike:
            return State(env, life=-1, pid=-1, episode=-1, count=0, action=-1)
        return seen._replace(env=env, count=0, action=-1)

    def _judge(self, env, parts):
        if wrong := [
            f"{part} has {key} {found[key]}, not {value}"
            for part, (found, expected) in parts.items()
            for key, value in expected.items()
            if found[key] != value
        ]:
            self._complain(f"env {env}: {'; '.join(wrong)}")

    def _complain(self, text):
        self.bad_rows += 1
        if len(self.complaints) < MOST_SHOWN:
            self.complaints.append(text)


class Saboteur:
    """Deals faults from a timer's signal handler, so that they land at any instant of the pool's calls.

    Attributes:
        may_interrupt: set by the caller while it is inside the pool.
        has_interrupted: tells this object's SIGINT from the user's.
        raises_due: how many envs the caller is yet to send the action RAISE.
        ended: for each fault that ends workers, their pids.
    """

    def __init__(self, pool, verifier, seed):
        self.may_interrupt = self.has_interrupted = False
        self.raises_due = 0
        self.dealt = Counter(dict.fromkeys(DECK, 0))
        self.ended = []
        self._pool, self._verifier = pool, verifier
        self._order, self._chance = random.Random(f"order {seed}"), random.Random(f"chance {seed}")
        self._deck = []
        self._paused = None
        self._is_on = False

    def __enter__(self):
        # A job that a shell put in the background starts with SIGINT ignored.
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.signal(signal.SIGALRM, self._on_timer)
        self._is_on = True
        signal.setitimer(signal.ITIMER_REAL, MEAN_GAP_SECONDS)
        return self

    def __exit__(self, *exception):
        self._is_on = False
        signal.setitimer(signal.ITIMER_REAL, 0)
        self._resume()

    def _on_timer(self, *_):
        if not self._is_on:
            return
        self._resume()
        if not self._deck:
            self._deck = list(Counter(DECK).elements())
            self._order.shuffle(self._deck)
        fault, gap = self._deck[-1], 0.02
        # A fault that cannot strike just now stays on top.
        with contextlib.suppress(psutil.NoSuchProcess):
            if self._strike(fault):
                self.dealt[self._deck.pop()] += 1
                mean = STEP_TIMEOUT / 10 if fault == "pause" else MEAN_GAP_SECONDS
                gap = 0.001 + self._chance.expovariate(1 / mean)
        interrupts = fault == "interrupt" and self.may_interrupt
        if interrupts:
            self.may_interrupt, self.has_interrupted = False, True
        signal.setitimer(signal.ITIMER_REAL, gap)
        if interrupts:
            signal.raise_signal(signal.SIGINT)

    def _strike(self, fault):
        if fault == "interrupt":
            return self.may_interrupt
        if fault == "raise":
            self.raises_due += 1
            return True
        pids = self._pool.worker_pids
        if fault != "kill":
            # One that is stopped while it starts would hold its envs until start_timeout.
            serving = {state.pid for state in self._verifier.current.values()}
            pids = [pid for pid in pids if pid in serving]
        pids = [pid for pid in pids if not any(pid in earlier for earlier in self.ended)]
        if not pids:
            return False
        worker = psutil.Process(self._chance.choice(pids))
        # A worker descends from the fork server, the keeper and us. Any other process is not ours.
        parents = worker.parents()
        if [parent.pid for parent in parents[2:3]] != [os.getpid()]:
            return False
        if fault == "server_kill":
            victims = [child.pid for child in parents[0].children()]
            parents[0].kill()
            self.ended.append(victims)
        elif fault == "pause":
            worker.suspend()
            self._paused = worker
        else:
            worker.send_signal(signal.SIGKILL if fault == "kill" else signal.SIGSTOP)
            self.ended.append([worker.pid])
        return True

    def _resume(self):
        paused, self._paused = self._paused, None
        if paused:
            with contextlib.suppress(psutil.NoSuchProcess):
                paused.resume()


class Soak:
    """One run."""

    def __init__(self, pool, seed):
        self.pool = pool
        self.verifier = Verifier()
        self.saboteur = Saboteur(pool, self.verifier, seed)
        self.holdings = []
        self.survived = 0
        self._chance = random.Random(seed)
        self._batch = pool.reset(seed=seed)
        self.verifier.reset(self._batch)

    def run(self, seconds):
        """Step for `seconds`, and until each kind of fault has struck. Then see that every env lives."""
        began, saboteur = time.monotonic(), self.saboteur
        for share in (0.2, 1):
            with saboteur:
                while time.monotonic() - began < share * seconds or (
                    share == 1 and not all(saboteur.dealt.values())
                ):
                    self._advance()
            # Memory is read from a whole pool at rest, the first time after a warm-up.
            self._settle()
            self.holdings.append(holdings())

    def _advance(self):
        try:
            if self._batch is None:
                self._batch = self._exposed(self.pool.reset)
                self.verifier.reset(self._batch)
            self._send(self._batch)
            self._batch = self._recv(self._chance.randint(1, ENVS // 3))
        except KeyboardInterrupt:
            if not self.saboteur.has_interrupted:
                raise
            self._batch = None

    def _settle(self):
        """Step all envs together until none is lost, and count the kills whose workers were replaced."""
        if self._batch is None:
            self.verifier.reset(self.pool.reset())
        elif self.verifier.in_flight:
            self._recv(len(self.verifier.in_flight))
        self.saboteur.raises_due = 0
        marked = None
        while marked != self.verifier.marked and not self.verifier.bad_rows:
            marked = self.verifier.marked
            time.sleep(0.1)  # A killed server's workers outlive it by a moment.
            self._send(self.pool.observe())
            self._batch = self._recv(ENVS)
        serving = {state.pid for state in self.verifier.current.values()}
        self.survived = sum(serving.isdisjoint(pids) for pids in self.saboteur.ended)

    def _send(self, batch):
        actions = [self._chance.randrange(RAISE) for _ in range(len(batch))]
        if self.saboteur.raises_due:
            self.saboteur.raises_due -= 1
            actions[self._chance.randrange(len(actions))] = RAISE
        if self._chance.random() < 0.5:
            batch = batch.select("env_index")  # The pool then supplies the transition's root itself.
        batch["action"] = np.array(actions)
        self.verifier.sent(batch["env_index"].tolist(), actions)
        self._exposed(lambda: self.pool.send(batch))

    def _recv(self, least):
        transition, following = self._exposed(lambda: self.pool.recv(least, timeout=HANG_SECONDS))
        self.verifier.received(transition, following)
        return following

    def _exposed(self, call):
        self.saboteur.has_interrupted, self.saboteur.may_interrupt = False, True
        try:
            return call()
        finally:
            self.saboteur.may_interrupt = False


def holdings():
    """Return what this process and its pool hold."""
    me = psutil.Process()
    tree = me.children(recursive=True)
    return {
        "parent_memory_bytes": me.memory_info().rss,
        "pool_memory_bytes": sum(process.memory_full_info().pss for process in tree),
        "descriptors": me.num_fds(),
        "processes": len(tree),
    }


def soak(seconds, seed):
    """Return the report of one run."""
    with AsyncEnvPool(
        CountingEnv, WORKERS, num_envs=ENVS, max_restarts=10**9, step_timeout=STEP_TIMEOUT
    ) as pool:
        run, began, errors = Soak(pool, seed), time.monotonic(), []
        try:
            run.run(seconds)
            if any(pool.call("has_torch")):
                errors.append("a worker imported torch")
            if run.survived < len(run.saboteur.ended):
                errors.append("an env still reports a worker that was ended")
        except EnvPoolError as error:
            errors.append(f"{type(error).__name__}: {error}")
        except KeyboardInterrupt:
            errors.append("ended early by Ctrl-C")
        verifier = run.verifier
        report = {
            "seed": seed,
            "seconds": round(time.monotonic() - began, 1),
            "transitions": verifier.transitions,
            "marked_transitions": verifier.marked,
            "bad_rows": verifier.bad_rows,
            "kills": len(run.saboteur.ended),
            "kills_survived": run.survived,
            "restarts": pool.stats().restarts,
            "faults": dict(run.saboteur.dealt),
        }
    if len(run.holdings) == 2:
        first, last = run.holdings
        report["growth"] = {name: last[name] - first[name] for name in first}
    return report | {"problems": errors + verifier.complaints}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seconds", type=float, default=600, help="how long to run (default 600)")
    parser.add_argument("--seed", type=int, default=0, help="fixes the order of the faults (default 0)")
    parser.add_argument("--json", action="store_true", help="print the report as one JSON object")
    arguments = parser.parse_args()
    if not arguments.seconds > 0 or arguments.seed < 0:
        parser.error("--seconds must be positive, and --seed at least 0")

    logging.getLogger("envpool_svc").setLevel(logging.ERROR)  # Or every restart would be logged.
    report = soak(arguments.seconds, arguments.seed)
    if arguments.json:
        print(json.dumps(report))
    else:
        for name, value in report.items():
            if isinstance(value, dict):
                value = ", ".join(f"{key} {count:,}" for key, count in value.items())
            elif isinstance(value, list):
                value = "\n".join(value) or "none"
            print(f"{name.replace('_', ' '):20}{value}")
    return 1 if report["problems"] else 0


if __name__ == "__main__":
    sys.exit(main())
