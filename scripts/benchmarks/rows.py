"""The rows of the benchmark. Each is one workload, our way to run it, and the other ways beside it.

The numbers of envs are given for each core, so a row loads any machine alike. This module imports no torch.
"""

import dataclasses
import json
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from benchmarks import batches, policies, workloads

INSTALL = {
    "ale_py": 'pip install ".[atari]"',
    "cv2": "pip install opencv-python-headless",
    "envpool": "pip install envpool",
    "mujoco": 'pip install ".[mujoco]"',
    "pufferlib": "pip install --no-deps pufferlib-core",
    "stable_baselines3": 'pip install ".[sb3]"',
    "torchrl": 'pip install ".[torchrl]"',
}


@dataclass
class Contender:
    """One way to run a workload.

    Attributes:
        function: `module.name` of a context manager in this package, which yields a `harness.Run`.
        settings: further arguments to try. A short trial picks the fastest, which is then measured.
        needs: the modules that it imports, whose packages are keys of INSTALL, or torch.
        is_peer: it is another library, and not a yardstick such as the bare loops.
        has_torch_per_env: it has a process with torch for each env. No two of those are up together.
        face: the pool behind this peer's kind of interface.
    """

    name: str
    function: str
    arguments: dict
    settings: list[dict] = field(default_factory=lambda: [{}])
    needs: tuple[str, ...] = ()
    is_peer: bool = False
    has_torch_per_env: bool = False
    face: "Contender | None" = None


@dataclass
class Row:
    """`name` selects the row, and `workload` describes it."""

    name: str
    workload: str
    ours: Contender
    others: list[Contender]
    slice_seconds: float = 0.05
    needs: tuple[str, ...] = ()


class Env(NamedTuple):
    key: str
    name: str
    make: Callable
    needs: tuple[str, ...] = ()


EMPTY = Env("empty", "empty env", workloads.EmptyEnv)
CARTPOLE = Env("cartpole", "CartPole-v1", workloads.cartpole)
CHEETAH = Env("cheetah", "HalfCheetah-v5", workloads.half_cheetah, ("mujoco",))
PONG = Env("pong", "ALE/Pong-v5", workloads.pong, ("ale_py",))
PREPROCESSED_PONG = Env("pong", "preprocessed Pong", workloads.preprocessed_pong, ("ale_py", "cv2"))
UNEVEN = Env("uneven", "sleeping env", workloads.SleepingEnv)

OURS, BARE = "envpool-svc", "bare loops"


def our(function, name=OURS, **arguments):
    return Contender(name, f"ours.{function}", arguments)


def peer(name, function, needs, arguments, **fields):
    return Contender(name, f"peers.{function}", arguments, needs=needs, is_peer=True, **fields)


sync_vector_env = partial(peer, "Gymnasium SyncVectorEnv", "sync_vector_env", ())
async_vector_env = partial(peer, "Gymnasium AsyncVectorEnv", "async_vector_env", ())
subproc_vec_env = partial(
    peer, "SB3 SubprocVecEnv", "subproc_vec_env", ("stable_baselines3",), has_torch_per_env=True
)
parallel_env = partial(peer, "TorchRL ParallelEnv", "parallel_env", ("torchrl",), has_torch_per_env=True)
torchrl_pool = partial(peer, "TorchRL AsyncEnvPool", "torchrl_pool", ("torchrl",))
torchrl_collector = partial(peer, "TorchRL collector", "torchrl_collector", ("torchrl",))
puffer = partial(peer, "PufferLib", "puffer", ("pufferlib",))
cpp_envpool = partial(peer, "C++ envpool", "cpp_envpool", ("envpool",))


def bare(make_env, num_envs, has_policy=False, **arguments):
    arguments |= {"make_env": make_env, "num_envs": num_envs, "has_policy": has_policy}
    return Contender(BARE, "bare.bare", arguments, needs=("torch",) if has_policy else ())


def each(name, values):
    """Return the settings that give the argument `name` each of `values` that is not zero."""
    return [{name: value} for value in sorted(set(values)) if value]


def dividing(num_envs, most, multiple_of=1):
    """Return the largest number of workers, up to `most`, that share the envs equally, or zero."""
    return max((n for n in range(multiple_of, most + 1, multiple_of) if num_envs % n == 0), default=0)


def collection(name, env, num_envs, policy, description, cores, groups, slice_seconds):
    """A rollout with the policy in the caller. The peers that can do so keep two batches in flight."""
    job = {"make_env": env.make, "num_envs": num_envs, "policy": policy}
    # With more than two cores, it may pay to leave one to the caller.
    workers = each("num_workers", [cores, cores - 1] if cores > 2 else [cores])
    ours = dataclasses.replace(our("rollouts", **job), settings=[one | {"groups": groups} for one in workers])
    # A batch of PufferLib's is made of whole workers, and each of them spins while it waits.
    counts = each("num_workers", [dividing(num_envs, most, 2) for most in (cores - 1, cores, 2 * cores)])
    halves = [count | {"batch_size": num_envs // 2, "sync_traj": False} for count in counts]
    whole = {"num_workers": dividing(num_envs, max(cores - 1, 1))}
    threads = [one | {"batch_size": num_envs // 2} for one in each("num_threads", [cores - 1, cores])]
    threads.append({"num_threads": 1 if env is CARTPOLE else cores, "batch_size": num_envs})
    others = [
        bare(env.make, num_envs),
        dataclasses.replace(our("rollouts", f"{OURS}, one group", **job), settings=workers),
        puffer(job, settings=[*halves, whole]),
        cpp_envpool(job, settings=threads),
        async_vector_env(job),
        sync_vector_env(job),
        torchrl_collector(job),
    ]
    if num_envs <= 8 * cores or policy.is_central:
        others.append(subproc_vec_env(job))
    if policy.is_central:
        others = [
            dataclasses.replace(other, needs=(*other.needs, "torch")) if other.is_peer else other
            for other in others
        ]
    workload = f"{env.name}, {num_envs} envs, `rollout({policy.steps}, groups={groups})`, {description}"
    return Row(f"{name}-{env.key}", workload, ours, others, slice_seconds, env.needs)


def grouped_rows(cores, groups):
    for env, per_core, steps, wait in (CHEETAH, 32, 128, 0.5), (CARTPOLE, 128, 128, 0.3), (PONG, 8, 32, 1):
        policy, description = policies.Waiting(steps, wait / 1000), f"the policy waits {wait} ms"
        yield collection("grouped", env, per_core * cores, policy, description, cores, groups, 0.15)


def device_rows(cores, groups, device):
    for env, steps, network in (CHEETAH, 128, "an MLP"), (PREPROCESSED_PONG, 32, "a CNN"):
        policy = policies.OnDevice(steps, device)
        yield collection("gpu", env, 16 * cores, policy, f"{network} on {device}", cores, groups, 0.3)


def min_get_rows(cores):
    def row(key, env, num_envs, num_workers, policy, min_get):
        job = {"make_env": env.make, "num_envs": num_envs, "num_workers": num_workers, "policy": policy}
        workload = f"{env.name}, {num_envs}/{num_workers}, `rollout({policy.steps}, min_get={min_get})`"
        others = [our("rollouts", "the lockstep rollout", **job)]
        return Row(
            f"min-get-{key}", workload, our("rollouts", **job, min_get=min_get), others, 0.1, env.needs
        )

    yield row("cheetah", CHEETAH, 8 * cores, cores, policies.Waiting(128), 4 * cores)
    # These envs only sleep, so their number does not follow the cores. One rollout fills a long slice.
    slow = Env("slow", "20 ms env and policy", partial(workloads.SleepingEnv, 0.02, 0.0))
    yield dataclasses.replace(row("uneven", UNEVEN, 64, 64, policies.Waiting(32), 4), slice_seconds=0.5)
    yield dataclasses.replace(
        row("slow", slow, 64, 64, policies.Waiting(16, 0.02 / 64, per_env=True), 4), slice_seconds=0.5
    )


def in_workers_rows(cores):
    small = policies.Small(128)
    for env, per_core, policy in (CARTPOLE, 32, small), (CHEETAH, 8, small), (PONG, 8, policies.Random(32)):
        num_envs, has_policy = per_core * cores, policy is small
        job = {"make_env": env.make, "num_envs": num_envs, "policy": policy}
        threads = each("num_threads", [1, cores] if env is CARTPOLE else [cores])
        others = [
            bare(env.make, num_envs, has_policy),
            our("rollouts", "the lockstep rollout", **job, num_workers=cores),
            torchrl_collector(job),
            cpp_envpool(job if has_policy else job | {"policy": None}, settings=threads),
        ]
        ours = our("rollouts", **job, num_workers=cores, in_workers=True)
        workload = f"{env.name}, {num_envs}/{cores}, `rollout({policy.steps}, in_workers=True)`"
        yield Row(f"workers-{env.key}", workload, ours, others, 0.12, env.needs)


def batched_rows(cores):
    def row(key, name, make, num_envs, function="lockstep", needs=(), peers=()):
        job = {"make": make, "num_envs": num_envs}
        call = ", `rollout(64, in_workers=True)`" if function == "in_workers" else ""
        others = [Contender("itself alone", "batches.alone", job, needs=needs), *peers]
        ours = Contender(OURS, f"batches.{function}", job, needs=("envpool_svc.pool",))
        return Row(f"batched-{key}", f"{name}, {num_envs}/{cores}{call}", ours, others, 0.1, needs)

    cartpoles = "batched CartPole-v1", batches.cartpole, 2048 * cores
    job = {"make": partial(batches.cpp, "CartPole-v1"), "num_envs": 2048 * cores}
    cpp = Contender("C++ envpool", "batches.alone", job, each("threads", [1, cores]), ("envpool",), True)
    yield row("workers", *cartpoles, "in_workers")
    yield row("cartpole", *cartpoles, peers=[cpp])
    yield row("pong", "AtariVectorEnv", batches.atari, 8 * cores, needs=("ale_py",))
    cheetahs = partial(batches.cpp, "HalfCheetah-v4")
    yield row("cheetah", "envpool's HalfCheetah-v4", cheetahs, 32 * cores, needs=("envpool",))


def cost_rows(cores):
    """Each other way to take a step, against `step_and_maybe_reset` with the defaults."""

    def row(key, change, env=EMPTY, per_core=None, function="lockstep", **arguments):
        num_envs, num_workers = (per_core * cores, cores) if per_core else (2, 2)
        job = {"make_env": env.make, "num_envs": num_envs, "num_workers": num_workers}
        change = change or ", ".join(f"`{name}={json.dumps(value)}`" for name, value in arguments.items())
        workload = f"{env.name}, {num_envs}/{num_workers}, {change}"
        others = [our("lockstep", "the plain step", **job)]
        return Row(f"cost-{key}", workload, our(function, **job | arguments), others, needs=env.needs)

    yield row("rollout", "`rollout` with a policy", function="rollouts", policy=policies.Waiting(128))
    yield row("dict", "a Dict of two arrays", make_env=workloads.EmptyDictEnv)
    yield row("send", "`send` and `recv`", function="send_and_recv")
    yield row("timeout", None, step_timeout=10)
    yield row("restarts-empty", None, max_restarts=3)
    yield row("restarts-cartpole", None, CARTPOLE, 32, max_restarts=3)
    yield row("validate-cartpole", None, CARTPOLE, 32, validate="full")


def step_rows(cores):
    """Single steps of all envs with fixed actions, and `recv` of the first quarter to finish."""

    def row(key, env, num_envs, num_workers, choose, slice_seconds=0.05):
        job = {"make_env": env.make, "num_envs": num_envs}
        ours = partial(our, **job, num_workers=num_workers)
        as_gymnasium, as_sb3, as_torchrl = (
            dataclasses.replace(ours(name, f"`{name}()`"), needs=needs)
            for name, needs in [
                ("as_gymnasium", ()),
                ("as_sb3", ("stable_baselines3",)),
                ("as_torchrl", ("torchrl",)),
            ]
        )
        # PufferLib's caller spins too, so in lockstep it is fastest with a core left over for the caller.
        spare = each("num_workers", [dividing(num_envs, max(cores - 1, 1))])
        threads = each("num_threads", [1, cores] if env is CARTPOLE else [cores])
        contenders = {
            "bare": bare(env.make, num_envs),
            "sync": sync_vector_env(job, face=as_gymnasium),
            "async": async_vector_env(job, face=as_gymnasium),
            "puffer": puffer(job, settings=spare, face=as_gymnasium),
            "cpp": cpp_envpool(job, settings=threads, face=as_gymnasium),
            "sb3": subproc_vec_env(job, face=as_sb3),
            "parallel": parallel_env(job, face=as_torchrl),
            "pool": torchrl_pool(job, face=as_torchrl),
        }
        others = [contenders[name] for name in choose.split()] if choose else list(contenders.values())
        if env is PONG:  # Pongs are slow to start, and their long steps would hide what a face costs.
            others = [dataclasses.replace(other, face=None) for other in others]
        workload = f"{env.name}, {num_envs}/{num_workers}, `step_and_maybe_reset`"
        return Row(f"step-{key}", workload, ours("lockstep"), others, slice_seconds, env.needs)

    yield row("empty", EMPTY, cores, cores, "sync async puffer")
    yield row("cartpole", CARTPOLE, 8 * cores, cores, None)
    yield row("cartpole-many", CARTPOLE, 32 * cores, cores, "bare async puffer")
    yield row("cartpole-crowded", CARTPOLE, 64, 64, "async")
    yield row("cartpole-serial", CARTPOLE, 16, 0, "sync")
    yield row("cheetah", CHEETAH, 8 * cores, cores, None)
    yield row("pong", PONG, 8 * cores, cores, None, 0.1)

    job = {"make_env": UNEVEN.make, "num_envs": 16}
    # A worker of PufferLib's sleeps through its envs in turn, and with one for each env they spin too much.
    first_four = {"batch_size": 4, "zero_copy": False, "sync_traj": False}
    others = [
        bare(**job, num_workers=16),
        torchrl_pool(job | {"min_get": 4}),
        puffer(job | first_four, settings=each("num_workers", [8, 16])),
    ]
    ours = our("first_ready", **job, num_workers=16, min_get=4)
    yield Row("recv-uneven", f"{UNEVEN.name}, 16/16, `recv(min_get=4)`", ours, others, 0.3)


def training_rows(cores):
    for key, seconds, update in ("stream", 0, "learns on the CPU"), ("stream-waiting", 0.1, "waits 0.1 s"):
        ours, *others = (
            Contender(
                name, "training.training", {"way": way, "num_envs": 8 * cores, "update_seconds": seconds}
            )
            for name, way in [(OURS, "stream"), ("plain rollouts", "rollout"), ("in workers", "in_workers")]
        )
        workload = f"{CHEETAH.name}, {8 * cores}/{cores}, PPO with `stream`, an update {update}"
        yield Row(f"ppo-{key}", workload, ours, others, 0.6, CHEETAH.needs)


def all_rows(cores: int, groups: int, device: str) -> list[Row]:
    """Return every row, in the order of the report."""
    return [
        *grouped_rows(cores, groups),
        *device_rows(cores, groups, device),
        *min_get_rows(cores),
        *in_workers_rows(cores),
        *batched_rows(cores),
        *cost_rows(cores),
        *step_rows(cores),
        *training_rows(cores),
    ]
