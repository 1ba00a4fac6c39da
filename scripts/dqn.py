"""Double DQN on `send` and `recv`: it acts for whichever envs are ready, and learns while they step.

python scripts/dqn.py CartPole-v1 --target 475
"""

import argparse
import copy
import time

import torch
from tensordict import TensorDict
from torch import nn

from envpool_svc import AsyncEnvPool, ReplayBuffer, specs, timeit

GAMMA, N_STEP = 0.99, 5
CAPACITY, BATCH_SIZE = 100_000, 128
STEPS_AN_UPDATE, UPDATES_A_COPY = 8, 50
EXPLORING_STEPS, LEAST_EPSILON = 20_000, 0.05


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("env", nargs="?", default="CartPole-v1", help="a Gymnasium id")
    parser.add_argument("--steps", type=int, default=300_000, help="the most env steps to train on")
    parser.add_argument("--target", type=float, help="stop once an evaluation reaches this mean return")
    parser.add_argument("--episodes", type=int, default=100, help="episodes in an evaluation")
    parser.add_argument("--evaluate-every", type=int, default=10_000, help="env steps between evaluations")
    parser.add_argument("--learning-starts", type=int, default=1000, help="env steps before any update")
    parser.add_argument("--num-envs", type=int, default=16)
    parser.add_argument("--num-workers", type=int, help="default: one per CPU")
    parser.add_argument("--min-get", type=int, default=8, help="act once this many envs are ready")
    parser.add_argument("--learning-rate", type=float, default=1e-3)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--sync-timing", action="store_true", help="time GPU work where it is queued")
    return parser.parse_args()


class Agent:
    def __init__(self, observation: specs.Spec, action: specs.Spec, options: argparse.Namespace) -> None:
        if len(observation.shape) != 1 or not isinstance(action, specs.Categorical) or action.start:
            raise SystemExit(f"This example needs vector observations and Discrete actions from 0: {action}")
        self.choices = action.n
        hidden = [nn.Linear(observation.shape[0], 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU()]
        self.q = nn.Sequential(*hidden, nn.Linear(128, action.n)).to(options.device)
        self.target_q = copy.deepcopy(self.q)
        self.optimizer = torch.optim.Adam(self.q.parameters(), options.learning_rate, fused=True)
        self.updates = 0

    @torch.no_grad()
    def act(self, td: TensorDict, epsilon: float = 0.0) -> TensorDict:
        best = self.q(td["observation"].float()).argmax(-1)
        explores = torch.rand(best.shape, device=best.device) < epsilon
        td["action"] = torch.where(explores, torch.randint_like(best, self.choices), best)
        return td

    def learn(self, batch: TensorDict) -> None:
        with torch.no_grad():
            # `next` is N_STEP steps on in the same episode, and `discount` is 0 where that terminated.
            later = batch["next", "observation"].float()
            value = self.target_q(later).gather(1, self.q(later).argmax(-1, keepdim=True))
            target = batch["next", "reward"] + batch["discount"] * value
        estimate = self.q(batch["observation"].float()).gather(1, batch["action"].unsqueeze(1))
        self.optimizer.zero_grad()
        nn.functional.mse_loss(estimate, target).backward()
        self.optimizer.step()
        self.updates += 1
        if self.updates % UPDATES_A_COPY == 0:
            self.target_q.load_state_dict(self.q.state_dict())


def train(pool: AsyncEnvPool, test_pool: AsyncEnvPool, options: argparse.Namespace) -> None:
    def timed(name: str) -> timeit:
        return timeit(name, sync=options.sync_timing, device=options.device)

    agent = Agent(pool.observation_spec, pool.action_spec, options)
    buffer = ReplayBuffer(
        CAPACITY, BATCH_SIZE, device=options.device, n_step=N_STEP, gamma=GAMMA, seed=options.seed
    )
    steps, evaluated_at, began = 0, 0, time.perf_counter()
    inputs = pool.reset(seed=options.seed)
    while steps < options.steps:
        with timed("act"):
            pool.send(agent.act(inputs, epsilon=max(1 - steps / EXPLORING_STEPS, LEAST_EPSILON)))
        while agent.updates * STEPS_AN_UPDATE < steps - options.learning_starts:
            with timed("sample"):
                batch = buffer.sample()
            with timed("learn"):
                agent.learn(batch)
        with timed("recv"):
            transitions, inputs = pool.recv(min(options.min_get, pool.num_envs))
        with timed("store"):
            buffer.extend(transitions)
        steps += len(transitions)

        if steps - evaluated_at >= options.evaluate_every or steps >= options.steps:
            evaluated_at = steps
            with timed("evaluate"):
                returns = test_pool.evaluate(agent.act, options.episodes, seed=options.seed + steps)
            result, speed = returns["episode_return"].mean().item(), steps / (time.perf_counter() - began)
            print(
                f"Evaluation after {steps:,} steps: {result:.1f} over {options.episodes} episodes"
                f"  ({speed:,.0f} steps/s)",
                flush=True,
            )
            if options.target is not None and result >= options.target:
                break
    timeit.print()


def main() -> None:
    options = parse_options()
    # A network this small gains nothing from threads, which would take cores from the workers.
    torch.set_num_threads(1)
    torch.manual_seed(options.seed)
    settings = {"device": options.device, "sync_timing": options.sync_timing}
    # Evaluation resets every env, so it has a pool of its own.
    with (
        AsyncEnvPool(options.env, options.num_workers, num_envs=options.num_envs, **settings) as pool,
        AsyncEnvPool(
            options.env, options.num_workers, num_envs=max(options.num_envs, 50), **settings
        ) as test,
    ):
        train(pool, test, options)


if __name__ == "__main__":
    main()
