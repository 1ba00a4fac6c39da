"""Builds and closes one worker's envs, and gives a rebuilt env what its predecessor had."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import pickle
from collections.abc import Callable, Sequence
from typing import Any

from envpool_svc.envs.internal import build_batch, describe
from envpool_svc.envs.snapshots import capture_learned, may_learn, restore_learned
from envpool_svc.errors import LimitError, SpecError
from envpool_svc.protocol import METERS, RESTARTED, Layout, Meter, Table
from envpool_svc.protocol.messages import Described, Learned, pack
from envpool_svc.protocol.segment import CLOSE, FACTORY, IMPORT
from envpool_svc.runner.awaiting import awaited
from envpool_svc.runner.factories import Factories
from envpool_svc.runner.saving import Builder
from envpool_svc.runner.stepping._faults import Faults
from envpool_svc.runner.stepping._neighbours import Neighbours
from envpool_svc.specs import Composite
from envpool_svc.specs.internal import Description

_MIN_STEPS, _MAX_STEPS = 16, 4096  # Between two reports of what wrappers have learned.


class Envs:
    """The env objects of a worker. A *unit* is the row of a single env, or 0 for the batch of all rows.

    With `max_restarts`, a rebuilt env gets the statistics that its predecessor's wrappers had gathered. An
    env that has failed is asked itself. In case the worker dies, the parent is told whenever the number of
    steps has doubled, and at least every 4,096 steps.

    Attributes:
        objects, descriptions: for each unit, its env and that env's specs, or None while there is none.
        learners: the units whose envs have a wrapper that may learn.
    """

    def __init__(self, indices: range, factories: Factories, faults: Faults, neighbours: Neighbours) -> None:
        self._indices, self._factories, self._faults = indices, factories, faults
        self._neighbours, self._builder = neighbours, Builder()
        self.units = self.units_of(range(len(indices)))
        self.objects: list[Any] = [None] * len(self.units)
        self.descriptions: list[Description | None] = [None] * len(self.units)
        self.learners: set[int] = set()
        self._next_report = _MIN_STEPS
        self._inherited: dict[int, tuple[Sequence[bytes], dict[int, bytes]]] = {}

    def units_of(self, rows: Sequence[int]) -> Sequence[int]:
        """Return the units that hold `rows`."""
        return [0] if self._factories.batched else rows

    def build(self, units: Sequence[int]) -> None:
        """Call the factories of these units, and describe each env to the parent."""
        last, packed = None, b""
        for unit in units:
            index = self._indices[unit]
            with self._faults.attempt(unit, IMPORT):
                make = self._factories.bind(index)
                self._faults.show(unit, FACTORY)
                self.descriptions[unit] = description = self._build(unit, make)
                if not (last and _is_same(description, last)):
                    packed, last = _pack_description(description), description
                self._faults.outbox.emit(Described(index, packed))
                if unit == 0 and len(units) > 1 and _is_past_a_limit(description, len(units)):
                    return  # The parent refuses the pool on reading that description.
        self._builder.settle()

    def close(self, units: Sequence[int]) -> None:
        """Close the envs of these units, and let go of them."""
        for unit in units:
            env, self.objects[unit] = self.objects[unit], None
            with self._faults.attempt(unit, CLOSE):
                if env is not None:
                    awaited(env.close())

    def find_learners(self, table: Table) -> None:
        """Set `learners`, if `table` is that of a pool with restarts."""
        self._steps = table[METERS][:, Meter.STEPS]
        if RESTARTED in table:
            self.learners = {unit for unit, env in enumerate(self.objects) if env is None or may_learn(env)}

    def report_learned_if_due(self) -> None:
        """Tell the parent of every learner, if enough steps have passed."""
        if (steps := int(self._steps.max())) >= self._next_report:
            self._next_report = steps + min(steps, _MAX_STEPS)
            for unit in self.learners:
                self.report_learned(unit)

    def report_learned(self, unit: int) -> None:
        """Tell the parent what an env's wrappers have learned."""
        if wrappers := self._learned(unit):
            self._faults.outbox.emit(Learned(self._indices[unit], wrappers))

    def keep_for_successor(
        self, unit: int, attributes: Sequence[bytes], told: dict[int, bytes], is_alive: bool
    ) -> None:
        """Keep the arguments of each `set_attr`, and the latest statistics, for the unit's later envs."""
        self._inherited[unit] = attributes, told | (self._learned(unit) if is_alive else {})

    def restore(self, unit: int, load: Callable[[bytes], Any]) -> None:
        """Give a new env what `keep_for_successor` has kept."""
        attributes, wrappers = self._inherited.get(unit, ((), {}))
        if (env := self.objects[unit]) is not None:
            with self._faults.attempt(unit, FACTORY):
                for arguments in attributes:
                    env.set_wrapper_attr(*load(arguments))
                if wrappers:
                    restore_learned(env, wrappers)

    def _build(self, unit: int, make: Callable[[], object]) -> Description:
        index, count = self._indices[unit], len(self._indices)
        if self._factories.batched:
            self.objects[unit] = self._builder.build(index, make, lambda make: build_batch(make, count))
            return self.objects[unit].description
        finish = functools.partial(self._neighbours.build, index)
        self.objects[unit] = env = self._builder.build(index, make, finish)
        return describe(env)

    def _learned(self, unit: int) -> dict[int, bytes]:
        with contextlib.suppress(Exception):  # An env that has failed may be in any condition.
            if unit in self.learners and self.objects[unit] is not None:
                return capture_learned(self.objects[unit])
        return {}


def _is_past_a_limit(description: Description, num_envs: int) -> bool:
    try:
        Layout(description, description.info, num_envs, restarts=False)
    except (LimitError, SpecError) as error:
        return isinstance(error, LimitError)
    return False


def _is_same(one: Description, other: Description) -> bool:
    """Whether two descriptions are made of the very same values, so that one pickle serves both."""

    def parts(each: Description) -> list[Any]:
        specs = each.observation, each.action, each.reward
        return [*specs, each.rooted, each.render_mode, *each.metadata, *each.metadata.values()]

    is_immutable = not (one.info or other.info or any(isinstance(part, Composite) for part in parts(one)))
    return is_immutable and list(map(id, parts(one))) == list(map(id, parts(other)))


def _pack_description(description: Description) -> bytes:
    metadata = {}
    for key, value in description.metadata.items():
        with contextlib.suppress(Exception):
            pickle.dumps(value)
            metadata[key] = value
    return pack(dataclasses.replace(description, metadata=metadata))
