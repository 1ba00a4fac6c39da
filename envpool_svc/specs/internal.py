"""What the library's other packages use of specs, beyond the public names. Nothing here is public.

The pool and the checker both judge by these functions whether an env's value fits its spec.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from envpool_svc.specs._arrays import Array, Choices, Ranged, Unbounded
from envpool_svc.specs._base import (
    Mismatch,
    Shape,
    Spec,
    as_numbers,
    conform,
    convert,
    has_length,
    limits,
    rounds_integers,
    unfit,
    value_text,
)
from envpool_svc.specs._composite import (
    Composite,
    Path,
    as_spec,
    assemble,
    children,
    is_tuple,
    key_mismatches,
    leaves,
    reader,
)
from envpool_svc.specs._non_tensor import Undeclared

MAX_REWARD = float(np.finfo(np.float32).max)
SCALAR_REWARD = Unbounded((1,), "float32")

# When a batched env resets a finished episode. These are the values of Gymnasium's AutoresetMode.
NEXT_STEP, SAME_STEP, DISABLED = "NextStep", "SameStep", "Disabled"


@dataclass(frozen=True)
class Description:
    """One env's specs. It unpickles without Gymnasium.

    Attributes:
        reward: float32, of shape `(1,)`, or `(k,)` for a vector reward.
        info: the declared info keys.
        rooted: the observation's and action's keys belong at the root of a batch, as a multi-agent env's do.
        autoreset: the autoreset mode of the batch that the env is a row of, or None for a single env.
        fixed_seeds: the seeds of a batch that is seeded only when it is built.
    """

    observation: Spec
    action: Spec
    reward: Spec = SCALAR_REWARD
    info: Composite = field(default_factory=Composite)
    rooted: bool = False
    render_mode: str | None = None
    metadata: dict[str, Any] = field(default_factory=dict)
    autoreset: str | None = None
    fixed_seeds: Sequence[int] = ()


def flatten(spec: Spec, value: Any, path: Path = ()) -> dict[Path, Any]:
    """Return the leaves of an env's value by path. Raise Mismatch if its containers are not the spec's."""
    if not isinstance(spec, Composite):
        return {path: value}
    require_keys(spec, value, path)
    found: dict[Path, Any] = {}
    for name, key, child in children(spec):
        found |= flatten(child, value[key], (*path, name))
    return found


def spec_text(spec: Spec) -> str:
    """Return what a spec expects, such as `uint8 [84, 84, 3]`."""
    return spec._text()


def check_values(spec: Spec, array: np.ndarray) -> None:
    """Check an array from `conform` or `conform_reward`, or a batch of them, against the leaf's bounds.

    Raises:
        Mismatch: a value is NaN, infinite, out of bounds, or not in a NonTensor's space.
    """
    spec._check_values(array)


def finite_bounds(spec: Spec) -> tuple[np.ndarray, np.ndarray]:
    """Return the least and greatest values that `check_values` passes. They broadcast to the leaf's shape."""
    assert isinstance(spec, Array)
    if spec._dtype.kind != "f":
        return spec._low, spec._high
    most = np.finfo(spec._dtype).max
    return np.asarray(np.maximum(spec._low, -most)), np.asarray(np.minimum(spec._high, most))


def require_keys(composite: Composite, value: Any, path: Path = ()) -> None:
    """Raise Mismatch for the wrong container, or a missing or extra key. Its path begins with `path`."""
    if mismatches := key_mismatches(composite, value):
        first = mismatches[0]
        first.path = (*path, *first.path)
        if len(mismatches) > 1:
            first.hint = f"The env gave {value_text(value)}."
        raise first


def conform_reward(spec: Spec, value: Any) -> np.ndarray:
    """Return a reward as a float64 array of the spec's shape. A scalar serves for the shape `(1,)`."""
    array, scalar = as_numbers(value), spec.shape == (1,)
    if array is not None and (array.shape == spec.shape or (scalar and array.size == 1)):
        require_reward_fits(spec, array)
        return array.astype(np.float64).reshape(spec.shape)
    mismatch = unfit("a number" if scalar else f"{spec.shape[0]} numbers", value, array)
    if scalar and array is not None and array.ndim == 1 and array.size:
        mismatch.hint = f"For a vector reward, give the env `reward_spec = Unbounded(({array.size},))`."
    raise mismatch


def require_reward_fits(spec: Spec, array: np.ndarray) -> None:
    """Raise Mismatch if a finite reward would become infinite in a batch, which has the spec's dtype."""
    if array.itemsize > spec._dtype.itemsize and array.size:
        most = MAX_REWARD if spec._dtype.itemsize == 4 else 0
        # On few numbers, these take a fraction of the time of `min` and `max`.
        if not (array.item(array.argmin()) >= -most and array.item(array.argmax()) <= most):
            convert(array, array.shape, spec._dtype)


def conform_flag(value: Any) -> bool:
    """Return `terminated` or `truncated` as a bool. The integers 0 and 1, and arrays of one, serve."""
    array = as_numbers(value)
    if array is not None and array.size == 1 and array.dtype.kind != "f" and array.item() in (0, 1):
        return bool(array.item())
    raise Mismatch("a bool", value_text(value))
