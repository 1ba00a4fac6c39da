"""Which attributes of a layer are its state, and how they are read."""

from __future__ import annotations

import enum
import gc
import os
import types
import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np

from envpool_svc.objects.code import package
from envpool_svc.objects.parts import MISSING, SCALARS, closure_of, slots_of
from envpool_svc.objects.summaries import FLAT, is_link, is_text_space, summary

Path = tuple[Any, ...]
"""The position of a layer, and then the attribute names, keys and indices that lead to a value in it."""

# In these attributes, the classes of other libraries keep only how they were made.
_RECIPES = {
    ("gymnasium", "EzPickle"): ("_ezpickle_args", "_ezpickle_kwargs"),
    ("gymnasium", "RecordConstructorArgs"): ("_saved_kwargs",),
    ("gymnasium", "Wrapper"): ("_cached_spec",),
    ("gymnasium", "SyncVectorEnv"): ("env_fns",),
    ("torchrl", "BatchedEnvBase"): ("create_env_fn",),
    ("stable_baselines3", "VecEnvWrapper"): ("class_attributes",),
}
# These describe, draw or log, and decide no step. Each is the name of a package, and that of a class in it.
_OUTPUTS = frozenset(
    {
        ("gymnasium", "EnvSpec"),
        ("gymnasium", "MujocoRenderer"),
        ("mujoco", "Renderer"),
        ("pygame", "Clock"),
        ("pygame", "Font"),
        ("stable_baselines3", "ResultsWriter"),
    }
)
# The envs of these packages draw each picture anew. Another env may keep its state in one.
_REDRAWING = frozenset({"gymnasium", "minigrid", "mpe2", "pettingzoo"})
# Every env is outlined when it is built, so an outline has a bounded cost.
_MAX_DEPTH, _MAX_WIDTH = 6, 32
_LEAVES = (type, types.ModuleType, enum.Enum, os.PathLike, np.ndarray)
_known_names: weakref.WeakKeyDictionary[type, list[str]] = weakref.WeakKeyDictionary()


def saves_itself(layer: Any) -> bool:
    """Whether a layer has its own `state_dict` and `load_state_dict`. Those of torch hold only weights."""
    methods = [getattr(type(layer), name, None) for name in ("state_dict", "load_state_dict")]
    return all(callable(method) and package(method) not in ("torch", "torchrl") for method in methods)


def is_native(layer: Any) -> bool:
    """Whether a layer's class is compiled, so that its attributes do not show all of its state."""
    makers = (vars(kind).get("__new__") for kind in type(layer).__mro__[:-1])
    return any(isinstance(maker, types.BuiltinFunctionType) for maker in makers)


def state_of(layer: Any, attributes: dict[str, Any] | None = None) -> dict[str, Any]:
    """Return the attributes of a layer that are its state. By default it takes them from `__dict__`."""
    attributes = (getattr(layer, "__dict__", {}) if attributes is None else attributes) | slots_of(layer)
    if saves_itself(layer):
        return {name: value for name, value in attributes.items() if name == "_np_random"}
    for kind in type(layer).__mro__:
        for name in _RECIPES.get((package(kind), kind.__name__), ()):
            attributes.pop(name, None)
    redraws = package(getattr(type(layer), "step", type(layer))) in _REDRAWING
    return {
        name: value
        for name, value in attributes.items()
        if type(value) in SCALARS or not _is_left_alone(value, redraws)
    }


def _is_left_alone(value: Any, redraws: bool) -> bool:
    if type(value) in (list, tuple) and value:
        return redraws and package(type(value[0])) == "pygame" and type(value[0]).__name__ == "Surface"
    if isinstance(value, types.MethodType):
        return type(value.__self__).__name__ == "CrashRecorder"
    origin, name = package(type(value)), type(value).__name__
    if origin == "mujoco" and name.endswith("Views"):
        return True  # It points into a model or data, which is restored in place.
    return (origin, name) in _OUTPUTS or (redraws and (origin, name) == ("pygame", "Surface"))


def outline(layers: list[Any], roots: dict[str, Any] | None = None) -> Iterator[tuple[Path, Any, str]]:
    """Yield the path, value and summary of each part of the layers' states, or of `roots`, parents first.

    Two summaries differ where the values do, as far as a short look shows. The summary of an object or a
    small dict is only its type, since its parts have their own.
    """
    seen = set(map(id, layers))
    states = [roots] if roots else [state_of(layer, _own_attributes(layer)) for layer in layers]
    queue: list[Any] = [
        ((at, name), value) for at, state in enumerate(states) for name, value in state.items()
    ]
    for path, value in queue:
        if type(value) in SCALARS:
            yield path, value, summary(value)
            continue
        parts = None if id(value) in seen or len(path) > _MAX_DEPTH else _parts(value)
        yield path, value, "dict" if parts is not None and isinstance(value, dict) else summary(value)
        if parts and not isinstance(value, (dict, list, tuple)):
            seen.add(id(value))
        queue += [((*path, key), part) for key, part in (parts or {}).items()]


def _parts(value: Any) -> dict[Any, Any] | None:
    if isinstance(value, (dict, list, tuple)):
        if len(value) > _MAX_WIDTH:
            return None
        if isinstance(value, dict):
            return value if all(type(key) is str for key in value) else None
        return {at: part for at, part in enumerate(value) if type(part) not in FLAT}
    if isinstance(value, types.FunctionType):
        return closure_of(value)
    kind = type(value)
    is_leaf = isinstance(value, _LEAVES) or is_text_space(kind)
    if is_leaf or not kind.__dictoffset__ or package(kind) == "logging" or is_link(value):
        return None
    return _own_attributes(value)


def _own_attributes(holder: Any) -> dict[str, Any]:
    """Return an object's attributes, less those that repeat its class's, if possible without `__dict__`.

    Once `__dict__` has been read, Python 3.11 and 3.12 look that object's attributes up more slowly for good,
    which costs CartPole's step 12%. So this tries the names in the class's code, and checks that they account
    for every value that the garbage collector sees in the object.
    """
    kind, held = type(holder), gc.get_referents(holder)
    found: dict[str, Any] = {}
    if len(held) != 2 or type(held[0]) is not dict:  # Otherwise the object has a real `__dict__` already.
        for names in (_known_names.get(kind, ()), _names_in_code(kind)):
            for name in names:
                try:
                    found[name] = object.__getattribute__(holder, name)
                except AttributeError:
                    continue
            if is_whole := set(map(id, held)) <= {id(kind), *map(id, found.values())}:
                break
            _known_names.pop(kind, None)
        _known_names.setdefault(kind, list(found))
        found = found if is_whole else {}
    found = found or getattr(holder, "__dict__", {})
    return {name: value for name, value in found.items() if getattr(kind, name, MISSING) is not value}


def _names_in_code(kind: type) -> Iterator[str]:
    members = {name: member for base in kind.__mro__[-2::-1] for name, member in vars(base).items()}
    functions = [getattr(each, "fset", each) for base in kind.__mro__[:-1] for each in vars(base).values()]
    names = {
        name for each in functions if type(each) is types.FunctionType for name in each.__code__.co_names
    }
    for name in sorted(names | members.keys()):
        if not name.startswith("__") and not hasattr(type(members.get(name)), "__get__"):
            yield name
