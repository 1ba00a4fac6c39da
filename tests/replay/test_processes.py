"""Forks, signals and several processes at one path: a save is never destroyed, and a sample is a real row."""

import contextlib
import copy
import errno
import fcntl
import itertools
import multiprocessing
import os
import pickle
import resource
import signal
import sys
import threading

import pytest
import torch

from envpool_svc import PoolStateError, ReplayBuffer
from envpool_svc.replay.saved import RunWriter
from tests.replay.test_buffer import numbers

FORK = multiprocessing.get_context("fork")

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")


def steps(count, start=0):
    transitions = numbers(count, start)
    observation = transitions["step_count"].repeat(1, 2)
    return transitions.set("observation", observation).set(("next", "observation"), observation + 1)


def holding(count, start=0, **settings):
    buffer = ReplayBuffer(4, **settings)
    buffer.extend(steps(count, start))
    return buffer


def held(buffer):
    """Return the step counts in a buffer of one sequence, having checked that each row is whole."""
    rows = buffer.sample_slices(len(buffer), 1)[0]
    assert (rows["observation"] == rows["step_count"]).all()
    assert (rows["next", "observation"] == rows["step_count"] + 1).all()
    return rows["step_count"].flatten().tolist()


@contextlib.contextmanager
def forked(function, exit_code=0):
    """Run `function` in a fork during the block, and require that it ends as expected."""
    process = FORK.Process(target=function)
    process.start()
    try:
        yield process
        process.join(60)
        assert process.exitcode == exit_code
    finally:
        process.kill()
        process.join()
        process.close()


def at_each_line(action, interruption, stride=1):
    """Repeat `action`, with `interruption` called before a later line of the replay package each time.

    Yields after each repeat. A signal handler, or another process, can come between any two lines.
    """
    for number in itertools.count(0, stride):
        lines, before = itertools.count(), sys.gettrace()

        def trace(frame, event, argument, lines=lines, number=number):
            if not frame.f_globals.get("__name__", "").startswith("envpool_svc.replay"):
                return None
            if event == "line" and next(lines) == number:
                interruption()
            return trace

        sys.settrace(trace)
        try:
            result = action()
        finally:
            sys.settrace(before)
        if next(lines) <= number:
            return
        yield result


def test_a_fork_reads_real_rows_until_its_parent_writes_and_is_then_refused(tmp_path):
    buffer, turn = holding(4, path=tmp_path), FORK.Barrier(2, timeout=60)
    buffer.save(tmp_path)

    def child():
        assert held(buffer) == [0, 1, 2, 3]
        turn.wait()
        turn.wait()
        for use in (
            lambda: buffer.sample(1),
            lambda: buffer.sample_slices(1, 1),
            lambda: list(buffer.episodes()),
            lambda: buffer.save(tmp_path),
            lambda: buffer.extend(steps(1, 4)),
            lambda: pickle.dumps(buffer),
        ):
            with pytest.raises(PoolStateError, match="forked.*Fork after the last extend"):
                use()

    with forked(child):
        turn.wait()
        buffer.extend(steps(2, 4))
        turn.wait()
    assert (held(buffer), held(ReplayBuffer.load(tmp_path))) == ([2, 3, 4, 5], [0, 1, 2, 3])


@pytest.mark.parametrize("count", [0, 3])
def test_a_fork_that_writes_gets_files_of_its_own(count, tmp_path):
    buffer, turn = holding(count, path=tmp_path), FORK.Barrier(2, timeout=60)

    def child():
        buffer.extend(steps(5 - count, count))
        turn.wait()
        turn.wait()
        assert held(buffer) == [1, 2, 3, 4]

    with forked(child):
        turn.wait()
        buffer.extend(steps(4 - count, count))
        assert held(buffer) == [0, 1, 2, 3]
        buffer.extend(steps(4, 4))
        turn.wait()


def test_a_fork_in_the_middle_of_another_threads_write_gets_all_or_none_of_it():
    buffer, stop = holding(4), threading.Event()

    def fork_from_another_thread():
        def fork():
            with forked(lambda: held(buffer)):
                forks.append(True)

        thread = threading.Thread(target=fork)
        thread.start()
        thread.join()

    forks, start = [], itertools.count(4, 2)
    count = len(
        list(at_each_line(lambda: buffer.extend(steps(2, next(start))), fork_from_another_thread, 29))
    )
    assert len(forks) == count > 5

    def draw():
        with buffer._generator.bit_generator.lock:
            drawing.set()
            stop.wait()

    drawing = threading.Event()
    threading.Thread(target=draw).start()
    drawing.wait()
    try:
        with forked(lambda: buffer.sample(3)):
            pass
    finally:
        stop.set()


def draws_in_forks(get_buffer):
    results = FORK.SimpleQueue()
    for _ in range(2):
        with forked(lambda: results.put(get_buffer().sample(40)["index"].tolist())):
            pass
    draws = results.get(), results.get()
    results.close()
    return draws


def test_copies_in_other_processes_draw_their_own_samples_unless_seeded(tmp_path):
    unseeded, seeded = holding(4), holding(4, seed=0)
    unseeded.save(tmp_path)
    loaded, pickled = ReplayBuffer.load(tmp_path), pickle.dumps(unseeded)
    for get_buffer in (lambda: unseeded, lambda: loaded, lambda: pickle.loads(pickled)):
        first, second = draws_in_forks(get_buffer)
        assert first != second
    first, second = draws_in_forks(lambda: seeded)
    assert first == second == seeded.sample(40)["index"].tolist()


def test_the_workers_of_a_data_loader_draw_different_and_repeatable_samples_of_a_seeded_buffer():
    buffer = holding(4, seed=0)

    class Samples(torch.utils.data.IterableDataset):
        def __iter__(self):
            yield tuple(buffer.sample(40)["index"].tolist())

    def epoch(seed):
        options = {"multiprocessing_context": FORK, "generator": torch.Generator().manual_seed(seed)}
        return list(map(tuple, torch.utils.data.DataLoader(Samples(), None, num_workers=2, **options)))

    first = epoch(0)
    assert epoch(0) == first
    assert len({*first, *epoch(1)}) == 4


def test_a_signal_handler_that_saves_in_the_middle_of_a_write_saves_real_rows(tmp_path):
    buffer, start = holding(4, prioritized=True), itertools.count(4, 2)
    ages = {
        held(buffer)[0] - held(ReplayBuffer.load(tmp_path))[0]
        for _ in at_each_line(lambda: buffer.extend(steps(2, next(start))), lambda: buffer.save(tmp_path), 5)
    }
    assert ages == {0, 2}


def test_a_copy_made_across_a_write_is_refused():
    class Slow:
        def __deepcopy__(self, memo):
            return self

        def __reduce__(self):
            buffer.extend(noted(1))
            return int, ()

    def noted(start):
        return steps(1, start).set_non_tensor("note", Slow() if start == 0 else 1)

    buffer = ReplayBuffer(4)
    buffer.extend(noted(0))
    assert held(copy.deepcopy(buffer)) == [0]
    with pytest.raises(PoolStateError, match="extended while it was being pickled.*save"):
        pickle.dumps(buffer)


def test_processes_that_save_and_load_at_once_always_find_one_whole_save(tmp_path):
    holding(2).save(tmp_path)
    start, whole = FORK.Barrier(3, timeout=60), ([0, 1], [10, 11, 12], [20, 21, 22, 23])

    def save(count, first):
        buffer = holding(count, first)
        start.wait()
        for _ in range(40):
            buffer.save(tmp_path)

    with forked(lambda: save(3, 10)) as one, forked(lambda: save(4, 20)) as two:
        start.wait()
        while one.is_alive() or two.is_alive():
            assert held(ReplayBuffer.load(tmp_path)) in whole
    assert held(ReplayBuffer.load(tmp_path)) in whole[1:]
    assert len(list(tmp_path.iterdir())) == 2


def test_a_save_at_any_line_of_a_save_or_a_load_destroys_nothing(tmp_path):
    ours, theirs = holding(2), holding(3, 10)
    loaded = set()
    for _ in at_each_line(lambda: ours.save(tmp_path), lambda: theirs.save(tmp_path), 17):
        loaded.add(len(held(ReplayBuffer.load(tmp_path))))
        assert len(list(tmp_path.iterdir())) == 2
    assert loaded == {2, 3}
    loaded = set()
    for buffer in at_each_line(lambda: ReplayBuffer.load(tmp_path), lambda: theirs.save(tmp_path), 17):
        loaded.add(len(held(buffer)))
        assert len(list(tmp_path.iterdir())) == 2
        ours.save(tmp_path)
    assert loaded == {2, 3}


def test_a_run_under_way_is_neither_saved_over_nor_joined(tmp_path):
    with RunWriter(tmp_path) as run:
        run.append(steps(2))
        for write in (holding(1, 10).save, RunWriter):
            with pytest.raises(FileExistsError, match="still being written"):
                write(tmp_path)
        run.append(steps(2, 2))
    assert held(ReplayBuffer.load(tmp_path)) == [0, 1, 2, 3]
    assert len(list(tmp_path.iterdir())) == 2
    holding(1, 10).save(tmp_path)
    assert held(ReplayBuffer.load(tmp_path)) == [10]


@pytest.mark.parametrize("use", [lambda path: ReplayBuffer(1, path=path), lambda path: holding(1).save(path)])
def test_the_next_user_of_a_path_clears_only_what_a_killed_process_left(use, tmp_path):
    (tmp_path / "live-streams").mkdir()
    neighbour = holding(4, path=tmp_path)
    kept = set(tmp_path.glob("live-*"))

    def child():
        buffer = holding(4, path=tmp_path)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        os.kill(os.getpid(), signal.SIGTERM)
        return buffer

    with forked(child, -signal.SIGTERM):
        pass
    assert len(set(tmp_path.glob("live-*")) - kept) == 1
    use(tmp_path)
    assert set(tmp_path.glob("live-*")) == kept
    assert held(neighbour) == [0, 1, 2, 3]


def test_a_file_system_without_locks_still_saves_and_keeps_live_files(tmp_path, monkeypatch):
    def refuse(*arguments):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", refuse)
    buffers = [holding(count, path=tmp_path) for count in (2, 3)]
    for buffer in buffers:
        buffer.save(tmp_path)
    assert held(ReplayBuffer.load(tmp_path)) == [0, 1, 2]
    assert [len(list(tmp_path.glob(pattern))) for pattern in ("live-*", "tables-*")] == [2, 1]


@pytest.mark.parametrize("count", [1, 300], ids=["in the manifest", "in a table"])
def test_a_file_size_limit_names_the_path_and_leaves_the_old_save(count, tmp_path):
    holding(2).save(tmp_path)
    files = set(tmp_path.rglob("*"))

    def child():
        buffer = ReplayBuffer(300)
        buffer.extend(steps(count))
        run = RunWriter(tmp_path / "run")
        run.append(steps(1))
        resource.setrlimit(resource.RLIMIT_FSIZE, (500, 500))
        for write in (
            lambda: buffer.save(tmp_path),
            lambda: ReplayBuffer(300, path=tmp_path / "run").extend(steps(1)),
            lambda: (run.append(steps(count, 1)), run.close()),
        ):
            with pytest.raises(OSError, match=f"too large: '{tmp_path}/") as raised:
                write()
            assert raised.value.errno == errno.EFBIG

    with forked(child):
        pass
    assert {file for file in tmp_path.rglob("*") if "run" not in file.parts} == files
    assert held(ReplayBuffer.load(tmp_path)) == [0, 1]
