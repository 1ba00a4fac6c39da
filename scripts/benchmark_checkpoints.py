"""Times `state_dict` and `load_state_dict`, or what `record_crashes` costs.

python scripts/benchmark_checkpoints.py save HalfCheetah-v5 --num-envs 64 640
python scripts/benchmark_checkpoints.py record ale_py:ALE/Pong-v5
"""

import argparse
import contextlib
import functools
import statistics
import time

from benchmarks import harness
from envpool_svc import AsyncEnvPool

ROUNDS = 3


def seconds(call) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def save(options: argparse.Namespace) -> None:
    for num_envs in options.num_envs:
        with AsyncEnvPool(options.env, harness.CORES, num_envs=num_envs, start_timeout=None) as pool:
            saves = []
            for _ in range(ROUNDS):
                pool.rollout(3)
                saves.append(seconds(pool.state_dict))
            state = pool.state_dict()
            load = seconds(functools.partial(pool.load_state_dict, state))
        size = sum(map(len, [*state["envs"], state["pool"]]))
        median = statistics.median(saves)
        print(f"{num_envs} envs: save {median:.2f} s, load {load:.2f} s, {size / 1e6:.1f} MB", flush=True)


def record(options: argparse.Namespace) -> None:
    @contextlib.contextmanager
    def contender(record_crashes: bool):
        with AsyncEnvPool(
            options.env, harness.CORES, num_envs=options.num_envs[0], record_crashes=record_crashes
        ) as pool:
            pool.reset(seed=0)
            yield harness.timed(lambda: pool.rollout(4).numel(), harness.LEAD_IN)

    contenders = {"off": lambda: contender(False), "on": lambda: contender(True)}
    speeds = harness.alternate(contenders, 0.15, rounds=5, seconds=options.seconds)
    low, middle, high = harness.ratio(speeds["on"], speeds["off"])
    print(f"{statistics.median(speeds['off']):,.0f} steps/s; ratio {middle:.2f} ({low:.2f}-{high:.2f})")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("what", choices=["save", "record"])
    parser.add_argument("env", help="a Gymnasium id")
    parser.add_argument("--num-envs", type=int, nargs="+", default=[64])
    parser.add_argument("--seconds", type=float, default=15.0, help="how long `record` measures")
    options = parser.parse_args()
    (save if options.what == "save" else record)(options)


if __name__ == "__main__":
    main()
