"""The policy that every contender runs in the rows with one: an MLP of 64 by 64 units."""

import contextlib

import torch
from torch import nn


class Mlp(nn.Module):
    """Takes the best choice of a Discrete space, or a Box's action within [-1, 1]. Its weights are seeded."""

    def __init__(self, make_env):
        super().__init__()
        with make_env() as env, torch.random.fork_rng():
            torch.manual_seed(0)
            self.is_discrete = not env.action_space.shape
            sizes = (
                env.observation_space.shape[0],
                env.action_space.n if self.is_discrete else env.action_space.shape[0],
            )
            self.layers = nn.Sequential(
                nn.Linear(sizes[0], 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, sizes[1])
            )

    def act(self, observations):
        outputs = self.layers(observations.float())
        return outputs.argmax(-1) if self.is_discrete else outputs.tanh()

    def forward(self, td):
        td["action"] = self.act(td["observation"])
        return td


@contextlib.contextmanager
def one_thread():
    """Keep torch's threads from taking the workers' cores. A network this small gains nothing from them."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(before)
