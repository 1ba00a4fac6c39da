"""Which comparisons there are, and the ratios that we aim for.

Only one peer is up at a time, and none that loads torch gets more than 16 processes. So the workloads that
every peer runs have at most 16 envs.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from benchmarks import batches, collectors, ours, peers
from benchmarks.bare import bare, bare_with_policy
from benchmarks.harness import CORES, Contender
from benchmarks.report import Row
from benchmarks.workloads import EmptyDictEnv, EmptyEnv, SleepingEnv, cartpole, half_cheetah, pong

INSTALL = {
    "ale_py": 'pip install ".[atari]"',
    "envpool": "pip install envpool",
    "mujoco": 'pip install ".[mujoco]"',
    "pufferlib": "pip install --no-deps pufferlib-core",
    "stable_baselines3": 'pip install ".[sb3]"',
    "torchrl": 'pip install ".[torchrl]"',
}


@dataclass
class Comparison:
    """How to measure a row. `contenders` has "theirs", "pool" and perhaps "face"; `needs` keys of INSTALL."""

    row: Row
    contenders: dict[str, Contender]
    slice_seconds: float = 0.05
    needs: list[str] = field(default_factory=list)


class Env(NamedTuple):
    name: str
    make: Callable
    needs: tuple[str, ...] = ()
    slice_seconds: float = 0.05


class Peer(NamedTuple):
    name: str
    start: Callable
    face: Callable | None = None
    needs: tuple[str, ...] = ()


EMPTY = Env("empty env", EmptyEnv)
CARTPOLE = Env("CartPole-v1", cartpole)
CHEETAH = Env("HalfCheetah-v5", half_cheetah, ("mujoco",))
PONG = Env("ALE/Pong-v5", pong, ("ale_py",), slice_seconds=0.1)

SYNC = Peer("Gymnasium SyncVectorEnv", peers.sync_vector_env, ours.as_gymnasium)
ASYNC = Peer("Gymnasium AsyncVectorEnv", peers.async_vector_env, ours.as_gymnasium)
SUBPROC = Peer("SB3 SubprocVecEnv", peers.subproc_vec_env, ours.as_sb3, ("stable_baselines3",))
PARALLEL = Peer("TorchRL ParallelEnv", peers.parallel_env, ours.as_torchrl, ("torchrl",))
TORCHRL_POOL = Peer("TorchRL AsyncEnvPool", peers.torchrl_pool, ours.as_torchrl, ("torchrl",))
PUFFER = Peer("PufferLib (pufferlib-core fork)", peers.puffer, ours.as_gymnasium, ("pufferlib",))
CPP = Peer("envpool (its own C++ envs)", peers.cpp_envpool, ours.as_gymnasium, ("envpool",))
BARE = Peer("bare", partial(bare, num_workers=CORES))


def lockstep(env, num_envs, peer, num_workers=CORES, charted=False):
    contenders = {
        "theirs": partial(peer.start, env.make, num_envs),
        "pool": partial(ours.lockstep, env.make, num_envs, num_workers),
    }
    if peer.face:
        contenders["face"] = partial(peer.face, env.make, num_envs, num_workers)
    face = peer.face and peer.face.__name__
    row = Row(f"{env.name}, {num_envs}/{num_workers}", peer.name, face, charted)
    return Comparison(row, contenders, env.slice_seconds, [*env.needs, *peer.needs])


def first_ready(num_envs, peer, charted=False):
    """The uneven sleeping env with one worker each, received a quarter at a time."""
    min_get = num_envs // 4
    options = {"num_workers": num_envs} if peer is BARE else {"min_get": min_get}
    contenders = {
        "theirs": partial(peer.start, SleepingEnv, num_envs, **options),
        "pool": partial(ours.first_ready, SleepingEnv, num_envs, num_envs, min_get),
    }
    face = None
    # Of the faces, only this one has a first-ready form.
    if peer.face is ours.as_torchrl:
        face, contenders["face"] = "as_torchrl", partial(peer.face, SleepingEnv, num_envs, num_envs, min_get)
    workload = f"sleeping env, {num_envs}/{num_envs}, `recv(min_get={min_get})`"
    return Comparison(Row(workload, peer.name, face, charted), contenders, 0.3, [*peer.needs])


def rollout(name, make_env, steps, policy_seconds=0.0):
    start = partial(ours.rollouts, make_env, 64, steps, policy_seconds=policy_seconds)
    row = Row(f"{name}, 64/64, `rollout({steps}, min_get=4)`", "our lockstep rollout")
    return Comparison(row, {"theirs": partial(start, None), "pool": partial(start, 4)})


def in_workers(env, num_envs, steps, name, theirs, needs=(), has_policy=True):
    """`rollout(in_workers=True)` with the MLP, or with random actions, against another way to run that."""
    start = partial(ours.policy_rollouts, env.make, num_envs, CORES, steps, has_policy)
    contenders = {
        "theirs": partial(theirs, env.make, num_envs) if theirs else partial(start, False),
        "pool": partial(start, True),
    }
    row = Row(f"{env.name}, {num_envs}/{CORES}, `rollout({steps}, in_workers=True)`", name)
    return Comparison(row, contenders, 0.3, [*env.needs, *needs])


def policy_rows(env, num_envs, steps, has_policy=True):
    rows = partial(in_workers, env, num_envs, steps, has_policy=has_policy)
    options = {"steps": steps, "has_policy": has_policy}
    return [
        rows("bare", partial(bare_with_policy if has_policy else bare, num_workers=CORES)),
        rows("our lockstep rollout", None),
        rows("TorchRL's collector", partial(collectors.torchrl_collector, **options), ["torchrl"]),
        rows(CPP.name, partial(collectors.cpp_envpool, has_policy=has_policy), CPP.needs),
    ]


def batched(name, make, num_envs, against, needs=(), start=batches.lockstep, theirs=None):
    contenders = {
        "theirs": partial(theirs or partial(batches.alone, make), num_envs),
        "pool": partial(start, make, num_envs),
    }
    call = ", `rollout(64, in_workers=True)`" if start is batches.in_workers else ""
    return Comparison(Row(f"{name}, {num_envs}/{CORES}{call}", against), contenders, 0.1, [*needs])


def setting(env, num_envs, **options):
    plain = partial(ours.lockstep, env.make, num_envs, CORES)
    name = ", ".join(f"`{key}={json.dumps(value)}`" for key, value in options.items())
    row = Row(f"{env.name}, {num_envs}/{CORES}", name, is_setting=True)
    contenders = {"theirs": plain, "pool": partial(plain, **options)}
    return Comparison(row, contenders, env.slice_seconds, [*env.needs])


def call_form(name, start, make_env=EmptyEnv):
    """Another way to step two empty envs, against `step_and_maybe_reset`."""
    contenders = {
        "theirs": partial(ours.lockstep, EmptyEnv, 2, CORES),
        "pool": partial(start, make_env, 2, CORES),
    }
    return Comparison(Row(f"{EMPTY.name}, 2/{CORES}", name, is_setting=True), contenders)


def every_peer(env, num_envs):
    """The rows of one panel of the chart."""
    python_peers = [SYNC, ASYNC, SUBPROC, PARALLEL, TORCHRL_POOL, PUFFER]
    return [
        lockstep(env, num_envs, peer, charted=True)
        for peer in (python_peers if env is EMPTY else [*python_peers, CPP])
    ]


GROUPS = {
    "empty": [
        *every_peer(EMPTY, 2),
        lockstep(EMPTY, 2, SYNC, num_workers=0),
        lockstep(EMPTY, 2, PUFFER, num_workers=0),
    ],
    "cartpole": [
        *every_peer(CARTPOLE, 16),
        lockstep(CARTPOLE, 16, SYNC, num_workers=0),
        lockstep(CARTPOLE, 64, ASYNC),
        lockstep(CARTPOLE, 64, PUFFER),
        lockstep(CARTPOLE, 64, BARE),
        lockstep(CARTPOLE, 64, ASYNC, num_workers=64),
    ],
    "cheetah": [
        *every_peer(CHEETAH, 16),
        lockstep(CHEETAH, 16, BARE),
        lockstep(CHEETAH, 8, PARALLEL),
    ],
    "pong": [*every_peer(PONG, 16), lockstep(PONG, 16, BARE)],
    "sleeping": [
        first_ready(16, TORCHRL_POOL, charted=True),
        first_ready(16, PUFFER, charted=True),
        first_ready(64, BARE),
        rollout("sleeping env", SleepingEnv, 128),
        rollout("20 ms env and policy", partial(SleepingEnv, 0.02, 0.0), 32, policy_seconds=0.02),
    ],
    "policy": [
        *policy_rows(CARTPOLE, 64, 128),
        *policy_rows(CHEETAH, 16, 128),
        *policy_rows(PONG, 16, 32, False),
    ],
    "batched": [
        batched("batched CartPole-v1", batches.cartpole, 4096, "itself alone"),
        batched("batched CartPole-v1", batches.cartpole, 4096, "itself alone", start=batches.in_workers),
        batched(
            "batched CartPole-v1",
            batches.cartpole,
            4096,
            CPP.name,
            CPP.needs,
            theirs=partial(batches.at_its_best, partial(batches.cpp, "CartPole-v1")),
        ),
        batched("AtariVectorEnv", batches.atari, 16, "itself alone, two threads", ["ale_py"]),
        batched(
            "envpool's HalfCheetah-v4",
            partial(batches.cpp, "HalfCheetah-v4"),
            64,
            "itself alone, two threads",
            CPP.needs,
        ),
    ],
    "settings": [
        call_form("`rollout` with a policy", ours.lockstep_rollouts),
        call_form("`send` and `recv`", ours.send_and_recv),
        call_form("a Dict of two arrays", ours.lockstep, EmptyDictEnv),
        setting(CARTPOLE, 64, validate="full"),
        setting(PONG, 16, validate="full"),
        setting(EMPTY, 2, step_timeout=10),
        setting(EMPTY, 2, max_restarts=3),
        setting(CARTPOLE, 64, max_restarts=3),
        setting(PONG, 16, max_restarts=3),
    ],
}
