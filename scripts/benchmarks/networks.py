"""The networks that choose actions. Their weights are seeded, so every contender runs the same ones."""

import torch
from torch import nn


def _spaces(make_env):
    """Return the observation's shape, whether the actions are discrete, and the number of outputs."""
    with make_env() as env:
        is_discrete = not env.action_space.shape
        outputs = env.action_space.n if is_discrete else env.action_space.shape[0]
        return env.observation_space.shape, is_discrete, int(outputs)


def _hidden_layers(inputs, width):
    return [nn.Linear(inputs, width), nn.Tanh(), nn.Linear(width, width), nn.Tanh()]


class Mlp(nn.Module):
    """Two layers of 64 units, for a CPU. It takes the best discrete choice, or an action within [-1, 1]."""

    def __init__(self, make_env):
        super().__init__()
        shape, self.is_discrete, outputs = _spaces(make_env)
        torch.manual_seed(0)
        self.layers = nn.Sequential(*_hidden_layers(shape[0], 64), nn.Linear(64, outputs))
        self.requires_grad_(False)

    def act(self, observations):
        outputs = self.layers(observations.float())
        return outputs.argmax(-1) if self.is_discrete else outputs.tanh()

    def forward(self, td):
        td["action"] = self.act(td["observation"])
        return td


class ActorCritic(nn.Module):
    """PPO's network for a GPU: two layers of 512 units, or the usual Atari CNN for a stack of frames."""

    def __init__(self, make_env):
        super().__init__()
        self.shape, self.is_discrete, outputs = _spaces(make_env)
        self.has_pixels = len(self.shape) == 3
        torch.manual_seed(0)
        if self.has_pixels:
            layers = []
            for sizes in (self.shape[0], 32, 8, 4), (32, 64, 4, 2), (64, 64, 3, 1):
                layers += [nn.Conv2d(*sizes), nn.ReLU()]
            self.body = nn.Sequential(*layers, nn.Flatten(), nn.Linear(64 * 7 * 7, 512), nn.ReLU())
        else:
            self.body = nn.Sequential(*_hidden_layers(self.shape[0], 512))
        self.actor, self.critic = nn.Linear(512, outputs), nn.Linear(512, 1)
        self.log_std = nn.Parameter(torch.full((outputs,), -0.5))
        self.requires_grad_(False)

    def act(self, observations):
        """Return sampled actions, their log-probabilities up to a constant, and the values."""
        hidden = self.body(observations / 255.0 if self.has_pixels else observations.float())
        outputs, values = self.actor(hidden), self.critic(hidden)[:, 0]
        if self.is_discrete:
            # Adding Gumbel noise samples without the checks of `multinomial`, which wait for the GPU.
            logits = outputs.log_softmax(-1)
            actions = (logits - torch.empty_like(logits).exponential_().log()).argmax(-1)
            return actions, logits.gather(-1, actions[:, None])[:, 0], values
        noise = torch.randn_like(outputs)
        actions = (outputs + noise * self.log_std.exp()).clamp(-1, 1)
        return actions, (-0.5 * noise**2 - self.log_std).sum(-1), values

    def forward(self, td):
        if td.ndim == 1:
            outputs = self.act(td["observation"])
        else:  # TorchRL's batch has a dimension for the processes.
            outputs = [part.unflatten(0, td.shape) for part in self.act(td["observation"].flatten(0, 1))]
        td["action"], td["log_prob"], td["value"] = outputs
        return td
