"""The warning for integers that a transform or adapter rounds before a pool can see them."""

from __future__ import annotations

from typing import Any

import numpy as np

from envpool_svc.common import notice
from envpool_svc.specs import Spec
from envpool_svc.specs.internal import rounds_integers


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
