"""Games to evaluate. One has three lives, wrapped as Atari's are. This module does not import torch."""

import os

import gymnasium
import pettingzoo
from gymnasium.wrappers import ClipReward, RecordEpisodeStatistics

from tests.toy_envs import CountingEnv


class Game(CountingEnv):
    """Pays 10 for each step. A life has 4 steps, and a game 12."""

    def __init__(self):
        super().__init__(12)

    def step(self, action):
        observation, _, *rest = super().step(0)
        return observation, 10.0, *rest


class Lives(gymnasium.Wrapper):
    """Ends an episode with each life. Only a finished game is reset: otherwise it takes a step."""

    is_over = True

    def reset(self, **arguments):
        return self.env.reset(**arguments) if self.is_over else self.step(0)[::4]

    def step(self, action):
        observation, reward, self.is_over, truncated, info = self.env.step(action)
        return observation, reward, self.unwrapped.count % 4 == 0, truncated, info


class OwnRecorder(gymnasium.Wrapper):
    def step(self, action):
        *result, info = self.env.step(action)
        count = self.unwrapped.count
        return *result, {"episode": {"r": 10.0 * count, "l": count}} if result[2] else info


class FirstGamePaysMore(gymnasium.RewardWrapper):
    def reward(self, reward):
        return reward * (2 if len(self.unwrapped.resets) == 1 else 1)


def atari_like(recorder=RecordEpisodeStatistics):
    return ClipReward(Lives(recorder(FirstGamePaysMore(Game()))), -1, 1)


class Quitter(gymnasium.Wrapper):
    """Ends every second episode after two steps."""

    def __init__(self, env, truncates):
        super().__init__(env)
        self.truncates = truncates

    def step(self, action):
        observation, reward, terminated, _, info = self.env.step(action)
        quits = len(self.unwrapped.resets) % 2 == 0 and self.unwrapped.count == 2
        return (
            observation,
            reward,
            terminated or (quits and not self.truncates),
            quits and self.truncates,
            info,
        )


class Level(gymnasium.Env):
    """Pays each action, and succeeds if the last is 2. A reset needs a task, which it uses up."""

    observation_space = action_space = gymnasium.spaces.Discrete(9)
    resets = 0

    def reset(self, *, seed=None, options=None):
        self.left, self.fault, self.given_seed = options.pop("length"), options.get("fault"), seed or 0
        self.resets += 1
        self.strike("reset")
        return self.left, {}

    def step(self, action):
        self.strike("step")
        self.left -= 1
        return (
            self.left,
            float(action),
            not self.left,
            False,
            {"success": action == 2, "seed": self.given_seed},
        )

    def strike(self, phase):
        if self.fault and self.fault[0] == phase and not self.fault[2].exists():
            self.fault[2].touch()
            if self.fault[1] == "exit":
                os._exit(1)
            raise RuntimeError("the level broke")


class ZeroSum(pettingzoo.ParallelEnv):
    """The first player wins a point from the other in each of two rounds."""

    possible_agents = ("winner", "loser")

    def observation_space(self, agent):
        return gymnasium.spaces.Discrete(3)

    action_space = observation_space

    def reset(self, seed=None, options=None):
        self.agents, self.round = list(self.possible_agents), 0
        return dict.fromkeys(self.agents, 0), {}

    def step(self, actions):
        self.round += 1
        seen, ends, cuts = (dict.fromkeys(self.agents, each) for each in (self.round, self.round == 2, False))
        self.agents = [] if self.round == 2 else self.agents
        return seen, {"winner": 1.0, "loser": -1.0}, ends, cuts, {}
