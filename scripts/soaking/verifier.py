"""Judges every row that the pool returns."""

import numpy as np

from soaking.env import RAISE, State

INPUT_KEYS = ("env_index", "step_count", "is_init")
NEXT_KEYS = ("reward", "terminated", "truncated", "done", "restarted")
MAX_SHOWN = 10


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
        if len(self.complaints) < MAX_SHOWN:
            self.complaints.append(text)
