"""Restores MuJoCo's model and data in place, since renderers and named views point into them."""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np


def is_struct(value: object) -> bool:
    """Whether `value` is an MjModel or an MjData."""
    mujoco = sys.modules.get("mujoco")
    return mujoco is not None and isinstance(value, mujoco.MjModel | mujoco.MjData)


def arrays(struct: Any) -> Iterator[tuple[str, np.ndarray]]:
    """Yield the arrays of a model or of data, with their names."""
    for name in _fields(struct.__class__):
        if isinstance(value := getattr(struct, name), np.ndarray):
            yield name, value


def fits(own: Any, saved: Any) -> bool:
    """Whether `saved` can be copied into `own`. It cannot if the env has compiled another model since."""
    if type(own) is not type(saved):
        return False
    own, saved = getattr(own, "model", own), getattr(saved, "model", saved)
    values = ((getattr(own, name), getattr(saved, name)) for name in _fields(own.__class__))
    return all(left == right for left, right in values if isinstance(left, int | bytes))


def copy_into(own: Any, saved: Any) -> None:
    """Overwrite a model, or data and its model, with one that `fits`."""
    if hasattr(own, "model"):
        _copy_fields(own.model, saved.model)
        sys.modules["mujoco"].mj_copyData(own, own.model, saved)
    else:
        _copy_fields(own, saved)


def _copy_fields(own: Any, saved: Any) -> None:
    for name in _fields(own.__class__):
        target, source = getattr(own, name), getattr(saved, name)
        if isinstance(target, np.ndarray):
            if target.tobytes() != source.tobytes():
                target[...] = source
        elif not isinstance(target, int | float | bytes | str):
            _copy_fields(target, source)
        elif target != source:
            setattr(own, name, source)


@functools.cache
def _fields(kind: type) -> list[str]:
    names = [name for name, field in vars(kind).items() if isinstance(field, property)]
    # The signature ties a model to the MjSpec that it was compiled from, and is not pickled.
    return [name for name in names if name[0] != "_" and name != "signature"]
