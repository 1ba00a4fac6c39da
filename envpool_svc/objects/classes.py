"""Copies a class of the script for one env. The copy has its own code, and shares class variables."""

from __future__ import annotations

import functools
import types
import weakref
from typing import Any

_originals: weakref.WeakKeyDictionary[type, type] = weakref.WeakKeyDictionary()
_copies: weakref.WeakKeyDictionary[type, weakref.WeakSet[type]] = weakref.WeakKeyDictionary()
_UNFINISHED = "_is_an_unfinished_copy"


def original_of(cls: type) -> type:
    """Return the class of which `cls` is a copy, or else `cls` itself."""
    return _originals.get(cls, cls) if isinstance(cls, _CopyType) else cls


def slots_in(cls: type) -> dict[str, Any]:
    """Return what a class must be made with, to have the same slots as `cls`."""
    return {"__slots__": cls.__slots__} if "__slots__" in vars(cls) else {}  # type: ignore[attr-defined]


def start_copy(copies: dict[Any, Any], original: type, bases: tuple[type, ...]) -> type:
    """Return the copy of `original` in one env's `copies`. A new copy is empty until `finish_copy`."""
    if original not in copies:
        names = {"__module__": original.__module__, "__qualname__": original.__qualname__, _UNFINISHED: True}
        names |= slots_in(original)
        # Calling the metaclass would repeat what it did for the original, such as to register the class.
        copies[original] = type.__new__(_metaclass(type(original)), original.__name__, bases, names)
        _originals[copies[original]] = original
    return copies[original]


def finish_copy(copy: type, own: dict[str, Any]) -> None:
    """Give a new copy its `own` members, and the present values of the original's other members."""
    if _UNFINISHED in vars(copy):
        for name, value in (vars(original := _originals[copy]) | own).items():
            # These descriptors, such as slots, fit only instances of the original.
            if not isinstance(value, types.MemberDescriptorType | types.GetSetDescriptorType):
                type.__setattr__(copy, name, value)
        type.__delattr__(copy, _UNFINISHED)
        type.__setattr__(copy, "__bases__", copy.__bases__)  # This makes Python call `mro` again.
        _copies.setdefault(original, weakref.WeakSet()).add(copy)


class _CopyType(type):
    """The metaclass of copies. An assignment to a variable of one reaches the original and all copies."""

    def __setattr__(cls, name: str, value: object) -> None:
        for each in _family(cls):
            type.__setattr__(each, name, value)

    def __delattr__(cls, name: str) -> None:
        for each in _family(cls):
            type.__delattr__(each, name)

    def __instancecheck__(cls, instance: object) -> bool:
        # A class variable may hold an instance of the original, or of another env's copy.
        kinds = map(original_of, type(instance).__mro__)
        return original_of(cls) in kinds or (cls in _originals and isinstance(instance, _originals[cls]))

    def mro(cls) -> list[type]:
        # The bases have seen the original, so their `__init_subclass__` must not run for a copy.
        order = super().mro()
        return [cls, _NoSubclassHook, *order[1:]] if _UNFINISHED in vars(cls) else order


class _NoSubclassHook:
    __slots__ = ()

    def __init_subclass__(cls) -> None:
        pass


def _family(cls: type) -> list[type]:
    return [original_of(cls), *_copies.get(original_of(cls), ())]


@functools.cache
def _metaclass(kind: type) -> type:
    """Return the metaclass for the copies of classes whose metaclass is `kind`."""
    bases = [_metaclass(base) for base in kind.__bases__ if issubclass(base, type)]
    # `kind` comes before `_CopyType` among the bases, and ABCMeta's own test would not pass the call on.
    names = {"__module__": __name__, "__instancecheck__": _CopyType.__instancecheck__}
    return type(kind.__name__, (kind, *bases), names) if bases else _CopyType
