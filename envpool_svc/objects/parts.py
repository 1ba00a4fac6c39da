"""Reads, sets and walks what an object holds, without running its properties or its `__setattr__`."""

from __future__ import annotations

import contextlib
import ctypes
import enum
import functools
import random
import types
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np


class _Missing(enum.Enum):
    MISSING = "There is no value under this name."


MISSING: Any = _Missing.MISSING
SCALARS = frozenset({type(None), bool, int, float, complex, str, bytes})
CONTAINERS = (dict, list, tuple, deque, set, frozenset)
# These types keep what they hold in attributes that `vars` does not show.
LINKS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__self__", "__func__"),
    types.BuiltinMethodType: ("__self__",),
    types.MethodWrapperType: ("__self__",),
    functools.partial: ("func", "args", "keywords"),
    property: ("fget", "fset"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
}
_TORCH_TABLES = ("_modules", "_parameters", "_buffers")


def items_of(container: Any) -> dict[Any, Any]:
    """Return the items of a dict by their keys, and those of another container by their positions."""
    return dict(dict.items(container) if isinstance(container, dict) else enumerate(container))


def parts_of(holder: Any) -> dict[Any, Any]:
    """Return an object's attributes by name, and its items by a tuple of their key or position.

    The attributes of a function include its closure and its defaults.
    """
    if (kind := type(holder)) in LINKS:
        return {name: getattr(holder, name) for name in LINKS[kind]}
    parts = {(key,): item for key, item in items_of(holder).items()} if issubclass(kind, CONTAINERS) else {}
    if kind.__dictoffset__:
        parts |= (type if issubclass(kind, type) else object).__getattribute__(holder, "__dict__")  # type: ignore[operator]
    return parts | (
        defaults_of(holder) | closure_of(holder) if kind is types.FunctionType else slots_of(holder)
    )


def closure_of(function: types.FunctionType) -> dict[str, Any]:
    """Return the enclosing variables that a function uses, less those that have no value yet."""
    values = ((name, get_part(function, name)) for name in function.__code__.co_freevars)
    return {name: value for name, value in values if value is not MISSING}


def defaults_of(function: types.FunctionType) -> dict[str, Any]:
    """Return the default arguments of a function, with the positional ones first and in reverse."""
    names = function.__code__.co_varnames[: function.__code__.co_argcount]
    positional = zip(reversed(names), reversed(function.__defaults__ or ()), strict=False)
    return dict(positional) | (function.__kwdefaults__ or {})


def slots_of(holder: Any) -> dict[str, Any]:
    """Return the attributes of an object that lie in `__slots__`."""
    found = {}
    for name, slot in _slots(type(holder)).items():  # type: ignore[arg-type]
        with contextlib.suppress(AttributeError):
            found[name] = slot.__get__(holder)
    return found


@functools.lru_cache(1024)
def _slots(kind: type) -> dict[str, Any]:
    members = [item for base in kind.__mro__ if vars(base).get("__slots__") for item in vars(base).items()]
    return {name: slot for name, slot in members if type(slot) is types.MemberDescriptorType}


def _cell(function: Any, name: str) -> Any:
    names = function.__code__.co_freevars if type(function) is types.FunctionType else ()
    return function.__closure__[names.index(name)] if name in names else None


def get_part(holder: Any, key: Any) -> Any:
    """Return an item of a container or an attribute of another object, or MISSING."""
    with contextlib.suppress(LookupError, TypeError, ValueError):
        if isinstance(holder, dict):
            return holder.get(key, MISSING)
        if isinstance(holder, list | tuple):
            return holder[key]
        if type(holder) is types.FunctionType:
            return cell.cell_contents if (cell := _cell(holder, key)) else getattr(holder, key, MISSING)
        return vars(holder)[key]
    return MISSING


def set_part(holder: Any, key: Any, value: Any) -> None:
    """Set what `get_part` returns, unless it is in a tuple. The value MISSING deletes it."""
    if isinstance(holder, dict | list):
        holder.pop(key) if value is MISSING else holder.__setitem__(key, value)
    elif not isinstance(holder, tuple):
        set_attribute(holder, key, value)


def set_attribute(holder: Any, name: str, value: Any) -> None:
    """Set an attribute, or an enclosing variable of a function. The value MISSING deletes it."""
    if cell := _cell(holder, name):
        holder, name = cell, "cell_contents"
    if isinstance(holder, type | types.FunctionType | types.CellType):
        delattr(holder, name) if value is MISSING else setattr(holder, name, value)
    elif slot := _slots(type(holder)).get(name):  # type: ignore[arg-type]
        slot.__delete__(holder) if value is MISSING else slot.__set__(holder, value)
    else:
        set_part(vars(holder), name, value)


def with_parts(holder: Any, parts: dict[Any, Any]) -> Any:
    """Make `parts_of(holder)` equal `parts`. Return `holder`, or a new object if it cannot be changed."""
    kind, items = type(holder), {key[0]: part for key, part in parts.items() if type(key) is tuple}
    if kind is functools.partial:
        return kind(parts["func"], *parts["args"], **parts["keywords"])
    if kind in LINKS:
        return getattr(parts["__self__"], holder.__name__) if "__self__" in parts else holder
    if isinstance(holder, tuple | frozenset):
        return (tuple if isinstance(holder, tuple) else frozenset).__new__(kind, items.values())  # type: ignore[call-arg]
    if isinstance(holder, CONTAINERS):
        refill(holder, items)
    now, defaults = parts_of(holder), defaults_of(holder) if kind is types.FunctionType else {}
    for name in now | parts:
        if type(name) is tuple or now.get(name, MISSING) is parts.get(name, MISSING):
            continue
        if name in defaults:
            keywords = holder.__kwdefaults__ or {}
            holder.__defaults__ = tuple(parts[each] for each in reversed(defaults) if each not in keywords)
            holder.__kwdefaults__ = {each: parts[each] for each in keywords}
        else:
            set_attribute(holder, name, parts.get(name, MISSING))
    return holder


def refill(container: Any, items: dict[Any, Any]) -> None:
    """Make a dict, list, deque or set hold what `items_of` has returned."""
    container.clear()
    add = container.extend if isinstance(container, list | deque) else container.update
    add(items if isinstance(container, dict) else items.values())


def overwriter(own: Any, new: Any) -> Callable[[], object] | None:
    """Return the function that makes a container, array or generator equal to `new`, if there is one.

    A value is changed in place because other modules, envs and default arguments may hold it too.
    """
    if type(own) is not type(new):
        return None
    if isinstance(own, dict | set | list | deque):
        return lambda: refill(own, items_of(new))
    if isinstance(own, np.ndarray) and (own.shape, own.dtype) == (new.shape, new.dtype):
        return functools.partial(np.copyto, own, new) if own.flags.writeable else None
    if isinstance(own, np.random.Generator):
        return lambda: setattr(own.bit_generator, "state", new.bit_generator.state)
    if isinstance(own, np.random.RandomState):
        return lambda: own.set_state(new.get_state(legacy=False))
    return (lambda: own.setstate(new.getstate())) if isinstance(own, random.Random) else None


def never_freed(value: Any) -> Any:
    """Return `value`, which from now on outlives even the interpreter's exit."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
    return value


class Reached(NamedTuple):
    """An object that `walk` has found, its key in its holder, and that holder. A root has no holder."""

    value: Any
    key: Any
    holder: Reached | None

    def expression(self) -> str:
        """Return how code would reach the object, such as `policy.net.scale`, from keys of `parts_of`."""
        if self.holder is None or self.key == "__globals__":
            return "" if self.holder else str(self.key)
        holder, start = self.holder.value, self.holder.expression()
        # Code reaches the parts of a method, and torch's submodules and weights, without these steps.
        if type(holder) in LINKS or self.key in _TORCH_TABLES:
            return start
        if type(self.key) is tuple:
            is_attribute = not start or self.holder.key in _TORCH_TABLES
            return f"{start}.{self.key[0]}".lstrip(".") if is_attribute else f"{start}[{self.key[0]!r}]"
        if type(holder) is types.FunctionType and self.key not in vars(holder):
            return self.key if _cell(holder, self.key) else f"{start}'s default {self.key}"
        return f"{start}.{self.key}"


def walk(
    roots: Iterable[tuple[Any, Any]], parts: Callable[[Any], Iterable[tuple[Any, Any]]]
) -> Iterator[Reached]:
    """Yield each object that can be reached from `roots` once, by a shortest path.

    Args:
        roots: pairs of a key and an object.
        parts: returns such pairs for what an object holds. It decides how far the walk goes, and is called
            after the object has been yielded.
    """
    seen, queue = set(), [Reached(value, key, None) for key, value in roots]
    for reached in queue:
        if id(reached.value) not in seen:
            seen.add(id(reached.value))
            yield reached
            queue += [Reached(part, key, reached) for key, part in parts(reached.value)]
