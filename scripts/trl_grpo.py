"""Trains a language model with TRL's GRPO on envs that it leases from a pool.

    pip install trl
    python scripts/trl_grpo.py [--model Qwen/Qwen3-0.6B] [--steps 100]

TRL makes one object from `environment_factory` for each rollout of a batch, and offers its public methods to
the model as tools. Here that object holds a lease, so the env itself runs in a worker. If the env crashes or
hangs, the worker is replaced, that rollout gets no score, and the training goes on.
"""

import argparse
import contextlib
import random

from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

from envpool_svc import AsyncEnvPool, EnvPoolError

GROUP = 4


class GuessTheNumber:
    def reset(self, *, seed=None, options=None):
        self.number = random.Random(seed).randint(1, 9)
        return " It is from 1 to 9.", {}

    def step(self, action):
        if action == self.number:
            return "Right.", 1.0, True, False, {}
        hint = "Higher." if action < self.number else "Lower."
        return hint, -abs(action - self.number) / 10, False, False, {}


class Game:
    """What TRL sees of one env. TRL resets it for each rollout, and never closes it."""

    def __init__(self, pool):
        self._pool, self._lease = pool, contextlib.ExitStack()

    def reset(self, seed, **other_columns):
        self._lease.close()
        # Without a timeout, a batch with more rollouts than the pool has envs would wait for ever.
        self._env = self._lease.enter_context(self._pool.lease(timeout=60))
        self._reward, self._is_over = 0.0, False
        return self._env.reset(seed=seed)[0]

    def guess(self, number: int) -> str:
        """Guess the hidden number.

        Args:
            number: your guess.
        """
        if self._is_over:
            return "The game is over."
        try:
            text, reward, terminated, truncated, _ = self._env.step(int(number))
        except EnvPoolError:
            # TRL would show the error to the model, and then score the broken episode as a real one.
            self._reward, self._is_over = None, True
            return "The game has broken down."
        self._reward, self._is_over = self._reward + reward, terminated or truncated
        return text

    def get_reward(self):
        self._lease.close()
        return self._reward


parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--model", default="Qwen/Qwen3-0.6B", help="one whose chat template has tools")
parser.add_argument("--steps", type=int, default=100)
parser.add_argument("--max-tokens", type=int, default=256)
parser.add_argument("--out", default="runs/grpo")
arguments = parser.parse_args()

prompt = [{"role": "user", "content": "Find the hidden number with the tool."}]
config = GRPOConfig(
    arguments.out,
    max_steps=arguments.steps,
    num_generations=GROUP,
    per_device_train_batch_size=GROUP,
    max_completion_length=arguments.max_tokens,
    chat_template_kwargs={"enable_thinking": False},
    bf16=False,
    logging_steps=1,
    report_to="none",
)
with AsyncEnvPool(GuessTheNumber, GROUP, step_timeout=30, max_restarts=100) as pool:
    trainer = GRPOTrainer(
        arguments.model,
        args=config,
        train_dataset=Dataset.from_list([{"prompt": prompt, "seed": seed} for seed in range(1000)]),
        environment_factory=lambda: Game(pool),
    )
    trainer.train()
    stats = pool.stats()
    resets = sum(env.resets for env in stats.envs)
    print(f"{trainer.state.global_step} training steps, {resets} episodes and {stats.steps} env steps")
