"""What the stock transforms share: choosing leaves by key, and taking values apart along their specs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from envpool_svc.common import suggestion
from envpool_svc.envs._convention import spec_error
from envpool_svc.envs._rounding import conform_leaf
from envpool_svc.envs._special_specs import Mask
from envpool_svc.errors import Problem, SpecError
from envpool_svc.specs import Bounded, Composite, Spec, Unbounded
from envpool_svc.specs.internal import Array, Mismatch, children, is_tuple, leaves, split

Path = tuple[str, ...]
Keys = str | Sequence[Any] | None


def as_path(key: Any) -> Path:
    """Return a name or a nested key as a path. A list serves for a tuple, which config files lack."""
    return tuple(map(str, key)) if isinstance(key, tuple | list) else (str(key),)


class Leaves:
    """The numeric leaves of an observation or action on which one transform works.

    Args:
        owner: the transform, for errors.
        role: "observation" or "action".
        in_keys: a list of names and nested keys, each with all that is below it. None takes the leaves
            that `default` accepts, apart from a group of agents' masks.

    Attributes:
        chosen: their specs by path, in the order of `in_keys`, or else of the spec.
    """

    def __init__(
        self, owner: object, role: str, spec: Spec, in_keys: Keys, default: Callable[[Array], bool]
    ) -> None:
        self.owner, self.role, self.spec = type(owner).__name__, role, spec
        every = dict(leaves(spec))
        self.chosen: dict[Path, Array] = {}
        if in_keys is None:
            data = {path: leaf for path, leaf in every.items() if not isinstance(leaf, Mask)}
            self.chosen = {p: leaf for p, leaf in data.items() if isinstance(leaf, Array) and default(leaf)}
            return
        for key in [in_keys] if isinstance(in_keys, str) else in_keys:
            start = as_path(key)
            if len(start) == 1 and not any(path[:1] == start for path in every):
                # As errors and the schema write a nested key.
                start = tuple(start[0].split("/"))
            below = {path: leaf for path, leaf in every.items() if path[: len(start)] == start}
            if not below:
                names = ["/".join(path) for path in every if path]
                has = f"has the keys {names}" if names else "has no keys: leave `in_keys` out"
                raise self.refusal(start, "a key that exists", f"the {role} {has}", names)
            for path, leaf in below.items():
                if not isinstance(leaf, Array):
                    raise self.refusal(path, "numbers", f"its spec is {leaf!r}")
                self.chosen[path] = leaf

    def key(self, path: Path) -> str:
        """Return a leaf's name in messages, such as `observation/arm/angle`."""
        return "/".join((self.role, *path))

    def refusal(self, path: Path, need: str, found: str, known: Sequence[str] = ()) -> SpecError:
        """Return the error for a leaf that the transform cannot work on."""
        key = self.key(path)
        text = f"{self.owner} needs {need} at {key!r}, but {found}.{suggestion('/'.join(path), known)}"
        return SpecError(text, [Problem(key, need, found, "spec")])

    def require_some(self, need: str) -> None:
        """Refuse a spec in which the transform would change nothing."""
        if not self.chosen:
            raise self.refusal((), need, f"its spec is {self.spec!r}")

    def take(self, value: Any) -> dict[Path, Any]:
        """Return every leaf of `value` by path, the chosen ones as arrays of their spec's shape and dtype.

        They are checked here because arithmetic would broadcast a wrong shape into a right one.
        """
        found: dict[Path, Any] = {}
        self._take(self.spec, value, (), found)
        return found

    def _take(self, spec: Spec, value: Any, path: Path, found: dict[Path, Any]) -> None:
        try:
            if not isinstance(spec, Composite):
                found[path] = conform_leaf(self.key(path), spec, value) if path in self.chosen else value
                return
            items = split(spec, value)
        except Mismatch as mismatch:
            raise spec_error(f"{self.owner} was given", self.key(path), mismatch) from None
        for (name, child), item in zip(spec._specs.items(), items, strict=True):
            self._take(child, item, (*path, name), found)

    def change(self, value: Any, change: Callable[[Path, np.ndarray], Any]) -> Any:
        """Return a copy of `value` in which each chosen leaf is `change(path, leaf)`."""
        found = self.take(value)
        for path in self.chosen:
            found[path] = change(path, found[path])
        return assemble(self.spec, found)

    def changed_spec(self, change: Callable[[Path, Array], Spec]) -> Spec:
        """Return a copy of the spec in which each chosen leaf is `change(path, leaf)`."""
        if not isinstance(self.spec, Composite):
            return change((), self.chosen[()]) if self.chosen else self.spec
        changed = self.spec.copy()
        for path, leaf in self.chosen.items():
            changed[path] = change(path, leaf)
        return changed


def assemble(spec: Spec, found: dict[Path, Any], path: Path = ()) -> Any:
    """Return the value of `spec`, as an env has it, whose leaves are in `found`."""
    if not isinstance(spec, Composite):
        return found[path]
    items = {key: assemble(child, found, (*path, name)) for name, key, child in children(spec)}
    return tuple(items.values()) if is_tuple(spec) else items


def bounds(spec: Array) -> tuple[np.ndarray, np.ndarray]:
    """Return a leaf's bounds in its shape and dtype. An integer with no bound has the dtype's."""
    return np.broadcast_to(spec._low, spec.shape), np.broadcast_to(spec._high, spec.shape)


def ranged(low: np.ndarray, high: np.ndarray, dtype: Any) -> Array:
    """Return the spec with these bounds, which is Unbounded if they rule nothing out."""
    spec, free = Bounded(low, high, np.shape(low), dtype), Unbounded(np.shape(low), dtype)
    same = (spec._low == free._low).all() and (spec._high == free._high).all()
    return free if same and spec.dtype.kind in "if" else spec
