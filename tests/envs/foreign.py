"""PettingZoo and dm_env envs whose every value is known. This module does not import torch."""

from collections import namedtuple
from types import SimpleNamespace

import dm_env
import numpy as np
from dm_env import specs
from gymnasium import spaces
from pettingzoo import AECEnv, ParallelEnv


class Shifts(ParallelEnv):
    """`early` is terminated on step 1, `late` joins on step 2, and step 4 truncates all who are left.

    An agent observes `[step, its number]`, and its reward is ten times its number plus its action.
    """

    metadata = {"name": "shifts"}
    possible_agents = ["early", "steady", "late"]
    state_space = spaces.Box(0, 9, (1,))

    def observation_space(self, agent):
        return spaces.Dict(observation=spaces.Box(0, 9, (2,)), action_mask=spaces.MultiBinary(3))

    def action_space(self, agent):
        return spaces.Discrete(3)

    def reset(self, seed=None, options=None):
        self.count, self.agents, self.received = 0, ["early", "steady"], []
        return {agent: self.observe(agent) for agent in self.agents}, {agent: {} for agent in self.agents}

    def step(self, actions):
        assert list(actions) == self.agents
        self.received.append(actions)
        self.count += 1
        present = self.agents + ["late"] * (self.count == 2)
        rewards = {agent: 10 * self.number(agent) + actions.get(agent, 0) for agent in present}
        terminations = {agent: agent == "early" for agent in present}
        truncations = dict.fromkeys(present, self.count == 4)
        self.agents = [agent for agent in present if not (terminations[agent] or truncations[agent])]
        observations = {agent: self.observe(agent) for agent in present}
        return observations, rewards, terminations, truncations, {agent: {} for agent in present}

    def state(self):
        return np.array([self.count], np.float32)

    def number(self, agent):
        return self.possible_agents.index(agent) + 1

    def observe(self, agent):
        observation = np.array([self.count, self.number(agent)], np.float32)
        return {"observation": observation, "action_mask": np.array([1, 0, 1], np.int8)}


class Talkers(ParallelEnv):
    """Two agents observe what they last said. There is no state."""

    metadata = {"name": "talkers"}
    possible_agents = ["a", "b"]

    def observation_space(self, agent):
        return spaces.Text(4)

    action_space = observation_space

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        return {agent: agent for agent in self.agents}, {}

    def step(self, actions):
        return actions, dict.fromkeys(actions, 0), *[dict.fromkeys(actions, False)] * 2, {}


class Knockout(AECEnv):
    """The first move puts `c` out, and the fourth ends the game. Move `n` must be `n`, as the infos say."""

    metadata = {"name": "knockout"}
    possible_agents = ["a", "b", "c"]

    def observation_space(self, agent):
        return spaces.Discrete(5)

    def action_space(self, agent):
        return spaces.Discrete(4)

    def observe(self, agent):
        return self.count

    def reset(self, seed=None, options=None):
        self.count, self.agents, self.agent_selection = 0, list(self.possible_agents), "a"
        self.terminations, self.truncations = (dict.fromkeys(self.agents, False) for _ in range(2))
        self.infos = {"a": {"action_mask": np.arange(4) == 0}, "b": {}, "c": {}}

    def step(self, action):
        agent = self.agent_selection
        if self.terminations[agent]:
            assert action is None
            self.agents.remove(agent)
        else:
            assert action == self.count
            self.count += 1
            self.rewards = {each: int(each == agent) for each in self.agents}
            if self.count == 1:
                self.terminations["c"], self.rewards["c"] = True, -1
            if self.count == 4:
                self.terminations = dict.fromkeys(self.agents, True)
        later = [each for each in self.agents if each > agent]
        self.agent_selection = (later or self.agents or [None])[0]
        self.infos = {each: {} for each in self.agents}
        self.infos[self.agent_selection] = {"action_mask": np.arange(4) == self.count}


Move = namedtuple("Move", ["gear", "push"])


class Corridor(dm_env.Environment):
    """Ends on step 2: terminated in gear 1, and otherwise truncated. Its generator is as in dm_control."""

    def __init__(self):
        self.task = SimpleNamespace(random=np.random.RandomState())

    def observation_spec(self):
        return {
            "count": specs.Array((), np.int32),
            "noise": specs.Array((2,), float),
            "word": specs.StringArray(()),
        }

    def action_spec(self):
        return Move(specs.DiscreteArray(2), specs.BoundedArray((1,), np.float32, -1, 1))

    def reset(self):
        self.count = 0
        return dm_env.restart(self.observe())

    def step(self, action):
        for spec, value in zip(self.action_spec(), action, strict=True):
            spec.validate(value)
        self.count += 1
        last = dm_env.termination if action.gear else dm_env.truncation
        return (last if self.count == 2 else dm_env.transition)(float(action.push[0]), self.observe())

    def observe(self):
        return {"count": np.int32(self.count), "noise": self.task.random.rand(2), "word": f"at {self.count}"}
