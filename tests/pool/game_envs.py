"""A game of three lives, wrapped as Atari's are. This module does not import torch."""

import gymnasium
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
