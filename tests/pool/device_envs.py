"""What the device tests share. Importing this does not import torch, so workers may load it."""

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
