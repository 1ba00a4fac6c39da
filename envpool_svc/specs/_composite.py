"""The spec of nested values, and conversion to and from Gymnasium spaces, which a Composite also takes.

Gymnasium is imported only when a space is converted.
"""

from __future__ import annotations

import functools
import inspect
import pickle
from collections.abc import Callable, Hashable, Iterator, Mapping, MutableMapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from envpool_svc.common import suggestion
from envpool_svc.errors import LimitError, SpecError
from envpool_svc.specs._arrays import Array, Binary, Bounded, Categorical, MultiCategorical, Unbounded
from envpool_svc.specs._base import Mismatch, Shape, ShapeLike, Spec, as_shape, has_length, value_text
from envpool_svc.specs._non_tensor import NonTensor

if TYPE_CHECKING:
    import gymnasium

Path = tuple[str, ...]
_MAX_DEPTH = 64  # Copying, comparing and pickling a spec all recurse. A pool's own limit is lower.
_SMALL = 4096  # The most numbers in a Box whose spec is cached.


def as_spec(value: Any) -> Spec:
    """Return the spec that `value` stands for: a spec, a Gymnasium space, or a dict or tuple of them."""
    _require_shallow(value)
    if isinstance(value, Spec):
        return value
    if isinstance(value, dict | tuple | list):
        return Composite(value)
    return from_gymnasium(value)


def _require_shallow(value: Any, levels: int = _MAX_DEPTH) -> None:
    """Raise LimitError if specs, spaces or containers of them are nested more than `levels` deep."""
    if levels < 0:
        raise LimitError(f"too many levels of nesting in a spec: more than {_MAX_DEPTH}")
    parts = value._specs if isinstance(value, Composite) else getattr(value, "spaces", value)
    if isinstance(parts, dict | tuple | list):
        for part in parts.values() if isinstance(parts, dict) else parts:
            _require_shallow(part, levels - 1)


def _path(key: Any) -> tuple[Hashable, ...]:
    if not isinstance(key, tuple):
        return (key,)
    if not key:
        raise KeyError("An empty tuple is not a key.")
    return tuple(part for item in key for part in _path(item))


class Composite(Spec, MutableMapping[Any, Any]):
    """A mutable mapping of names to specs. A tuple is a nested key: `spec["arm", "angle"]`.

    Args:
        mapping: specs, Gymnasium spaces or dicts of them, by name. A tuple of them describes a tuple,
            whose items are named "0", "1" and so on. A key that is not a string is named by its `str`,
            and stays as it is in values.
        batch_size: the dimensions with which the shape of every entry must begin.
        **specs: more entries.
    """

    def __init__(
        self,
        mapping: Mapping[Any, Any] | Sequence[Any] | None = None,
        batch_size: ShapeLike = (),
        **specs: Spec | gymnasium.Space[Any] | dict[Any, Any] | tuple[Any, ...],
    ) -> None:
        self._shape, self._dtype = as_shape(batch_size), np.dtype(object)
        self._specs: dict[str, Spec] = {}
        self._keys: dict[str, Hashable] = {}
        self._from_tuple = isinstance(mapping, tuple | list) or getattr(mapping, "_from_tuple", False)
        if isinstance(mapping, tuple | list):
            mapping = {str(index): spec for index, spec in enumerate(mapping)}
        if not isinstance(mapping, Mapping | None):
            raise SpecError(f"Composite takes a mapping or a tuple of specs, not {mapping!r}.")
        self.update(mapping or {}, **specs)

    @property
    def batch_size(self) -> Shape:
        """The dimensions with which every entry's shape begins. Setting it checks the entries."""
        return self._shape

    @batch_size.setter
    def batch_size(self, batch_size: ShapeLike) -> None:
        checked = Composite(self, batch_size)
        self._shape, self._specs = checked._shape, checked._specs

    def _put(self, key: Hashable, value: Any) -> None:
        """Set one child. Here a tuple is a plain key, as it can be in a Gymnasium Dict."""
        name = str(key)
        try:
            spec = as_spec(value)
            if isinstance(spec, Composite) and spec.shape == self._shape[: len(spec.shape)] != self._shape:
                spec = Composite(spec, self._shape)
        except SpecError as error:
            raise SpecError(f"In {name!r}: {error}") from None
        if spec.shape[: len(self._shape)] != self._shape:
            raise SpecError(
                f"{name!r} has the shape {spec.shape}, which must begin with the batch_size {self._shape}."
            )
        self._specs[name] = spec
        self._keys.setdefault(name, key)

    def _holder(self, key: Any) -> tuple[Composite, str]:
        """Return the Composite that holds `key`, and the name there."""
        holder: Spec = self
        parent, name = self, ""
        for part in _path(key):
            if not isinstance(holder, Composite):
                raise KeyError(f"No key {key!r}: {name!r} is a leaf.")
            parent, name = holder, str(part)
            if name not in parent._specs:
                raise KeyError(f"No key {key!r} among {list(parent)}.{suggestion(name, parent)}")
            holder = parent._specs[name]
        return parent, name

    def __getitem__(self, key: Any) -> Any:
        holder, name = self._holder(key)
        return holder._specs[name]

    def __setitem__(self, key: Any, value: Any) -> None:
        first, *rest = _path(key)
        child = self._specs.get(str(first))
        if not rest:
            self._put(first, value)
        elif child is None:
            for name in reversed(rest):
                value = Composite({name: value}, self._shape)
            self._put(first, value)
        elif isinstance(child, Composite):
            child[tuple(rest)] = value
        else:
            raise SpecError(f"Cannot set {key!r}: {first!r} is a leaf, {child!r}. Delete it first.")

    def __delitem__(self, key: Any) -> None:
        holder, name = self._holder(key)
        del holder._specs[name], holder._keys[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._specs)

    def __len__(self) -> int:
        return len(self._specs)

    def keys(self, include_nested: bool = False, leaves_only: bool = False) -> Any:
        """Return the names. `include_nested` adds the tuple keys below; `leaves_only` omits Composites."""
        if not (include_nested or leaves_only):
            return super().keys()
        found: list[Any] = []
        for name, spec in self._specs.items():
            if not (leaves_only and isinstance(spec, Composite)):
                found.append(name)
            if include_nested and isinstance(spec, Composite):
                found += [(name, *_path(key)) for key in spec.keys(True, leaves_only)]
        return found

    def items(self, include_nested: bool = False, leaves_only: bool = False) -> Any:
        """Return the pairs of key and spec, for the keys that `keys(include_nested, leaves_only)` gives."""
        return [(key, self[key]) for key in self.keys(include_nested, leaves_only)]

    def values(self, include_nested: bool = False, leaves_only: bool = False) -> Any:
        """Return the specs of the keys that `keys(include_nested, leaves_only)` gives."""
        return [self[key] for key in self.keys(include_nested, leaves_only)]

    def update(self, other: Any = (), /, **specs: Any) -> None:
        """Set the entries of `other` and then those of `specs`, as a dict does."""
        if isinstance(other, Composite):
            # Not by name, which would turn a key such as 0 into "0" in the env's values.
            for name, spec in other.copy()._specs.items():
                self._put(other._keys[name], spec)
            other = ()
        super().update(other, **specs)

    def is_empty(self, recurse: bool = False) -> bool:
        """Say whether there are no entries; with `recurse`, whether there are no leaves at any depth."""
        return not (self.keys(True, True) if recurse else self._specs)

    def copy(self) -> Composite:
        """Return a copy that can be edited at any depth without changing this one."""
        return self._expand(())

    __copy__ = copy

    def select(self, *keys: Hashable) -> Composite:
        """Return a new Composite of only these keys. A missing key raises KeyError."""
        for key in keys:
            self._holder(key)
        selected, wanted = self.copy(), [tuple(map(str, _path(key))) for key in keys]
        for path in map(_path, reversed(self.keys(include_nested=True))):
            # A path stays if it leads to a wanted key, or lies below one.
            if not any(path[: len(other)] == other[: len(path)] for other in wanted):
                del selected[path]
        return selected

    def exclude(self, *keys: Hashable) -> Composite:
        """Return a new Composite without these keys. A missing key is passed over."""
        rest = self.copy()
        for key in keys:
            rest.pop(key, None)
        return rest

    def separates(self, *keys: Hashable) -> Composite:
        """Move these keys into a new Composite, and return it. A missing key raises, and nothing moves."""
        moved = self.select(*keys)
        for key in keys:
            self.pop(key, None)
        return moved

    def is_in(self, value: Any) -> bool:
        """Say whether every leaf of `value` is in its spec. It may also be one row of a pool's batch."""
        if isinstance(value, Mapping) and set(value.keys()) == set(self):
            return all(spec.is_in(value[name]) for name, spec in self._specs.items())
        if key_mismatches(self, value):
            return False
        return all(spec.is_in(value[key]) for _, key, spec in children(self))

    def _text(self) -> str:
        if is_tuple(self):
            return f"a tuple of {len(self)}"
        return f"a dict with the keys {list(self._keys.values())}"

    def _rand(self, lead: Shape, rng: np.random.Generator) -> Any:
        return assemble(self, {path: leaf._rand(lead, rng) for path, leaf in leaves(self)})

    def _zero(self, lead: Shape) -> Any:
        return assemble(self, {path: leaf._zero(lead) for path, leaf in leaves(self)})

    def _expand(self, lead: Shape) -> Composite:
        expanded = Composite(batch_size=lead + self._shape)
        expanded._from_tuple, expanded._keys = self._from_tuple, dict(self._keys)
        for name, spec in self._specs.items():
            expanded._specs[name] = spec._expand(lead) if lead or isinstance(spec, Composite) else spec
        return expanded

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Composite)
            and (self._shape, self._keys, is_tuple(self)) == (other._shape, other._keys, is_tuple(other))
            and self._specs == other._specs
        )

    def __repr__(self) -> str:
        lines = [f"{name}: {spec!r}," for name, spec in self._specs.items()]
        if self._shape:
            lines.append(f"batch_size={self._shape},")
        body = "".join(f"\n{line}" for line in lines).replace("\n", "\n    ")
        return f"Composite({body}\n)" if lines else "Composite()"


def is_tuple(composite: Composite) -> bool:
    """Say whether the env's own value is a tuple, and not a dict."""
    # An edit can leave names that no tuple has.
    return composite._from_tuple and all(name == str(index) for index, name in enumerate(composite))


def children(composite: Composite) -> list[tuple[str, Hashable, Spec]]:
    """Return each child's name in a batch, its key or index in the env's own value, and its spec."""
    keys = range(len(composite)) if is_tuple(composite) else composite._keys.values()
    return [(name, key, spec) for (name, spec), key in zip(composite._specs.items(), keys, strict=True)]


def leaves(spec: Spec) -> list[tuple[Path, Spec]]:
    """Return the path and spec of every leaf, depth first. A leaf itself has the path `()`."""
    if not isinstance(spec, Composite):
        return [((), spec)]
    return [((name, *path), leaf) for name, child in spec._specs.items() for path, leaf in leaves(child)]


def assemble(spec: Spec, found: dict[Path, Any], path: Path = ()) -> Any:
    """Return the value, in the env's own dicts and tuples, whose leaves are in `found`."""
    if not isinstance(spec, Composite):
        return found[path]
    items = {key: assemble(child, found, (*path, name)) for name, key, child in children(spec)}
    return tuple(items.values()) if is_tuple(spec) else items


def reader(spec: Spec, path: Path, of_leaf: Callable[[Path, Any], Any]) -> Callable[..., Any]:
    """Return a function that reads a value into the env's own dicts and tuples, faster than `assemble` does.

    It passes an index, by default `...`, to the function that `of_leaf` gives for each leaf's path and spec.
    """
    if not isinstance(spec, Composite):
        return of_leaf(path, spec)
    parts = {key: reader(child, (*path, name), of_leaf) for name, key, child in children(spec)}
    if is_tuple(spec):
        return lambda index=...: tuple([read(index) for read in parts.values()])
    return lambda index=...: {key: read(index) for key, read in parts.items()}


def key_mismatches(composite: Composite, value: Any) -> list[Mismatch]:
    """Return every way in which the container `value` and its own keys differ from the Composite's."""
    if is_tuple(composite):
        if has_length(value, len(composite)):
            return []
    elif isinstance(value, Mapping):
        declared = {key: (name, spec) for name, key, spec in children(composite)}
        # Not `in value`: a TensorDict iterates over rows.
        present = dict.fromkeys(value.keys())
        missing = dict(entry for key, entry in declared.items() if key not in present)
        found = [Mismatch(spec._text(), "no such key", (name,)) for name, spec in missing.items()]
        for key in [key for key in present if key not in declared]:
            hint = suggestion(str(key), missing).strip()
            found.append(Mismatch("no such key", value_text(value[key]), (str(key),), hint))
        return found
    return [Mismatch(composite._text(), value_text(value))]


def from_gymnasium(space: gymnasium.Space[Any]) -> Spec:
    """Return the spec of a Gymnasium space. One with no fixed size becomes a NonTensor that holds it.

    Raises:
        SpecError: `space` is not a space, has a dtype that torch lacks, or has two keys of one name.
    """
    from gymnasium import spaces

    match space:
        case spaces.Tuple():
            return Composite(space.spaces)
        case spaces.Dict():
            composite = Composite()
            for key, child in space.spaces.items():
                if str(key) in composite._specs:
                    raise SpecError(f"Two keys of {list(space)} would both be named '{key}'. Rename one.")
                composite._put(key, child)
            return composite
        case spaces.Box():
            parts = space.low, space.high, space.shape, space.dtype, space.bounded_below, space.bounded_above
            return _from_small_box(pickle.dumps(parts)) if space.low.size <= _SMALL else _from_box(*parts)
        case spaces.Discrete():
            return _categorical(int(space.n), int(space.start), dtype=space.dtype)
        case spaces.MultiDiscrete():
            return MultiCategorical(space.nvec, space.start, dtype=space.dtype)
        case spaces.MultiBinary():
            return Binary(space.n)
        case spaces.Space():
            from envpool_svc.specs._any_space import AnyObject

            return NonTensor(example=space._example) if isinstance(space, AnyObject) else NonTensor(space)
    is_old = type(space).__module__.startswith("gym.")
    old = " That is the old `gym` package: use `gymnasium.spaces`." if is_old else ""
    raise SpecError(f"Expected a spec or a Gymnasium space, but found {space!r}.{old}")


def _from_box(low: np.ndarray, high: np.ndarray, shape: Shape, dtype: Any, *is_bounded: np.ndarray) -> Spec:
    signed = low.dtype.kind == "i"
    # An integer Box stores infinity as the end of its dtype, and remembers it in these two flags.
    below, above = is_bounded if signed else map(np.isfinite, (low, high))
    if not (np.any(below) or np.any(above)):
        return Unbounded(shape, dtype)
    spec = Bounded(low, high, shape, dtype)
    if signed:
        spec._set_open_ends(~below, ~above)
    return spec


# A worker's envs mostly have equal spaces, and to make their specs takes longer than to build a cheap env.
_from_small_box = functools.lru_cache(64)(lambda parts: _from_box(*pickle.loads(parts)))
_categorical = functools.lru_cache(64)(Categorical)


def to_gymnasium(spec: Spec) -> gymnasium.Space[Any]:
    """Return the Gymnasium space of a spec. A space comes back from `from_gymnasium` as it was."""
    from gymnasium import spaces

    from envpool_svc.specs._any_space import AnyObject

    match spec:
        case Composite() if is_tuple(spec):
            return spaces.Tuple(map(to_gymnasium, spec.values()))
        case Composite():
            # Pairs, because Dict sorts the keys of a mapping.
            pairs: list[Any] = [(key, to_gymnasium(child)) for _, key, child in children(spec)]
            return spaces.Dict(pairs)
        case NonTensor():
            space = AnyObject(spec.example) if spec.space is None else spec.space
            for length in reversed(spec.shape):
                space = spaces.Tuple([space] * length)
            return space
        case Categorical() if not spec.shape:
            # Discrete takes a dtype from Gymnasium 1.2.2. Before that it is always int64.
            takes_dtype = "dtype" in inspect.signature(spaces.Discrete.__init__).parameters
            options: dict[str, Any] = {"dtype": spec.dtype.type} if takes_dtype else {}
            return spaces.Discrete(spec.n, start=spec.start, **options)
        case Categorical():
            return spaces.MultiDiscrete(np.full(spec.shape, spec.n), spec.dtype.type, start=spec.low)
        case MultiCategorical():
            return spaces.MultiDiscrete(spec.nvec, spec.dtype.type, start=spec.start)
        case Binary() if spec.dtype == np.int8 and 0 not in spec.shape:
            is_length = spec._from_length and len(spec.shape) == 1
            return spaces.MultiBinary(spec.shape[0] if is_length else spec.shape)
        case Array():
            low, high = (np.full(spec.shape, bound, spec.dtype) for bound in (spec._low, spec._high))
            box = spaces.Box(low, high, spec.shape, spec.dtype.type)
            box.bounded_below = np.full(spec.shape, ~spec._open_low)
            box.bounded_above = np.full(spec.shape, ~spec._open_high)
            return box
    raise SpecError(f"Expected a spec, but found {spec!r}.")
