"""Pickles what a factory captures, and finds the objects whose copies do not do what the original does."""

from __future__ import annotations

import ctypes
import functools
import inspect
import io
import mmap
import pkgutil
import random
import re
import sys
import types
from collections import Counter
from typing import Any

import cloudpickle
import numpy as np

from envpool_svc.process.script import is_generator, walk
from envpool_svc.protocol.pickler import Pickler

_ITEM = re.compile(r"\[[^][]*\](?=[^[]*$)")
_COPIED = (
    "whose memory is shared or mapped. Envs get a copy, so neither side sees the other's changes. "
    "Capture a multiprocessing.shared_memory.SharedMemory or a path, and make the array in the factory."
)


class Pickled:
    """One value, pickled for workers.

    Attributes:
        modules: the names of the modules that it refers to.

    Raises:
        TypeError: it cannot be pickled. The message names the part at fault.
    """

    def __init__(self, what: str, value: object) -> None:
        self._what, self._value = what, value
        with io.BytesIO() as file:
            self._found = _Pickler(file)
            try:
                self._found.dump(value)
            except Exception as error:
                remedy = (
                    "Create that object inside the factory. To share a queue, lock or value with the script, "
                    "take it from a multiprocessing.Manager()."
                )
                raise unpicklable(what, value, error, remedy) from error
            self.data = file.getvalue()
        self._found.clear_memo()
        self.modules = self._found.modules | (self._found.names & sys.modules.keys())

    def losses(self) -> list[str]:
        """Return a warning for each object that is tied to this process, or was meant to be shared."""
        return [f"{self._holds(lost)}, {fate}" for lost, fate in self._found.lost]

    def generators(self, num_envs: int) -> dict[int, str]:
        """Return, by id, a warning for each generator in case it is copied more than once."""
        found = self._found.generators()
        names = {id(part): name for name, part in self._parts} if found else {}
        # A collection with a generator for each env is the right way to do it.
        collections = {id(part): _ITEM.sub("[]", names.get(id(part), "")) for part in found}
        sizes = Counter(name for name in collections.values() if "[]" in name)
        return {
            id(part): f"{self._holds(part)}. Envs get copies of it in the same state, so they draw the same "
            "values. Use the env's np_random, or create it in the factory from env_index."
            for part in found
            if sizes[collections[id(part)]] < num_envs
        }

    @functools.cached_property
    def _parts(self) -> list[tuple[str, Any]]:
        return walk("", self._value, depth=6)

    def _holds(self, part: object) -> str:
        name = next((f" as {name}" for name, other in self._parts if other is part and name), "")
        return f"{self._what} holds a {type(part).__name__}{name}"


class _Pickler(Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.modules: set[str] = set()
        self.names: set[str] = set()  # All that the code pickled by value mentions.
        self.lost: list[tuple[object, str]] = []
        self._generators: list[Any] = []
        self._drawn_by: dict[int, str] = {}  # Generators that matter only to code that calls this method.
        self._globals = global_generators()

    def generators(self) -> list[object]:
        return [g for g in self._generators if self._drawn_by.get(id(g)) in (None, *self.names)]

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind is types.CodeType:
            self.names.update(value.co_names)
        elif kind is types.ModuleType:
            self.modules.add(value.__name__)
        elif kind is types.FunctionType or issubclass(kind, type):
            self.modules.update(str(base.__module__) for base in getattr(value, "__mro__", [value]))
        elif id(value) in self._globals:
            # `from random import random` is a method of the global generator. The worker has its own.
            return pkgutil.resolve_name, (self._globals[id(value)],)
        elif _is_a(value, "multiprocessing.connection", "Connection"):
            self.lost.append((value, "which is closed in workers. Use a multiprocessing.Manager().Queue()."))
            return object.__new__, (kind,)  # Its descriptor's number would name another file there.
        elif _is_shared(value):
            self.lost.append((value, _COPIED))
        else:
            self._note_generator(value)
        return super().reducer_override(value)

    def _note_generator(self, value: Any) -> None:
        if _is_a(value, "gymnasium", "Space") or _is_a(value, "gymnasium", "Env"):
            self._drawn_by[id(vars(value).get("_np_random"))] = "sample"
        elif _is_a(value, "numpy.random", "SeedSequence"):
            self._drawn_by.setdefault(id(value), "spawn")
            self._generators.append(value)
        elif is_generator(value) or (isinstance(value, io.TextIOWrapper) and value.readable()):
            self._generators.append(value)
            # The parts of a generator are not reported again.
            for name in ("bit_generator", "_bit_generator", "seed_seq"):
                self._drawn_by[id(getattr(value, name, None))] = ""


def unpicklable(what: str, value: object, error: Exception, remedy: str) -> TypeError:
    """Return the error for a value that cannot be pickled, which names the parts of it that are at fault."""
    names = ", ".join(repr(name) for name, part in _named_parts(value) if not _can_pickle(part))
    return TypeError(
        f"{what} cannot be sent to a worker{f', because of {names}' if names else ''}: {error}. {remedy}"
    )


def name_of(function: object) -> str:
    """Return a function's name and the place of its source."""
    function = getattr(function, "func", function)
    code = getattr(function, "__code__", None)
    place = f" ({code.co_filename}:{code.co_firstlineno})" if code else ""
    return f"{getattr(function, '__qualname__', type(function).__name__)}{place}"


def global_generators() -> dict[int, str]:
    """Return, by id, where each process finds its own global random generators."""
    found = {id(random.random.__self__): "random:random.__self__"}  # type: ignore[attr-defined]
    if "numpy.random" in sys.modules:
        found[id(np.random.random.__self__)] = "numpy.random:random.__self__"  # type: ignore[attr-defined]
    if generator := getattr(sys.modules.get("torch"), "default_generator", None):
        found[id(generator)] = "torch:default_generator"
    return found


def _is_a(value: object, module: str, name: str) -> bool:
    return issubclass(type(value), getattr(sys.modules.get(module), name, ()))


def _is_shared(value: Any) -> bool:
    while isinstance(value, np.ndarray | memoryview):
        if isinstance(value, np.memmap) and value.mode in ("r", "c"):
            return False
        value = value.base if isinstance(value, np.ndarray) else value.obj
    if _is_a(value, "torch", "Tensor"):
        # Torch calls every CUDA tensor shared.
        return value.is_cpu and value.layout is sys.modules["torch"].strided and value.is_shared()
    # The arrays of `multiprocessing.sharedctypes` have this attribute.
    return isinstance(value, mmap.mmap) or (isinstance(value, ctypes.Array) and hasattr(value, "_wrapper"))


def _named_parts(value: Any) -> list[tuple[str, object]]:
    if isinstance(value, dict):
        return list(value.items())
    if isinstance(value, functools.partial):
        return [*_named_parts(value.func), *value.keywords.items()]
    if inspect.ismethod(value):
        return _named_parts(value.__self__)
    if not inspect.isfunction(value):
        return list(getattr(value, "__dict__", {}).items())
    variables = inspect.getclosurevars(value)
    return [*variables.nonlocals.items(), *variables.globals.items()]


def _can_pickle(value: object) -> bool:
    try:
        cloudpickle.dumps(value)
    except Exception:
        return False
    return True
