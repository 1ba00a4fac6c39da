"""What the results of `reset` and `step` must be like, and the remedy for each way in which they are not."""

from __future__ import annotations

import inspect
import re
import traceback
from collections.abc import Mapping
from typing import Any

import numpy as np

from envpool_svc.common import notice
from envpool_svc.envs.layers import layers
from envpool_svc.errors import Problem, SpecError
from envpool_svc.specs import Spec
from envpool_svc.specs.internal import (
    Mismatch,
    Path,
    as_numbers,
    conform,
    flatten,
    has_length,
    rounds_integers,
    value_text,
)

_RESULTS = (tuple, list)
_INFOS = {False: (dict,), True: (dict, list)}
_CALLERS = ("envpool_svc.", "gymnasium.logger", "gymnasium.utils", "gymnasium.vector")  # They call envs.
_SHIM = "or wrap the env in Shimmy's GymV21CompatibilityV0."
_OLD_RESET = (
    "This looks like the old Gym API. Define `reset(self, *, seed=None, options=None)` and return "
    f"`observation, info`, {_SHIM}"
)
_OLD_STEP = (
    "This looks like the old Gym API. Return `observation, reward, terminated, truncated, info`, with "
    f"`done` split in two, {_SHIM}"
)
_OLD_WRAPPER = (
    "The wrapper {wrapper} looks like the old Gym API. Its `step` must take five values from the env inside: "
    "`observation, reward, terminated, truncated, info`."
)
_NO_OPTIONS = "Define `reset(self, *, seed=None, options=None)`, as Gymnasium asks."
_NO_INFO = "Return `{}` as the info where there is nothing to report."
_ASYNC = "The env has an `async def {method}`, which only a pool with concurrent=True awaits."

# How a wrapper fails over an env of another convention, as "its method: the message", and the remedy.
_SYMPTOMS = {
    r"reset\(\) got an unexpected keyword argument 'seed'": _OLD_RESET,
    r"reset\(\) got an unexpected keyword argument 'options'": _NO_OPTIONS,
    "^(reset|step): .*(non-iterable coroutine|class 'coroutine')": _ASYNC,
    r"^reset: (?!.*NoneType).*(\(expected 2|non-iterable (numpy\.)?int|not a tuple|not a dict)": _OLD_RESET,
    r"^step: .*(unpack \(expected 5, got 4|old step API)": _OLD_STEP,
    r"^step: too many values to unpack \(expected 4": _OLD_WRAPPER,
}


def is_reset(result: Any, batched: bool = False) -> bool:
    """Say whether a result of `reset` follows the convention. A batch may give a list of one info per env."""
    return isinstance(result, _RESULTS) and len(result) == 2 and isinstance(result[1], _INFOS[batched])


def is_step(result: Any, batched: bool = False) -> bool:
    """Say whether a result of `step` follows the convention."""
    return isinstance(result, _RESULTS) and len(result) == 5 and isinstance(result[4], _INFOS[batched])


def bad_result(method: str, result: Any) -> Mismatch:
    """Describe a result of `method`, which is "reset" or "step", that breaks the convention."""
    values = ["observation"] if method == "reset" else ["observation", "reward", "terminated", "truncated"]
    count = len(result) if isinstance(result, _RESULTS) else None
    found, hint = value_text(result), _OLD_RESET if method == "reset" else _OLD_STEP if count == 4 else ""
    if result is None:
        hint = "Is the `return` missing?"
    elif inspect.iscoroutine(result):
        result.close()  # This keeps Python from adding a warning that it was never awaited.
        found, hint = "a coroutine", _ASYNC.format(method=method)
    elif count == len(values) + 1:
        found = f"{'a pair' if method == 'reset' else 'five values'} whose info is {value_text(result[-1])}"
        # Unless its info is None, a pair from `reset` may be an old env's tuple observation.
        hint = _NO_INFO if result[-1] is None or method == "step" else hint
    return Mismatch(f"({', '.join(values)}, info dict)", found, hint=hint)


def require_result(subject: str, method: str, result: Any) -> Any:
    """Return a result of the "reset" or "step" of `subject`. Raise SpecError if it breaks the convention."""
    if not (is_step(result) if method == "step" else is_reset(result)):
        raise spec_error(f"{subject} returned", method, bad_result(method, result), method)
    return result


def old_api_hint(error: BaseException) -> str:
    """Return the remedy if `error`, from `reset` or `step`, is due to the old Gym API, and otherwise "".

    A wrapper meets a bad result before the caller can see it, and raises. An `async def` method under a
    wrapper fails in the same place, and gets its own remedy. What the env's own code raises gets none.
    """
    method = module = ""
    raiser = None
    for frame, _ in traceback.walk_tb(error.__traceback__):
        module, raiser = frame.f_globals.get("__name__", ""), frame.f_locals.get("self")
        method = frame.f_code.co_name if frame.f_code.co_name in ("reset", "step") else method
    if not (module.startswith(_CALLERS) or len(layers(raiser)) > 1):
        return ""
    hints = (hint for symptom, hint in _SYMPTOMS.items() if re.search(symptom, f"{method}: {error}"))
    return next(hints, "").format(method=method, wrapper=type(raiser).__name__)


def spec_error(subject: str, key: str, mismatch: Mismatch, phase: str = "") -> SpecError:
    """Return the error for one mismatch at `key`. `subject` begins the sentence: `CatFrames was given`."""
    key, expected, found = "/".join((key, *mismatch.path)), mismatch.expected, mismatch.found
    text = f"{subject} a bad value for {key!r}\n  expected  {expected}\n  found     {found}\n{mismatch.hint}"
    return SpecError(text.rstrip(), [Problem(key, expected, found, phase)])


def read_leaves(
    subject: str, key: str, spec: Spec, value: Any, arrays: Mapping[Path, Spec], phase: str = ""
) -> dict[Path, Any]:
    """Return every leaf of `value` by path, those in `arrays` as arrays of their spec's shape and dtype.

    They are checked here because arithmetic or assignment would broadcast a wrong shape into a right one.
    The other arguments are for `spec_error`.
    """
    path: Path = ()
    try:
        found = flatten(spec, value)
        for path, leaf in arrays.items():
            array, is_narrowed = conform(leaf, found[path])
            if is_narrowed:
                warn_if_rounded("/".join((key, *path)), found[path], array)
            found[path] = array
    except Mismatch as mismatch:
        raise spec_error(subject, "/".join((key, *path)), mismatch, phase) from None
    return found


def warn_if_rounded(key: str, value: Any, cast: np.ndarray) -> None:
    """Warn once for `key` if `cast` has changed an integer of `value`."""
    if rounds_integers(value, cast):
        notice(
            f"{key!r} holds an integer that {cast.dtype} cannot hold exactly, so it is rounded. "
            "Keep it in an integer dtype or in float64, or scale it down."
        )


def batch_flags(value: Any, count: int, path: tuple[str, ...] = ()) -> np.ndarray:
    """Return terminations or truncations as bools. The integers 0 and 1 serve, and so does `[n, 1]`."""
    if type(value) is np.ndarray and value.dtype.kind == "b" and value.shape == (count,):
        return value
    array = as_numbers(value)
    fits = array is not None and array.shape in ((count,), (count, 1)) and array.dtype.kind != "f"
    if array is None or not fits or ((array != 0) & (array != 1)).any():
        raise Mismatch(f"bool [{count}]", value_text(value), path)
    return array.astype(np.bool_).reshape(count)


def batch_rewards(spec: Spec, value: Any, count: int) -> np.ndarray:
    """Return `count` rewards as an array. `[n]` serves for `[n, 1]`."""
    if type(value) is np.ndarray and value.dtype.kind == "f" and (*value.shape, 1) == (count, *spec.shape):
        return value[:, None]
    array, shape = as_numbers(value), (count, *spec.shape)
    if array is None or array.shape not in (shape, (count,) if spec.shape == (1,) else shape):
        raise Mismatch(f"numbers of the shape {list(shape)}", value_text(value))
    return array.reshape(shape)


def require_one_per_env(values: Any, count: int) -> None:
    """Raise Mismatch unless `values` holds `count` objects."""
    if not has_length(values, count):
        raise Mismatch(f"{count} values, one per env", value_text(values))


def ended_twice() -> Mismatch:
    """Describe a batch with next-step autoreset that has ended an episode in a step that only resets."""
    return Mismatch(
        "False in the step after an episode's end, which only resets",
        "True",
        ("next", "done"),
        "The batch declares next-step autoreset, but does not follow it. Correct its autoreset_mode.",
    )


def ignored_mask() -> Mismatch:
    """Describe a batch with autoreset disabled that has reset more envs than it was asked to."""
    return Mismatch(
        "the same observations as before, for the envs outside `reset_mask`",
        "new ones",
        ("observation",),
        "With autoreset disabled, `reset` must reset only the envs of options['reset_mask']. "
        "Make it do so, or use next-step or same-step autoreset.",
    )
