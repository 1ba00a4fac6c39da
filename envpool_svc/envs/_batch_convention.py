"""What a batched env's results must be like. The pool and the checker both go by this."""

from __future__ import annotations

from typing import Any

import numpy as np

from envpool_svc.specs import Spec
from envpool_svc.specs.internal import Mismatch, as_numbers, value_text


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
    if not isinstance(values, list | tuple | np.ndarray) or len(values) != count:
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
