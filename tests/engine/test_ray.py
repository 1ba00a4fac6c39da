"""The pool on two real Ray nodes, which share this machine and talk over its loopback interface."""

import _thread
import asyncio
import contextlib
import functools
import itertools
import json
import logging
import os
import signal
import sys
import threading
import time
import warnings

import gymnasium
import numpy as np
import psutil
import pytest
import torch
from gymnasium import spaces

from envpool_svc import AsyncEnvPool
from envpool_svc.cli._main import main
from envpool_svc.errors import (
    EnvError,
    EnvPoolError,
    LimitError,
    PoolTimeoutError,
    WorkerDiedError,
    WorkerTimeoutError,
)
from envpool_svc.gymnasium import PoolVectorEnv
from envpool_svc.protocol.messages import Reset
from scripts.benchmark_ray import SMALL_NODE, loopback_cluster
from tests.engine import setup_worker
from tests.interop.samples import assert_same as assert_equal
from tests.interop.samples import seeded
from tests.processes import eventually, is_gone, pool_processes, start_script
from tests.toy_envs import CountingEnv, Hooked

pytestmark = pytest.mark.keeps_descriptors

on_ray = functools.partial(AsyncEnvPool, cluster="ray", cluster_resources={"CPU": 0.5})
NODE = r"on node \S+/[0-9a-f]{8}"


@pytest.fixture(scope="module")
def cluster():
    """Each node has two CPUs. The GPUs are only numbers that Ray hands out."""
    # The node that a test adds starts its actors with Ray's own program.
    node = {"num_cpus": 2, "setup_worker_path": setup_worker.__file__, "include_log_monitor": False}
    nodes = node | {"num_gpus": 2}, node
    checks = {"initial_delay_ms": 0, "period_ms": 300, "failure_threshold": 4}
    settings = {f"health_check_{key}": value for key, value in checks.items()}
    # Ray lowers the priority of its actors so far that they would hardly run beside the other tests.
    with loopback_cluster(*nodes, worker_niceness=0, **settings) as made:
        yield made


@pytest.fixture
def ray(cluster):
    import ray

    assert eventually(lambda: ray.available_resources().get("CPU") == 4)
    return ray


def varied_envs():
    """Return a factory, by value, of envs with random lengths, images, text, infos and nested actions."""

    class Varied(gymnasium.Env):
        observation_space = spaces.Dict(
            image=spaces.Box(0, 255, (160, 160, 3), np.uint8), words=spaces.Text(40), last=spaces.Discrete(3)
        )
        action_space = spaces.Dict(choice=spaces.Discrete(3), force=spaces.Box(-1, 1, (2,)))

        def reset(self, *, seed=None, options=None):
            super().reset(seed=seed)
            return self.observe(0), {}

        def step(self, action):
            luck = self.np_random.random()
            info = {"luck": luck} if luck > 0.5 else {}
            return (
                self.observe(action["choice"]),
                luck + float(action["force"][0]),
                luck < 0.2,
                luck > 0.9,
                info,
            )

        def observe(self, choice):
            image = self.np_random.integers(0, 256, (160, 160, 3), np.uint8)
            return {"image": image, "words": f"w{image[0, 0, 0]}", "last": int(choice)}

    return Varied


def assert_same(ours, theirs):
    keys = set(theirs.keys(True, True, is_leaf=lambda kind: not kind.__name__.endswith("TensorDict")))
    assert keys == set(ours.keys(True, True, is_leaf=lambda kind: not kind.__name__.endswith("TensorDict")))
    for key in keys:
        assert (
            ours.get(key).tolist() == theirs.get(key).tolist()
            if "words" in key
            else ours[key].equal(theirs[key])
        )


def zeros(td):
    return td.set("action", torch.zeros(len(td), dtype=torch.int64))


def actor_of(pid):
    return next(parent for parent in psutil.Process(pid).parents() if parent.name().startswith("ray::"))


def test_the_test_cluster_stays_on_loopback(ray):
    assert {node["NodeManagerAddress"] for node in ray.nodes()} == {"127.0.0.1"}
    processes = psutil.Process().children(recursive=True)
    assert not [process for process in processes if "dashboard.py" in " ".join(process.cmdline())]
    sockets = [
        each for process in processes if process.name() == "raylet" for each in process.net_connections()
    ]
    assert sockets and all(each.laddr.ip.endswith(("127.0.0.1", "::1")) for each in sockets)


def test_seeded_data_is_that_of_a_local_pool_wherever_the_rollouts_run(ray):
    def run(pool):
        batches = [pool.reset(seed=3), pool.rollout(12), pool.rollout(6, min_get=2)]
        batches.append(pool.rollout(6, groups=2))
        batches.append(pool.reset(seed=[5, 6], env_indices=[6, 1]))
        for envs in ([6, 0, 3], [4], [6, 5, 4, 3, 2, 1, 0]):
            batches += pool.step_and_maybe_reset(pool.rand_action(pool.observe(envs)))
        batches += [pool.step(pool.rand_action(pool.observe())), pool.evaluate(None, 9, seed=1)]
        return batches, pool.infos(final=True), pool.stats().episodes

    def collect(pool, flag):
        pool.reset(seed=3)
        batches = [pool.rollout(12, in_workers=flag), pool.rollout(2)]
        with contextlib.closing(pool.stream(3)) as stream:
            batches += [next(stream), next(stream)]
        return [*batches, pool.observe(), pool.evaluate(None, 9, seed=1, in_workers=flag)]

    options = {"num_envs": 7, "info_keys": ["luck"]}
    with on_ray(varied_envs(), 4, **options) as pool, AsyncEnvPool(varied_envs(), 2, **options) as local:
        (ours, *our_rest), (theirs, *their_rest) = run(pool), run(local)
        ours += collect(pool, True)
        theirs += collect(local, False)
    assert theirs[1]["next", "terminated"].any() and theirs[1]["next", "truncated"].any()
    for pair in zip(ours, theirs, strict=True):
        assert_same(*pair)
    assert our_rest == their_rest


def test_a_rollout_in_the_workers_is_one_round_trip_to_each_host(ray, monkeypatch):
    from envpool_svc.engine.transports.ray import _link

    def on_step(env, result):
        time.sleep(0.06 * (env.index == 0))  # The other workers, and the other host, finish long before.

    def policy(td):
        return torch.full((len(td),), int(weight))

    def record(link, lockstep, commands, actions):
        requests.append((link, actions is not None, any(type(each) is Reset for _, each in commands)))
        request(link, lockstep, commands, actions)

    def count(call, *args):
        requests.clear()
        result = call(*args, in_workers=True)
        from_step = itertools.dropwhile(lambda each: not each[1], requests)
        links = [link for link, *_ in itertools.takewhile(lambda each: not each[2], from_step)]
        assert len(set(links)) == 2
        return max(map(links.count, links)), result

    weight, requests, request = torch.zeros(()), [], _link.HostLink.request
    env_kwargs = {"on_step": on_step, "episode_length": 4}
    with on_ray(Hooked, 3, env_kwargs=env_kwargs, worker_imports=["torch"], step_timeout=120) as pool:
        pool.rollout(1, policy, in_workers=True)
        monkeypatch.setattr(_link.HostLink, "request", record)
        assert count(pool.rollout, 20)[0] == 1
        weight += 1
        trips, batch = count(pool.rollout, 3, policy)
        assert trips == 1 and batch["action"].tolist() == [[1] * 3] * 3
        # An evaluation also resets the envs before and after, which is not counted here.
        trips, scores = count(pool.evaluate, policy, 6)
        assert trips == 1 and scores["episode_return"].tolist() == [4] * 6


@pytest.mark.filterwarnings("error:the tank is empty")
@pytest.mark.parametrize("last", ["death", "hang"])
def test_a_host_reports_a_fault_or_warning_in_mid_rollout(ray, last):
    def nap(env, result):
        time.sleep(0.02)

    def strike(fault, error, match):
        # Env 2 shares its host with an env that goes on, for 100 s. After a warning, so does env 2.
        pool.set_attr("on_step", lambda env, result: fault() or nap(env, result), env_indices=[2])
        with pytest.raises(error, match=match):
            pool.rollout(5000, in_workers=True)
        assert pool.stats().steps < 5000

    timeout = 3 if last == "hang" else None
    with on_ray(Hooked, 4, env_kwargs={"on_step": nap}, step_timeout=timeout) as pool:
        if last == "hang":
            strike(lambda: time.sleep(600), WorkerTimeoutError, "(?s)step_timeout=3.*in <lambda>")
            return
        strike(lambda: 1 / 0, EnvError, "ZeroDivisionError")
        strike(lambda: warnings.warn("the tank is empty", stacklevel=1), UserWarning, "the tank is empty")
        strike(lambda: os._exit(7), WorkerDiedError, "exited with code 7")


@pytest.mark.parametrize("victim", ["worker", "actor"])
def test_a_rollout_in_the_workers_is_finished_after_a_kill(ray, victim, tmp_path):
    def on_step(env, result):
        if (env.index, env.count) == (1, 3) and not (tmp_path / "struck").exists():
            (tmp_path / "struck").touch()
            parents = psutil.Process().parents()
            actor = next(parent for parent in parents if parent.name().startswith("ray::"))
            os.kill(actor.pid if victim == "actor" else os.getpid(), signal.SIGKILL)
            time.sleep(60)

    options = {"num_envs": 2, "max_restarts": 1, "env_kwargs": {"on_step": on_step}}
    with on_ray(Hooked, 1, **options) as pool:
        batch = pool.rollout(6, in_workers=True)
        assert pool.observe()["observation"][:, 0].tolist() == pool.get_attr("count")
    counts = [0, 1, 2, 0, 1, 2] if victim == "worker" else [0, 0, 1, 2, 3, 4]
    assert batch["observation"][..., 0].tolist() == [counts] * 2
    marked = 2 if victim == "worker" else 0
    assert batch["next", "restarted"][..., 0].nonzero().tolist() == [[0, marked], [1, marked]]


def test_the_three_faces_give_what_they_give_locally(ray):
    def run(pool):
        envs = pool.as_gymnasium()
        results = [envs.reset(seed=0)[0], *(envs.step(np.ones(4, int))[:4] for _ in range(15))]
        sb3 = pool.as_sb3()
        sb3.seed(1)
        results.append(sb3.reset())
        for _ in range(15):
            *arrays, infos = sb3.step(np.ones(4, int))
            results += [arrays, [info.get("terminal_observation") for info in infos]]
        torchrl = pool.as_torchrl()
        torchrl.set_seed(2)
        push = torch.ones(4, dtype=torch.int64)
        batch = torchrl.rollout(15, lambda td: td.set("action", push), break_when_any_done=False)
        assert batch["next", "done"].any()
        return [*results, batch["observation"].numpy(), batch["next", "observation"].numpy()]

    with on_ray("CartPole-v1", 1, num_envs=4) as pool, AsyncEnvPool("CartPole-v1", 0, num_envs=4) as local:
        np.testing.assert_equal(run(pool), run(local))


def test_the_drop_in_classes_pass_on_spaces_actions_and_exceptions(ray):
    from envpool_svc.sb3 import PoolVecEnv

    class Refusal(Exception):
        pass

    class Refusing(gymnasium.Wrapper):
        def step(self, action):
            if np.array_equal(action, 13):
                raise Refusal("unlucky")
            return super().step(action)

    def make():
        return Refusing(seeded())

    options = {"num_workers": 2, "cluster": "ray", "cluster_resources": {"CPU": 0.5}}
    samples = [space.sample() for space in [seeded().action_space] for _ in range(5)]
    theirs = gymnasium.vector.SyncVectorEnv([make] * 3)
    with contextlib.closing(PoolVectorEnv([make] * 3, **options)) as envs:
        assert [envs.single_action_space.sample() for _ in samples] == samples
        assert_equal(envs.reset(seed=0), theirs.reset(seed=0))
        for actions in [np.array([1, 2000, -1]), [0.5, "up", None], np.ones((3, 2), np.int8)] * 3:
            assert_equal(envs.step(actions), theirs.step(actions))
        assert_equal(envs.get_attr("actions"), theirs.get_attr("actions"))
        envs.reset()
        with pytest.raises(Refusal, match=NODE):
            envs.step([0, 0, 13])
    with contextlib.closing(PoolVecEnv([make] * 2, **options)) as envs:
        assert [envs.action_space.sample() for _ in samples] == samples
        envs.reset()
        with pytest.raises(Refusal, match=NODE):
            envs.step(np.array([13, 0]))


def test_first_ready_timeouts_and_interrupts(ray, tmp_path):
    gate = tmp_path / "gate"

    def hold_env_0(env, result):
        while env.index == 0 and not gate.exists():
            time.sleep(0.01)

    with on_ray(Hooked, 4, env_kwargs={"on_step": hold_env_0}) as pool:
        gate.touch()
        pool.rollout(2)
        gate.unlink()
        # Env 1 shares its host with the env that is held.
        pool.send(zeros(pool.observe()))
        for count in range(3, 23):
            _, td = pool.recv(3)
            assert sorted(td["observation"][:, :2].tolist()) == [[count, 1], [count, 2], [count, 3]]
            pool.send(zeros(td))
        pool.recv(3)
        # Messages in quick succession overtake each other on the host.
        for count in range(24, 74):
            for env in (1, 2, 3):
                pool.send(zeros(pool.observe([env])))
            assert pool.recv(3)[1]["observation"][:, 0].tolist() == [count] * 3
        for timeout in (0, 0.1):
            with pytest.raises(PoolTimeoutError) as late:
                pool.recv(timeout=timeout)
            assert late.value.env_indices == [0]
        assert pool.get_attr("count", [1, 3]) == [73, 73]
        gate.touch()
        assert pool.recv()[1]["observation"].tolist() == [[3, 0, 0]]

        # A step starts with `send`, not with the next call.
        pool.set_attr("on_step", lambda env, result: (tmp_path / f"ran{env.index}").touch())
        pool.send(zeros(pool.observe([1, 2])))
        assert eventually(lambda: (tmp_path / "ran1").exists() and (tmp_path / "ran2").exists())

        pool.set_attr("on_step", None)
        for delay in np.random.default_rng(0).uniform(0.001, 0.02, 15):
            pool.reset()
            timer = threading.Timer(delay, _thread.interrupt_main)
            with pytest.raises(KeyboardInterrupt):
                timer.start()
                while True:
                    pool.step_and_maybe_reset([0, 1, 2, 0])
            timer.join()
            pool.reset()
            assert pool.step([2] * 4)["next", "observation"].tolist() == [[1, env, 2] for env in range(4)]


def test_messages_stats_trace_and_late_workers(ray, tmp_path, monkeypatch, caplog):
    from envpool_svc.engine.transports.ray import _link

    with on_ray(CountingEnv, 4, num_envs=6, env_kwargs={"episode_length": 5}) as pool:
        pool.rollout(2)
        requests, request = [], _link.HostLink.request
        monkeypatch.setattr(
            _link.HostLink, "request", lambda *args: request(*args) or requests.append(args[0])
        )
        pool.rollout(98)
        # One for each host, not each worker. A host answers twice if its workers finish far apart.
        assert 2 * 98 <= len(requests) < 3.5 * 98

        stats = pool.stats()
        assert (stats.steps, stats.episodes) == (600, 120)
        assert sorted((node.workers, node.steps) for node in stats.nodes.values()) == [(2, 200), (2, 400)]
        assert {name.split("/")[1] for name in stats.nodes} == {node["NodeID"][:8] for node in ray.nodes()}
        assert all(node.memory_bytes > 1 << 20 for node in stats.nodes.values())
        assert ray.available_resources()["CPU"] == 2
        assert pool.call("observe", 7, env_indices=[5])[0].tolist() == [0, 5, 7]

        # Here the driver's clock runs 1,000 s ahead of the nodes'.
        monkeypatch.setattr(_link, "perf_counter", lambda: time.perf_counter() + 1000)
        spans, engine = [], pool._engine
        engine._supervisor.on_span = lambda worker, span: spans.append(span)
        engine.configure(spans=True)
        began = time.perf_counter() + 1000
        pool.rollout(3)
        assert len(spans) == 12
        assert all(began < span.start < span.end < time.perf_counter() + 1000 for span in spans)

        def hurry(host):
            vars(sys.modules["envpool_svc.process.watchdog"]).update(_LEAST_LATE_SECONDS=0.1, _LATE_FACTOR=0)

        (second,) = {link for link in requests if link.workers.start}
        ray.get(second.actor.__ray_call__.remote(hurry))
        pool.set_attr("sleep", 1, env_indices=[5])
        pool.rollout(1)
        assert f"From node {second.node}: Still waiting for env 5 (worker 3, in step)" in caplog.text
    assert pool.stats().steps == 624


def test_warnings_and_lines_appear_once_and_errors_name_the_node(ray, capsys, caplog):
    def make_env(env_index):
        os.write(1, b"a banner\n")
        warnings.warn("an old env", UserWarning, stacklevel=1)

        def on_step(env, result):
            print("stepping", file=sys.stderr)
            if env.index == 3 and env.count == 3:
                print("about to fail")
                raise KeyError("no such joint")

        def close():
            raise OSError("cannot close")

        env = Hooked(on_step, env_index=env_index)
        if env_index == 2:
            env.close = close
        return env

    with warnings.catch_warnings(record=True) as shown:
        warnings.simplefilter("always")
        pool = on_ray(make_env, 4)
    with pool:
        assert [str(warning.message) for warning in shown].count("an old env") == 1
        assert [(record.count, record.workers) for record in pool.warnings] == [(4, [0, 1, 2, 3])]
        with pytest.raises(
            EnvError, match=rf"(?s)worker 3, pid {pool.worker_pids[3]} {NODE}.*about to"
        ) as error:
            pool.rollout(3)
        assert isinstance(error.value.__cause__, KeyError)
        assert sorted(pool.recv(3)[1]["env_index"].tolist()) == [0, 1, 2]
        assert pool.reset(env_indices=error.value.env_indices)["observation"].tolist() == [[0, 3, -1]]
    out, err = capsys.readouterr()
    assert (out.count("a banner"), out.count("about to fail"), err.count("stepping")) == (1, 1, 12)
    assert "cannot close" in caplog.text


def test_close_timeout_and_the_scripts_logging_hold_on_a_node(ray, caplog, monkeypatch):
    def make_env(env_index):
        def close():
            time.sleep(600 if env_index else 2.5)
            logging.getLogger("sim").info("video saved")

        env = Hooked()
        env.close = close
        return env

    monkeypatch.setattr("envpool_svc.engine.transports.ray.cluster._CLOSE_SECONDS", 2)
    caplog.set_level(logging.INFO, "sim")
    on_ray(make_env, 2, close_timeout=4).close()
    assert (
        "video saved" in caplog.messages and "close_timeout=4 and was killed in close of env 1" in caplog.text
    )


def test_workers_get_their_gpu_and_the_drivers_surroundings(ray, tmp_path, monkeypatch):
    (tmp_path / "code").mkdir()
    (tmp_path / "code" / "only_here.py").write_text("from tests.toy_envs import Hooked")
    monkeypatch.setattr(sys, "path", [*sys.path, "/no/such/folder", str(tmp_path / "code")])
    monkeypatch.chdir(tmp_path)
    for name, module in {"Here-v0": "only_here", "Unused-v0": "on_no_node"}.items():
        spec = gymnasium.envs.registration.EnvSpec(name, f"{module}:Hooked", disable_env_checker=True)
        monkeypatch.setitem(gymnasium.registry, name, spec)
    with on_ray("Here-v0", 4, cluster_resources={"GPU": 0.5, "CPU": 0.5}) as pool:
        seen = pool.call("run", lambda env: (os.environ["CUDA_VISIBLE_DEVICES"], os.getcwd()))
    assert sorted(seen) == [(gpu, str(tmp_path)) for gpu in "0011"]


def test_a_cluster_that_is_too_small_is_refused_with_the_amounts(ray, monkeypatch):
    monkeypatch.setattr("envpool_svc.engine.transports.ray.cluster._ROOM_SECONDS", 0.2)
    with pytest.raises(
        LimitError, match=r"room for 4 of workers 0-4. They need 5 CPU \(1 CPU each\).* 4 CPU free"
    ):
        AsyncEnvPool(CountingEnv, 5, cluster="ray")


def test_a_failed_automatic_reset_loses_no_step(ray):
    def on_reset(env, result):
        if env.index == 1 and len(env.resets) == 3:
            raise ValueError("no next level")

    make = functools.partial(Hooked, None, on_reset, episode_length=2)
    with on_ray(make, 1, num_envs=2, max_restarts=1) as pool:
        # The first failure spends the restart. The new env has been reset twice when it takes over.
        batch = pool.rollout(5, lambda td: [2, 2])
        assert batch["observation"][..., 0].tolist() == [[0, 1, 0, 1, 0]] * 2
        assert batch["next", "observation"][..., 0].tolist() == [[1, 2, 1, 2, 1]] * 2
        assert (batch["next", "reward"] == 2).all() and not batch["next", "restarted"].any()
        with pytest.raises(EnvError, match="no next level"):
            pool.step_and_maybe_reset([1, 1])
        after = pool.recv(2)[0]["next"]
    assert after["observation"][:, 0].tolist() == [2, 2] and after["reward"].tolist() == [[1], [1]]


def test_workers_and_actors_are_replaced_and_their_steps_marked(ray):
    def step():
        transition, td = pool.step_and_maybe_reset([1] * 4)
        lost = transition["next", "restarted"][:, 0]
        assert transition["next", "truncated"][:, 0].equal(lost) and td["is_init"][:, 0].equal(lost)
        assert transition["next", "reward"][:, 0].equal(1.0 * ~lost)
        assert transition["next", "observation"][lost].equal(transition["observation"][lost])
        return lost.nonzero()[:, 0].tolist()

    with on_ray(Hooked, 4, max_restarts=3, step_timeout=1.5) as pool:
        pool.reset()
        pool.set_attr("colour", "red")
        assert step() == []
        os.kill(pool.worker_pids[2], signal.SIGKILL)
        assert [step(), step()] == [[2], []]
        pool.call("run", lambda env: setattr(env, "on_step", lambda *_: 1 / 0), env_indices=[1])
        assert [step(), step()] == [[1], []]
        pool.call("run", lambda env: setattr(env, "sleep", 60), env_indices=[3])
        assert [step(), step()] == [[3], []]

        old = pool.worker_pids
        actor_of(old[0]).kill()
        assert [step(), step()] == [[0, 1], []]
        assert eventually(lambda: is_gone(old[0]) and is_gone(old[1])) and pool.worker_pids[2:] == old[2:]
        assert pool.get_attr("colour") == ["red"] * 4
        assert (pool.stats().restarts, pool.stats().steps) == (5, 9 * 4 - 5)


def test_a_removed_node_is_replaced_elsewhere_or_is_an_error(ray, cluster, monkeypatch):
    node = cluster.add_node(num_cpus=2, resources={"rare": 1}, **SMALL_NODE)
    try:
        lasting = on_ray(CountingEnv, 3, num_envs=6, max_restarts=1, env_kwargs={"sleep": 0.01})
        fragile = on_ray(CountingEnv, 1, cluster_resources={"rare": 0.5})
        homeless = on_ray(CountingEnv, 1, cluster_resources={"rare": 0.5}, max_restarts=1)
        for pool in (lasting, fragile, homeless):
            pool.rollout(2)
        (moved,) = [worker.index for worker in lasting.stats().workers if node.node_id[:8] in worker.node]
        old = lasting.worker_pids[moved]
    finally:
        remover = threading.Timer(0.1, cluster.remove_node, [node, False])
        remover.start()
    with lasting, fragile, homeless:
        batches = [lasting.rollout(5)]
        while not batches[-1]["next", "restarted"].any():
            batches.append(lasting.rollout(5))
        remover.join()
        batch = torch.cat([*batches, lasting.rollout(5)], 1)
        assert batch["next", "restarted"].sum((1, 2)).tolist() == [env // 2 == moved for env in range(6)]
        assert batch["observation"][:, :, 0].equal(batch["step_count"][:, :, 0].float())
        assert len(lasting.stats().nodes) == 2 and eventually(lambda: is_gone(old))

        with pytest.raises(WorkerDiedError, match=rf"on node \S+/{node.node_id[:8]}, with env 0, was lost"):
            fragile.rollout(1)
        monkeypatch.setattr("envpool_svc.engine.transports.ray.cluster._ROOM_SECONDS", 0.2)
        with pytest.raises(WorkerDiedError, match=r"(?s)found no room.*need 0.5 rare"):
            homeless.rollout(1)


def test_a_host_of_two_cpus_gives_one_thread_and_times_out_when_frozen(ray, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    with on_ray(Hooked, 1, step_timeout=1, cluster_resources={"CPU": 2}) as pool:
        assert pool.call("run", lambda env: os.environ["OMP_NUM_THREADS"]) == ["1"]
        pool.reset()
        monkeypatch.setattr("envpool_svc.engine.transports.ray.cluster._SILENT_SECONDS", 0)
        actor = actor_of(pool.worker_pids[0])
        actor.suspend()
        try:
            with pytest.raises(WorkerTimeoutError, match=f"{NODE}.* no word from its Ray actor"):
                pool.rollout(1)
        finally:
            actor.kill()


def test_every_node_cleans_up_when_the_driver_is_killed(ray, cluster, tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", cluster.address)
    source = """
        import time
        from subprocess import Popen
        from envpool_svc import AsyncEnvPool
        from tests.toy_envs import Hooked

        pool = AsyncEnvPool(Hooked, 2, cluster="ray")
        children = pool.call("run", lambda env: Popen(["sleep", "100"], start_new_session=True).pid)
        print(*children, flush=True)
        pool.call("run", lambda env: time.sleep(100))
    """
    with start_script(tmp_path, source) as script:
        try:
            children = list(map(int, script.stdout.readline().split()))
            assert len(children) == 2 and pool_processes()
        finally:
            script.kill()
    assert eventually(lambda: not pool_processes() and all(map(is_gone, children)))
    assert eventually(lambda: ray.available_resources().get("CPU") == 4)


def test_envs_are_closed_when_the_driver_exits(ray, cluster, tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", cluster.address)
    source = """
        from envpool_svc import AsyncEnvPool
        from tests.toy_envs import CountingEnv

        class Polite(CountingEnv):
            def close(self):
                print("closed")

        pool = AsyncEnvPool(Polite, 1, cluster="ray")
    """
    with start_script(tmp_path, source) as script:
        out, err = script.communicate()
    assert (out, script.returncode) == ("closed\n", 0), err


def test_the_command_runs_on_the_cluster(ray, capfd):
    status = main(["CartPole-v1", "--cluster", "ray", "--json", "--num-workers", "2", "--steps", "200"])
    out, err = capfd.readouterr()
    assert status == 0, err
    stats = json.loads(out)
    assert [stats[key] for key in stats if key.startswith("node/") and key.endswith("/steps")] == [100, 100]


def test_no_pool_starts_a_cluster_once_the_connection_is_gone(ray, cluster, monkeypatch):
    try:
        with on_ray(CountingEnv, 1) as pool:
            pool.rollout(1)
            ray.shutdown()
            with pytest.raises(WorkerDiedError, match="has disconnected"):
                pool.rollout(1)
            assert pool.stats().steps == 1
        assert not ray.is_initialized()
        with monkeypatch.context() as patch:
            patch.setattr(ray, "init", pytest.fail)
            for address, words in {
                "": "names none",
                "local": "names none",
                "ray://head": "Ray Client",
            }.items():
                patch.setenv("RAY_ADDRESS", address)
                with pytest.raises(EnvPoolError, match=words):
                    on_ray(CountingEnv, 1)
    finally:
        ray.init(cluster.address, ignore_reinit_error=True)


def test_a_state_moves_between_this_machine_and_the_cluster(ray):
    make, options = varied_envs(), {"num_envs": 4, "info_keys": ["luck"]}
    with AsyncEnvPool(make, 0, **options) as local, on_ray(make, 2, **options) as pool:
        local.rollout(5)
        pool.load_state_dict(local.state_dict())
        for each in (local, pool):
            each.clone(0, [3])
        assert_same(pool.rollout(8), local.rollout(8))
        local.rollout(2)
        local.load_state_dict(pool.state_dict())
        assert_same(pool.rollout(8), local.rollout(8))


def test_a_batch_fails_and_restarts_as_a_whole(ray):
    from tests.batched.envs import counters

    with AsyncEnvPool(
        counters, 2, num_envs=5, batched=True, max_restarts=1, cluster="ray", cluster_resources={"CPU": 0.01}
    ) as pool:
        pool.reset(seed=0)
        batch = pool.rollout(4, lambda td: [0] * 5)
        assert batch["next", "skipped"][:2, :, 0].nonzero().tolist() == [[0, 2], [1, 3]]
        lost, _ = pool.step_and_maybe_reset([0, 0, 0, 2, 0])
        assert lost["next", "restarted"][:, 0].tolist() == [False] * 3 + [True] * 2
        pool.reset(seed=0)
        with pytest.raises(EnvError, match="envs 3-4 failed"):
            pool.step_and_maybe_reset([0, 0, 0, 2, 0])
        assert pool.reset(seed=7)["observation"][:, 1].tolist() == [7, 8, 9, 10, 11]


def test_episodes_and_leases_of_concurrent_envs(ray):
    class Echo:
        def reset(self, *, seed=None, options=None):
            return options["say"], {}

        async def step(self, action):
            if action == "exit":
                os._exit(3)
            return action, 1.0, True, False, {"said": action}

    async def play(action):
        async with pool.lease() as env:
            assert await env.reset(options={"say": "hello"}) == ("hello", {})
            assert await env.call("render_mode") is None
            return await env.step(action)

    async def main():
        with pytest.raises(WorkerDiedError, match="episode is lost"):
            await play("exit")
        return await asyncio.gather(*(play([number]) for number in range(9)))

    with on_ray(Echo, 2, num_envs=4, concurrent=True, max_restarts=1) as pool:
        episodes = pool.episodes(lambda td: list(td["observation"]), [{"say": str(k)} for k in range(9)])
        said = {int(each["task_index"]): each["next", "observation"][0] for each in episodes}
        assert said == {k: str(k) for k in range(9)}
        assert asyncio.run(main()) == [([k], 1.0, True, False, {"said": [k]}) for k in range(9)]
