"""A pool that has loaded a state goes on as the pool that saved it does."""

import io
import os
import pickle
import re
import signal
import zlib
from pathlib import Path

import gymnasium as gym
import numpy as np
import psutil
import pytest
import torch
from gymnasium import wrappers

from envpool_svc import AsyncEnvPool, EnvPoolError, PoolStateError, SpecError, TransformedEnv, transforms
from tests.checkpoints.envs import DiesAfterwards, ListedWords, Locked, Sampling, SavesItself, Walk, Words
from tests.checkpoints.test_snapshots import Calls, assert_exact
from tests.pool.device_envs import as_arrays
from tests.processes import eventually, is_gone, start_script
from tests.templates import torch_imported


def through_torch(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


def assert_same(left, right):
    assert set(left.keys(True, True)) == set(right.keys(True, True))
    np.testing.assert_equal(as_arrays(left), as_arrays(right))


def started(make=Walk, workers=0, num_envs=3, **options):
    pool = AsyncEnvPool(make, workers, num_envs=num_envs, **options)
    pool.reset(seed=0)
    pool.rollout(10)
    return pool


def remembering(td):
    td["next", "memory"] = memory = (
        td.get("memory", torch.zeros(len(td), 1)) + td["observation"][:, :1].float()
    )
    return td.set("action", memory.sin())


@pytest.mark.parametrize(
    ("make", "workers", "other_workers"),
    [
        (Walk, 0, 2),
        ("HalfCheetah-v5", 2, 1),
        ("ale_py:ALE/Pong-v5", 1, 0),
        ("minigrid:MiniGrid-DoorKey-5x5-v0", 1, 0),
    ],
)
def test_another_pool_goes_on_with_no_reset(make, workers, other_workers):
    with started(make, workers) as pool, AsyncEnvPool(make, other_workers, num_envs=3) as other:
        state = through_torch(pool.state_dict())
        other.load_state_dict(state)
        assert_same(other.observe(), pool.observe())
        for final in (False, True):
            np.testing.assert_equal(other.infos(final=final), pool.infos(final=final))
        assert other.stats().steps == 0
        assert_same(other.rollout(30), expected := pool.rollout(30))
        pool.load_state_dict(state)
        assert_same(pool.rollout(30), expected)


def test_the_order_of_a_set_is_no_argument(monkeypatch):
    def pool_with(hash_seed, *kwargs):
        monkeypatch.setenv("PYTHONHASHSEED", hash_seed)
        return AsyncEnvPool([Words, ListedWords], 1, env_kwargs=list(kwargs), start_method="spawn")

    other = {"keys": ("b", "a"), "rate": 4}, {"keys": ("a", "b")}
    with pool_with("1", {"keys": ("a", "b")}, other[1]) as saved, pool_with("2", *other) as new:
        own = [pool.map(lambda env: vars(env.unwrapped).get("places"))[1] for pool in (saved, new)]
        assert own[0] != own[1]
        new.load_state_dict(saved.state_dict())
        assert new.map(lambda env: vars(env.unwrapped).get("places"))[1] == own[0]
        assert list(new.get_attr("keys")) == [("b", "a"), ("a", "b")]
        assert list(new.get_attr("period")) == [0.25, 1]


def test_pettingzoo():
    make = pytest.importorskip("mpe2.simple_spread_v4").parallel_env
    with started(make, num_envs=2) as pool, AsyncEnvPool(make, 0, num_envs=2) as other:
        other.load_state_dict(pool.state_dict())
        assert_same(other.rollout(30), pool.rollout(30))


@pytest.mark.parametrize("seed", range(8))
def test_a_state_from_any_moment_of_a_random_program(seed):
    """One pool is never saved, and the other is replaced by a new one at random moments."""
    rng = np.random.default_rng(seed)

    def finish_an_episode(pool):
        pool.rollout(1)
        td = pool.observe()
        while not (transition := pool.step(pool.rand_action(td)))["next", "done"].any():
            td = pool.observe()
        return transition

    moves = [
        lambda pool: pool.rollout(4),
        lambda pool: pool.rollout(3, remembering),
        lambda pool: pool.rollout(3, remembering),
        lambda pool: pool.evaluate(None, 2, seed=5),
        lambda pool: pool.reset(env_indices=[1]),
        lambda pool: pool.set_attr("drift", 0.5, env_indices=[0]),
        lambda pool: pool.clone(2, [0]),
        finish_an_episode,
    ]
    unbroken, pool = started(info_keys=["left"]), started(info_keys=["left"])
    for move in rng.choice(moves, 25):
        if (expected := move(unbroken), result := move(pool))[0] is not None:
            assert_same(result, expected)
        state = pool.state_dict()
        if rng.random() < 0.6:
            pool.close()
            (pool := AsyncEnvPool(Walk, 0, num_envs=3, info_keys=["left"])).load_state_dict(state)
    unbroken.close(), pool.close()


def test_an_unseeded_pool_and_one_that_needs_a_reset():
    with AsyncEnvPool(Walk, 0, num_envs=2) as pool, started(num_envs=2) as other:
        pool.reset(env_indices=0)
        other.load_state_dict(pool.state_dict())
        with pytest.raises(PoolStateError, match="env 1: not reset yet"):
            other.observe()
        assert_same(other.rollout(20)[0], pool.rollout(20)[0])


def test_each_envs_global_generators_go_on_with_any_number_of_workers():
    options = {"env_kwargs": [{"source": source} for source in ("global", "torch", "bound")], "num_envs": 3}
    with started(workers=1, **options) as pool, AsyncEnvPool(Walk, 2, **options) as other:
        other.load_state_dict(pool.state_dict())
        # A state that is saved before torch has been imported again still holds torch's generator.
        other.load_state_dict(state := other.state_dict())
        assert_same(other.rollout(10), pool.rollout(10))
    with AsyncEnvPool(Walk, 0, **options) as other:
        before = torch.get_rng_state(), np.random.get_state()
        with pytest.raises(EnvPoolError, match="global random generator.*pool with workers"):
            other.load_state_dict(state)
        np.testing.assert_equal(
            (torch.get_rng_state().numpy(), np.random.get_state()), (before[0].numpy(), before[1])
        )


def test_mujoco_without_constraints():
    def disable_constraints(env):
        env.unwrapped.model.opt.disableflags |= 1

    assert_exact(lambda: gym.make("Hopper-v5"), prepare=disable_constraints)


def test_a_loaded_generator_spawns_the_same_children():
    def spawned(env):
        return env.np_random.spawn(1)[0].random()

    with AsyncEnvPool("CartPole-v1", 0, num_envs=2) as pool:
        pool.reset(seed=0)
        first, state, second = pool.map(spawned), pool.state_dict(), pool.map(spawned)
        pool.load_state_dict(state)
        assert pool.map(spawned) == second != first


def test_default_arguments_and_attributes_of_functions_are_saved():
    def count():
        count.calls = getattr(count, "calls", 0) + 1
        return count.calls

    class Remembers(Walk):
        def __init__(self, visits=[]):  # noqa: B006
            super().__init__()
            self.visits = visits

        def draw(self, visits=__init__.__defaults__[0], *, total=torch.zeros(1)):  # noqa: B008
            self.visits.append(count())
            return len(visits) + visits[-1] + total.add_(1).item()

    with AsyncEnvPool(Remembers, 0, num_envs=2) as saved, AsyncEnvPool(Remembers, 0, num_envs=2) as new:
        saved.rollout(3)
        state, expected = saved.state_dict(), saved.rollout(9)
        for pool in (new, saved):
            pool.load_state_dict(state)
            assert (pool.rollout(9) == expected).all()


def test_module_and_class_variables_are_saved_and_stay_shared():
    with AsyncEnvPool(Sampling, 1, num_envs=3) as pool, AsyncEnvPool(Sampling, 1, num_envs=3) as other:
        pool.reset(seed=0)
        first, expected = pool.state_dict(), pool.rollout(10)
        other.load_state_dict(later := pool.state_dict())
        assert_same(other.rollout(10), pool.rollout(10))
        pool.load_state_dict(first)
        assert_same(pool.rollout(10), expected)
        pool.clone(0, [1])
        assert pool.map(lambda env: env.levels is type(env).shared_levels()) == [True] * 3
    with AsyncEnvPool(Sampling, 2, num_envs=3) as other:
        with pytest.raises(EnvPoolError, match=r"envs \[0, 1, 2\] of one worker shared .*as many workers"):
            other.load_state_dict(later)


def test_links_to_shared_memory_stay_links(tmp_path):
    def make(name):
        env = Walk()
        env.knobs = {"drift": np.memmap(tmp_path / name, np.float64)}
        env.log = open(tmp_path / f"{name}.log", "a")  # noqa: SIM115
        env.close = env.log.close
        return env

    for name in "ab":
        np.zeros(2).tofile(tmp_path / name)
    with started(lambda: make("a")) as pool, started(lambda: make("b")) as other:
        pool.map(lambda env: setattr(env, "second", env.knobs["drift"][1:]))
        other.load_state_dict(pool.state_dict())
        other.clone(0, [1])
        np.memmap(tmp_path / "b", np.float64)[:] = 3, 7
        seen = other.map(lambda env: (env.knobs["drift"][0], env.second[0], Path(env.log.name).name))
        assert seen == [(3, 7, "b.log")] * 3
        pool.map(lambda env: setattr(env, "late", np.memmap(tmp_path / "b", np.float64)))
        with pytest.raises(EnvPoolError, match=r"Walk\.late.*shared, and the factory did not map it"):
            pool.state_dict()


def test_every_part_of_a_state_needs_trust_to_run_code(tmp_path):
    marker = tmp_path / "ran"
    with started() as pool, started() as other:
        pool.set_attr("schedule", eval("lambda: 7"))
        with pytest.raises(EnvPoolError, match=r"trusted=True\. No env was changed"):
            other.load_state_dict(state := pool.state_dict())
        other.load_state_dict(state, trusted=True)
        assert other.call("schedule") == [7] * 3

        payload = pickle.dumps(Calls(os.makedirs, (str(marker),)))
        for changed in ({"pool": zlib.compress(payload)}, {"envs": [zlib.compress(payload)] * 3}):
            state = other.state_dict() | changed
            state["checksum"] = zlib.crc32(b"".join([*state["envs"], state["pool"]]))
            with pytest.raises(EnvPoolError, match=r"os\.makedirs.*trusted=True"):
                other.load_state_dict(state)
        with pytest.raises(EnvPoolError, match=r"os\.makedirs.*trusted=True"):
            other.as_sb3().load_state_dict(state | {"sb3": payload})
    assert not marker.exists()


def test_a_state_names_none_of_our_modules():
    with started(lambda: TransformedEnv(Walk(), [transforms.CatFrames(2)])) as pool:
        pool.set_attr("extra", transforms.RewardSum())
        state = pool.state_dict()
    data = b"".join(map(zlib.decompress, [*state["envs"], state["pool"]]))
    assert b"RewardSum" in data and not re.search(rb"envpool_(svc|workers)\.", data)


def kill_first_worker(pool):
    os.kill(pid := pool.worker_pids[0], signal.SIGKILL)
    assert eventually(lambda: is_gone(pid))
    assert eventually(lambda: pool.observe() is not None and pool.worker_pids not in ([], [pid]))


def test_attributes_and_restarts():
    options = {"num_envs": 2, "max_restarts": 2}
    with started(SavesItself, 1, **options) as pool, AsyncEnvPool(SavesItself, 1, **options) as other:
        pool.set_attr("drift", 3.0)
        kill_first_worker(pool)
        other.load_state_dict(state := pool.state_dict())
        assert_same(batch := other.rollout(5), pool.rollout(5))
        assert batch["next", "restarted"][:, 0].all()
        for each in (pool, other):
            kill_first_worker(each)
        assert_same(other.rollout(5), pool.rollout(5))
        assert other.get_attr("drift") == [3.0, 3.0]
    with AsyncEnvPool(SavesItself, 0, num_envs=2) as without_restarts:
        without_restarts.load_state_dict(state)
        assert_same(without_restarts.rollout(5), batch.exclude(("next", "restarted")))


def test_a_state_does_not_mix_a_dead_worker_with_its_replacement(tmp_path):
    options = {"num_envs": 2, "max_restarts": 1, "env_kwargs": {"when": "state_dict", "once": tmp_path}}
    with started(DiesAfterwards, 2, **options) as pool, AsyncEnvPool(DiesAfterwards, 2, **options) as other:
        other.load_state_dict(pool.state_dict())
        assert_same(batch := other.rollout(5), pool.rollout(5))
    assert batch["next", "restarted"][..., 0].nonzero().tolist() == [[0, 0]]


def test_a_worker_that_dies_between_the_parts_of_a_load_gets_it_again(tmp_path):
    options = {"num_envs": 2, "max_restarts": 1, "env_kwargs": {"when": "load_state_dict", "once": tmp_path}}
    with started(DiesAfterwards, 2, **options) as pool, AsyncEnvPool(DiesAfterwards, 2, **options) as other:
        other.load_state_dict(pool.state_dict())
        assert_same(other.rollout(5), pool.rollout(5))
        assert other.stats().restarts == 1


def test_steps_in_flight_stop_a_save_and_are_discarded_by_a_load():
    with started(workers=1) as pool:
        state, expected = pool.state_dict(), pool.rollout(5)
        pool.send(pool.rand_action(pool.observe([1])))
        for call in (pool.state_dict, lambda: pool.clone(1, 0), lambda: pool.clone(0, 1)):
            with pytest.raises(PoolStateError, match=r"env 1: a step is in flight.*recv\(\)"):
                call()
        pool.load_state_dict(state)
        assert_same(pool.rollout(5), expected)


def test_what_cannot_be_captured_is_named_with_its_env():
    with started([Walk, Locked, Walk]) as pool:
        with pytest.raises(EnvPoolError, match=r"cannot save env 1: Locked\.lock, a lock") as caught:
            pool.state_dict()
        assert caught.value.env_indices == [1]
        pool.rollout(1)


def saved(make=Walk, **options):
    with started(make, **options) as pool:
        return pool.state_dict()


@pytest.mark.parametrize(
    ("make_state", "said"),
    [
        (lambda: saved(num_envs=2), "num_envs=2, and this pool has 3"),
        (lambda: saved("CartPole-v1"), r"'observation' is float32 \[4\] in it, and float64 \[2\]"),
        (lambda: saved([Walk, Walk, lambda: wrappers.TimeLimit(Walk(), 5)]), "env 2: .*layers .*TimeLimit"),
        (lambda: saved() | {"format": 3}, "format 3.*Upgrade"),
        (lambda: (state := saved()) | {"envs": state["envs"][:2]}, "truncated"),
        (lambda: (state := saved()) | {"pool": state["pool"][:-9]}, "truncated"),
        (lambda: {key: value for key, value in saved().items() if key != "pool"}, "lacks 'pool'"),
        (dict, "it is empty"),
        (lambda: {"weights": 1}, "no format number"),
    ],
)
def test_a_wrong_state_is_refused_before_any_env_changes(make_state, said):
    with started() as pool, started() as twin:
        pool.rollout(3), twin.rollout(3)
        with pytest.raises(EnvPoolError, match=f"{said}.*No env was changed"):
            pool.load_state_dict(make_state())
        assert_same(pool.rollout(5), twin.rollout(5))


def test_another_version_that_has_the_same_attributes_loads(monkeypatch):
    with started() as pool:
        state, expected = pool.state_dict(), pool.rollout(5)
        monkeypatch.setattr(gym, "__version__", "9.0")
        pool.load_state_dict(state)
        assert_same(pool.rollout(5), expected)


@torch_imported()
def test_a_policy_that_has_drawn_in_the_workers_needs_as_many():
    def drawing(td):
        return td.set("action", torch.rand(len(td), 1))

    options = {"num_envs": 2, "worker_init": lambda: np.random.seed(3)}
    with AsyncEnvPool(Walk, 1, **options) as pool, AsyncEnvPool(Walk, 0, num_envs=2) as other:
        pool.rollout(2, remembering, in_workers=True)
        other.load_state_dict(pool.state_dict())
        pool.rollout(2, drawing, in_workers=True)
        state, expected = pool.state_dict(), pool.rollout(3, drawing, in_workers=True)
        with pytest.raises(EnvPoolError, match=r"a policy has drawn.*num_workers=1\. No env was changed"):
            other.load_state_dict(state)
        pool.load_state_dict(state)
        assert_same(pool.rollout(3, drawing, in_workers=True), expected)


INSTALLED = """
import random, threading
_rng, _tile_cache, _is_started, _client = random.Random(), {}, False, None

def draw():
    global _is_started, _client
    if not _is_started:
        _is_started, _client = True, threading.Lock()
    with _client:
        _tile_cache[len(_tile_cache)] = draw
        return _rng.random() + World.tick()

class World:
    clock = 0

    @classmethod
    def tick(cls):
        cls.clock += 1
        return cls.clock
"""


def test_the_variables_of_installed_packages_are_saved(tmp_path, monkeypatch):
    (folder := tmp_path / "site-packages").mkdir()
    (folder / "installed_world.py").write_text(INSTALLED)
    monkeypatch.syspath_prepend(folder)
    import installed_world

    class Drawing(Walk):
        def draw(self):
            gym.steps_taken = getattr(gym, "steps_taken", 0) + 1
            return installed_world.draw() + gym.steps_taken

    with started(Drawing, 1, 1) as pool, AsyncEnvPool(Drawing, 1) as other:
        other.load_state_dict(state := pool.state_dict())
        assert_same(other.rollout(5), expected := pool.rollout(5))
        pool.load_state_dict(state)
        assert_same(pool.rollout(5), expected)


def test_clones_share_all_but_their_random_actions():
    with started(workers=2, num_envs=4) as pool, started(num_envs=4) as twin:
        for each in (pool, twin):
            each.set_attr("drift", 0.25, env_indices=3)
            each.rollout(2, remembering)
        pool.clone(3, [0, 2, 3])
        batch, expected = (each.rollout(12, remembering).exclude("env_index") for each in (pool, twin))
        assert_same(batch, expected[[3, 1, 3, 3]])
        assert torch.equal(pool.rollout(3)["action"], twin.rollout(3)["action"])


def test_a_clone_of_an_unlike_env_is_refused():
    with started([Walk, lambda: wrappers.TimeLimit(Walk(), 5), lambda: wrappers.ClipAction(Walk())]) as pool:
        with pytest.raises(EnvPoolError, match=r"Env 0 cannot be cloned: for env 1: .*TimeLimit"):
            pool.clone(0, 1)
        with pytest.raises(EnvPoolError, match="env 2 have other bounds"):
            pool.clone(0, 2)
        with pytest.raises(SpecError, match="source"):
            pool.clone(3, 0)


def test_a_caller_saves_after_a_signal_to_the_whole_job_and_another_resumes(tmp_path):
    source = """
    import enum, pickle, signal, sys, threading, time
    import numpy as np
    from envpool_svc import AsyncEnvPool
    from tests.checkpoints.envs import Walk

    class Side(enum.Enum):
        LEFT, RIGHT = -1, 1

    class Zigzag(Walk):
        side = Side.LEFT
        def step(self, action):
            self.side = Side.RIGHT if self.side is Side.LEFT else Side.LEFT
            return super().step(action * self.side.value)

    def run(steps):
        return [envs.step(np.ones((2, 1), np.float32))[1].tolist() for _ in range(steps)]

    signals = set()
    for number in (signal.SIGTERM, signal.SIGUSR1):
        signal.signal(number, lambda number, frame: signals.add(number))
    pool = AsyncEnvPool(Zigzag, 2)
    envs = pool.as_gymnasium()
    try:
        pool.load_state_dict(pickle.load(open("state", "rb")))
    except FileNotFoundError:
        envs.reset(seed=0), run(3)
        print("ready", flush=True)
        while len(signals) < 2:
            run(1)
        with open("state", "wb") as file:
            pickle.dump(pool.state_dict(), file)
    print(run(20), "torch" in sys.modules)
    """
    with start_script(tmp_path, source) as script:
        assert script.stdout.readline() == "ready\n"
        for process in [*psutil.Process(script.pid).children(recursive=True), psutil.Process(script.pid)]:
            process.terminate(), process.send_signal(signal.SIGUSR1)
        expected = script.stdout.readline()
        assert expected.endswith("False\n") and script.wait(60) == 0
    with start_script(tmp_path, source) as script:
        assert script.stdout.readline() == expected


def test_a_state_holds_the_batch_that_a_stream_has_under_way():
    with started() as pool, AsyncEnvPool(Walk, 0, num_envs=3) as other:
        batches = pool.stream(6, remembering)
        next(batches)
        other.load_state_dict(state := through_torch(pool.state_dict()))
        with pytest.raises(PoolStateError, match="A stream is open"):
            pool.load_state_dict(state)
        other.load_state_dict(other.state_dict())
        expected = [next(batches) for _ in range(3)]
        for batch, own in zip(expected, other.stream(6, remembering), strict=False):
            assert_same(own, batch)
        other.load_state_dict(state)
        assert_same(other.rollout(6, remembering), expected[1])
        assert_same(next(other.stream(6, remembering)), expected[2])


ACTIONS = np.full((3, 1), 0.5, np.float32)


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_the_gymnasium_face(mode):
    envs, other = (started().as_gymnasium(mode) for _ in range(2))
    # Saving at every step includes those at which an episode has ended and its reset is still due.
    for _ in range(12):
        other.load_state_dict(through_torch(envs.state_dict()))
        results = [each.step(ACTIONS) for each in (envs, other)]
        finals = [[*result[4].pop("final_obs", ())] for result in results]
        np.testing.assert_equal((results[1], finals[1]), (results[0], finals[0]))
        other.step(ACTIONS)
    envs.close(), other.close()


def test_the_sb3_face():
    envs, other = started().as_sb3(), AsyncEnvPool(Walk, 0, num_envs=3).as_sb3()
    envs.reset(), envs.step(ACTIONS), envs.seed(7)
    other.load_state_dict(through_torch(envs.state_dict()))
    assert other.reset_infos == envs.reset_infos != [{}] * 3
    for _ in range(12):
        np.testing.assert_equal(other.step(ACTIONS), envs.step(ACTIONS))
    np.testing.assert_equal(other.reset(), envs.reset())
    envs.close(), other.close()


def test_the_torchrl_face():
    env, other = started().as_torchrl(), AsyncEnvPool(Walk, 0, num_envs=3).as_torchrl()
    first = env.reset()
    other.load_state_dict(through_torch(env.state_dict()))
    with pytest.raises(EnvPoolError, match="it is empty"):
        other.load_state_dict({})

    def roll(each):
        def policy(td):
            return td.set("action", torch.tensor(ACTIONS))

        return each.rollout(12, policy, auto_reset=False, tensordict=first.clone(), break_when_any_done=False)

    assert_same(roll(other), roll(env))
    env.close(), other.close()


@pytest.mark.parametrize("face_first", [False, True])
def test_a_torchrl_collector_resumes_where_it_was_saved(face_first):
    from tensordict.nn import TensorDictModule
    from torchrl.collectors import Collector
    from torchrl.envs import RewardSum

    policy = TensorDictModule(torch.nn.Linear(3, 1), ["observation"], ["action"])

    def start():
        face = AsyncEnvPool("Pendulum-v1", 0, num_envs=2).as_torchrl()
        env = face.append_transform(RewardSum()) if face_first else face
        return face, Collector(env, policy, frames_per_batch=10, total_frames=-1)

    saved, new = start(), start()
    next(batches := iter(saved[1]))
    states = [through_torch(each.state_dict()) for each in saved]
    for at in (0, 1) if face_first else (1, 0):
        new[at].load_state_dict(states[at])
    assert_same(next(iter(new[1])).exclude("collector"), next(batches).exclude("collector"))
    saved[1].shutdown(), new[1].shutdown()


def test_a_rebuilt_env_keeps_what_its_wrappers_had_learned():
    class Fragile(gym.Wrapper):
        """Has only a count, which tells of the env that it wraps."""

        steps = 0

        def step(self, action):
            self.steps += 1
            if action[0] == 1:
                raise RuntimeError("diverged")
            return self.env.step(action)

    def make():
        return wrappers.NormalizeObservation(Fragile(Walk()))

    def counts(pool):
        return [each.count for each in pool.get_attr("obs_rms")]

    with started(make, 1, num_envs=2, max_restarts=3) as pool:
        before = counts(pool)
        pool.step_and_maybe_reset(np.float32([[1], [0]]))
        assert before[0] < counts(pool)[0] < before[0] + 3 and pool.get_attr("steps") == [0, 11]
        pool.rollout(300)
        before = counts(pool)
        kill_first_worker(pool)
        assert all(old / 2 < new < old + 3 for old, new in zip(before, counts(pool), strict=True))
        pool.rollout(5)
        before, state = counts(pool), pool.state_dict()
        pool.rollout(300)
        pool.load_state_dict(state)
        kill_first_worker(pool)
        assert counts(pool) == [count + 1 for count in before]  # The reset after the restart is one more.
