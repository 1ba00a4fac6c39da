"""The adapter for a PettingZoo ParallelEnv: a fixed slot for each possible agent, in groups of like ones."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np

from envpool_svc.envs._convention import bad_reset, bad_step, is_reset, is_step, spec_error
from envpool_svc.envs._duck import Adapter
from envpool_svc.envs._pettingzoo_state import has_state, read_state
from envpool_svc.envs._rounding import conform_leaf
from envpool_svc.envs._special_specs import Mask, Total
from envpool_svc.errors import Problem, SpecError
from envpool_svc.specs import Binary, Composite, NonTensor, Spec, Unbounded, from_gymnasium
from envpool_svc.specs.internal import (
    SCALAR_REWARD,
    Mismatch,
    children,
    conform_flag,
    conform_reward,
    is_tuple,
    split,
    value_text,
)

_FLAGS = ("terminated", "truncated", "done")


class PettingZooEnv(Adapter):
    """An episode ends when no agent is left to act. The slot of an agent that is away holds zeros.

    Attributes:
        group_map: the agents of each group, in the order of their slots.
    """

    _rooted = True

    def __init__(self, inner: Any) -> None:
        super().__init__(inner)
        if not getattr(inner, "possible_agents", None):
            raise SpecError(
                f"{type(inner.unwrapped).__name__} has no `possible_agents`. A batch has a fixed slot for "
                "each agent, so list all that can ever appear.",
                [Problem("possible_agents", "a list of agents", "none", "spec")],
            )
        self._specs = {
            agent: (from_gymnasium(inner.observation_space(agent)), from_gymnasium(inner.action_space(agent)))
            for agent in inner.possible_agents
        }
        self.group_map = _groups(self._specs)
        self._slots = {
            agent: (group, slot)
            for group, agents in self.group_map.items()
            for slot, agent in enumerate(agents)
        }
        self._acting: list[Hashable] = []

        self._has_state = has_state(inner)
        if taken := [
            name for name in self.group_map if name == "reward" or (name == "state" and self._has_state)
        ]:
            raise SpecError(
                f"The agents {self.group_map[taken[0]]} would form the group {taken[0]!r}, which is the "
                f"key of the env's own {taken[0]}. Rename them.",
                [Problem("possible_agents", "another name", repr(taken[0]), "spec")],
            )

        observations, actions, rewards = Composite(), Composite(), Composite(reward=Total())
        for group, agents in self.group_map.items():
            count = len(agents)
            observation, action = (spec.expand(count) for spec in self._specs[agents[0]])
            masks = {"mask": Mask(count), "acts": Mask(count)}
            observations[group] = Composite(masks, count, observation=observation)
            actions[group] = Composite({"action": action}, count)
            flags = dict.fromkeys(_FLAGS, Binary((count, 1), np.bool_))
            rewards[group] = Composite(flags, count, reward=Unbounded((count, 1)))
        self._groups = observations.copy()
        if self._has_state:
            space = getattr(inner, "state_space", getattr(inner.unwrapped, "state_space", None))
            observations["state"] = NonTensor() if space is None else space
        self.observation_spec, self.action_spec, self.reward_spec = observations, actions, rewards

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        result = self._inner.reset(seed=seed, options=options)
        if not is_reset(result):
            raise spec_error("The PettingZoo env returned", "reset", bad_reset(result), "reset")
        self._acting = list(self._inner.agents)
        return self._observe(result[0], "reset"), result[1]

    def step(self, action: Any) -> Any:
        actions = {}
        for agent in self._acting:
            group, slot = self._slots[agent]
            actions[agent] = _take(self._specs[agent][1], action[group]["action"], slot)
        result = self._inner.step(actions)
        if not is_step(result):
            raise spec_error("The PettingZoo env returned", "step", bad_step(result), "step")
        observations, rewards, terminations, truncations, infos = result

        outcome: dict[str, Any] = {
            group: {"reward": np.zeros((len(agents), 1))}
            | {flag: np.zeros((len(agents), 1), np.bool_) for flag in _FLAGS}
            for group, agents in self.group_map.items()
        }
        for key, values, convert in (
            ("reward", rewards, lambda reward: conform_reward(SCALAR_REWARD, reward)),
            ("terminated", terminations, conform_flag),
            ("truncated", truncations, conform_flag),
        ):
            for agent in self._agents_of(values, key, "step"):
                group, slot = self._slots[agent]
                try:
                    outcome[group][key][slot] = convert(values[agent])
                except Mismatch as mismatch:
                    mismatch.hint = ""
                    raise spec_error(f"Agent {agent!r} got", f"{group}/{key}", mismatch, "step") from None
        for each in outcome.values():
            each["done"] = each["terminated"] | each["truncated"]
        total = float(sum(each["reward"].sum() for each in outcome.values()))

        self._acting = [a for a in self._inner.agents if not (terminations.get(a) or truncations.get(a))]
        truncated = not self._acting and any(truncations.values())
        terminated = not self._acting and (not truncated or all(map(terminations.get, truncations)))
        return self._observe(observations, "step"), {"reward": total, **outcome}, terminated, truncated, infos

    def _current_specs(self) -> dict[str, Spec]:
        return {
            f"{role} space of {agent!r}": from_gymnasium(getattr(self._inner, f"{role}_space")(agent))
            for agent in self._inner.possible_agents
            for role in ("observation", "action")
        }

    def _observe(self, observations: Any, phase: str) -> dict[str, Any]:
        batch = self._groups.zero()
        for agent in self._agents_of(observations, "observation", phase):
            group, slot = self._slots[agent]
            try:
                _put(
                    f"{group}/observation",
                    self._specs[agent][0],
                    batch[group]["observation"],
                    slot,
                    observations[agent],
                )
            except Mismatch as mismatch:
                raise spec_error(f"Agent {agent!r} got", f"{group}/observation", mismatch, phase) from None
            batch[group]["mask"][slot] = True
        for agent in self._agents_of(dict.fromkeys(self._acting), "agents", phase):
            group, slot = self._slots[agent]
            batch[group]["acts"][slot] = True
        if self._has_state:
            batch["state"] = read_state(self._inner, self.observation_spec["state"])
        return batch

    def _agents_of(self, values: Any, key: str, phase: str) -> list[Hashable]:
        if not isinstance(values, Mapping):
            mismatch = Mismatch("a dict by agent", value_text(values))
        elif strangers := [agent for agent in values if agent not in self._slots]:
            mismatch = Mismatch("agents in `possible_agents`", value_text(strangers[0]))
        else:
            return list(values)
        raise spec_error("The PettingZoo env returned", key, mismatch, phase)


def _groups(specs: dict[Hashable, tuple[Spec, Spec]]) -> dict[str, list[Hashable]]:
    """Group the agents whose spaces are equal, under their common name: `enemy` for `enemy_0`, `enemy_1`."""
    groups: list[list[Hashable]] = []
    for agent, own in specs.items():
        if like := next((group for group in groups if specs[group[0]] == own), None):
            like.append(agent)
        else:
            groups.append([agent])
    if len(groups) == 1:
        return {"agents": groups[0]}
    stems = [{re.sub(r"_\d+$", "", str(agent)) for agent in group} for group in groups]
    uses = Counter(stem for own in stems for stem in own)
    return {
        min(own) if len(own) == uses[min(own)] == 1 else str(group[0]): group
        for own, group in zip(stems, groups, strict=True)
    }


def _take(spec: Spec, batch: Any, slot: int) -> Any:
    """Return one agent's value out of its group's."""
    if not isinstance(spec, Composite):
        return batch[slot]
    parts = {native: _take(child, batch[native], slot) for _, native, child in children(spec)}
    return tuple(parts.values()) if is_tuple(spec) else parts


def _put(key: str, spec: Spec, batch: Any, slot: int, value: Any) -> None:
    """Store one agent's value in its group's. It is checked first, since assignment would broadcast."""
    if not isinstance(spec, Composite):
        batch[slot] = value if isinstance(spec, NonTensor) else conform_leaf(key, spec, value)
        return
    for (name, native, child), part in zip(children(spec), split(spec, value), strict=True):
        try:
            _put(f"{key}/{name}", child, batch[native], slot, part)
        except Mismatch as mismatch:
            mismatch.path = (name, *mismatch.path)
            raise
