"""The Codec of the pool's own calls: a TensorDict in, a transition and the next input out."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from tensordict import TensorDict
from torch import from_numpy

from envpool_svc.engine import Codec, Engine
from envpool_svc.errors import SpecError
from envpool_svc.pool.tensors._device import index_on
from envpool_svc.pool.tensors._inputs import Input, pool_inputs
from envpool_svc.pool.tensors._outputs import Backing, Outputs, pool_outputs
from envpool_svc.pool.tensors._store import RowStore
from envpool_svc.pool.tensors._tensordicts import FlatKey, Leaves, add_tensordict, compiled, flat_key, path
from envpool_svc.protocol import AUTORESET, DONE, IS_INIT, SKIPPED, Rows

_MAX_COMPILED = 64  # Sets of keys for which compiled code is kept.

Result = tuple[TensorDict, Any]
"""A transition and, with autoreset, the next input."""


class Roots:
    """Keeps the root of each transition, which is the step's input, until its result is taken.

    Attributes:
        latest: returns the rows and the roots of the latest step, or of a rollout's last steps. Those rows
            most likely come back together, so they are stored by row only if something else comes first.
    """

    def __init__(self, engine: Engine) -> None:
        self.latest: Callable[[], tuple[Rows, Leaves]] | None = None
        self._engine, self._all_rows = engine, np.arange(engine.num_envs)
        self._by_row = RowStore(engine.num_envs)

    def claim(self, rows: Rows) -> Leaves:
        """Return the roots of `rows`."""
        if self.latest and (latest := self.latest())[0] is rows:
            self.latest = None
            return latest[1]
        self.store()
        return self._by_row.get(self._all_rows if rows is None else rows)

    def store(self) -> None:
        """Store the latest roots by row, if any result is still due."""
        if self.latest and self._engine.count_due():
            self.put(*self.latest())
        self.latest = None

    def put(self, rows: Rows, root: Leaves) -> None:
        """Store copies of some roots by row.

        Raises:
            SpecError: a key has changed its shape or dtype while other steps are in flight.
        """
        rows = self._all_rows if rows is None else rows
        try:
            self._by_row.put(rows, root)
        except SpecError:
            if not np.isin(self._engine.due(), rows).all():
                raise
            self._by_row.forget()
            self._by_row.put(rows, root)


class TensorDictCodec(Codec):
    """A transition's root is a copy of the caller's input, and the rest comes from the table.

    With a cheap env, most of a step's time goes into making tensors. So the result of a step of all envs is
    made while they step, and only filled afterwards, wherever its leaves are tensors on the CPU.
    """

    def __init__(self, engine: Engine, mode: int, carry: bool) -> None:
        self.mode, self._carry, self._marks = mode, carry, engine.marks
        self._read, self._roots = engine.part(pool_inputs).read, engine.part(Roots)
        self._outputs = outputs = engine.part(pool_outputs)
        self._next_keys = [("next", *path(key)) for key in outputs.next_keys]
        self._index = outputs.columns[-1]
        self._copy = np.ndarray.copy if outputs.is_small else outputs.copier.copy
        self._copy_usual = outputs.compile_usual_root("own(copy({}))", own=from_numpy, copy=self._copy)
        self._root: list[Any] | None = None  # The copy of the latest input, if `hold` had to make it.
        self._is_stored = False  # Whether `hold` has stored the latest input by row.
        self._handed_out: list[Backing] = []  # The latest next input, which most likely comes back.
        self._ahead: tuple[Any, Result, list[np.ndarray]] | None = None
        self._works_ahead = outputs.is_plain and not outputs.groups
        compile_for = functools.partial(_compile_blank_result, outputs, mode == AUTORESET)
        self._blank_result = functools.lru_cache(_MAX_COMPILED)(compile_for)

        # The flags start as zeros, and need no filling after a step in which no episode has ended or begun.
        self._done, self._is_always_flagged = engine.table[DONE], SKIPPED in engine.table
        flags = set(map(id, [*outputs.flags, engine.table[IS_INIT]]))
        columns = outputs.states + outputs.flags + [column for column, _ in outputs.rewards]
        columns += outputs.columns[:-1] if mode == AUTORESET else []
        self._flags = [(at, column) for at, column in enumerate(columns) if id(column) in flags]
        self._others = [(at, column) for at, column in enumerate(columns) if id(column) not in flags]

    def encode(self, given: Any) -> Input:
        return self._read(given, self._carry)

    def hold(self, work: Input, waits: bool) -> None:
        if self._roots.latest:
            self._roots.store()
        self._is_stored = not waits and work.rows is not None
        if self._is_stored:
            # This may refuse the input, so it cannot wait until the step has been sent.
            self._roots.put(*_by_key(work.rows, work.keys.root, self._root_values(work, copy=False)))
        else:
            # The workers are about to overwrite the values of the keys that the input lacks.
            self._root = self._root_values(work) if work.keys.missing else None

    def prepare(self, work: Input) -> None:
        if self._is_stored:
            return
        keys, root, self._root = work.keys, self._root, None
        if root is None:
            is_usual = self._handed_out and work.rows is None and not keys.extra
            if is_usual and (root := self._copy_usual(work, self._handed_out)):
                root.insert(0, from_numpy(self._index.copy()))
            else:
                root = self._root_values(work)
        self._roots.latest = latest = functools.partial(_by_key, work.rows, keys.root, root)
        if work.rows is None and self._works_ahead and not (keys.extra and np.ndarray in map(type, root)):
            self._marks.mark_step(root[0], None)
            result, arrays, self._handed_out = self._blank_result(keys.root)(root)
            self._ahead = latest, result, arrays

    def decode(self, rows: Rows) -> Result:
        ahead, self._ahead = self._ahead, None
        if ahead and rows is None and ahead[0] is self._roots.latest:
            self._roots.latest, arrays = None, ahead[2]
            for at, column in self._others:
                arrays[at][...] = column
            if 1 in self._done.tobytes() or self._is_always_flagged:
                for at, column in self._flags:
                    arrays[at][...] = column
                self._outputs.put_last_values(arrays, self._done, None)
            return ahead[1]
        outputs, root = self._outputs, self._roots.claim(rows)
        self._marks.mark_step(root["env_index"], rows)
        values = outputs.next(rows) + outputs.inputs(rows) if self.mode == AUTORESET else outputs.next(rows)
        # Each zip takes its own share of the one iterator.
        tensors, size = iter(outputs.tensors(values)), outputs.size(rows)
        transition = outputs.batch(root | dict(zip(self._next_keys, tensors)), size)  # noqa: B905
        if self.mode != AUTORESET:
            return transition, None
        following = dict(zip(outputs.input_keys, tensors))  # noqa: B905
        for key, value in carried_leaves(root).items():
            following[key] = outputs.copier.own(value)
        return transition, outputs.batch(following, size)

    def _root_values(self, work: Input, copy: bool = True) -> list[Any]:
        """Return the root of an input's transition. Without `copy`, it may share the caller's memory."""
        outputs, index = self._outputs, self._index if work.rows is None else work.rows
        usual, others = outputs.root(work, self._handed_out)
        if copy and outputs.is_plain and not others:
            return list(map(from_numpy, map(self._copy, (index, *usual))))
        values = [index_on(outputs.device, index) if outputs.link else index, *usual, *others.values()]
        return list(map(outputs.copier.own, values)) if copy else values


def carried_leaves(root: Leaves) -> Leaves:
    """Return the leaves of a root that lie under "next", by the keys that they have in the next input."""
    return {flat_key(key[1:]): leaf for key, leaf in root.items() if type(key) is tuple and key[0] == "next"}


def _by_key(rows: Rows, keys: Sequence[FlatKey], values: list[Any]) -> tuple[Rows, Leaves]:
    return rows, dict(zip(keys, values))  # noqa: B905


def _compile_blank_result(
    outputs: Outputs, has_input: bool, root_keys: Sequence[FlatKey]
) -> Callable[[list[Any]], tuple[Result, list[np.ndarray], list[Backing]]]:
    """Return a function that makes the result of a step of all envs from the tensors of its root.

    It also returns the arrays that have yet to be filled, which are those under "next" and then those of the
    next input, and the backings of that input.
    """
    size, split = outputs.size(None), len(outputs.next_keys)
    likes = outputs.states + outputs.flags + [column.astype(dtype) for column, dtype in outputs.rewards]
    likes += outputs.columns[:-1] if has_input else []
    names: dict[str, Any] = {f"make{at}": outputs.maker(like, size[0]) for at, like in enumerate(likes)}
    lines = [f"tensor{at} = from_numpy(array{at} := make{at}())" for at in range(len(likes))]
    root: Leaves = {key: f"root[{at}]" for at, key in enumerate(root_keys)}
    after = {("next", *path(key)): f"tensor{at}" for at, key in enumerate(outputs.next_keys)}
    transition, following, backings = add_tensordict(lines, root | after), "None", ""
    if has_input:
        leaves: Leaves = {}
        for at, key in enumerate(outputs.passed_back, split):
            leaves[key], names[f"key{at}"] = f"tensor{at}", key
            backings += f"(key{at}, tensor{at}, tensor{at}.data_ptr(), array{at}), "
        leaves["env_index"] = "from_numpy(index.copy())"
        leaves |= {key: f"own({leaf})" for key, leaf in carried_leaves(root).items()}
        following = add_tensordict(lines, leaves)
    arrays = ", ".join(f"array{at}" for at in range(len(likes)))
    lines.append(f"return ({transition}, {following}), [{arrays}], [{backings}]")
    names |= {"size": size, "device": outputs.device, "index": outputs.columns[-1], "own": outputs.copier.own}
    return compiled("root", lines, from_numpy=from_numpy, **names)
