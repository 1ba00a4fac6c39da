"""Says how a worker has ended, and what its user can do about that."""

from __future__ import annotations

import signal

from envpool_svc.engine.transports._base import Death

_OUT_OF_MEMORY = "The kernel's out-of-memory killer is a likely cause: look in `dmesg`, and at memory limits."
_CRASH = "Native code crashed. To debug it in this process, pass num_workers=0."
_CRASH_SIGNALS = ("SIGSEGV", "SIGABRT", "SIGBUS", "SIGFPE", "SIGILL")
_ADVICE = {"SIGKILL": _OUT_OF_MEMORY} | dict.fromkeys(_CRASH_SIGNALS, _CRASH)


def exited(status: int) -> Death:
    """Describe an exit code, or a negated signal number."""
    if status >= 0:
        return Death(
            f"exited with code {status}", "Look for a call of os._exit, or of C's exit.", status=status
        )
    names = {number.value: number.name for number in signal.Signals}
    name = names.get(-status, f"signal {-status}")
    return Death(f"was killed by {name}", _ADVICE.get(name, ""), status=status)


def timed_out(
    setting: str, stack: str, advice: str = "If it is slow and not stuck, raise that timeout."
) -> Death:
    """Describe a worker that was killed for outlasting `setting`."""
    return Death(f"timed out after {setting} and was killed", advice, stack=stack, timed_out=True)


def not_closed(seconds: float, is_still: bool, stack: str, phase: str) -> Death:
    """Describe a worker that `close` gave up on, while it was closing or still busy with other work."""
    if phase not in ("close", "exit"):
        return timed_out(f"the {seconds:g} s that close() waits", stack, advice="")
    setting = f"{seconds:g} s of neither computing nor writing" if is_still else f"close_timeout={seconds:g}"
    waits = "A worker waits for its non-daemon threads and exit handlers. " * (phase == "exit")
    return timed_out(setting, stack, f"{waits}If it is slow and not stuck, raise close_timeout.")
