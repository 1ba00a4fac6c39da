"""Whole info dicts on the side channel.

Most infos are a few numbers under the same keys on every step, and pickling a NumPy scalar costs more
than ten times what packing it does. Such a dict travels as a pair: its form, and its packed values.
Any other dict travels as itself.
"""

from __future__ import annotations

import functools
import pickle
import struct
from collections.abc import Iterable
from typing import Any

import numpy as np

_CODES = {float: "d", int: "q", bool: "?", np.float64: "d", np.float32: "f", np.int64: "q", np.int32: "i"}
_MAX_FORMS = 256

Carried = dict[str, Any] | tuple[bytes, bytes] | None
"""What a whole-info column holds. None is an empty dict."""


class Form:
    """The keys of an info, and the types of its numbers."""

    def __init__(self, keys: tuple[str, ...], types: tuple[type, ...]) -> None:
        self.keys, self.types = keys, types
        self.name = pickle.dumps((keys, types))
        self.record = struct.Struct("=" + "".join(_CODES[kind] for kind in types))
        self._dtype = np.dtype([("", kind) for kind in types])

    def columns(self, records: Iterable[bytes]) -> list[np.ndarray]:
        """Return one new array for each key, with one row a record."""
        table = np.frombuffer(b"".join(records), self._dtype)
        return [table[field].copy() for field in self._dtype.names or ()]


def pack_numbers(info: dict[str, Any]) -> bytes | None:
    """Return the pickle that carries `info`, or None if it holds more than plain numbers."""
    values = info.values()
    form = _form_of(tuple(info), tuple(map(type, values)))
    try:
        return pickle.dumps((form.name, form.record.pack(*values))) if form else None
    except struct.error:
        return None  # An int beyond 64 bits.


def unpack(carried: Carried) -> dict[str, Any]:
    """Return the info as the env gave it, types included."""
    if not isinstance(carried, tuple):
        return carried or {}
    form = form_named(carried[0])
    parts = zip(form.keys, form.types, form.record.unpack(carried[1]), strict=True)
    return {key: kind(value) for key, kind, value in parts}


@functools.lru_cache(_MAX_FORMS)
def form_named(name: bytes) -> Form:
    """Return the form of a carried pair."""
    return Form(*pickle.loads(name))


@functools.lru_cache(_MAX_FORMS)
def _form_of(keys: tuple[Any, ...], types: tuple[type, ...]) -> Form | None:
    is_plain = all(type(key) is str for key in keys) and all(kind in _CODES for kind in types)
    return Form(keys, types) if is_plain else None
