"""Gives each env a copy of what its factory captured, with `num_workers=0`, as a worker would.

The copies are made as a worker's are, with four differences, which keep the envs within the script's reach:

- A factory that has nothing mutable in common with another env's is not copied.
- What cannot change, is shared by nature or cannot be pickled stays the script's own object.
- So does a value whose pickle cannot be loaded.
- An empty list in a variable may be there to collect values, so the script's list gets what envs append.
"""

from __future__ import annotations

import copy
import functools
import threading
import types
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from typing import Any

from envpool_svc.objects.arrays import is_shared
from envpool_svc.objects.code import is_a, package, variables_in
from envpool_svc.objects.parts import CONTAINERS, LINKS, SCALARS
from envpool_svc.objects.pickler import can_pickle
from envpool_svc.process import registry
from envpool_svc.process.captures import NO_ENV, Capture, CapturePickler, Packer, Sealed, Unpacker
from envpool_svc.protocol.segment import anonymous_file

# What holds one of these is copied even if that cannot be pickled as a whole.
_OPENED = (*CONTAINERS, *LINKS, type, types.FunctionType, types.CellType, types.GeneratorType)


class Copies(Unpacker):
    """Each env's factory and keyword arguments, and the Gymnasium registrations that it uses.

    Args:
        captures: the factories, and then the dicts of arguments.
        can_choose: whether the envs can be told apart.
        choices: for each env, the places of its two among `captures`.
        building: stays open until the envs have been built.

    Raises:
        TypeError: the copies of a generator would make envs alike.
    """

    def __init__(
        self, captures: list[Capture], can_choose: bool, choices: dict[int, list[int]], building: ExitStack
    ) -> None:
        packer, pickles = _Keeper.of(captures, can_choose)
        uses: Counter[int] = Counter()
        for capture, parts in zip(captures, packer.mutable_parts, strict=True):
            uses.update(dict.fromkeys(parts, capture.uses))
        self._pickles = [
            sealed if not callable(capture.value) or any(uses[part] > 1 for part in parts) else None
            for capture, sealed, parts in zip(captures, pickles, packer.mutable_parts, strict=True)
        ]
        self._specs = packer.add_registrations(len(choices)).specs if len(choices) > 1 else {}
        self._thread = threading.local()  # It has the env that this thread has last begun to build.
        self._choices, self._values = choices, [capture.value for capture in captures]
        with open(building.enter_context(anonymous_file()).fileno(), "wb", closefd=False) as writer:
            super().__init__(packer.store().written_to(writer))
        if Sealed in map(type, self._specs.values()):
            building.enter_context(registry.replaced_by(lambda env_id: self._copy(self._specs.get(env_id))))

    def begin(self, env: int) -> list[Any]:
        """Return the factory and keyword arguments of the env that this thread is about to build."""
        self._thread.env = env
        return [self._copy(self._pickles[at], self._values[at]) for at in self._choices[env]]

    def _copy(self, sealed: Any, default: Any = None) -> Any:
        if type(sealed) is Sealed and hasattr(self._thread, "env"):
            with suppress(Exception):
                return self.unpickle_for(env := self._thread.env, lambda _: self.load(sealed, env), b"")
        return default

    def unpickle_for(self, env: int, unpickle: Callable[[bytes], Any], data: bytes) -> Any:
        """Return `unpickle(data)`, in which the script's classes have become this env's copies of them."""
        if not self._store.own_classes:
            return unpickle(data)
        with self._lock:
            try:
                self.use_classes_of(env)
                return unpickle(data)
            finally:
                self.use_classes_of(NO_ENV)

    def _constants_of_one_copy(self) -> Callable[[int], Any]:
        return functools.cache(lambda place: self._store.constants[place]())


class _Keeper(Packer):
    """Stores each constant as a function that returns it, where a worker's Store has its pickle.

    Attributes:
        mutable_parts: for each value that has been packed, the objects that its copies do not share, by id.
    """

    def __init__(self, *earlier: Any) -> None:
        super().__init__(*earlier)
        self.mutable_parts: list[dict[int, Any]] = []

    def _pack(self, capture: Capture) -> tuple[Sealed, list[Any]]:
        is_spec = is_a(capture.value, "gymnasium.envs.registration", "EnvSpec")
        self._is_factory = callable(code := capture.value.entry_point if is_spec else capture.value)
        held = [part for _, _, part in variables_in(code)] if self._is_factory else []
        # A method such as `seen.append` stands for its list.
        held += [part.__self__ for part in held if type(part) is types.BuiltinMethodType]
        self._collectors = {id(part) for part in held if type(part) is list and not part}
        self._is_picklable = _can_pickle(capture.value)
        self.mutable_parts.append({})
        return super()._pack(capture)

    def _is_loaded_once(self, part: Any) -> bool:
        if type(part) in SCALARS or type(part) is tuple:
            return False
        if id(part) in self._constants and type(part) is not list:
            return True
        if not (is_constant := type(part) not in (list, dict) and self._is_constant(part)):
            self.mutable_parts[-1][id(part)] = part
        return is_constant or id(part) in self._collectors or type(part) is types.GeneratorType

    def _is_handle(self, value: Any) -> bool:
        is_marker = type(value) is object or is_a(value, "unittest.mock", "NonCallableMock")
        if is_marker or is_shared(value) or super()._is_handle(value):
            return True
        return not (self._is_picklable or isinstance(value, _OPENED) or _can_pickle(value))

    def _stored_constant(self, value: Any) -> tuple[Any, list[Any]]:
        if type(value) is list:
            return functools.partial(_Collector, value), []
        if type(value) is types.GeneratorType:
            return lambda: value, [value]
        if not (self._is_factory or self._is_picklable or is_shared(value) or _can_pickle(value)):
            return functools.partial(_deep_copy_if_possible, value), []
        return lambda: value, []


class _Collector(list[Any]):
    """An env's copy of an empty list. While the env only adds to it, the script's list gets the items too."""

    def __init__(self, original: list[Any]) -> None:
        self._original, self._added = original, 0

    def append(self, item: Any) -> None:
        self.extend([item])

    def extend(self, items: Iterable[Any]) -> None:
        items = list(items)
        if len(self) == self._added:
            self._original.extend(items)
        self._added += len(items)
        super().extend(items)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return list, (), None, iter(self)


def _deep_copy_if_possible(argument: object) -> object:
    """A simulator in native code may offer `deepcopy` as its only way to be copied."""
    try:
        return argument if package(type(argument)) == "multiprocessing" else copy.deepcopy(argument)
    except Exception:
        return argument


def _can_pickle(value: object) -> bool:
    return can_pickle(value, CapturePickler(buffer_callback=lambda span: None))
