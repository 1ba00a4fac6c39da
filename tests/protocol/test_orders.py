import subprocess
import sys

import pytest

from envpool_svc.protocol import signals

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
