"""Gives each env a copy of objects that this process holds, as a worker gives it a copy of the script's.

With `num_workers=0` these objects are all that the factories captured. In a worker they are those that
`worker_init` may have changed. The copies differ from a worker's in four ways, which keep the envs within the
script's reach:

- A factory that has nothing mutable in common with another env's is not copied.
- What cannot change, is shared by nature or cannot be pickled stays the one object that it is.
- So does a value whose pickle cannot be loaded.
- An empty list in a variable may be there to collect values, so the script's list gets what envs append.
"""

from __future__ import annotations

import copy
import functools
import types
from collections import Counter
from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

from envpool_svc.objects.arrays import is_shared
from envpool_svc.objects.code import is_a, package, variables_in
from envpool_svc.objects.parts import CONTAINERS, LINKS, SCALARS
from envpool_svc.objects.pickler import can_pickle
from envpool_svc.process.captures import CapturePickler, Captures, Packer, Scope, Sealed, Unpacker
from envpool_svc.protocol.segment import anonymous_file

# What holds one of these is copied even if that cannot be pickled as a whole.
_OPENED = (*CONTAINERS, *LINKS, type, types.FunctionType, types.CellType, types.GeneratorType)


class Copies(Unpacker):
    """Loads copies of `captures` as they are now. `building` stays open for as long as envs are built.

    Attributes:
        pickles: what `load` takes for each of `captures.values`.
        specs: the same for each registration that captures something, by id.

    Raises:
        TypeError: the copies of a generator would make envs alike.
    """

    def __init__(self, captures: Captures, building: ExitStack) -> None:
        packer = _Keeper.of(captures)
        uses: Counter[int] = Counter()
        for capture, parts in zip(captures.values, packer.mutable_parts, strict=False):
            uses.update(dict.fromkeys(parts, capture.uses))
        self.pickles, self._originals = [], packer.originals
        for capture, sealed, parts in zip(
            captures.values, packer.pickles, packer.mutable_parts, strict=False
        ):
            is_copied = not callable(capture.value) or any(uses[part] > 1 for part in parts)
            self.pickles.append(sealed if is_copied else functools.partial(_itself, capture.value))
        self.specs = {key: each for key, each in packer.registrations.specs.items() if type(each) is Sealed}
        with open(building.enter_context(anonymous_file()).fileno(), "wb", closefd=False) as writer:
            super().__init__(packer.store(memoryview).written_to(writer))

    def load(self, stored: Any, scope: Scope) -> Any:
        try:
            return super().load(stored, scope)
        except Exception:
            return self._originals[id(stored)]

    def _class_for(self, env: int, existing: type) -> type:
        return super()._class_for(env, existing) or existing


class _Keeper(Packer):
    """Stores each constant as a function that returns it, where a worker's Store has its pickle.

    Attributes:
        mutable_parts: for each value that has been packed, the objects that its copies do not share, by id.
        originals: each such value, by the id of its pickle.
    """

    def __init__(self, *arguments: Any) -> None:
        self.mutable_parts: list[dict[int, Any]] = []
        self.originals: dict[int, Any] = {}
        super().__init__(*arguments)

    def is_loaded_once(self, part: Any) -> bool:
        if type(part) in SCALARS or type(part) is tuple:
            return False
        if not (is_constant := type(part) not in (list, dict) and self.is_constant(part)):
            self.mutable_parts[-1][id(part)] = part
        return is_constant or id(part) in self._collectors or type(part) is types.GeneratorType

    def _dump(self, value: Any) -> Sealed:
        self._is_factory = callable(code := value.entry_point if _is_spec(value) else value)
        held = [part for _, _, part in variables_in(code)] if self._is_factory else []
        # A method such as `seen.append` stands for its list.
        held += [part.__self__ for part in held if type(part) is types.BuiltinMethodType]
        self._collectors = {id(part) for part in held if type(part) is list and not part}
        self._is_picklable = _can_pickle(value)
        self.mutable_parts.append({})
        self.originals[id(sealed := super()._dump(value))] = value
        return sealed

    def _is_handle(self, value: Any) -> bool:
        is_marker = type(value) is object or is_a(value, "unittest.mock", "NonCallableMock")
        if is_marker or is_shared(value) or super()._is_handle(value):
            return True
        return not (self._is_picklable or isinstance(value, _OPENED) or _is_spec(value) or _can_pickle(value))

    def _stored(self, constant: Any) -> Any:
        if type(constant) is list:
            return functools.partial(_Collector, constant)
        is_kept = self._is_factory or self._is_picklable or is_shared(constant) or _can_pickle(constant)
        stored = functools.partial(_itself if is_kept else _deep_copy_if_possible, constant)
        self.generators[id(stored)] = [constant] if type(constant) is types.GeneratorType else []
        return stored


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


def _is_spec(value: object) -> bool:
    return is_a(value, "gymnasium.envs.registration", "EnvSpec")


def _itself(value: object) -> object:
    return value


def _deep_copy_if_possible(argument: object) -> object:
    """A simulator in native code may offer `deepcopy` as its only way to be copied."""
    try:
        return argument if package(type(argument)) == "multiprocessing" else copy.deepcopy(argument)
    except Exception:
        return argument


def _can_pickle(value: object) -> bool:
    return can_pickle(value, CapturePickler(buffer_callback=lambda span: None))
