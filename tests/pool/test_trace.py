import json
import os
import signal
import time
from collections import Counter, defaultdict

import pytest

from envpool_svc import AsyncEnvPool, PoolStateError, WorkerDiedError
from envpool_svc.engine.stats import _trace
from tests.toy_envs import CountingEnv, Hooked


def tracks(text):
    """Return each track's slices, after checking that they nest as the format requires."""
    events = json.loads(text)["traceEvents"]
    names = {event["tid"]: event["args"]["name"] for event in events if event["name"] == "thread_name"}
    found, open_until = {name: [] for name in names.values()}, defaultdict(list)
    for event in (event for event in events if event["ph"] != "M"):
        assert event["ph"] == "X"
        assert min(event["ts"], event["dur"]) >= 0
        stack, end = open_until[event["tid"]], event["ts"] + event["dur"]
        while stack and stack[-1] <= event["ts"]:
            stack.pop()
        assert not stack or (event["name"] == "transfer" and end <= stack[-1])
        stack.append(end)
        found[names[event["tid"]]].append(event)
    return found


def counts(slices):
    return Counter(event["name"] for event in slices)


@pytest.mark.parametrize(
    ("num_workers", "names"),
    [(0, ["worker 0 (envs 0-3)"]), (2, ["worker 0 (envs 0-1)", "worker 1 (envs 2-3)"])],
)
def test_the_parent_and_each_worker_have_a_track(tmp_path, num_workers, names):
    with AsyncEnvPool(lambda: CountingEnv(sleep=0.001), num_workers, num_envs=4) as pool:
        pool.rollout(2)
        with pool.trace(tmp_path / "trace.json"):
            pool.reset()
            pool.rollout(2)
            pool.stats(reset=True)
            pool.rollout(3)
        pool.rollout(2)
        assert pool.stats().steps == 20
    found = tracks((tmp_path / "trace.json").read_text())
    assert list(found) == ["parent", *names]
    assert counts(found["parent"]) == {"caller": 4, "dispatch": 5, "waiting": 5, "gathering": 5}
    starts = [event["ts"] for event in found["parent"] if event["name"] == "dispatch"]
    ends = [event["ts"] for event in found["parent"] if event["name"] == "gathering"]
    for name in names:
        assert counts(found[name]) == {"reset": 1, "step": 5}
        for start, event, end in zip(starts, found[name][1:], ends, strict=True):
            assert start <= event["ts"] <= event["ts"] + event["dur"] <= end
            assert event["dur"] >= 1000 * event["args"]["envs"] == 4000 / len(names)


def test_transfers_lie_inside_their_phase_and_batches_show_their_size(tmp_path, monkeypatch):
    monkeypatch.setattr("envpool_svc.pool.tensors._device.is_accelerator", lambda device: True)
    with AsyncEnvPool(CountingEnv, 0, num_envs=3) as pool:
        td = pool.rand_action(pool.reset())
        with pool.trace(tmp_path / "trace.json"):
            pool.send(td)
            pool.recv(2, max_get=2)
    parent = tracks((tmp_path / "trace.json").read_text())["parent"]
    assert [event["name"] for event in parent] == [
        "dispatch",
        "caller",
        "waiting",
        "gathering",
        "transfer",
    ]
    assert parent[3]["args"] == {"envs": 2}


def test_a_long_trace_keeps_its_end(tmp_path, monkeypatch):
    monkeypatch.setattr(_trace, "MAX_SLICES", 40)
    with AsyncEnvPool(CountingEnv, 0) as pool, pool.trace(tmp_path / "trace.json"):
        pool.rollout(100)
        pool.get_attr("count")
    text = (tmp_path / "trace.json").read_text()
    parent, worker = tracks(text).values()
    assert (len(parent), counts(worker), worker[-1]["name"]) == (40, {"step": 10, "call": 1}, "call")
    assert json.loads(text)["otherData"]["dropped_slices"] == 399 + 102 - 51


def test_a_trace_that_cannot_start_changes_nothing(tmp_path):
    kept = tmp_path / "kept.json"
    kept.write_text("earlier")
    with AsyncEnvPool(CountingEnv, 0) as pool:
        for path in (tmp_path / "missing" / "trace.json", tmp_path):
            with pytest.raises(OSError, match=path.name), pool.trace(path):
                pytest.fail("the block ran")
        with pool.trace(tmp_path / "trace.json"):
            with pytest.raises(PoolStateError, match="already"), pool.trace(kept):
                pytest.fail("the block ran")
            pool.rollout(1)
    with pytest.raises(PoolStateError, match="closed"), pool.trace(kept):
        pytest.fail("the block ran")
    assert kept.read_text() == "earlier"
    assert counts(tracks((tmp_path / "trace.json").read_text())["worker 0 (env 0)"])["step"] == 1


@pytest.mark.timeout(15)
@pytest.mark.parametrize("error", [ZeroDivisionError, KeyboardInterrupt, WorkerDiedError, PoolStateError])
def test_the_file_is_written_however_the_block_ends(tmp_path, error):
    parent = os.getpid()

    def fail(env, result):
        if env.count == 4:
            os.kill(
                *((parent, signal.SIGINT) if error is KeyboardInterrupt else (os.getpid(), signal.SIGKILL))
            )
            time.sleep(0.2)

    with AsyncEnvPool(lambda: Hooked(fail), 1) as pool:
        with pytest.raises(error), pool.trace(tmp_path / "trace.json"):
            pool.rollout(3)
            if error is ZeroDivisionError:
                raise error
            if error is PoolStateError:
                pool.close()
            pool.rollout(1)
        found = tracks((tmp_path / "trace.json").read_text())
        assert counts(found["parent"])["waiting"] == counts(found["worker 0 (env 0)"])["step"] == 3
        if error is KeyboardInterrupt:
            assert pool.reset()["step_count"].tolist() == [[0]]


def test_steps_in_flight_survive_both_ends_of_a_trace(tmp_path):
    with AsyncEnvPool(lambda: CountingEnv(sleep=0.01), 2) as pool:
        pool.send(pool.rand_action(pool.reset()))
        with pool.trace(tmp_path / "trace.json"):
            pool.send(pool.rand_action(pool.recv(2)[1]))
        assert pool.recv(2)[1]["step_count"].tolist() == [[2], [2]]
