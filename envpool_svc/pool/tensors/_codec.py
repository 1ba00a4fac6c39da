"""The Codec of the pool's own calls: a TensorDict in, a transition and the next input out."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from tensordict import TensorDict
from torch import from_numpy

from envpool_svc.engine import Codec, Engine
from envpool_svc.errors import SpecError
from envpool_svc.pool.tensors._device import index_on
from envpool_svc.pool.tensors._inputs import Input, pool_inputs
from envpool_svc.pool.tensors._memory import LARGE_BYTES
from envpool_svc.pool.tensors._outputs import Backing, arrays_behind, backings, pool_outputs
from envpool_svc.pool.tensors._store import RowStore
from envpool_svc.pool.tensors._tensordicts import Leaves, builder, flat_key, own_objects, path
from envpool_svc.protocol import AUTORESET, DONE, REWARD, SKIPPED, Rows, where_set

Result = tuple[TensorDict, Any]
"""A transition and, with autoreset, the next input."""


class Roots:
    """Keeps the root of each transition, which is the step's input, until its result is taken.

    Attributes:
        whole: the rows and the root of the latest step, which most likely come back together. They are
            stored by row only if something else comes first.
        unstored: gives rows and their roots, for the steps that a failed rollout has left behind.
    """

    def __init__(self, engine: Engine) -> None:
        self.whole: tuple[Rows, Leaves] | None = None
        self.unstored: Callable[[], tuple[Rows, Leaves]] | None = None
        self._engine, self._all_rows = engine, np.arange(engine.num_envs)
        self._by_row = RowStore(engine.num_envs)

    def claim(self, rows: Rows) -> Leaves:
        """Return the roots of `rows`."""
        if self.whole and self.whole[0] is rows:
            root, self.whole = self.whole[1], None
            return root
        self.store()
        return self._by_row.get(self._all_rows if rows is None else rows)

    def store(self) -> None:
        """Store by row whatever is not, if any result is still due."""
        if self.unstored and self._engine.count_due():
            self.put(*self.unstored())
        elif self.whole and self._engine.count_due():
            self.put(*self.whole)
        self.whole = self.unstored = None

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
        self._supplied: list[Any] = []  # The values of the keys that the latest input lacked.
        self._is_whole = True  # Whether the latest input will most likely come back as it was sent.
        self._handed_out: list[Backing] = []  # The latest next input, which most likely comes back.
        self._ahead: tuple[Any, Result, list[np.ndarray]] | None = None
        self._next_keys = [("next", *path(key)) for key in outputs.next_keys]
        self._builders: tuple[Any, Any, Any] = (None, None, None)

        # The arrays that are made ahead: those under "next", and then those of the next input.
        layout, table = engine.layout, engine.table
        columns = [table[field.key] for field in layout.states + layout.flags + layout.rewards]
        likes = columns[: -len(layout.rewards)] + [
            table[f.key].astype(np.float32 if f.key == REWARD else f.spec.dtype) for f in layout.rewards
        ]
        following = list(outputs.columns.values())[:-1] if mode == AUTORESET else []
        self._makers = [self._maker(column) for column in likes + following] if outputs.is_plain else []
        self._index = outputs.columns["env_index"]
        self._makers += [self._index.copy] * (mode == AUTORESET)
        self._finals = [table[field.key] for field in layout.finals]
        # The flags start as zeros, and need no filling after a step in which no episode has ended or begun.
        self._done, self._is_always_flagged = table[DONE], SKIPPED in table
        places = list(enumerate(columns + following))
        flags = [table[field.key] for field in layout.flags + layout.counters[1:]]
        self._flag_places = [(at, column) for at, column in places if any(column is flag for flag in flags)]
        self._other_places = [(at, column) for at, column in places if at not in dict(self._flag_places)]

    def encode(self, given: Any) -> Input:
        return self._read(given, self._carry)

    def hold(self, work: Input, waits: bool) -> None:
        if self._roots.whole or self._roots.unstored:
            self._roots.store()
        if missing := work.keys.missing:
            # The workers are about to overwrite these.
            outputs = self._outputs
            self._supplied = list(
                outputs.tensors([outputs.select(outputs.columns[k], work.rows) for k in missing])
            )
        if not waits and work.rows is not None:
            # This may refuse the input, so it cannot wait until the step has been sent.
            self._roots.put(work.rows, self._root(work, copy=False))
        self._is_whole = waits or work.rows is None

    def prepare(self, work: Input) -> None:
        if not self._is_whole:
            return
        outputs, keys, root = self._outputs, work.keys, self._root(work, copy=True)
        self._roots.whole = whole = work.rows, root
        if work.rows is not None or not outputs.is_plain or outputs.groups:
            return
        values = list(root.values())
        if keys.has_extras and np.ndarray in map(type, values):
            return
        if self._builders[0] is not keys:
            carried = [flat_key(key[1:]) for key in keys.carried]
            following = builder((*outputs.input_keys, *carried)) if self.mode == AUTORESET else None
            self._builders = keys, builder((*root, *self._next_keys)), following
        _, build_transition, build_following = self._builders
        arrays = [make() for make in self._makers]
        tensors, split = list(map(from_numpy, arrays)), len(self._next_keys)
        size, device, following = outputs.size(None), outputs.device, None
        if build_following:
            inputs = tensors[split:]
            self._handed_out = backings(outputs.input_keys[:-1], inputs, arrays[split:])
            for key in keys.carried:
                inputs.append(outputs.copier.own(root[key]))
            following = build_following(inputs, size, device)
        self._marks.mark_step(root["env_index"], None)
        self._ahead = whole, (build_transition(values + tensors[:split], size, device), following), arrays

    def decode(self, rows: Rows) -> Result:
        ahead, self._ahead = self._ahead, None
        if ahead and rows is None and ahead[0] is self._roots.whole:
            self._roots.whole = None
            self._fill(ahead[2])
            return ahead[1]
        outputs, root = self._outputs, self._roots.claim(rows)
        self._marks.mark_step(root["env_index"], rows)
        carried = [key for key in root if type(key) is tuple and key[0] == "next"]
        values = outputs.next(rows) + outputs.inputs(rows) if self.mode == AUTORESET else outputs.next(rows)
        # Each zip takes its own share of the one iterator.
        tensors, size = iter(outputs.tensors(values)), outputs.size(rows)
        root.update(zip(self._next_keys, tensors))  # noqa: B905
        if self.mode != AUTORESET:
            return outputs.batch(root, size), None
        following = dict(zip(outputs.input_keys, tensors))  # noqa: B905
        for key in carried:
            following[flat_key(key[1:])] = outputs.copier.own(root[key])
        return outputs.batch(root, size), outputs.batch(following, size)

    def _root(self, work: Input, copy: bool) -> Leaves:
        """Return the root of an input's transition. Without `copy`, it may share the caller's memory."""
        outputs, leaves, keys = self._outputs, work.leaves, work.keys
        root: Leaves = {}
        copier, arrays = outputs.copier, arrays_behind(leaves, self._handed_out)
        for key in keys.given:
            if not copy:
                root[key] = arrays.get(key, leaves[key])
            elif key in arrays:
                root[key] = from_numpy(arrays[key].copy() if outputs.is_small else copier.copy(arrays[key]))
            else:
                root[key] = copier.own(leaves[key])
        if keys.missing:
            root.update(zip(keys.missing, self._supplied, strict=True))
        index = self._index.copy() if work.rows is None else self._index.take(work.rows)
        if outputs.link:
            root["env_index"] = index_on(outputs.device, index).clone()
            root.update(zip(outputs.action_keys, outputs.device_actions(leaves, work.actions), strict=True))
            return root
        root["env_index"] = from_numpy(index) if copy else index
        for key, actions in zip(outputs.action_keys, work.actions):  # noqa: B905
            if actions.dtype.hasobject:
                root[key] = own_objects(actions)
            else:
                root[key] = from_numpy(actions.copy()) if copy else actions
        return root

    def _maker(self, like: np.ndarray) -> Callable[[], np.ndarray]:
        if like.nbytes >= LARGE_BYTES and like.nbytes > len(like):
            return functools.partial(self._outputs.copier.empty, like)
        return np.zeros_like(like).copy

    def _fill(self, arrays: list[np.ndarray]) -> None:
        for at, column in self._other_places:
            arrays[at][...] = column
        if 1 in self._done.tobytes() or self._is_always_flagged:
            for at, column in self._flag_places:
                arrays[at][...] = column
            # After an automatic reset the current columns hold the next episode's first values.
            for rows in where_set(self._done):
                for array, final in zip(arrays, self._finals):  # noqa: B905
                    array[rows] = final[rows]
