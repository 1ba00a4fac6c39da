"""The adapters for PettingZoo's envs: a fixed slot for each possible agent, in groups of like ones."""

from __future__ import annotations

import contextlib
import copy
import inspect
import re
import weakref
from collections import Counter
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
from gymnasium.utils import EzPickle

from envpool_svc.common import notice
from envpool_svc.envs._adapters import Adapter
from envpool_svc.envs._convention import read_leaves, require_result, spec_error
from envpool_svc.envs._describe import FLAGS, Mask, Total, unusable
from envpool_svc.envs._generators import borrowed_generators
from envpool_svc.specs import Binary, Composite, NonTensor, Spec, Unbounded, from_gymnasium
from envpool_svc.specs.internal import (
    SCALAR_REWARD,
    Mismatch,
    assemble,
    conform_flag,
    conform_reward,
    flatten,
    leaves,
    value_text,
)

_SUBJECT = "The PettingZoo env"


class PettingZooEnv(Adapter):
    """A ParallelEnv. An episode ends when no agent is left to act. An absent agent's slot holds zeros.

    Attributes:
        group_map: the agents of each group, in the order of their slots.
    """

    _rooted = True

    def __init__(self, inner: Any) -> None:
        super().__init__(inner)
        if not getattr(inner, "possible_agents", None):
            reason = "A batch has a fixed slot for each agent, so list all that can ever appear."
            raise unusable("possible_agents", reason)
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

        self._has_state = _has_state(inner)
        for name, agents in self.group_map.items():
            if name == "reward" or (name == "state" and self._has_state):
                reason = f"{agents} would form the group {name!r}, but that key is taken. Rename them."
                raise unusable("possible_agents", reason)

        observations, actions, rewards = Composite(), Composite(), Composite(reward=Total())
        for group, agents in self.group_map.items():
            count = len(agents)
            observation, action = (spec.expand(count) for spec in self._specs[agents[0]])
            masks = {"mask": Mask(count), "acts": Mask(count)}
            observations[group] = Composite(masks, count, observation=observation)
            actions[group] = Composite({"action": action}, count)
            flags = dict.fromkeys(FLAGS, Binary((count, 1), np.bool_))
            rewards[group] = Composite(flags, count, reward=Unbounded((count, 1)))
        self._groups = observations.copy()
        if self._has_state:
            space = getattr(inner, "state_space", getattr(inner.unwrapped, "state_space", None))
            observations["state"] = NonTensor() if space is None else space
        self.observation_spec, self.action_spec, self.reward_spec = observations, actions, rewards

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        observations, infos = require_result(_SUBJECT, "reset", self._reset_agents(seed, options))
        self._acting = list(self._inner.agents)
        return self._observe(observations, "reset"), self._with_masks(infos)

    def step(self, action: Any) -> Any:
        actions = {}
        for agent in self._acting:
            group, slot = self._slots[agent]
            spec = self._specs[agent][1]
            columns = flatten(spec, action[group]["action"])
            actions[agent] = assemble(spec, {path: column[slot] for path, column in columns.items()})
        result = require_result(_SUBJECT, "step", self._step_agents(actions))
        observations, rewards, terminations, truncations, infos = result

        outcome: dict[str, Any] = {
            group: {"reward": np.zeros((len(agents), 1))}
            | {flag: np.zeros((len(agents), 1), np.bool_) for flag in FLAGS}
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

        self._acting = self._left_to_act(terminations, truncations)
        truncated = not self._acting and any(truncations.values())
        terminated = not self._acting and (not truncated or all(map(terminations.get, truncations)))
        outcome["reward"] = total
        return self._observe(observations, "step"), outcome, terminated, truncated, self._with_masks(infos)

    def _reset_agents(self, seed: int | None, options: dict[str, Any] | None) -> Any:
        return self._inner.reset(seed=seed, options=options)

    def _step_agents(self, actions: dict[Hashable, Any]) -> Any:
        return self._inner.step(actions)

    def _left_to_act(self, terminations: Any, truncations: Any) -> list[Hashable]:
        return [
            agent for agent in self._inner.agents if not (terminations.get(agent) or truncations.get(agent))
        ]

    def _to_move(self) -> list[Hashable]:
        """Return the agents whose actions the next step uses."""
        for layer in self.layers():
            # This conversion takes the actions of all agents, and uses one.
            if type(layer).__name__ == "turn_based_aec_to_parallel_wrapper" and self._acting:
                return [layer.aec_env.agent_selection]
        return self._acting

    def _with_masks(self, infos: dict[Any, Any]) -> dict[Any, Any]:
        """Add the masks in the agents' infos as one array by slot, which a pool can declare as a key."""
        own = [infos.get(agent) for agent in self.group_map.get("agents", ())]
        masks = [info.get("action_mask") if isinstance(info, dict) else None for info in own]
        if not (given := [mask for mask in masks if isinstance(mask, np.ndarray | list)]):
            return infos
        stacked = np.array([np.zeros_like(given[0]) if mask is None else mask for mask in masks])
        return {"action_mask": stacked, **infos}

    def _current_specs(self) -> dict[str, Spec]:
        return {
            f"{role} space of {agent!r}": from_gymnasium(getattr(self._inner, f"{role}_space")(agent))
            for agent in self._inner.possible_agents
            for role in ("observation", "action")
        }

    def _observe(self, observations: Any, phase: str) -> dict[str, Any]:
        batch = self._groups.zero()
        for agent in self._agents_of(observations, "observation", phase):
            (group, slot), spec = self._slots[agent], self._specs[agent][0]
            arrays = {path: leaf for path, leaf in leaves(spec) if not isinstance(leaf, NonTensor)}
            subject, key = f"Agent {agent!r} got", f"{group}/observation"
            values = read_leaves(subject, key, spec, observations[agent], arrays, phase)
            for path, column in flatten(spec, batch[group]["observation"]).items():
                column[slot] = values[path]
            batch[group]["mask"][slot] = True
        for agent in self._agents_of(dict.fromkeys(self._to_move()), "agents", phase):
            group, slot = self._slots[agent]
            batch[group]["acts"][slot] = True
        if self._has_state:
            try:
                batch["state"] = self._inner.state()
            except Exception as error:
                remedy = "To run without the key 'state', set `env.unwrapped.state = None` in the factory."
                raise RuntimeError(f"{_failure_text(self._inner, error)} {remedy}") from error
        return batch

    def _agents_of(self, values: Any, key: str, phase: str) -> list[Hashable]:
        if not isinstance(values, Mapping):
            mismatch = Mismatch("a dict by agent", value_text(values))
        elif strangers := [agent for agent in values if agent not in self._slots]:
            mismatch = Mismatch("agents in `possible_agents`", value_text(strangers[0]))
        else:
            return list(values)
        raise spec_error(f"{_SUBJECT} returned", key, mismatch, phase)


class TurnBasedEnv(PettingZooEnv):
    """An AECEnv. A step is one agent's move, and its rewards are those that this move gives to each agent."""

    def _reset_agents(self, seed: int | None, options: dict[str, Any] | None) -> Any:
        self._inner.reset(seed=seed, options=options)
        return self._look(self._inner.agents)

    def _step_agents(self, actions: dict[Hashable, Any]) -> Any:
        env = self._inner
        env.step(actions[env.agent_selection])
        # An agent that has ended before stays in `env.agents` until its next turn, and is reported once.
        agents = [agent for agent in env.agents if agent in actions or not self._has_ended(agent)]
        ended = [agent for agent in agents if self._has_ended(agent)]
        flags = [{agent: each[agent] for agent in agents} for each in (env.terminations, env.truncations)]
        rewards, (observations, infos) = dict(env.rewards), self._look(ended)
        # The turn of an agent that has ended takes no action, and removes that agent.
        for _ in range(len(env.agents)):
            if env.agents and self._has_ended(env.agent_selection):
                env.step(None)
        # The others are read only now, since what they see may depend on whose turn it is.
        other_observations, other_infos = self._look(
            [agent for agent in env.agents if not self._has_ended(agent)]
        )
        return observations | other_observations, rewards, *flags, infos | other_infos

    def _look(self, agents: list[Hashable]) -> tuple[dict[Hashable, Any], dict[Hashable, Any]]:
        """Return the observations and the infos of some agents."""
        env = self._inner
        return {agent: env.observe(agent) for agent in agents}, {agent: env.infos[agent] for agent in agents}

    def _has_ended(self, agent: Hashable) -> bool:
        return bool(self._inner.terminations[agent] or self._inner.truncations[agent])

    def _left_to_act(self, terminations: Any, truncations: Any) -> list[Hashable]:
        return [agent for agent in self._inner.agents if not self._has_ended(agent)]

    def _to_move(self) -> list[Hashable]:
        return [self._inner.agent_selection] if self._acting else []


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


def _has_state(env: Any) -> bool:
    """Say whether `state()` works on this env. Some envs define one that always raises."""
    # PettingZoo's base classes and wrappers have a `state` whether or not the env does.
    method = inspect.getattr_static(env.unwrapped, "state", None)
    if not callable(method) or method.__module__ == "pettingzoo.utils.env":
        return False
    try:
        with borrowed_generators():
            _try_state(env)
    except NotImplementedError:
        return False
    except Exception as error:
        notice(f"{_failure_text(env, error)} The env runs without the key 'state'.")
        return False
    return True


def _failure_text(env: Any, error: Exception) -> str:
    return f"The state() of {type(env.unwrapped).__name__} raised {type(error).__name__}: {error}."


def _try_state(env: Any) -> None:
    """Call `state()`, if need be after a reset. It resets a copy if it can, since an env may count resets."""
    trial = env
    try:
        env.unwrapped.state()
        return
    except NotImplementedError:
        raise
    except Exception:
        with contextlib.suppress(Exception):
            trial = copy.deepcopy(env)
    try:
        trial.reset()
    except Exception:
        pass  # This says nothing about `state`. If the env cannot reset, the caller's own reset reports that.
    else:
        trial.state()
    finally:
        if trial is not env and isinstance(trial.unwrapped, EzPickle):
            # It was rebuilt from the constructor's arguments, so its resources are its own.
            with contextlib.suppress(Exception):
                trial.close()
        elif trial is not env:
            # A plain copy may share a handle with the env, so its `__del__` must wait until the env is gone.
            weakref.finalize(env, id, trial)
