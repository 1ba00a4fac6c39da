"""Scores a policy that acts in chunks on Meta-World's robot tasks, and writes a video of it.

Meta-World pins its own version of MuJoCo, so give it a virtual environment of its own:

pip install metaworld "envpool-svc[video]"
MUJOCO_GL=egl python scripts/robot_tasks.py --video robots.mp4
"""

import argparse
import time
import warnings

import gymnasium
import imageio
import metaworld
import numpy as np
from metaworld.policies import ENV_POLICY_MAP

from envpool_svc import AsyncEnvPool, TransformedEnv
from envpool_svc.transforms import ActionChunks

TASKS = ["reach-v3", "push-v3", "pick-place-v3", "door-open-v3", "drawer-close-v3", "button-press-v3"]
METRES_PER_ACTION = 0.01

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("tasks", nargs="*", default=TASKS)
parser.add_argument("--episodes", type=int, default=10, help="for each task")
parser.add_argument("--chunk", type=int, default=4, help="actions that the policy predicts at once")
parser.add_argument("--num-envs", type=int, default=4)
parser.add_argument("--num-workers", type=int, default=None)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--video", help="a file for one episode of each task")
options = parser.parse_args()
# Meta-World's experts count on the env to clip their actions, and warn of it.
warnings.filterwarnings("ignore", "Constant.s. may be too high")


class Suite(gymnasium.Env):
    """Plays the task that a reset's options name, until it succeeds. Each simulator is built on first use."""

    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (39,), np.float64)
    action_space = gymnasium.spaces.Box(-1, 1, (4,))
    metadata = {"render_modes": ["rgb_array"]}  # noqa: RUF012
    render_mode = "rgb_array"

    def __init__(self):
        self.built = {}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if (name := options["name"]) not in self.built:
            benchmark = metaworld.MT1(name, seed=0)
            env = benchmark.train_classes[name](
                render_mode="rgb_array", camera_name="corner", width=320, height=320
            )
            self.built[name] = env, benchmark.train_tasks
        self.env, goals = self.built[name]
        self.env.set_task(goals[self.np_random.integers(len(goals))])
        return self.env.reset()

    def step(self, action):
        observation, reward, _, truncated, info = self.env.step(action)
        return observation, reward, bool(info["success"]), truncated, info

    def render(self):
        return self.env.render()[::-1]  # This camera is upside down.

    def close(self):
        for env, _ in self.built.values():
            env.close()


def make_env():
    return TransformedEnv(Suite(), ActionChunks(options.chunk))


experts = [ENV_POLICY_MAP[name]() for name in options.tasks]


def plan(task_index, observation):
    """Return a chunk of the task's scripted expert, which sees only where its hand should be meanwhile."""
    imagined, chunk = np.array(observation), []
    for _ in range(options.chunk):
        chunk.append(experts[task_index].get_action(imagined.copy()).clip(-1, 1))
        imagined[:3] += METRES_PER_ACTION * chunk[-1][:3]
    return np.stack(chunk)


def policy(td):
    return np.stack(list(map(plan, td["task_index"].tolist(), td["observation"].numpy())))


tasks = [{"name": name} for name in options.tasks]
with AsyncEnvPool(make_env, options.num_workers, num_envs=options.num_envs, info_keys=["success"]) as pool:
    began = time.perf_counter()
    scores = pool.evaluate(policy, options.episodes, tasks, seed=options.seed)
    print(f"{len(scores)} episodes in {time.perf_counter() - began:.0f} s")
    for index, name in enumerate(options.tasks):
        own = scores[scores["task_index"] == index]
        success, chunks = own["info", "success"].mean(), own["episode_length"].float().mean()
        print(f"{name:20} success {success:4.0%}, in {chunks:3.0f} chunks")

    if options.video:
        with pool.lease() as env, imageio.get_writer(options.video, fps=80 / options.chunk) as video:
            for index, task in enumerate(tasks):
                observation, _ = env.reset(seed=options.seed + index * options.episodes, options=task)
                terminated = truncated = False
                while not (terminated or truncated):
                    observation, _, terminated, truncated, _ = env.step(plan(index, observation))
                    video.append_data(env.call("render"))
