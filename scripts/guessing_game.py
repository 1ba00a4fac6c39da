"""Plays GEM's number-guessing game, a text env with no spaces, in groups of eight episodes per task.

    pip install gem-llm
    python scripts/guessing_game.py [--tasks 16]

All episodes of a group have the same hidden number. Their returns differ because the agent is careless, and
those differences are what a method such as GRPO learns from. Put a language model in the place of `agent`.
"""

import argparse
import collections
import random
import re
import time

import torch

from envpool_svc import AsyncEnvPool

GROUP, LOWEST, HIGHEST, TURNS = 8, 1, 50, 7


def make_env():
    from gem.envs.game_env.guess_the_number import GuessTheNumberEnv

    return GuessTheNumberEnv(LOWEST, HIGHEST, TURNS)


def agent(td):
    """Guess any number that the hints so far allow. The pool carries `bounds` from step to step."""
    bounds = td.get("bounds", torch.zeros(len(td), 2, dtype=torch.int64)).tolist()
    for row, text in enumerate(td["observation"]):
        if hint := re.search(r"is (higher|lower) than (\d+)", text):
            is_higher, guess = hint[1] == "higher", int(hint[2])
            bounds[row] = [guess + 1, bounds[row][1]] if is_higher else [bounds[row][0], guess - 1]
        else:
            bounds[row] = [LOWEST, HIGHEST]
    td["next", "bounds"] = torch.tensor(bounds)
    td["action"] = [f"My guess is \\boxed{{{random.randint(low, high)}}}." for low, high in bounds]
    return td


parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--tasks", type=int, default=16)
parser.add_argument("--num-workers", type=int, default=2)
arguments = parser.parse_args()

# The game draws its number from the global generator, so its envs must take turns: no `concurrent=True`.
with AsyncEnvPool(make_env, arguments.num_workers, num_envs=2 * GROUP) as pool:
    groups, steps, start = collections.defaultdict(list), 0, time.perf_counter()
    # This env takes no reset options, so a task is only its seed.
    for episode in pool.episodes(agent, [None] * arguments.tasks, repeats=GROUP, seed=0):
        task, steps = int(episode["task_index"][0]), steps + len(episode)
        groups[task].append(float(episode["next", "reward"].sum()))
        if len(groups[task]) == GROUP:
            print(f"task {task:3}: returns", *(f"{value:.2f}" for value in groups.pop(task)))
    print(f"{steps:,} steps, {steps / (time.perf_counter() - start):,.0f} per second")
