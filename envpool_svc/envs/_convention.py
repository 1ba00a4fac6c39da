"""What the results of `reset` and `step` must be like, and the remedy for each way in which they are not."""

from __future__ import annotations

import dis
import inspect
import traceback
from typing import Any

import gymnasium
import numpy as np
from gymnasium.utils import passive_env_checker

from envpool_svc.common import notice
from envpool_svc.envs._external_child import takes_keyword
from envpool_svc.envs.layers import layers
from envpool_svc.errors import Problem, SpecError
from envpool_svc.specs import Spec
from envpool_svc.specs.internal import Mismatch, as_numbers, has_length, rounds_integers, value_text

_RESULTS = (tuple, list)
_INFOS = {False: (dict,), True: (dict, list)}
_LIBRARIES = ("envpool_svc.", "gymnasium.")
_SHIM = "or wrap the env in Shimmy's GymV21CompatibilityV0."
OLD_RESET = (
    "This looks like the old Gym API. Define `reset(self, *, seed=None, options=None)` and return "
    f"`observation, info`, {_SHIM}"
)
OLD_STEP = (
    "This looks like the old Gym API. Return `observation, reward, terminated, truncated, info`, with "
    f"`done` split in two, {_SHIM}"
)
_NO_OPTIONS = "Define `reset(self, *, seed=None, options=None)`, as Gymnasium asks."
_NO_INFO = "Return `{}` as the info where there is nothing to report."
_NO_RETURN = "Is the `return` missing?"
_OLD_WRAPPER = (
    "The wrapper {} looks like the old Gym API. Its `step` must take five values from the env inside: "
    "`observation, reward, terminated, truncated, info`."
)
_ASYNC = "The env has an `async def {0}`, which only a pool with concurrent=True awaits."


class ChildTraceback(Exception):
    """The `__cause__` of an exception from an ExternalEnv. Its text is the traceback in the other Python."""


def bad_reset(result: Any) -> Mismatch:
    """Describe a result of `reset` that is not an observation and an info dict."""
    expected = "(observation, info dict)"
    if result is None:
        return Mismatch(expected, "None", hint=_NO_RETURN)
    if inspect.iscoroutine(result):
        return _never_awaited(expected, result, "reset")
    if isinstance(result, tuple | list) and len(result) == 2:
        # Unless the info is None, this may be an old env's tuple observation.
        hint = _NO_INFO if result[1] is None else OLD_RESET
        return Mismatch(expected, f"a pair whose info is {value_text(result[1])}", hint=hint)
    return Mismatch(expected, value_text(result), hint=OLD_RESET)


def bad_step(result: Any) -> Mismatch:
    """Describe a result of `step` that is not five values, the last an info dict."""
    expected = "(observation, reward, terminated, truncated, info dict)"
    if inspect.iscoroutine(result):
        return _never_awaited(expected, result, "step")
    count = len(result) if isinstance(result, tuple | list) else None
    if count == 5:
        return Mismatch(expected, f"five values whose info is {value_text(result[4])}", hint=_NO_INFO)
    hint = OLD_STEP if count == 4 else _NO_RETURN if result is None else ""
    return Mismatch(expected, value_text(result), hint=hint)


def _never_awaited(expected: str, coroutine: Any, method: str) -> Mismatch:
    # Closing it keeps Python from adding a warning that it was never awaited.
    coroutine.close()
    return Mismatch(expected, "a coroutine", hint=_ASYNC.format(method))


def is_reset(result: Any, batched: bool = False) -> bool:
    """Say whether a result of `reset` follows the convention. A batch may give a list of one info per env."""
    return isinstance(result, _RESULTS) and len(result) == 2 and isinstance(result[1], _INFOS[batched])


def is_step(result: Any, batched: bool = False) -> bool:
    """Say whether a result of `step` follows the convention."""
    return isinstance(result, _RESULTS) and len(result) == 5 and isinstance(result[4], _INFOS[batched])


def spec_error(subject: str, key: str, mismatch: Mismatch, phase: str = "") -> SpecError:
    """Return the error for one mismatch at `key`. `subject` begins the sentence: `CatFrames was given`."""
    key = "/".join((key, *mismatch.path))
    lines = [
        f"{subject} a bad value for {key!r}",
        f"  expected  {mismatch.expected}",
        f"  found     {mismatch.found}",
    ]
    problem = Problem(key, mismatch.expected, mismatch.found, phase)
    error = SpecError("\n".join([*lines, mismatch.hint]).rstrip(), [problem])
    vars(error)["_hint"] = mismatch.hint
    return error


def require_reset(subject: str, result: Any) -> Any:
    """Return a result of the `reset` of `subject`, or raise SpecError if it breaks the convention."""
    if not is_reset(result):
        raise spec_error(f"{subject} returned", "reset", bad_reset(result), "reset")
    return result


def require_step(subject: str, result: Any) -> Any:
    """Return a result of the `step` of `subject`, or raise SpecError if it breaks the convention."""
    if not is_step(result):
        raise spec_error(f"{subject} returned", "step", bad_step(result), "step")
    return result


def old_api_hint(error: BaseException) -> str:
    """Return the remedy if `error`, from `reset` or `step`, is due to the old Gym API, and otherwise "".

    A wrapper meets a bad result before the caller can see it, and raises. So this looks at what the env
    returned, where a frame still holds that, and otherwise at whether the raising frame is a wrapper's own.
    An `async def` method under a wrapper fails in the same place, and gets its own remedy.
    """
    if isinstance(error, SpecError):
        hint = vars(error).get("_hint")
        return hint if hint in (OLD_RESET, OLD_STEP, *map(_ASYNC.format, ("reset", "step"))) else ""
    return reset_signature_hint(error) or _hint_from_result(error) or _hint_from_unpacking(error)


def reset_signature_hint(error: BaseException) -> str:
    """Return the remedy if `error` arose from calling a `reset` that takes no `seed` or no `options`."""
    if not isinstance(error, TypeError) or not (frames := list(traceback.walk_tb(error.__traceback__))):
        return ""
    # Arguments that do not fit raise in the caller's frame, since the method never gets one of its own.
    frame, _ = frames[-1]
    is_library = frame.f_globals.get("__name__", "").startswith(_LIBRARIES)
    if "reset" not in frame.f_code.co_names or not (is_library or frame.f_code.co_name == "reset"):
        return ""
    # These are the names under which callers keep their envs.
    names = getattr(frame.f_locals.get("self"), "__dict__", {}) | dict(frame.f_locals)
    group = names["envs"] if isinstance(names.get("envs"), list) else []
    for env in (*(names[name] for name in ("env", "_env", "_inner") if name in names), *group):
        if hasattr(env, "reset") and takes_keyword([env.reset], "seed") is False:
            return OLD_RESET
        if isinstance(env, gymnasium.Env) and takes_keyword([env.reset], "options") is False:
            return _NO_OPTIONS
    return ""


def _hint_from_result(error: BaseException) -> str:
    """Judge the result at which Gymnasium's passive checker, which `gymnasium.make` adds, has raised."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        for checker, is_good, describe in (
            (passive_env_checker.env_reset_passive_checker, is_reset, bad_reset),
            (passive_env_checker.env_step_passive_checker, is_step, bad_step),
        ):
            if frame.f_code is checker.__code__ and "result" in frame.f_locals:
                result = frame.f_locals["result"]
                hint = "" if is_good(result) else describe(result).hint
                return "" if hint in (_NO_INFO, _NO_RETURN) else hint
    return ""


def _hint_from_unpacking(error: BaseException) -> str:
    """Judge an error that a wrapper's own `reset` or `step` raised while it unpacked a result."""
    last = error.__traceback__
    while last is not None and last.tb_next is not None:
        last = last.tb_next
    if last is None or not isinstance(error, TypeError | ValueError):
        return ""
    code, wrapper = last.tb_frame.f_code, last.tb_frame.f_locals.get("self")
    if code.co_name not in ("reset", "step") or not isinstance(wrapper, gymnasium.Wrapper):
        return ""
    failed = next(each for each in dis.get_instructions(code) if each.offset == last.tb_lasti)
    if failed.opname != "UNPACK_SEQUENCE":
        return ""
    if inspect.iscoroutinefunction(getattr(layers(wrapper)[-1], code.co_name, None)):
        return _ASYNC.format(code.co_name)
    # A ValueError means another number of values, and a TypeError something that has none.
    has_values = isinstance(error, ValueError)
    if (code.co_name, failed.arg) == ("reset", 2):
        is_number = isinstance(wrapper.env.observation_space, gymnasium.spaces.Discrete)
        return OLD_RESET if has_values or is_number else ""
    if code.co_name == "step" and has_values:
        return {5: OLD_STEP, 4: _OLD_WRAPPER.format(type(wrapper).__name__)}.get(failed.argval, "")
    return ""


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


def conform_leaf(key: str, spec: Spec, value: Any) -> np.ndarray:
    """Do `conform`, and warn once if that rounds an integer."""
    array, narrowed = spec._conform(value)
    if narrowed:
        warn_if_rounded(key, value, array)
    return array


def warn_if_rounded(key: str, value: Any, cast: np.ndarray) -> None:
    """Warn once for `key` if `cast` has changed an integer of `value`."""
    if rounds_integers(value, cast):
        notice(
            f"{key!r} holds an integer that {cast.dtype} cannot hold exactly, so it is rounded. "
            "Keep it in an integer dtype or in float64, or scale it down."
        )
