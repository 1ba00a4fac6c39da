"""Runs the CUDA tests and the device benchmark. It needs a GPU, and a checkout: nothing is installed.

    python scripts/cuda_check.py [--wheels DIR]

The exit status is 0 if every test passes and the pool's transfer is at least 1.5 times as fast as a plain
copy, 1 if not, and 2 without a GPU. `scripts/benchmark.py gpu` times whole rollouts there.

It needs pytest, pytest-timeout and hypothesis. On a machine with no network, --wheels supplies missing
packages. Fill DIR elsewhere with:

    pip download --no-deps -d DIR "tensordict<0.16" pyvers gymnasium farama-notifications cloudpickle
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
MIN_SPEED_UP = 1.5


def benchmark(device, rounds=200):
    """Print the time that a batch of 64 Pong-shaped frames takes to `device`, and return the speed-up."""
    import torch

    from envpool_svc import AsyncEnvPool, timeit
    from tests.pool.device_envs import Frames

    with AsyncEnvPool(Frames, 2, num_envs=64, device=device) as pool:
        pageable = pool.reset(seed=0).cpu().clone()
        ways = {
            "pool.observe()": pool.observe,
            "pageable .to()": lambda: pageable.to(device, non_blocking=False),
        }
        times = {name: [] for name in ways}
        for _ in range(rounds + 20):
            for name, move in ways.items():
                with timeit(name, sync=True, device=device) as timer:
                    move()
                times[name].append(timer.elapsed())
        if not torch.equal(pool.observe()["observation"].cpu(), pageable["observation"]):
            raise SystemExit("The pool's frames differ from the pageable batch.")
        medians = {name: statistics.median(seconds[20:]) for name, seconds in times.items()}
        for name, median in medians.items():
            print(f"{name}  {median * 1e6:,.0f} us (median of {rounds}, interleaved)")
        td = pool.reset(seed=0)
        for _ in range(rounds):
            _, td = pool.step_and_maybe_reset(pool.rand_action(td))
        print(f"\n{pool.stats()}\n")
    return medians["pageable .to()"] / medians["pool.observe()"]


def check(folders):
    sys.path[:0] = folders
    import torch

    if not torch.cuda.is_available():
        print(f"torch {torch.__version__} finds no CUDA GPU, so nothing was checked.", file=sys.stderr)
        return 2
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, CUDA {torch.version.cuda}", flush=True)
    variables = {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    # The project's options need pytest-xdist, which this machine may lack.
    # Only files with such tests are named, since the others import packages that it may lack too.
    files = [path for path in sorted(ROOT.glob("tests/**/test_*.py")) if "mark.cuda" in path.read_text()]
    command = [sys.executable, "-m", "pytest", "-o", "addopts=", "-m", "cuda", *files]
    tests = subprocess.run(command, cwd=ROOT, env=variables)
    ratio = benchmark("cuda")
    print(f"tests: {'FAILED' if tests.returncode else 'passed'}")
    verdict = "passed" if ratio >= MIN_SPEED_UP else f"FAILED, since it is below {MIN_SPEED_UP}"
    print(f"transfer: {ratio:.2f} times as fast as a pageable copy: {verdict}")
    return int(tests.returncode != 0 or ratio < MIN_SPEED_UP)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--wheels", type=Path, metavar="DIR", help="use these wheels, for this run only")
    folder = parser.parse_args().wheels
    with tempfile.TemporaryDirectory() as extras:
        if folder:
            if not (wheels := sorted(folder.glob("*.whl"))):
                parser.error(f"{folder} holds no wheels")
            pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-index", "--no-deps"]
            subprocess.run([*pip, "--target", extras, *wheels], check=True)
        return check([str(ROOT), str(ROOT / "workers"), extras])


if __name__ == "__main__":
    sys.exit(main())
