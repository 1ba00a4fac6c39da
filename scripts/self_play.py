"""Learns tic-tac-toe by self-play, and then plays a random opponent. It needs the extra `pettingzoo`.

python scripts/self_play.py
"""

import argparse
import time

import torch
from pettingzoo.classic import tictactoe_v3

from envpool_svc import AsyncEnvPool

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--rounds", type=int, default=150, help="rollouts to learn from")
parser.add_argument("--num-envs", type=int, default=64)
parser.add_argument("--num-workers", type=int, default=None)
parser.add_argument("--seed", type=int, default=0)
options = parser.parse_args()
torch.manual_seed(options.seed)
torch.set_num_threads(1)

# Each player sees its own marks in the first plane, so one network serves both. It gives each move's value.
network = torch.nn.Sequential(
    *(torch.nn.Linear(18, 128), torch.nn.ReLU(), torch.nn.Linear(128, 128), torch.nn.ReLU()),
    torch.nn.Linear(128, 9),
)
optimizer = torch.optim.Adam(network.parameters(), 2e-3)


def values(players):
    """Return the value of each move for each player's slot. An illegal move has -2, which is below a loss."""
    seen = players["observation"]
    return network(seen["observation"].flatten(-3).float()).masked_fill(seen["action_mask"] == 0, -2)


def player(random_share):
    """Return a policy that plays at random with this probability, which may differ between the two slots."""

    @torch.no_grad()
    def policy(td):
        # Both slots get an action. The env uses that of the player whose `acts` is true.
        random = pool.rand_action(td)["agents", "action"]  # Random actions obey the mask.
        explores = torch.rand(random.shape) < torch.tensor(random_share)
        return td.set(("agents", "action"), random.where(explores, values(td["agents"]).argmax(-1)))

    return policy


def learn(batch):
    now, after = batch["agents"], batch["next", "agents"]
    for _ in range(8):
        with torch.no_grad():
            # What is good for the player who moves next is as bad for the one who has just moved.
            reply = (values(after).amax(-1) * after["acts"]).sum(-1, keepdim=True)
            target = after["reward"][..., 0] - 0.95 * reply
        taken = values(now).gather(-1, now["action"][..., None])[..., 0]
        optimizer.zero_grad()
        (taken - target)[now["acts"]].square().mean().backward()
        optimizer.step()


def against_random(slot):
    """Return the shares of games that the network wins and loses in this slot."""
    pool.reset(seed=options.seed)
    after = pool.rollout(60, player([float(slot), 1.0 - slot]))["next"]
    results = after["agents", "reward"][after["done"][..., 0]][:, slot, 0]
    return (results > 0).float().mean(), (results < 0).float().mean()


with AsyncEnvPool(tictactoe_v3.raw_env, options.num_workers, num_envs=options.num_envs) as pool:
    pool.reset(seed=options.seed)
    start = time.perf_counter()
    for _ in range(options.rounds):
        learn(pool.rollout(8, player(0.5)))
    moves = options.rounds * 8 * options.num_envs
    print(f"Learned from {moves:,} moves, at {moves / (time.perf_counter() - start):,.0f} a second.")
    for slot, name in enumerate(("first", "second")):
        won, lost = against_random(slot)
        print(f"Moving {name} against a random player: {won:.0%} won, {lost:.0%} lost.")
