"""Moves values between envs and columns, through functions that are compiled once for the layout."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from envpool_svc.envs.internal import batch_rewards, require_one_per_env, stack, take_rows
from envpool_svc.protocol import Key, Layout, Table, name, presence
from envpool_svc.protocol.messages import Warned
from envpool_svc.runner.stepping._outbox import Outbox
from envpool_svc.specs import Categorical, Composite, NonTensor, Spec, Unbounded
from envpool_svc.specs.internal import (
    Description,
    Mismatch,
    check_values,
    children,
    conform,
    conform_reward,
    is_tuple,
    leaves,
    reader,
    require_keys,
    require_reward_fits,
)

Index = Any
"""Rows of a worker's table, which count from its first env: one int, or a slice or array of them."""

ALL = slice(None)

Write = Callable[[Any, Any], None]
"""Checks a value and stores it in a row. It raises Mismatch, with the value's whole key as its path."""

_BARE_NAME = Unbounded((), np.float64)
_MAX_COMPARED_KEYS = 4096
_MAX_NARROW, _MANY_ROWS = 6, 512


class Writers:
    """The writers of a worker's rows. `own` has each env's description, since envs may differ in bounds.

    With `check_bounds` they check objects and infos. Bounds checks the arrays of observations and rewards.

    Attributes:
        observation, reward: write what an env has returned, nested or not.
        info: writes an info dict's declared keys, if there are any. An absent key, or None, is zeroed.
    """

    def __init__(
        self, layout: Layout, table: Table, own: Sequence[Description], check_bounds: bool, outbox: Outbox
    ) -> None:
        self._table, self._check_bounds, self._outbox = table, check_bounds, outbox
        self._rewards = {field.key for field in layout.rewards if table[field.key].dtype == np.float64}
        self._narrowed: set[Key] = set()
        shared = layout.description
        self.observation = self._tree(
            layout.observation_root, shared.observation, [d.observation for d in own]
        )
        self.reward = self._tree(layout.reward_root, shared.reward, [d.reward for d in own])
        self.info = self._infos(layout.info_spec, [d.info for d in own]) if layout.info_spec else None

    def _tree(self, key: Key, spec: Spec, own: Sequence[Any]) -> Write:
        if isinstance(spec, Composite):
            return self._composite(key, spec, own)
        return self._object(key, own) if isinstance(spec, NonTensor) else self._array(key, spec, own)

    def _infos(self, declared: Composite, own: Sequence[Composite]) -> Write:
        names, parts = InfoNames(declared, own), []
        for key, spec in declared.items():
            write = self._tree(("info", key), spec, [specs.get(key, spec) for specs in own])
            parts.append((key, self._info_key(key, spec, write)))

        def write_infos(rows: Index, info: Any) -> None:
            if names.unseen:
                names.check(info)
            for key, write in parts:
                try:
                    write(rows, info)
                except Mismatch as mismatch:
                    raise names.advised(key, mismatch) from None

        return write_infos

    def _info_key(self, key: str, spec: Spec, write_value: Write) -> Write:
        paths = [(("info", key, *path), isinstance(leaf, NonTensor)) for path, leaf in leaves(spec)]
        present = self._table[presence(key)]

        def write(row: int, info: dict[str, Any]) -> None:
            value = info_value(info, key) if "/" in key else info.get(key)
            if value is not None:
                write_value(row, value)
            else:
                for path, is_object in paths:
                    if is_object:
                        self._outbox.put(path, row, None)
                    else:
                        self._table[path][row] = 0
            present[row] = value is not None

        return write

    def _composite(self, key: Key, spec: Composite, own: Sequence[Any]) -> Write:
        parts = [
            (native, self._tree((*key, child), part, [specs[child] for specs in own]))
            for child, native, part in children(spec)
        ]
        natives = {native for native, _ in parts}
        as_tuple = is_tuple(spec)

        def write(row: int, value: Any) -> None:
            if as_tuple:
                regular = type(value) is tuple and len(value) == len(parts)
            else:
                regular = type(value) is dict and value.keys() == natives
            if not regular:
                require_keys(spec, value, key)
            for native, write_part in parts:
                write_part(row, value[native])

        return write

    def _array(self, key: Key, spec: Spec, own: Sequence[Spec]) -> Write:
        column, shape, ndarray = self._table[key], spec.shape, np.ndarray
        dtype, as_reward = column.dtype, key in self._rewards
        check_bounds = self._check_bounds and key[0] == "info"

        def write_converted(row: int, value: Any) -> None:
            try:
                array, narrowed = (conform_reward(spec, value), False) if as_reward else conform(spec, value)
                if check_bounds:
                    check_values(own[row], array)
            except Mismatch as mismatch:
                raise located(key, mismatch) from None
            if narrowed and key not in self._narrowed:
                self._report_narrowing(key, value, spec)
            column[row] = array

        def write(row: int, value: Any) -> None:
            if type(value) is ndarray and value.dtype is dtype and value.shape == shape:
                column[row] = value
            else:
                write_converted(row, value)

        return write_converted if check_bounds or as_reward else write

    def _object(self, key: Key, own: Sequence[Spec]) -> Write:
        def write(row: int, value: Any) -> None:
            if self._check_bounds:
                try:
                    check_values(own[row], conform(own[row], value)[0])
                except Mismatch as mismatch:
                    raise located(key, mismatch) from None
            self._outbox.put(key, row, value)

        return write

    def _report_narrowing(self, key: Key, value: Any, spec: Spec) -> None:
        self._narrowed.add(key)
        found, remedy = np.asarray(value).dtype, "Return the declared dtype, or change the space."
        if key[0] == "info" and spec.dtype == np.float64:
            remedy = 'Declare an integer dtype. To do so, pass info_keys={NAME: Unbounded((), "int64")}.'
        cause = f"An env returned {found} for {name(key)!r}, which is declared {spec.dtype}"
        text = f"{cause}, so it is rounded. {remedy}"
        self._outbox.emit(Warned((("builtins", "UserWarning"),), text, __file__, 1, __name__, (text,), 1))


class BatchWriters(Writers):
    """Each writer takes `ALL` or an array of rows, and a value with exactly that many rows.

    It checks all bounds itself. The writer of infos takes a mask of rows instead. Objects are only stored
    in the worker's table, from where BatchedEnv sends them.
    """

    def _info_key(self, key: str, spec: Spec, write_value: Write) -> Write:
        present = self._table[presence(key)]
        columns = [self._table[("info", key, *path)] for path, _ in leaves(spec)]

        def write(wanted: np.ndarray, info: Any) -> None:
            rows, values = _info_rows(info, key, spec, wanted)
            for column in (*columns, present):
                column[wanted] = None if column.dtype.hasobject else 0
            if len(rows):
                write_value(rows, values)
                present[rows] = True

        return write

    def _array(self, key: Key, spec: Spec, own: Sequence[Spec]) -> Write:
        column, check_bounds, as_reward = self._table[key], self._check_bounds, key in self._rewards
        # NumPy copies a transposed array row by row, which is slow if the rows are short.
        is_narrow = column.ndim == 2 and column.shape[1] <= _MAX_NARROW and len(column) >= _MANY_ROWS
        narrow = list(column.T) if is_narrow else []

        def convert(value: Any, count: int) -> np.ndarray:
            if as_reward:
                return batch_rewards(spec, value, count)
            array, narrowed = conform(spec.expand(count), value)
            if narrowed and key not in self._narrowed:
                self._report_narrowing(key, value, spec)
            return array

        def write(rows: Any, value: Any) -> None:
            shape = column.shape if rows is ALL else (len(rows), *spec.shape)
            try:
                if not (type(value) is np.ndarray and value.dtype == column.dtype and value.shape == shape):
                    value = convert(value, shape[0])
                if as_reward:
                    require_reward_fits(spec, value)
                if check_bounds:
                    check_values(own[0], value)
            except Mismatch as mismatch:
                raise located(key, mismatch) from None
            if narrow and rows is ALL and not value.flags.c_contiguous:
                for target, source in zip(narrow, value.T, strict=True):
                    target[...] = source
            else:
                column[rows] = value

        return write

    def _object(self, key: Key, own: Sequence[Spec]) -> Write:
        column = self._table[key]

        def write(rows: Any, values: Any) -> None:
            count = len(column if rows is ALL else rows)
            try:
                require_one_per_env(values, count)
                if self._check_bounds:
                    for value in values:
                        check_values(own[0], conform(own[0], value)[0])
            except Mismatch as mismatch:
                raise located(key, mismatch) from None
            column[rows] = np.fromiter(values, object, count)

        return write


def _info_rows(info: Any, key: str, spec: Spec, wanted: np.ndarray) -> tuple[np.ndarray, Any]:
    """Return those of the `wanted` rows that have an info key, and their values."""
    if not isinstance(info, Mapping):
        found = {row: info_value(info[row], key) for row in wanted.nonzero()[0].tolist()}
        found = {row: value for row, value in found.items() if value is not None}
        return np.fromiter(found, np.intp), found and stack(spec, list(found.values()))
    if (value := info_value(info, key)) is None:
        return np.empty(0, np.intp), None
    # The mask of "episode/r" is "episode/_r", or else "_episode".
    names = key.split("/")
    masks = (info_value(info, "/".join([*names[:at], f"_{names[at]}"])) for at in reversed(range(len(names))))
    mask = info.get(f"_{key}", next((mask for mask in masks if mask is not None), True))
    rows = np.logical_and(wanted, mask).nonzero()[0]
    return rows, take_rows(_declared_parts(spec, value), rows, len(wanted), ("info", key))


def _declared_parts(spec: Spec, value: Any) -> Any:
    if not (isinstance(spec, Composite) and isinstance(value, dict)):
        return value
    return {own: _declared_parts(part, value[own]) for _, own, part in children(spec) if own in value}


class InfoNames:
    """Explains mistakes in the names that a pool was given as `info_keys`.

    Attributes:
        unseen: the names that no info has had so far.
    """

    def __init__(self, declared: Composite, own: Sequence[Composite]) -> None:
        self._declared = declared
        self._given = {key for key in declared if not any(key in specs for specs in own)}
        self._compared: set[object] = set()
        self.unseen = set(self._given)

    def check(self, info: Mapping[Any, Any] | Sequence[Any]) -> None:
        """Raise Mismatch if `info` has an undeclared key that is nearly an unseen name, which reads as 0."""
        if not isinstance(info, Mapping):  # A batch may give one dict for each env.
            for each in filter(None, info):
                self.check(each)
            return
        if self._compared.issuperset(info) or len(self._compared) > _MAX_COMPARED_KEYS:
            return
        present = list(_paths(info))
        self.unseen.difference_update(present)
        for key in sorted(self.unseen):
            for other in present:
                if _is_near_miss(key, other) and other not in self._declared:
                    hint = f"Write {other!r} in info_keys. If the env gives both keys, name both."
                    raise Mismatch(f"the info key {key!r}", f"only {other!r}", ("info", key), hint)
        self._compared.update(info)

    def advised(self, key: str, mismatch: Mismatch) -> Mismatch:
        """Return the mismatch of an info value, with the remedy if the pool was given only its name."""
        if key in self._given and self._declared[key] == _BARE_NAME and not mismatch.hint:
            mismatch.hint = (
                "A bare name in info_keys stands for one number. For any other value give a spec or a space, "
                f"as in info_keys={{{key!r}: Unbounded(shape, dtype)}}, or NonTensor() for text and objects."
            )
        return mismatch


def _paths(info: Mapping[Any, Any], depth: int = 8) -> Iterator[str]:
    """Yield the keys of an info and of the dicts in it, without the masks of a batch."""
    for key, value in info.items():
        if isinstance(key, str) and not (key[:1] == "_" and key[1:] in info):
            yield key
            if isinstance(value, Mapping) and depth:
                yield from (f"{key}/{path}" for path in _paths(value, depth - 1))


def _is_near_miss(first: str, second: str) -> bool:
    """Say whether two names differ only in case, in separators, by "is" or "has", or by one typing error."""
    spellings = []
    for key in (first, second):
        words = [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[^\W\d_A-Z]+|\d+", key)]
        text = "".join(word for word in words if word not in ("is", "has"))
        # A number or a lone letter tells real keys apart, as in x_position and y_position.
        labels = "".join(word for word in words if len(word) == 1 or word.isdigit())
        shortened = {text[:at] + text[at + 1 :] for at in range(len(text)) if len(text) > 4}
        spellings.append({(labels, each) for each in (text, *shortened) if each})
    return not spellings[0].isdisjoint(spellings[1])


def info_value(info: Any, key: str) -> Any:
    """Return the value under `key`, or None. Where no key has that very name, slashes lead into dicts."""
    if not isinstance(info, Mapping):
        return None
    if key in info:
        return info[key]
    # A name on the way may hold a slash of its own.
    cuts = (at for at, character in enumerate(key) if character == "/")
    found = (info_value(info.get(key[:at]), key[at + 1 :]) for at in cuts)
    return next((value for value in found if value is not None), None)


def is_read_in_place(spec: Spec) -> bool:
    """Whether indexing the column of such actions gives the object itself, or an immutable scalar."""
    return isinstance(spec, NonTensor) or (isinstance(spec, Categorical) and not spec.shape)


def action_reader(key: Key, spec: Spec, table: Table) -> Callable[[Index], Any]:
    """Return a function from one row, or ALL, to the actions there.

    The actions have the types that Gymnasium's vector envs pass, and an env may keep or change them.
    """
    return reader(spec, key, lambda path, leaf: _leaf_reader(table[path], leaf))


def _leaf_reader(column: np.ndarray, spec: Spec) -> Callable[[Index], Any]:
    if is_read_in_place(spec):
        copy_all = tuple if column.dtype.hasobject else np.copy
        return lambda rows: copy_all(column) if rows is ALL else column[rows]
    return lambda rows: column[rows, ...].copy()


def located(key: Key, mismatch: Mismatch) -> Mismatch:
    """Return the mismatch of the value under `key`, with its whole path."""
    mismatch.path = (*key, *mismatch.path)
    return mismatch
