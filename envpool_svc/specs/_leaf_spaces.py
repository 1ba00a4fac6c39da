"""The specs of Gymnasium spaces that are not containers. Gymnasium is imported on the first call."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from envpool_svc.errors import SpecError
from envpool_svc.specs._arrays import Binary, Bounded, Categorical, MultiCategorical, Unbounded, _compact
from envpool_svc.specs._base import Spec
from envpool_svc.specs._non_tensor import NonTensor

if TYPE_CHECKING:
    import gymnasium


def leaf_spec(space: Any) -> Spec:
    """Return the spec of a space that is neither a Dict nor a Tuple."""
    from gymnasium import spaces

    from envpool_svc.specs._any_space import AnyObject

    match space:
        case spaces.Box():
            return _from_box(space)
        case spaces.Discrete():
            return Categorical(int(space.n), int(space.start), dtype=space.dtype)
        case spaces.MultiDiscrete():
            return MultiCategorical(space.nvec, space.start, dtype=space.dtype)
        case spaces.MultiBinary():
            return Binary(space.n)
        case AnyObject():
            return NonTensor(example=space._example)
        case spaces.Space():
            return NonTensor(space)
    is_old = type(space).__module__.startswith("gym.")
    old = " That is the old `gym` package: use `gymnasium.spaces`." if is_old else ""
    raise SpecError(f"Expected a spec or a Gymnasium space, but found {space!r}.{old}")


def _from_box(box: gymnasium.spaces.Box) -> Spec:
    signed = box.low.dtype.kind == "i"
    # An integer Box stores infinity as the end of its dtype, and remembers it in these two flags.
    below, above = (box.bounded_below, box.bounded_above) if signed else map(np.isfinite, (box.low, box.high))
    if not (np.any(below) or np.any(above)):
        return Unbounded(box.shape, box.dtype)
    spec = Bounded(box.low, box.high, box.shape, box.dtype)
    if signed:
        spec._open_low, spec._open_high = _compact(np.asarray(~below)), _compact(np.asarray(~above))
        spec._closed = bool(np.all(below) and np.all(above))
    return spec
