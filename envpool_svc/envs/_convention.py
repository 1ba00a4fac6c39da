"""What is wrong with a result of `reset` or `step` that does not follow Gymnasium's convention."""

from __future__ import annotations

from typing import Any

from envpool_svc.errors import Problem, SpecError
from envpool_svc.specs.internal import Mismatch, value_text

_SHIM = "or wrap the env in Shimmy's GymV21CompatibilityV0."
OLD_RESET = (
    "This looks like the old Gym API. Define `reset(self, *, seed=None, options=None)` and return "
    f"`observation, info`, {_SHIM}"
)
OLD_STEP = (
    "This looks like the old Gym API. Return `observation, reward, terminated, truncated, info`, with "
    f"`done` split in two, {_SHIM}"
)
_NO_INFO = "Return `{}` as the info where there is nothing to report."
_NO_RETURN = "Is the `return` missing?"


def bad_reset(result: Any) -> Mismatch:
    """Describe a result of `reset` that is not an observation and an info dict."""
    expected = "(observation, info dict)"
    if result is None:
        return Mismatch(expected, "None", hint=_NO_RETURN)
    if isinstance(result, tuple) and len(result) == 2:
        # Unless the info is None, this may be an old env's tuple observation.
        hint = _NO_INFO if result[1] is None else OLD_RESET
        return Mismatch(expected, f"a pair whose info is {value_text(result[1])}", hint=hint)
    return Mismatch(expected, value_text(result), hint=OLD_RESET)


def bad_step(result: Any) -> Mismatch:
    """Describe a result of `step` that is not five values, the last an info dict."""
    expected = "(observation, reward, terminated, truncated, info dict)"
    count = len(result) if isinstance(result, tuple | list) else None
    if count == 5:
        return Mismatch(expected, f"five values whose info is {value_text(result[4])}", hint=_NO_INFO)
    hint = OLD_STEP if count == 4 else _NO_RETURN if result is None else ""
    return Mismatch(expected, value_text(result), hint=hint)


def is_reset(result: Any) -> bool:
    """Say whether a result of `reset` follows the convention."""
    return isinstance(result, tuple | list) and len(result) == 2 and isinstance(result[1], dict)


def is_step(result: Any) -> bool:
    """Say whether a result of `step` follows the convention."""
    return isinstance(result, tuple | list) and len(result) == 5 and isinstance(result[4], dict)


def spec_error(subject: str, key: str, mismatch: Mismatch, phase: str = "") -> SpecError:
    """Return the error for one mismatch at `key`. `subject` begins the sentence: `CatFrames was given`."""
    key = "/".join((key, *mismatch.path))
    lines = [
        f"{subject} a bad value for {key!r}",
        f"  expected  {mismatch.expected}",
        f"  found     {mismatch.found}",
    ]
    problem = Problem(key, mismatch.expected, mismatch.found, phase)
    return SpecError("\n".join([*lines, mismatch.hint]).rstrip(), [problem])
