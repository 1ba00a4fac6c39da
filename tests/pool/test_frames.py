"""Large observations, whose memory is used again, are the caller's own like any other."""

import gc
import io
import random
from functools import partial

import psutil
import pytest
import torch

from envpool_svc import AsyncEnvPool, EnvError
from tests.pool.frame_envs import Camera
from tests.pool.test_data import same


def acting(td):
    return td.set("action", torch.ones(len(td), dtype=torch.int64))


def pixels(frames):
    flat = frames.flatten(1)
    assert torch.equal(flat.amin(1), flat.amax(1))
    return flat[:, 0].tolist()


@pytest.mark.parametrize("is_nested", [False, True])
def test_any_mix_of_calls_and_of_kept_results_gives_what_a_pool_without_workers_does(is_nested):
    def play(pool):
        rng, kept, td = random.Random(0), [], pool.reset()
        for _ in range(40):
            call = rng.choice(["step", "step", "step", "send", "halves", "no autoreset", "rollout"])
            if call == "step":
                transition, td = pool.step_and_maybe_reset(acting(td))
            elif call == "send":
                pool.send(acting(td))
                transition, td = pool.recv(4)
            elif call == "halves":
                pool.send(acting(td))
                transition = torch.cat([pool.recv(2, max_get=2)[0] for _ in range(2)])
                transition, td = transition[transition["env_index"].argsort()], pool.observe()
            elif call == "no autoreset":
                transition, td = pool.step(acting(td)), pool.reset()
            else:
                transition, td = pool.rollout(1, acting), pool.observe()
            if rng.random() < 0.3:
                # The input is the caller's to change, and the transition has it as it was sent.
                td["observation", "left"].add_(1) if is_nested else td["observation"].add_(1)
            kept += [transition, td] if rng.random() < 0.4 else []
            if rng.random() < 0.15:
                yield from kept
                kept = []

    make = partial(Camera, is_nested=is_nested)
    with AsyncEnvPool(make, 2, num_envs=4) as pool, AsyncEnvPool(make, 0, num_envs=4) as serial:
        assert all(same(*pair) for pair in zip(play(pool), play(serial), strict=True))


@pytest.mark.usefixtures("prompt_freeing")
def test_memory_and_descriptors_are_bounded_and_results_outlive_the_pool():
    with AsyncEnvPool(Camera, 2, num_envs=4) as pool:
        td, addresses = pool.reset(), set()
        first, td = pool.step_and_maybe_reset(acting(td))
        for _ in range(30):
            transition, td = pool.step_and_maybe_reset(acting(td))
            addresses |= {td["observation"].data_ptr(), transition["next", "observation"].data_ptr()}
        assert len(addresses) <= 8
        descriptors = psutil.Process().num_fds()
        kept = [pool.step_and_maybe_reset(torch.ones(4, dtype=torch.int64)) for _ in range(20)]
        assert psutil.Process().num_fds() == descriptors
    gc.collect()
    for step, (transition, td) in enumerate(kept, 31):
        assert pixels(transition["next", "observation"]) == [
            50 * env + step % (3 + env) + 1 for env in range(4)
        ]
        assert pixels(td["observation"]) == [50 * env + (step + 1) % (3 + env) for env in range(4)]
    torch.save(first["next", "observation"], file := io.BytesIO())
    assert pixels(torch.load(io.BytesIO(file.getvalue()))) == [1, 51, 101, 151]


@pytest.mark.parametrize("num_workers", [2, 4])
@pytest.mark.parametrize("fault", ["raise", "die"])
def test_a_restart_gives_the_marked_rows(fault, num_workers, tmp_path):
    make = partial(Camera, fault=fault, once=tmp_path / "once")
    with AsyncEnvPool(make, num_workers, num_envs=4, max_restarts=1) as pool:
        td, steps = pool.reset(), []
        for _ in range(3):
            transition, td = pool.step_and_maybe_reset(acting(td))
            steps.append((pixels(transition["next", "observation"]), pixels(td["observation"])))
    is_lost = fault == "die" and num_workers == 2
    assert steps[1] == ([1 if is_lost else 2, 51, 102, 152], [0 if is_lost else 2, 50, 102, 152])
    assert steps[2] == ([1 if is_lost else 3, 51, 103, 153], [1 if is_lost else 0, 51, 103, 153])


def test_the_last_step_before_a_failed_reset_is_whole(tmp_path):
    with AsyncEnvPool(partial(Camera, fault="reset", once=tmp_path / "once"), 4) as pool:
        td = pool.reset()
        with pytest.raises(EnvError, match="no picture"):
            for _ in range(4):
                td = pool.step_and_maybe_reset(acting(td))[1]
        transition, td = pool.recv(4)
    assert pixels(transition["next", "observation"]) == [1, 54, 104, 154]
    assert pixels(td["observation"]) == [1, 54, 104, 154]


def test_a_fork_shares_no_change_and_no_later_step(run_forked, tmp_path):
    script = """
        import gc, os, torch
        from envpool_svc import AsyncEnvPool
        from tests.pool.frame_envs import Camera

        def corners(td):
            return td["observation"][:, 0, 0].tolist()

        def fork(td):
            wait, go = os.pipe()
            if not os.fork():
                os.read(wait, 1)
                print(corners(td), flush=True)
                td["observation"].numpy().fill(9)
                os._exit(0)
            return lambda: (os.write(go, b"!"), os.wait())

        actions = torch.ones(4, dtype=torch.int64)
        pool = AsyncEnvPool(Camera, 2, num_envs=4)
        pool.reset()
        td = pool.step_and_maybe_reset(actions)[1]
        pool.send(actions)
        join = fork(td)
        td["observation"].numpy().fill(7)
        print(corners(td := pool.recv(4)[1]), flush=True)
        for _ in range(6):
            td = pool.step_and_maybe_reset(actions)[1]
        join()

        cycle = [pool._front]
        cycle.append(cycle)
        pool.close()
        del cycle, pool
        gc.collect()
        fork(td)()
        print(corners(td))
    """
    out, errors = run_forked(tmp_path, script)
    last = "[2, 50, 103, 152]"
    assert out.splitlines() == ["[2, 52, 102, 152]", "[1, 51, 101, 151]", last, last] and not errors
