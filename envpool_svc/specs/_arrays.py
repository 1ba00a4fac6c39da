"""The specs of numeric arrays."""

from __future__ import annotations

import copy
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from envpool_svc.errors import SpecError
from envpool_svc.specs._base import Mismatch, Shape, ShapeLike, Spec, as_dtype, as_shape, limits

if TYPE_CHECKING:
    from envpool_svc.specs._base import AnyDType

_OPEN_REACH = 100
"""How far `rand` goes along an integer range that has no end."""


def _compact(array: np.ndarray) -> np.ndarray:
    """Return the smallest array that broadcasts to `array`, so that equal bounds are stored alike."""
    if array.size and array.min() == array.max():
        return np.array(array.flat[0])
    for axis in range(array.ndim if array.size else 0):
        first = array.take([0], axis)
        if (array == first).all():
            array = first
    while array.ndim and array.shape[0] == 1:
        array = array[0, ...]
    return array.copy()


def _bound(name: str, given: ArrayLike, shape: Shape, dtype: np.dtype[Any]) -> tuple[np.ndarray, np.ndarray]:
    """Return a bound in `dtype`, compact, and where it was given as infinite."""
    array = np.asarray(given)
    if array.dtype.kind not in "biuf" or np.isnan(array).any():
        raise SpecError(f"`{name}` must hold numbers, and no NaN, but is {given!r}.")
    try:
        np.broadcast_to(array, shape)
    except ValueError:
        raise SpecError(f"`{name}` has the shape {array.shape}, which does not fit {shape}.") from None
    array = _compact(array) if 0 not in shape else np.array(0)
    infinite = np.isinf(array)
    finite = np.where(infinite, array.dtype.type(0), array)
    if dtype.kind == "f":
        with np.errstate(over="ignore"):
            cast = array.astype(dtype)
        return _compact(cast), np.isinf(cast)
    least, most = limits(dtype)
    if finite.min().item() < least or finite.max().item() > most or (finite % 1 != 0).any():
        raise SpecError(f"`{name}` is {_short(array)}, which {dtype} cannot hold.")
    cast = finite.astype(dtype)
    cast[array == -np.inf], cast[array == np.inf] = least, most
    # As in Gymnasium, only a signed integer can be without a bound.
    return _compact(cast), infinite & (dtype.kind == "i")


def _number(value: Any) -> str:
    return f"{value:.4g}" if isinstance(value, float | np.floating) else str(int(value))


def _short(array: np.ndarray) -> str:
    text = np.array2string(array, separator=", ", threshold=8, edgeitems=2, formatter={"all": _number})
    return " ".join(text.split())


class Array(Spec):
    """A numeric array within inclusive bounds. The bounds are stored compact, to be broadcast."""

    def __init__(self, low: ArrayLike, high: ArrayLike, shape: ShapeLike, dtype: AnyDType) -> None:
        self._shape, self._dtype = as_shape(shape), as_dtype(dtype)
        self._low, open_low = _bound("low", low, self._shape, self._dtype)
        self._high, open_high = _bound("high", high, self._shape, self._dtype)
        if (self._low > self._high).any():
            raise SpecError(f"`low` ({_short(self._low)}) is above `high` ({_short(self._high)}).")
        self._set_open_ends(open_low, open_high)

    def _set_open_ends(self, low: ArrayLike, high: ArrayLike) -> None:
        """Note which elements have no lower bound, and which no upper one."""
        self._open_low, self._open_high = _compact(np.asarray(low)), _compact(np.asarray(high))
        self._closed = not (self._open_low.any() or self._open_high.any())

    def __setstate__(self, state: dict[str, Any]) -> None:
        # An unpickled dtype is a copy, and the step loop knows NumPy's own by identity.
        vars(self).update(state, _dtype=np.dtype(state["_dtype"].name))

    def _rand(self, lead: Shape, rng: np.random.Generator) -> Any:
        shape = lead + self._shape
        if self._dtype.kind == "f":
            return self._rand_floats(shape, rng)
        low, high = self._low, self._high
        if not self._closed:
            # Python integers, because the sums can pass the ends of the dtype.
            least, most = (np.array(end, dtype=object, ndmin=1) for end in (low, high))
            start = np.where(self._open_low, np.minimum(most, 0) - _OPEN_REACH, least)
            stop = np.where(self._open_high, np.maximum(least, 0) + _OPEN_REACH, most)
            low = np.maximum(start, least).astype(self._dtype)
            high = np.minimum(stop, most).astype(self._dtype)
            return rng.integers(low, high, shape or 1, self._dtype, endpoint=True).reshape(shape)
        return np.asarray(rng.integers(low, high, shape, self._dtype, endpoint=True))

    def _rand_floats(self, shape: Shape, rng: np.random.Generator) -> np.ndarray:
        low, high = self._low, self._high
        if not self._closed:
            low, high = np.where(self._open_low, 0, low), np.where(self._open_high, 0, high)
        share = rng.random(shape)
        # Not `low + (high - low) * share`, which overflows for bounds near the ends of float64.
        values = low * (1 - share) + high * share
        if not self._closed:
            normal = rng.standard_normal(shape)
            values = np.where(self._open_low, high - np.abs(normal), values)
            values = np.where(self._open_high, low + np.abs(normal), values)
            values = np.where(self._open_low & self._open_high, normal, values)
        return np.asarray(np.minimum(np.maximum(values, self._low), self._high), dtype=self._dtype)

    def _zero(self, lead: Shape) -> Any:
        return np.full(lead + self._shape, np.clip(self._dtype.type(0), self._low, self._high), self._dtype)

    def _expand(self, lead: Shape) -> Array:
        expanded = copy.copy(self)
        expanded._shape = lead + self._shape
        return expanded

    def _check_values(self, array: np.ndarray) -> None:
        floats = self._dtype.kind == "f"
        if floats and array.dtype != self._dtype:
            # A reward is float64 here, and is judged as it will be stored.
            with np.errstate(over="ignore", under="ignore"):
                array = array.astype(self._dtype)
        if isinstance(self, Unbounded):
            if not floats:
                return
            good = np.isfinite(array)
        else:
            # NaN fails both comparisons, and infinity fails one unless a bound is open.
            good = (array >= self._low) & (array <= self._high)
            if floats and not self._closed:
                good &= np.isfinite(array)
        if np.count_nonzero(good) != good.size:
            raise self._first_bad(np.asarray(array), np.asarray(good))

    def _first_bad(self, array: np.ndarray, good: np.ndarray) -> Mismatch:
        index = tuple(int(i) for i in np.unravel_index(good.argmin(), good.shape))
        value, place = array[index], f" at {list(index)}" if array.size > 1 else ""
        if not np.isfinite(value):
            return Mismatch("a finite value", f"{'NaN' if np.isnan(value) else value}{place}")
        low, high = (np.broadcast_to(bound, array.shape)[index] for bound in (self._low, self._high))
        bounds = f"[{low!s}, {high!s}]" if self._dtype.kind == "f" else f"{int(low)}..{int(high)}"
        return Mismatch(f"a value in {bounds}", f"{value!s}{place}")

    def _identity(self) -> tuple[Any, ...]:
        arrays = (self._low, self._high, self._open_low, self._open_high) if 0 not in self._shape else ()
        # Adding 0 turns -0.0 into 0.0.
        return (type(self), self._shape, self._dtype, *((a.shape, (a + 0).tobytes()) for a in arrays))

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Array) and self._identity() == other._identity())

    def __hash__(self) -> int:
        return hash(self._identity())


class Unbounded(Array):
    """Any finite array. `rand` gives standard normal floats, or small integers.

    Args:
        shape: a length or a tuple.
        dtype: a bool, integer or float type of NumPy or torch.
    """

    def __init__(self, shape: ShapeLike = (), dtype: AnyDType = np.float32) -> None:
        super().__init__(-np.inf, np.inf, shape, dtype)

    def __repr__(self) -> str:
        return f"Unbounded(shape={self._shape}, dtype={self._dtype})"


class Ranged(Array):
    """A numeric array that shows its bounds."""

    @property
    def low(self) -> np.ndarray:
        """The least values, inclusive: a read-only array of the spec's shape and dtype."""
        return np.broadcast_to(self._low, self._shape)

    @property
    def high(self) -> np.ndarray:
        """The greatest values, inclusive: a read-only array of the spec's shape and dtype."""
        return np.broadcast_to(self._high, self._shape)

    def _bounds_text(self) -> str:
        if 0 in self._shape:
            return ""
        low = "-inf" if self._open_low.any() else _number(self._low.min())
        high = "inf" if self._open_high.any() else _number(self._high.max())
        text = f"[{low}, {high}]" if self._dtype.kind == "f" else f"{low}..{high}"
        return f"{text} (varies)" if self._low.ndim or self._high.ndim else text


class Bounded(Ranged):
    """An array from `low` to `high`, inclusive.

    Args:
        low, high: numbers or arrays that broadcast to `shape`. They may be infinite.
        shape: by default that of the bounds.
        dtype: a bool, integer or float type of NumPy or torch, which can hold the bounds.
    """

    def __init__(
        self, low: ArrayLike, high: ArrayLike, shape: ShapeLike | None = None, dtype: AnyDType = np.float32
    ) -> None:
        if shape is None:
            try:
                shape = np.broadcast_shapes(np.shape(low), np.shape(high))
            except ValueError:
                raise SpecError(f"`low` ({low!r}) and `high` ({high!r}) differ in shape.") from None
        super().__init__(low, high, shape, dtype)

    def __repr__(self) -> str:
        low = "-inf" if self._open_low.all() else _short(self._low)
        high = "inf" if self._open_high.all() else _short(self._high)
        return f"Bounded(low={low}, high={high}, shape={self._shape}, dtype={self._dtype})"


class Choices(Ranged):
    """Integers that name choices: `count` of them, from `start`."""

    def __init__(self, count: ArrayLike, start: ArrayLike, shape: ShapeLike, dtype: AnyDType) -> None:
        counts, starts = np.asarray(count), np.asarray(start)
        kind, dtype = type(self).__name__, as_dtype(dtype)
        if dtype.kind not in "iu":
            raise SpecError(f"A {kind} needs an integer dtype, not {dtype}.")
        if counts.dtype.kind not in "iu" or starts.dtype.kind not in "iu" or (counts < 1).any():
            raise SpecError(f"A {kind} needs integers, and counts of 1 or more, not {counts} from {starts}.")
        if starts.ndim and starts.shape != counts.shape:
            raise SpecError(f"`start` has the shape {starts.shape}, and the counts have {counts.shape}.")
        # Python integers, so that a last choice past the end of the dtype cannot wrap round.
        last = np.asarray(counts.astype(object) + starts.astype(object) - 1, object)
        least, most = limits(dtype)
        if np.any((last < least) | (last > most)):
            raise SpecError(f"The last choice is {last}, which {dtype} cannot hold.")
        super().__init__(starts, last.astype(dtype), shape, dtype)


class Categorical(Choices):
    """One of the `n` integers from `start`.

    Args:
        n: the number of choices, at least 1.
        start: the first choice.
        shape: for an array of such choices.
        dtype: an integer type that can hold every choice.
    """

    def __init__(self, n: int, start: int = 0, *, shape: ShapeLike = (), dtype: AnyDType = np.int64) -> None:
        if np.ndim(n):
            raise SpecError(f"Categorical takes one count, not {n!r}. Use MultiCategorical for several.")
        super().__init__(n, start, shape, dtype)

    @property
    def n(self) -> int:
        """The number of choices."""
        return int(self._high) - int(self._low) + 1

    @property
    def start(self) -> int:
        """The first choice."""
        return int(self._low)

    # A single choice is a NumPy scalar, as in Gymnasium: unlike an array, it can be a dict's key.
    def _rand(self, lead: Shape, rng: np.random.Generator) -> Any:
        return super()._rand(lead, rng)[()]

    def _zero(self, lead: Shape) -> Any:
        return super()._zero(lead)[()]

    def __repr__(self) -> str:
        start = f", start={self.start}" if self.start else ""
        shape = f", shape={self._shape}" if self._shape else ""
        return f"Categorical(n={self.n}{start}{shape}, dtype={self._dtype})"


class MultiCategorical(Choices):
    """An array of choices, each with a range of its own.

    Args:
        nvec: each element's number of choices. The spec has its shape.
        start: the first choice, for all elements or for each.
        dtype: an integer type that can hold every choice.
    """

    def __init__(self, nvec: ArrayLike, start: ArrayLike = 0, *, dtype: AnyDType = np.int64) -> None:
        super().__init__(nvec, start, np.shape(nvec), dtype)

    @property
    def nvec(self) -> np.ndarray:
        """The number of choices of each element."""
        return np.asarray(self.high.astype(np.int64) - self.low.astype(np.int64) + 1)

    @property
    def start(self) -> np.ndarray:
        """The first choice of each element."""
        return self.low

    def __repr__(self) -> str:
        start = f", start={_short(self._low)}" if self._low.any() else ""
        return f"MultiCategorical(nvec={_short(self.nvec)}{start}, dtype={self._dtype})"


class Binary(Ranged):
    """An array of zeros and ones. `shape` is a length or a tuple, and `dtype` a bool or integer type."""

    def __init__(self, shape: ShapeLike = (), dtype: AnyDType = np.int8) -> None:
        if as_dtype(dtype).kind == "f":
            raise SpecError(f"A Binary needs a bool or integer dtype, not {as_dtype(dtype)}.")
        super().__init__(0, 1, shape, dtype)
        # Gymnasium tells MultiBinary(3) from MultiBinary((3,)).
        self._from_length = isinstance(shape, int | np.integer)

    def __repr__(self) -> str:
        return f"Binary(shape={self._shape}, dtype={self._dtype})"
