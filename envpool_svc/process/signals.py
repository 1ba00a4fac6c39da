"""What the processes of a pool's tree do about signals."""

from __future__ import annotations

import contextlib
import os
import signal
import threading
from collections.abc import Iterator

DUMP_SIGNAL = signal.SIGVTALRM
"""Asks a process for its Python stack. Job schedulers and envs already use SIGUSR1 and SIGUSR2."""

END_SIGNAL = signal.SIGPROF
"""Tells the keeper to end the tree."""

# Terminals and schedulers send these to every process of a job. What they mean is for the caller to decide.
_JOB_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)


@contextlib.contextmanager
def held() -> Iterator[None]:
    """Delay signals. An interpreter that starts meanwhile gets them only once it is ready for them."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, ())
    try:
        signal.pthread_sigmask(signal.SIG_BLOCK, (*_JOB_SIGNALS, END_SIGNAL))
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def outlive_job_signals() -> None:
    """Go on after a signal to the whole job, and unblock all signals."""
    for number in _JOB_SIGNALS:
        # Not SIG_IGN, which the programs that an env runs would inherit.
        signal.signal(number, _go_on)
        signal.siginterrupt(number, False)
    # The mask of the thread that made the pool has come through exec.
    signal.pthread_sigmask(signal.SIG_SETMASK, ())


def restore_in_forks() -> None:
    """Give an env's own forks the usual handlers, so that `Process.terminate` ends them."""
    forking = threading.local()

    def before() -> None:
        # Otherwise a signal that is sent straight after the fork would still meet `_go_on`.
        forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, _JOB_SIGNALS)

    def after() -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, forking.mask)

    def in_child() -> None:
        for number in _JOB_SIGNALS:
            if signal.getsignal(number) is _go_on:
                usual = signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL
                signal.signal(number, usual)
        after()

    os.register_at_fork(before=before, after_in_parent=after, after_in_child=in_child)


def wakeup_pipe(*numbers: signal.Signals) -> tuple[int, int]:
    """Return both ends of a pipe that gets one byte, its number, for each of these and each job signal."""
    read, write = os.pipe()
    os.set_blocking(write, False)
    signal.set_wakeup_fd(write, warn_on_full_buffer=False)
    for number in numbers:
        signal.signal(number, _go_on)
    return read, write


def _go_on(*_: object) -> None:
    pass
