import subprocess
import sys

import pytest

from envpool_svc.protocol import AUTORESET, segment, signals

# The timer interrupts the parent at any instruction, while a worker on another CPU keeps taking orders.
SCRIPT = """
import mmap, os, signal, time
from envpool_svc.protocol import AUTORESET, segment, signals

envs, file, wake = range(16), segment.anonymous_file(), signals.wake_file()
segment.grow(file.fileno(), segment.table_offset(1, envs))
shared = signals.Signals(file.fileno(), wake.fileno(), 1, envs)
counts, parent = memoryview(mmap.mmap(-1, 16)).cast("q"), os.getpid()
if not os.fork():
    _, take = shared.order_reader(envs, False)
    while not counts[1] and os.getppid() == parent:
        for _ in range(100):
            if take():
                counts[0] += 1
    os._exit(0)
signal.signal(signal.SIGALRM, lambda *_: None)
signal.setitimer(signal.ITIMER_REAL, 5e-5, 5e-5)
sent, end = 0, time.monotonic() + 1
while counts[0] == sent and time.monotonic() < end:
    shared.start_step(None, AUTORESET)
    sent += 1
    while counts[0] < sent:
        pass
signal.setitimer(signal.ITIMER_REAL, 0)
counts[1] = 1
os.wait()
print(sent, counts[0])
"""


@pytest.mark.skipif(not signals.IS_AVAILABLE, reason="steps go through pipes here")
def test_a_worker_takes_each_order_once_wherever_the_parent_is_interrupted():
    sent, taken = map(int, subprocess.check_output([sys.executable, "-c", SCRIPT], timeout=60).split())
    assert taken == sent > 0


@pytest.mark.parametrize("sizes", [(1,), (2, 1, 1), (8, 8), (6, 6, 5), (2049, 2048)])
def test_no_worker_has_its_whole_order_before_the_last_write(sizes):
    envs = range(3, 3 + sum(sizes))  # A Ray host's envs need not start at 0.
    shares = [envs[sum(sizes[:at]) :][:size] for at, size in enumerate(sizes)]
    with segment.anonymous_file() as file, signals.wake_file() as wake:
        segment.grow(file.fileno(), segment.table_offset(len(sizes), envs))
        shared = signals.Signals(file.fileno(), wake.fileno(), len(sizes), envs)
        takes = [shared.order_reader(share, False)[1] for share in shares]
        shared.memory[shared._all_orders] = shared._step_all[AUTORESET][0]
        assert [take() for take in takes] == [None] * len(sizes)
        shared.start_step(None, AUTORESET)
        assert [take() for take in takes] == [(AUTORESET, None)] * len(sizes)
        assert [take() for take in takes] == [None] * len(sizes)
        shared.close()
