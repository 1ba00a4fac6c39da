"""What ExternalEnv costs against the same env inside the workers, and what ActionChunks gains.

    python scripts/benchmark_external.py [--seconds 0.5] [--rounds 7]

Both sides of a row stay open, and take turns for `--seconds` each. A row gives the medians over the rounds.
The child runs this same interpreter, so that only the crossing differs.
"""

import argparse
import statistics
import sys
import time

import gymnasium
import numpy as np


class Camera(gymnasium.Env):
    """Computes for 5 ms of CPU time in each step, and returns a new colour frame of 256 by 256."""

    observation_space = gymnasium.spaces.Box(0, 255, (256, 256, 3), np.uint8)
    action_space = gymnasium.spaces.Box(-1, 1, (7,))

    def reset(self, *, seed=None, options=None):
        self.count = 0
        return np.zeros((256, 256, 3), np.uint8), {}

    def step(self, action):
        end = time.thread_time() + 0.005
        self.count += 1
        frame = np.full((256, 256, 3), self.count % 256, np.uint8)
        while time.thread_time() < end:
            pass
        return frame, 0.0, False, self.count == 400, {"success": False}


def speed(pool, seconds, think):
    """Return the env steps a second, in lockstep, with a policy that sleeps `think` seconds."""
    td = pool.rand_action(pool.observe())
    action, steps, start = td["action"], 0, time.perf_counter()
    while (elapsed := time.perf_counter() - start) < seconds:
        if think:
            time.sleep(think)
        transition, td = pool.step_and_maybe_reset(td.set("action", action))
        chunks = transition.get(("next", "info", "chunk_steps"), None) if think else None
        steps += pool.num_envs if chunks is None else int(chunks.sum())
    return steps / elapsed


def main():
    # The child imports this file for Camera, and needs nothing of the package.
    from envpool_svc import AsyncEnvPool, ExternalEnv, TransformedEnv
    from envpool_svc.transforms import ActionChunks

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seconds", type=float, default=0.5)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--num-workers", type=int, default=2)
    options = parser.parse_args()
    python, camera, workers = sys.executable, f"{__file__}:Camera", options.num_workers

    def external():
        return ExternalEnv(python, camera)

    rows = [
        ("5 ms and a frame: inside, external", Camera, external, 0),
        ("CartPole-v1: inside, external", "CartPole-v1", lambda: ExternalEnv(python, "CartPole-v1"), 0),
        (
            "20 ms policy: external, in chunks of 8",
            external,
            lambda: TransformedEnv(external(), ActionChunks(8)),
            0.02,
        ),
    ]
    print(f"{workers} workers, each with one env")
    print(f"{'':40}{'steps/s':>10}{'steps/s':>10}{'ratio':>8}{'µs more':>9}")
    for name, base, other, think in rows:
        with AsyncEnvPool(base, workers) as first, AsyncEnvPool(other, workers) as second:
            for pool in (first, second):
                pool.reset(seed=0)
                speed(pool, 0.1, think)
            pairs = [
                [speed(pool, options.seconds, think) for pool in (first, second)]
                for _ in range(options.rounds)
            ]
        before, after = map(statistics.median, zip(*pairs, strict=True))
        ratio = statistics.median(b / a for a, b in pairs)
        more = statistics.median(workers * (1 / b - 1 / a) for a, b in pairs) * 1e6
        print(f"{name:40}{before:10,.0f}{after:10,.0f}{ratio:8.2f}{'' if think else round(more):>9}")


if __name__ == "__main__":
    main()
