"""What every spec has, and the reading of shapes and dtypes."""

from __future__ import annotations

import abc
import operator
from collections.abc import Iterable
from typing import Any

import numpy as np

from envpool_svc.errors import SpecError
from envpool_svc.specs._values import Mismatch, array_text, convert

Shape = tuple[int, ...]
ShapeLike = int | Iterable[int]

_DTYPES = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64"


class Spec(abc.ABC):
    """The set of values that one key may hold. Every spec but a Composite is immutable."""

    _shape: Shape
    _dtype: np.dtype[Any]

    @property
    def shape(self) -> Shape:
        """The shape of one value. A Composite's is its `batch_size`."""
        return self._shape

    @property
    def dtype(self) -> np.dtype[Any]:
        """The NumPy dtype of a value: `object` for a NonTensor or a Composite."""
        return self._dtype

    def rand(self, shape: ShapeLike = (), *, rng: np.random.Generator | None = None) -> Any:
        """Return a random value, or a batch of them with the leading dimensions `shape`.

        It draws from `rng`, or from a fresh generator, and never from a global one.
        """
        return self._rand(as_shape(shape), np.random.default_rng(rng))

    def zero(self, shape: ShapeLike = ()) -> Any:
        """Return the value in the spec that is nearest to zero, with the leading dimensions `shape`."""
        return self._zero(as_shape(shape))

    def is_in(self, value: Any) -> bool:
        """Say whether `value` has this spec's keys, shape and kind of dtype, is finite and is in bounds."""
        try:
            self._check_values(self._conform(value)[0])
        except Mismatch:
            return False
        return True

    def expand(self, *shape: Any) -> Any:
        """Return the spec of a batch of these values: `shape` is put in front of every shape."""
        return self._expand(as_shape(shape[0] if len(shape) == 1 else shape))

    @abc.abstractmethod
    def _rand(self, lead: Shape, rng: np.random.Generator) -> Any: ...

    @abc.abstractmethod
    def _zero(self, lead: Shape) -> Any: ...

    @abc.abstractmethod
    def _expand(self, lead: Shape) -> Spec: ...

    def _conform(self, value: Any) -> tuple[np.ndarray, bool]:
        """Do `conform` for a leaf."""
        return convert(value, self._shape, self._dtype)

    def _check_values(self, array: np.ndarray) -> None:
        """Do `check_values` for a leaf."""
        raise NotImplementedError(f"{type(self).__name__} is not a leaf.")

    def _text(self) -> str:
        """Return what this spec expects, for an error."""
        return array_text(self._shape, self._dtype)

    def _bounds_text(self) -> str:
        """Return the bounds as a short table cell, empty where there are none."""
        return ""


def as_shape(shape: ShapeLike) -> Shape:
    """Return `shape`, a size or a sequence of sizes, as a tuple."""
    try:
        sizes = tuple(map(operator.index, shape if isinstance(shape, Iterable) else (shape,)))
    except TypeError:
        raise SpecError(f"A shape is a sequence of integers, such as (3, 4), not {shape!r}.") from None
    if sizes and min(sizes) < 0:
        raise SpecError(f"The shape {sizes} has a negative size. Use NonTensor for data whose size varies.")
    return sizes


def as_dtype(dtype: Any) -> np.dtype[Any]:
    """Return `dtype`, which may be torch's, as a NumPy dtype that torch has too."""
    if type(dtype).__module__ == "torch":
        dtype = str(dtype).removeprefix("torch.")
    try:
        name = "None" if dtype is None else np.dtype(dtype).name
    except TypeError:
        name = repr(dtype)
    if name not in _DTYPES.split():
        raise SpecError(
            f"The dtype {name} is not a real number type that NumPy and torch share. "
            f"Use one of {_DTYPES.replace(' ', ', ')}; or NonTensor for other objects."
        )
    return np.dtype(name)
