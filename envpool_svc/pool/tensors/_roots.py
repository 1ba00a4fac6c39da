"""Keeps the root of each transition, which is the step's input, until its result is taken."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from torch import from_numpy

from envpool_svc.engine import Engine
from envpool_svc.errors import SpecError
from envpool_svc.pool.tensors._blanks import Blanks
from envpool_svc.pool.tensors._inputs import Input, Sorting
from envpool_svc.pool.tensors._outputs import pool_outputs
from envpool_svc.pool.tensors._store import Held
from envpool_svc.pool.tensors._tensordicts import FlatKey, Leaves
from envpool_svc.protocol import Key, Rows

_ALL = Input(None, [], {}, Sorting([], [], []), False)


class Roots:
    """An input that will most likely come back whole is kept whole. Any other is stored by row.

    Attributes:
        unstored: gives rows and their roots, which are stored only if `recv` comes to need them.
    """

    def __init__(self, engine: Engine) -> None:
        self.unstored: Callable[[], tuple[Rows, Leaves]] | None = None
        self._engine, self._outputs = engine, engine.part(pool_outputs)
        self._all_rows = np.arange(engine.num_envs)
        self._by_row = Held(engine.num_envs)
        self._whole: Input | None = None
        self._root: Leaves = {}
        self._supplied: tuple[list[FlatKey], list[np.ndarray]] = [], []

    def hold(self, request: Input, waits: bool) -> None:
        """Keep the root of an input that is about to be sent. Call `copy` once it has been.

        Raises:
            SpecError: a key has changed its shape or dtype while other steps are in flight.
        """
        if self._whole or self.unstored:
            self.store()
        outputs, rows = self._outputs, request.rows
        copy, keys, arrays = outputs.recycler.copy, ["env_index", *request.sorting.missing], []
        for key in keys:
            arrays.append(copy(outputs.columns[key], rows))
        self._supplied = keys + outputs.action_keys, arrays + list(map(copy, request.actions))
        if waits or rows is None:
            self._whole = request
            return
        keys, arrays = self._supplied
        root = {key: request.leaves[key] for key in request.sorting.given}
        root.update(
            zip(keys, arrays if outputs.device.type == "cpu" else outputs.tensors(arrays), strict=True)
        )
        self._put(rows, root)

    def copy(self, lent: Blanks | None = None) -> Leaves:
        """Make tensors of an input that is kept whole, with copies of the caller's values, and return them.

        `lent` is the last input batch that was handed out, which the caller has most likely passed back.
        """
        if request := self._whole:
            outputs, leaves, given = self._outputs, request.leaves, request.sorting.given
            root, own = {}, outputs.recycler.own
            arrays, copy = lent.arrays_in(leaves) if lent else {}, outputs.copy
            for key in given:
                root[key] = from_numpy(copy(arrays[key])) if key in arrays else own(leaves[key])
            root.update(zip(self._supplied[0], outputs.tensors(self._supplied[1])))  # noqa: B905
            self._root = root
        return self._root

    def keep(self, root: Leaves) -> None:
        """Keep a finished root for all envs, in the place of `hold` and `copy`."""
        self._whole, self._root, self.unstored = _ALL, root, None

    def release(self, root: Leaves) -> bool:
        """Let go of a root from `keep` or `copy`, and say whether it was still kept whole."""
        if is_kept := root is self._root:
            self._whole, self._root = None, {}
        return is_kept

    def claim(self, rows: Rows) -> tuple[Leaves, bool, list[Key]]:
        """Return the roots of `rows`, whether no leaf is nested or an object, and the keys under "next"."""
        if (request := self._whole) and request.rows is rows:
            root, self._whole, self._root = self._root, None, {}
            return root, request.is_flat and self._outputs.is_flat, request.sorting.carried
        self.store()
        root = self._by_row.get(self._all_rows if rows is None else rows)
        return root, False, [key for key in root if type(key) is tuple and key[0] == "next"]

    def store(self) -> None:
        """Store by row whatever is not, if any result is still due."""
        if self.unstored and self._engine.count_due():
            self._put(*self.unstored())
        elif self._whole and self._engine.count_due():
            self._put(self._whole.rows, self._root)
        self._whole, self._root, self.unstored = None, {}, None

    def _put(self, rows: Rows, root: Leaves) -> None:
        rows = self._all_rows if rows is None else rows
        try:
            self._by_row.put(rows, root)
        except SpecError:
            # A key may change its shape or dtype only while no other row depends on the old one.
            if not np.isin(self._engine.due(), rows).all():
                raise
            self._by_row.forget()
            self._by_row.put(rows, root)
