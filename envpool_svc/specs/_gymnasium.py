"""Conversion between specs and Gymnasium spaces. Gymnasium is imported on the first call."""

from __future__ import annotations

import inspect
from typing import TYPE_CHECKING, Any

import numpy as np

from envpool_svc.errors import SpecError
from envpool_svc.specs._arrays import (
    Array,
    Binary,
    Categorical,
    MultiCategorical,
)
from envpool_svc.specs._base import Spec
from envpool_svc.specs._composite import Composite, space_spec
from envpool_svc.specs._non_tensor import NonTensor
from envpool_svc.specs._tree import children, is_tuple

if TYPE_CHECKING:
    import gymnasium


def from_gymnasium(space: gymnasium.Space[Any]) -> Spec:
    """Return the spec of a Gymnasium space. One with no fixed size becomes a NonTensor that holds it.

    Raises:
        SpecError: `space` is not a space, has a dtype that torch lacks, or has two keys of one name.
    """
    return space_spec(space)


def to_gymnasium(spec: Spec) -> gymnasium.Space[Any]:
    """Return the Gymnasium space of a spec. A space comes back from `from_gymnasium` as it was."""
    from gymnasium import spaces

    from envpool_svc.specs._any_space import AnyObject

    match spec:
        case Composite() if is_tuple(spec):
            return spaces.Tuple(map(to_gymnasium, spec.values()))
        case Composite():
            # Pairs, because Dict sorts the keys of a mapping.
            pairs: list[Any] = [(key, to_gymnasium(child)) for _, key, child in children(spec)]
            return spaces.Dict(pairs)
        case NonTensor():
            space = AnyObject(spec.example) if spec.space is None else spec.space
            for length in reversed(spec.shape):
                space = spaces.Tuple([space] * length)
            return space
        case Categorical() if not spec.shape:
            return _discrete(spec)
        case Categorical():
            return spaces.MultiDiscrete(np.full(spec.shape, spec.n), spec.dtype.type, start=spec.low)
        case MultiCategorical():
            return spaces.MultiDiscrete(spec.nvec, spec.dtype.type, start=spec.start)
        case Binary() if spec.dtype == np.int8 and 0 not in spec.shape:
            return spaces.MultiBinary(
                spec.shape[0] if spec._from_length and len(spec.shape) == 1 else spec.shape
            )
        case Array():
            low, high = (np.full(spec.shape, bound, spec.dtype) for bound in (spec._low, spec._high))
            box = spaces.Box(low, high, spec.shape, spec.dtype.type)
            box.bounded_below = np.full(spec.shape, ~spec._open_low)
            box.bounded_above = np.full(spec.shape, ~spec._open_high)
            return box
    raise SpecError(f"Expected a spec, but found {spec!r}.")


def _discrete(spec: Categorical) -> gymnasium.Space[Any]:
    from gymnasium import spaces

    # Discrete takes a dtype from Gymnasium 1.2.2. Before that it is always int64.
    takes_dtype = "dtype" in inspect.signature(spaces.Discrete.__init__).parameters
    options: dict[str, Any] = {"dtype": spec.dtype.type} if takes_dtype else {}
    return spaces.Discrete(spec.n, start=spec.start, **options)
