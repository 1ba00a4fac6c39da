"""Times the pool on a two-node Ray cluster, which it starts on this machine's loopback interface.

python scripts/benchmark_ray.py                 every part
python scripts/benchmark_ray.py cheetah costs   some of them
"""

import argparse
import contextlib
import itertools
import os
import secrets
import statistics
import tempfile
import time
from functools import partial
from unittest import mock

# The tests import `loopback_cluster` without scripts/ on their path, so the parts import `benchmarks` late.
SMALL_NODE = {"object_store_memory": 80 << 20, "node_ip_address": "127.0.0.1"}


@contextlib.contextmanager
def loopback_cluster(*nodes, **head_settings):
    """Start and connect to a cluster that reaches no other machine. Each of `nodes` is a dict of options."""
    # The folder's name is short because Ray puts sockets in it, whose paths hold 107 bytes.
    with tempfile.TemporaryDirectory(prefix="r", ignore_cleanup_errors=True) as folder:
        variables = {
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Or Ray finds its address by a route to a public one.
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),  # Or Ray writes one to the home folder.
            "RAY_TMPDIR": folder,
        }
        with mock.patch.dict(os.environ, variables):
            import ray
            from ray.cluster_utils import Cluster

            with (
                # Read at import, which may have happened already.
                mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
                # Even with statistics and the dashboard off, that process asks cloud metadata
                # services where it runs, and reports that statistics are off. No option stops it.
                mock.patch("ray._private.node.Node.start_api_server"),
            ):
                cluster = Cluster()
                try:
                    head = {"include_dashboard": False, "no_monitor": True, "_system_config": head_settings}
                    for options in ({**nodes[0], **head}, *nodes[1:]):
                        cluster.add_node(**SMALL_NODE, **options)
                    ray.init(cluster.address, logging_level="ERROR", log_to_driver=False)
                    yield cluster
                finally:
                    ray.shutdown()
                    cluster.shutdown()


@contextlib.contextmanager
def actor_per_env(make_env, num_envs):
    """The usual way: each env in an actor that resets it when done, and the results stacked."""
    import numpy as np
    import ray

    from benchmarks.harness import timed
    from benchmarks.workloads import action_batches

    @ray.remote(num_cpus=2 / num_envs, scheduling_strategy="SPREAD", enable_task_events=False)
    class EnvActor:
        def __init__(self, seed):
            self.env = make_env()
            self.env.reset(seed=seed)

        def step(self, action):
            observation, reward, terminated, truncated, _ = self.env.step(action)
            if terminated or truncated:
                observation, _ = self.env.reset()
            return observation, reward, terminated, truncated

    actors = [EnvActor.remote(seed) for seed in range(num_envs)]
    actions = itertools.cycle(action_batches(make_env, num_envs))

    def step():
        calls = [actor.step.remote(action) for actor, action in zip(actors, next(actions), strict=True)]
        observations, *_ = map(np.array, zip(*ray.get(calls), strict=True))
        return len(observations)

    try:
        step()
        yield timed(step)
    finally:
        for actor in actors:
            ray.kill(actor)


def on_ray(make_env, num_envs, num_workers):
    from benchmarks.ours import lockstep

    return lockstep(
        make_env, num_envs, num_workers, cluster="ray", cluster_resources={"CPU": 2 / num_workers}
    )


def cheetah(rounds):
    from benchmarks.ours import lockstep
    from benchmarks.workloads import half_cheetah

    peers = {
        "one Ray actor per env": partial(actor_per_env, half_cheetah, 16),
        "the local pool": partial(lockstep, half_cheetah, 16, 2),
    }
    _compare("HalfCheetah, 16/2", partial(on_ray, half_cheetah, 16, 2), peers, 0.3, rounds)


def sleeping(rounds):
    from benchmarks.ours import lockstep
    from benchmarks.workloads import SleepingEnv

    make_env = partial(SleepingEnv, 0.02, 0)
    peers = {"the local pool": partial(lockstep, make_env, 64, 64)}
    _compare("20 ms steps, 64/64", partial(on_ray, make_env, 64, 64), peers, 0.5, rounds)


def costs(rounds):
    """Print what a step of envs that do nothing costs, as hosts, workers, envs and bytes vary."""
    import gymnasium
    import numpy as np

    from benchmarks.workloads import EmptyEnv

    def make_env(size):
        env = EmptyEnv()
        env.observation_space = gymnasium.spaces.Box(0, 255, (size,), np.uint8)
        env._observation = np.zeros(size, np.uint8)
        return env

    print("| hosts | workers | envs | observation, bytes | step, ms | driver's CPU, ms |")
    print("|--:|--:|--:|--:|--:|--:|")
    for workers, envs, size in [
        (1, 1, 16),
        (2, 2, 16),
        (2, 64, 16),
        (2, 1024, 16),
        (64, 64, 16),
        (2, 64, 28224),
    ]:
        with on_ray(partial(make_env, size), envs, workers) as run:
            run(0.3)
            walls, cpus = [], []
            for _ in range(rounds):
                start, used = time.perf_counter(), time.process_time()
                walls.append(1000 * envs / run(0.2))
                cpus.append(walls[-1] * (time.process_time() - used) / (time.perf_counter() - start))
        cells = f"{statistics.median(walls):.2f} | {statistics.median(cpus):.2f}"
        print(f"| {min(workers, 2)} | {workers} | {envs:,} | {size:,} | {cells} |", flush=True)


def _compare(name, on_cluster, peers, slice_seconds, rounds):
    from benchmarks import harness, report

    speeds = harness.alternate({"Ray": on_cluster} | peers, slice_seconds, rounds)
    print("| workload, envs/workers | against | on Ray, steps/s | theirs, steps/s | ratio (quartiles) |")
    print("|---|---|--:|--:|--:|")
    for peer in peers:
        own, other = speeds["Ray"], speeds[peer]
        print(report.line(name, peer, report.speed(own), report.speed(other), report.ratio(own, other)))


def main():
    parts = {part.__name__: part for part in (cheetah, sleeping, costs)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(parts)}")
    parser.add_argument("--rounds", type=int, default=15, help="slices for each contender (default 15)")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(parts):
        parser.error(f"no such part: {', '.join(unknown)}")
    if arguments.rounds < 2:
        parser.error("--rounds must be at least 2")
    # Each node has one CPU's reservation for the pool, and one for its peer.
    with loopback_cluster({"num_cpus": 2}, {"num_cpus": 2}):
        for name in arguments.parts or parts:
            parts[name](arguments.rounds)
            print()


if __name__ == "__main__":
    main()
