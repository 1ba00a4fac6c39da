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


def steps_of(batch):
    """Return the root and the `next` of each transition."""
    return list(zip(rows(batch, *INPUT_KEYS, "action"), rows(batch["next"], *NEXT_KEYS), strict=True))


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
        self._lost = set()  # These envs were marked, and their replacements have not been seen yet.
        self.transitions = self.marked = self.bad_rows = 0
        self.complaints = []

    def reset(self, batch):
        """Take the input batch of a reset of all envs."""
        self.in_flight.clear()
        self._lost.clear()
        for env, row in enumerate(rows(batch, *INPUT_KEYS)):
            self.current[env] = state = self._beginning(env, row["observation"])
            self._judge(env, {"reset": (row, input_row(state))})

    def sent(self, envs, actions):
        self.in_flight.update(zip(envs, actions, strict=True))

    def received(self, transition, following):
        """Take what `recv` returned."""
        for (root, after), then in zip(steps_of(transition), rows(following, *INPUT_KEYS), strict=True):
            env = root["env_index"]
            if env in self.in_flight:
                self._step(env, self.in_flight.pop(env), root, after, then)
            else:
                self._complain(f"env {env}: a transition that was not in flight")

    def rollout(self, batch, steps, policy):
        """Take a rollout of all envs. The env repeats each action, so even a random one is checked."""
        if batch.shape != (len(self.current), steps):
            self._complain(f"a rollout of {steps} steps has the shape {list(batch.shape)}")
            return
        for env, own in enumerate(batch.unbind(0)):
            actions = (policy(own) if policy else own["action"]).tolist()
            for action, (root, after) in zip(actions, steps_of(own), strict=True):
                self._step(env, action, root, after)

    def episode(self, batch, number, actions):
        """Take the episode whose task was `number`, and for which the policy gave `actions`."""
        steps = steps_of(batch)
        env, seen = steps[0][0]["env_index"], steps[0][0]["observation"]
        self._lost.discard(env)
        self.current[env] = self._beginning(env, seen)._replace(episode=number)
        for action, (root, after) in zip(actions, steps, strict=False):
            self._step(env, action, root, after)
        if [after["done"] for _, after in steps] != [False] * (len(actions) - 1) + [True]:
            self._complain(f"env {env}: an episode of {len(steps)} rows does not end at step {len(actions)}")

    def played(self, task_indices, tasks):
        """Take the tasks of all episodes of one call."""
        if sorted(task_indices) != list(range(tasks)):
            self._complain(f"{tasks} tasks gave the episodes {sorted(task_indices)}")

    def state_dict(self):
        return dict(self.current), set(self._lost)

    def load_state_dict(self, state):
        self.current, self._lost = state

    def _step(self, env, action, root, after, then=None):
        """Judge one transition, and the next input if that came with it."""
        self.transitions += 1
        before = self.current[env]
        if env in self._lost:
            self._lost.remove(env)
            before = self._beginning(env, root["observation"], unlike=before.life)
        if is_lost := after["restarted"] or action == RAISE:
            self.marked += after["restarted"]
            last, reward, terminated, truncated = before, 0.0, False, True
            if then:
                state = self._beginning(env, then["observation"], unlike=before.life)
            else:
                state = before
                self._lost.add(env)
        else:
            last, reward, terminated, truncated = before.stepped(action)
            state = last.next_episode() if terminated or truncated else last
        outcome = (reward, terminated, truncated, terminated or truncated, is_lost)
        parts = {
            "root": (root, input_row(before) | {"action": action}),
            "next": (after, {"observation": last, **dict(zip(NEXT_KEYS, outcome, strict=True))}),
        }
        if then:
            parts["next input"] = (then, input_row(state))
            # Going on from what was seen keeps one fault from counting on every later step.
            state = then["observation"] or state
        self._judge(env, parts)
        self.current[env] = state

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
