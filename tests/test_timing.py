import asyncio
import pickle
import subprocess
import sys
import threading
import time
import tracemalloc

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from envpool_svc import timeit
from envpool_svc.common import Histogram

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


@pytest.fixture(autouse=True)
def no_records():
    timeit.erase()
    yield
    timeit.erase()


def counts():
    return {name: record["count"] for name, record in timeit.summary().items()}


@settings(derandomize=True, deadline=None, database=None, max_examples=60)
@given(
    st.lists(st.floats(1e-9, 1e6) | st.floats(-1e6, -1e-9) | st.just(0.0), min_size=1, max_size=40),
    st.sampled_from([1, 37]),
    st.sampled_from([50, 95, 99]),
)
def test_histogram_agrees_with_numpy(values, repeats, percent):
    values = values * repeats
    histogram = Histogram()
    histogram.extend(values[:3])
    for value in values[3:]:
        histogram.add(value)
    assert histogram.to_dict()["count"] == len(values)
    assert histogram.to_dict()["mean"] == pytest.approx(np.mean(values), abs=1e-6)
    assert histogram.to_dict()["max"] == max(values)
    expected = np.percentile(values, percent, method="inverted_cdf")
    assert histogram.to_dict()[f"p{percent}"] == pytest.approx(expected, rel=0.01, abs=0)


def test_empty_histogram_is_all_zeros():
    assert Histogram().to_dict() == dict.fromkeys(["count", "total", "mean", "p50", "p95", "p99", "max"], 0)


def test_histogram_memory_is_bounded():
    values = np.random.default_rng(0).lognormal(-8, 1, 40_000).tolist()
    tracemalloc.start()
    histogram = Histogram()
    for value in values:
        histogram.add(value)
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held < 150_000


def test_nested_blocks_record_their_own_durations():
    with timeit("outer") as outer:
        for _ in range(2):
            with timeit("inner"):
                time.sleep(0.01)
        time.sleep(0.01)
    summary = timeit.summary()
    assert counts() == {"inner": 2, "outer": 1}
    assert summary["inner"]["p50"] >= 0.01
    assert summary["outer"]["total"] >= summary["inner"]["total"] + 0.01
    assert timeit.todict() == {"inner": summary["inner"]["total"] / 2, "outer": outer.elapsed()}


def test_recursion_times_each_level():
    @timeit("descend")
    def descend(depth):
        """Sleep on the way down."""
        time.sleep(0.01)
        return descend(depth - 1) + 1 if depth else 0

    assert descend(2) == 2
    assert (descend.__name__, descend.__doc__) == ("descend", "Sleep on the way down.")
    assert counts() == {"descend": 3}
    assert timeit.summary()["descend"]["total"] >= 0.06


def test_threads_that_share_a_timer_lose_nothing():
    timer = timeit("shared")

    def work():
        for _ in range(5000):
            with timer:
                pass

    threads = [threading.Thread(target=work) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert counts() == {"shared": 20_000}


def test_a_block_keeps_its_start_when_another_thread_enters():
    timer = timeit("shared")
    other = threading.Thread(target=timer.__enter__)
    with timer:
        time.sleep(0.02)
        other.start()
        other.join()
    assert timeit.todict()["shared"] >= 0.02


def test_a_coroutine_is_timed_until_it_returns():
    assert asyncio.run(timeit("wait")(asyncio.sleep)(0.03, "woke")) == "woke"
    assert timeit.todict()["wait"] >= 0.02


def test_a_block_that_raises_is_recorded():
    with pytest.raises(ZeroDivisionError), timeit("fails"):
        raise ZeroDivisionError
    assert counts() == {"fails": 1}


def test_stopwatch_runs_on_and_records_nothing():
    timer = pickle.loads(pickle.dumps(timeit("watch")))
    with pytest.raises(RuntimeError, match="'watch' has not started"):
        timer.elapsed()
    first = timer.start().elapsed()
    time.sleep(0.01)
    assert timer.elapsed() >= first + 0.01
    assert counts() == {}


def test_print_shows_names_as_text_and_erase_forgets(capsys):
    with timeit("bell\a"):
        pass
    text = timeit.print()
    assert capsys.readouterr().out == text + "\n"
    assert text.splitlines()[1].split()[:2] == ["bell\\x07", "1"]
    timeit.erase()
    assert timeit.todict() == {}


def test_wrong_arguments_are_named():
    with pytest.raises(TypeError, match="needs a name"):
        timeit(len)
    with pytest.raises(ValueError, match="sync must be .* 'event'"):
        timeit("step", sync="event")


def test_timing_never_imports_torch():
    source = (
        "import sys; from envpool_svc import timeit\n"
        "with timeit('a', sync=True, device='cuda'), timeit('b', sync='events'): pass\n"
        "print(sorted(timeit.todict()), 'torch' in sys.modules)"
    )
    assert (
        subprocess.check_output([sys.executable, "-Werror", "-c", source], text=True) == "['a', 'b'] False\n"
    )


@pytest.mark.filterwarnings("error")
def test_sync_records_without_starting_cuda_under_any_build():
    """On a CUDA build with no driver, an unguarded synchronise raises; with one, it starts CUDA."""
    if torch.cuda.is_initialized():
        pytest.skip("an earlier test has started CUDA")
    for sync in (True, "events"):
        for device in (None, "cpu", "cuda", "cuda:1", 0, torch.device("cuda"), "mps", "xpu"):
            with timeit("step", sync=sync, device=device) as timer:
                time.sleep(0.002)
                assert timer.elapsed() >= 0.002
    record = timeit.summary()["step"]
    assert record["count"] == 16 and record["p50"] >= 0.0019 and not torch.cuda.is_initialized()


@pytest.fixture
def long_kernel():
    """A function that queues about a third of a second of GPU work, and that work's true duration."""

    def launch():
        torch.cuda._sleep(600_000_000)

    launch()
    torch.cuda.synchronize()
    start = time.perf_counter()
    launch()
    torch.cuda.synchronize()
    return launch, time.perf_counter() - start


@pytest.mark.cuda
@needs_gpu
@pytest.mark.parametrize("sync", [True, "events"])
@pytest.mark.parametrize("device", [None, "cuda:0"])
def test_long_kernel_is_measured_and_earlier_work_is_not(long_kernel, sync, device):
    launch, seconds = long_kernel
    launch()
    with timeit("kernel", sync=sync, device=device):
        launch()
    assert timeit.todict()["kernel"] == pytest.approx(seconds, rel=0.1)


@pytest.mark.cuda
@needs_gpu
@pytest.mark.parametrize("options", [{}, {"sync": True, "device": "cpu"}])
def test_host_timer_misses_a_long_kernel(long_kernel, options):
    launch, seconds = long_kernel
    with timeit("kernel", **options):
        launch()
    torch.cuda.synchronize()
    assert timeit.todict()["kernel"] < seconds / 10


@pytest.mark.cuda
@needs_gpu
def test_events_follow_the_current_stream_and_do_not_stall_it(long_kernel):
    launch, seconds = long_kernel
    stream = torch.cuda.Stream()
    with torch.cuda.stream(stream), timeit("kernel", sync="events") as timer:
        launch()
    assert not stream.query()
    assert timer.elapsed() == pytest.approx(seconds, rel=0.1)
    assert counts() == {"kernel": 1}
