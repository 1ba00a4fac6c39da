"""Says why a worker ended, or is late."""

from __future__ import annotations

import signal
from collections.abc import Mapping, Sequence

from envpool_svc.common import numbered
from envpool_svc.engine.transports import Death

_CRASH = "Native code crashed. To debug it in this process, pass num_workers=0."
_ADVICE = {
    "SIGKILL": "The kernel's out-of-memory killer is a likely cause: look in `dmesg`, and at memory limits.",
    "SIGSEGV": _CRASH,
    "SIGABRT": _CRASH,
    "SIGBUS": _CRASH,
    "SIGFPE": _CRASH,
    "SIGILL": _CRASH,
}


def exited(status: int | None, phase: str, env: int | None) -> Death:
    """Describe an exit code, a negated signal, or None for an end that nobody reported."""
    if status is None:
        return Death("ended", "", phase, env)
    if status >= 0:
        return Death(
            f"exited with code {status}",
            "Look for a call of os._exit, or of C's exit.",
            phase,
            env,
            status=status,
        )
    names = {number.value: number.name for number in signal.Signals}
    name = names.get(-status, f"signal {-status}")
    return Death(f"was killed by {name}", _ADVICE.get(name, ""), phase, env, status=status)


def server_exited(status: int, phase: str, env: int | None) -> Death:
    """Describe a worker's end with that of the fork server."""
    death = exited(status, phase, env)
    return death._replace(cause=f"was lost when the fork server {death.cause}")


def timed_out(setting: str, stack: str, phase: str, env: int | None) -> Death:
    """Describe a worker that was killed for outlasting `setting`."""
    advice = "If it is slow and not stuck, raise that timeout."
    return Death(f"timed out after {setting} and was killed", advice, phase, env, stack, timed_out=True)


def not_closed(
    seconds: float, is_closing: bool, is_still: bool, stack: str, phase: str, env: int | None
) -> Death:
    """Describe a worker that `close` gave up on, while it was closing or still busy with other work."""
    if not is_closing:
        return timed_out(f"the {seconds:g} s that close() waits", stack, phase, env)._replace(advice="")
    setting = f"{seconds:g} s of neither computing nor writing" if is_still else f"close_timeout={seconds:g}"
    death = timed_out(setting, stack, phase, env)
    waits = "A worker waits for its non-daemon threads and exit handlers. " * (phase == "exit")
    return death._replace(advice=f"{waits}If it is slow and not stuck, raise close_timeout.")


def lateness(shares: Mapping[int, range], doing: Sequence[tuple[str, int | None]], seconds: float) -> str:
    """Describe workers that have been busy for very long, given the envs of each and what it is doing."""
    envs = [
        index
        for share, (_, env) in zip(shares.values(), doing, strict=True)
        for index in (share if env is None else [env])
    ]
    phases = ", ".join(sorted({phase for phase, _ in doing}))
    return (
        f"Still waiting for {numbered('env', envs)} ({numbered('worker', list(shares))}, in {phases}) after "
        f"{seconds:.0f} s. Set step_timeout to make this an error that shows where it is stuck."
    )
