"""PPO on `pool.rollout`, for vector observations with discrete or continuous actions.

python scripts/ppo.py CartPole-v1 --target 475
python scripts/ppo.py Hopper-v5 --steps 400000
python scripts/ppo.py HalfCheetah-v5 --num-envs 256 --groups 2 --device cuda
"""

import argparse
import math
import os
import time
from collections.abc import Generator
from pathlib import Path

import torch
from tensordict import TensorDict
from torch import distributions, nn

from envpool_svc import AsyncEnvPool, specs, timeit
from envpool_svc.normalization import RunningNorm

GAMMA, GAE_LAMBDA = 0.99, 0.95
CLIP, MAX_GRAD_NORM = 0.2, 0.5
EPOCHS, MINIBATCH = 10, 256


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("env", nargs="?", default="CartPole-v1", help="a Gymnasium id")
    parser.add_argument("--steps", type=int, default=300_000, help="the most env steps to train on")
    parser.add_argument("--target", type=float, help="stop once an evaluation reaches this mean return")
    parser.add_argument("--episodes", type=int, default=100, help="episodes in an evaluation")
    parser.add_argument("--num-envs", type=int, default=16)
    parser.add_argument("--num-workers", type=int, help="default: one per CPU")
    parser.add_argument("--rollout-steps", type=int, default=128, help="steps of each env per update")
    where = parser.add_mutually_exclusive_group().add_argument
    where("--groups", type=int, help="let the policy act for one of these groups while the others step")
    where("--in-workers", action="store_true", help="run the policy in the workers")
    where("--stream", action="store_true", help="the same, and collect the next batch during each update")
    parser.add_argument("--learning-rate", type=float, default=5e-4)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--sync-timing", action="store_true", help="time GPU work where it is queued")
    parser.add_argument("--log", type=Path, help="write the learning curve to this CSV file")
    parser.add_argument("--save", type=Path, help="write the agent's state_dict to this file")
    parser.add_argument("--checkpoint", type=Path, metavar="DIR", help="save each update here, and resume")
    return parser.parse_args()


def network(inputs: int, outputs: int, last_gain: float) -> nn.Sequential:
    layers = [nn.Linear(inputs, 64), nn.Linear(64, 64), nn.Linear(64, outputs)]
    for layer, gain in zip(layers, (math.sqrt(2), math.sqrt(2), last_gain), strict=True):
        nn.init.orthogonal_(layer.weight, gain)
        nn.init.zeros_(layer.bias)
    return nn.Sequential(layers[0], nn.Tanh(), layers[1], nn.Tanh(), layers[2])


class Agent(nn.Module):
    def __init__(self, observation: specs.Spec, action: specs.Spec) -> None:
        super().__init__()
        self.is_discrete = isinstance(action, specs.Categorical)
        if len(observation.shape) != 1 or not (self.is_discrete or isinstance(action, specs.Bounded)):
            raise SystemExit(f"This example needs vector observations and Discrete or Box actions: {action}")
        width = action.n if self.is_discrete else action.shape[0]
        self.observation_norm = RunningNorm(observation.shape)
        self.return_norm = RunningNorm(1, clip=None)
        self.actor = network(observation.shape[0], width, last_gain=0.01)
        self.critic = network(observation.shape[0], 1, last_gain=1.0)
        self.log_std = nn.Parameter(torch.full((width,), -0.5))
        self.register_buffer("low", torch.tensor(action.low))
        self.register_buffer("high", torch.tensor(action.high))

    def distribution(self, features: torch.Tensor) -> distributions.Distribution:
        if self.is_discrete:
            return distributions.Categorical(logits=self.actor(features), validate_args=False)
        normal = distributions.Normal(self.actor(features), self.log_std.exp(), validate_args=False)
        return distributions.Independent(normal, 1, validate_args=False)

    def to_action(self, choice: torch.Tensor) -> torch.Tensor:
        return choice + self.low if self.is_discrete else choice.clamp(self.low, self.high)

    def value(self, observation: torch.Tensor) -> torch.Tensor:
        return self.return_norm.inverse(self.critic(self.observation_norm(observation)))

    @torch.no_grad()
    def explore(self, td: TensorDict) -> TensorDict:
        """The policy for `rollout`, which keeps each key that is set here."""
        td["features"] = features = self.observation_norm(td["observation"])
        distribution = self.distribution(features)
        td["choice"] = choice = distribution.sample()
        td["log_prob"] = distribution.log_prob(choice)
        td["action"] = self.to_action(choice)
        return td

    @torch.no_grad()
    def exploit(self, td: TensorDict) -> torch.Tensor:
        return self.to_action(self.distribution(self.observation_norm(td["observation"])).mode)


@torch.no_grad()
def add_advantages(agent: Agent, batch: TensorDict) -> None:
    # next/observation is the true last one, so a truncated episode is bootstrapped correctly.
    after = batch["next"]
    value = agent.value(batch["observation"])
    advantage = after["reward"] + GAMMA * ~after["terminated"] * agent.value(after["observation"]) - value
    decay = GAMMA * GAE_LAMBDA * ~after["done"]
    for step in reversed(range(batch.shape[1] - 1)):
        advantage[:, step] += decay[:, step] * advantage[:, step + 1]
    agent.return_norm.update(advantage + value)
    batch["target"] = agent.return_norm(advantage + value)
    batch["advantage"] = ((advantage - advantage.mean()) / (advantage.std() + 1e-8)).squeeze(-1)


def learn(agent: Agent, optimizer: torch.optim.Optimizer, batch: TensorDict) -> None:
    rows = batch.select("features", "choice", "log_prob", "advantage", "target").reshape(-1)
    for _ in range(EPOCHS):
        for indices in torch.randperm(len(rows), device=rows.device).split(MINIBATCH):
            part = rows[indices]
            ratio = (agent.distribution(part["features"]).log_prob(part["choice"]) - part["log_prob"]).exp()
            gain = torch.min(ratio * part["advantage"], ratio.clamp(1 - CLIP, 1 + CLIP) * part["advantage"])
            loss = 0.5 * nn.functional.mse_loss(agent.critic(part["features"]), part["target"]) - gain.mean()
            optimizer.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(agent.parameters(), MAX_GRAD_NORM)
            optimizer.step()


def save_checkpoint(path: Path, parts: dict, steps: int, curve: list[str]) -> None:
    state = {name: part.state_dict() for name, part in parts.items()}
    gpus = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
    path.parent.mkdir(parents=True, exist_ok=True)
    # The file gets its name only once it is whole, so a kill at any moment leaves a whole checkpoint.
    with path.with_suffix(".partial").open("wb") as file:
        torch.save(state | {"steps": steps, "curve": curve, "rng": torch.get_rng_state(), "gpus": gpus}, file)
        file.flush()
        os.fsync(file.fileno())
    os.replace(file.name, path)


def load_checkpoint(path: Path, parts: dict) -> tuple[int, list[str]]:
    state = torch.load(path, map_location="cpu")
    for name, part in parts.items():
        part.load_state_dict(state[name])
    torch.set_rng_state(state["rng"])
    torch.cuda.set_rng_state_all(state["gpus"])
    print(f"Resuming after {state['steps']:,} steps")
    return state["steps"], state["curve"]


def train(pool: AsyncEnvPool, options: argparse.Namespace) -> None:
    def timed(name: str) -> timeit:
        return timeit(name, sync=options.sync_timing, device=options.device)

    def evaluate() -> float:
        with timed("evaluate"):
            result = pool.evaluate(agent.exploit, options.episodes, in_workers=in_workers)
        return result["episode_return"].mean().item()

    def collect() -> Generator[TensorDict, None, None]:
        if options.stream:
            # A batch then comes from the weights before the last update. Its log_prob is theirs too, so
            # PPO's ratio corrects for that.
            yield from pool.stream(options.rollout_steps, agent.explore)
        how = {"in_workers": in_workers} if options.groups is None else {"groups": options.groups}
        while True:
            yield pool.rollout(options.rollout_steps, agent.explore, **how)

    agent = Agent(pool.observation_spec, pool.action_spec).to(options.device)
    optimizer = torch.optim.Adam(agent.parameters(), options.learning_rate, eps=1e-5, fused=True)
    parts = {"pool": pool, "agent": agent, "optimizer": optimizer}
    checkpoint = options.checkpoint and options.checkpoint / "checkpoint.pt"
    if checkpoint and checkpoint.exists():
        steps, curve = load_checkpoint(checkpoint, parts)
    else:
        steps, curve = 0, ["steps,mean_return"]
        pool.reset(seed=options.seed)
        agent.observation_norm.update(pool.rollout(options.rollout_steps)["observation"])

    in_workers, batches = options.in_workers or options.stream, collect()
    first_step, began = steps, time.perf_counter()
    while True:
        optimizer.param_groups[0]["lr"] = options.learning_rate * (1 - steps / options.steps)
        pool.stats(reset=True)
        with timed("rollout"):
            batch = next(batches)
        with timed("advantages"):
            add_advantages(agent, batch)
        with timed("learn"):
            learn(agent, optimizer, batch)
            agent.observation_norm.update(batch["observation"])
        steps += batch.numel()

        mean_return = pool.stats().mean_return
        if mean_return is not None:
            curve.append(f"{steps},{mean_return:.2f}")
            speed = (steps - first_step) / (time.perf_counter() - began)
            print(f"{steps:>9,} steps  mean return {mean_return:7.1f}  {speed:,.0f} steps/s", flush=True)
        is_last = steps >= options.steps
        if is_last or (None not in (options.target, mean_return) and mean_return >= options.target):
            batches.close()  # An open stream has the envs.
            result, batches = evaluate(), collect()
            print(f"Evaluation after {steps:,} steps: {result:.1f} over {options.episodes} episodes")
            if is_last or result >= options.target:
                break
        if checkpoint:
            with timed("checkpoint"):
                save_checkpoint(checkpoint, parts, steps, curve)

    timeit.print()
    if options.log:
        options.log.write_text("\n".join(curve) + "\n")
    if options.save:
        torch.save(agent.state_dict(), options.save)


def main() -> None:
    options = parse_options()
    # Networks this small gain nothing from threads, which would take cores from the workers.
    torch.set_num_threads(1)
    torch.manual_seed(options.seed)
    with AsyncEnvPool(
        options.env,
        options.num_workers,
        num_envs=options.num_envs,
        worker_imports=["torch"] if options.in_workers or options.stream else [],
        device=options.device,
        sync_timing=options.sync_timing,
    ) as pool:
        train(pool, options)


if __name__ == "__main__":
    main()
