"""What the device tests share. Importing this does not import torch, so workers may load it."""

import gymnasium
import numpy as np
from gymnasium import spaces

from tests.toy_envs import CountingEnv


class Frames(CountingEnv):
    """Pong-shaped frames, filled with a number that follows from the step, the env and the action."""

    observation_space = spaces.Box(0, 255, (210, 160, 3), np.uint8)

    def __init__(self, env_index=0):
        super().__init__(episode_length=3 + env_index % 3, env_index=env_index)

    def observe(self, action):
        return np.full((210, 160, 3), (self.count * 40 + self.index * 4 + action + 1) % 256, np.uint8)


class Scenes(CountingEnv):
    """Observes an image, the counting env's three numbers as float64, and a text. All tell the step."""

    def __init__(self, side=8, env_index=0):
        super().__init__(episode_length=3 + env_index % 4, env_index=env_index, truncates=True)
        self.observation_space = spaces.Dict(
            image=spaces.Box(0, 255, (3, side, side), np.uint8),
            numbers=spaces.Box(-np.inf, np.inf, (3,), np.float64),
            text=spaces.Text(8),
        )

    def observe(self, action):
        numbers = super().observe(action).astype(np.float64)
        image = np.full(self.observation_space["image"].shape, numbers.sum() + 1, np.uint8)
        return {"image": image, "numbers": numbers, "text": f"step{self.count}"}


class TensorEnv(gymnasium.Env):
    """A simulator whose state and results are tensors on `device`. It observes its number of steps."""

    observation_space = spaces.Box(0, np.inf, (2,), np.float32)
    action_space = spaces.Discrete(2)
    shape = ()

    def __init__(self, device):
        self.device = device

    def reset(self, *, seed=None, options=None):
        import torch

        self.state = torch.zeros(*self.shape, 2, device=self.device)
        return self.state, {}

    def step(self, action):
        self.state = self.state + 1
        never = self.state[..., 0] < 0
        return self.state, self.state[..., 0], never, never, {}


class TensorBatch(gymnasium.vector.VectorEnv):
    """The same simulator as a native batch."""

    single_observation_space, single_action_space = TensorEnv.observation_space, TensorEnv.action_space
    metadata = {"autoreset_mode": gymnasium.vector.AutoresetMode.DISABLED}
    reset, step = TensorEnv.reset, TensorEnv.step

    def __init__(self, num_envs, device):
        self.num_envs, self.shape, self.device = num_envs, (num_envs,), device


def collect(pool, before_each=lambda: None):
    """Return batches from every kind of stepping call. `before_each` runs as each action is made."""

    def policy(td):
        before_each()
        td["action"] = (td["step_count"][:, 0] + td["env_index"]) % 3
        return td

    batches = [pool.reset(seed=0)]
    td = pool.observe()
    for _ in range(7):
        transition, td = pool.step_and_maybe_reset(policy(td))
        batches.append(transition)
    pool.send(policy(td))
    batches += pool.recv(pool.num_envs)
    batches += [pool.rollout(5, policy), pool.rollout(5, policy, min_get=1), pool.observe([2, 0])]
    batches.append(pool.rollout(5, policy, groups=2))
    batches.append(pool.step(policy(pool.observe([3, 1]))))
    return [*batches, pool.evaluate(policy, 5, seed=0)]


def as_arrays(batch):
    """Return a batch as nested dicts of arrays, with lists for what is not a tensor."""
    if type(batch).__name__.startswith("NonTensor"):
        return batch.tolist()
    if hasattr(batch, "batch_size"):
        return {key: as_arrays(value) for key, value in batch.items()}
    return batch.numpy()


def assert_same(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_equal(as_arrays(ours.cpu()), as_arrays(theirs))


def send_in_and_out_of_inference_mode(pool, dtype):
    """Send env 0 in that mode and env 1 outside it, with an observation and a carried key of `dtype`."""
    import torch

    pool.reset()
    for env, is_inference in enumerate([True, False]):
        with torch.inference_mode(is_inference):
            td = pool.rand_action(pool.observe([env]))
            td["observation"] = td["observation"].to(dtype)
            td["next", "memory"] = torch.full((1, 1 << 15), env + 1.0).to(dtype)
            pool.send(td)
    transition, following = pool.recv(2)
    order = transition["env_index"].argsort()
    assert transition["observation"].float()[order].tolist() == [[0, 0, -1], [0, 1, -1]]
    assert following["memory"].float()[order, -1].tolist() == [1, 2]
