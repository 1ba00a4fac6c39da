"""The one way in which every front resets and steps the engine."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from envpool_svc.common.remedies import reword
from envpool_svc.engine import Engine
from envpool_svc.engine.driver._codec import Codec
from envpool_svc.engine.inputs import BatchActions, RandomActions, Seeds, seed_list
from envpool_svc.engine.stats import Timeline
from envpool_svc.errors import EnvPoolError
from envpool_svc.protocol import Rows

_Part = TypeVar("_Part")


class Driver:
    """Takes an input through a Codec to the engine and back, under the engine's lock, and times that.

    Attributes:
        device: where the fronts that deal in tensors put them.
        on_reset: functions to call with the rows of each reset.
    """

    def __init__(self, engine: Engine, device: Any, sync_timing: bool) -> None:
        self.engine, self.lifecycle, self.device = engine, engine.lifecycle, device
        self.timeline = Timeline(engine, device, sync_timing)
        self.random = (
            BatchActions(engine.layout, engine.descriptions, engine.batches.shares)
            if engine.batches
            else RandomActions(engine.layout, engine.descriptions)
        )
        self.seeds = Seeds()
        self.on_reset: list[Callable[[Rows], None]] = []
        self._parts: dict[Any, Any] = {}

    def step(self, codec: Codec, given: Any) -> Any:
        """Step the envs of an input, wait for them all, and return the codec's result."""
        engine, now = self.engine, self.timeline.now
        with self.lifecycle.lock:
            try:
                began = now()
                rows = self._submit(codec, given, True)
                sent = now()
                engine.wait(rows)
                arrived = now()
                result = codec.decode(rows)
                self.timeline.record(began, sent, arrived, now())
                engine.release(rows)
                return result
            except EnvPoolError as error:
                reword(error, codec.remedies)
                raise

    def send(self, codec: Codec, given: Any) -> None:
        """Start a step of the envs of an input."""
        with self.lifecycle.lock:
            try:
                began = self.timeline.now()
                self._submit(codec, given, False)
                self.timeline.record_send(began, self.timeline.now())
                self.engine.end()
            except EnvPoolError as error:
                reword(error, codec.remedies)
                raise

    def recv(
        self, codec: Codec, least: int, most: int | None, timeout: float | None = None, among: Rows = None
    ) -> Any:
        """Wait for `least` steps `among` some envs, and return the result for the earliest `most`."""
        engine, now = self.engine, self.timeline.now
        with self.lifecycle.lock:
            try:
                began = now()
                rows = engine.take(least, most, timeout, among)
                arrived = now()
                result = codec.decode(rows)
                self.timeline.record_recv(
                    began, arrived, now(), engine.num_envs if rows is None else len(rows)
                )
                engine.release(rows)
                return result
            except EnvPoolError as error:
                reword(error, codec.remedies)
                raise

    def reset(
        self,
        rows: Rows,
        seed: Any = None,
        options: Any = None,
        remedies: Mapping[str, str] = {},
        *,
        temporary: bool = False,
    ) -> None:
        """Reset envs, with their random actions and whatever else the fronts keep for them.

        A `temporary` seed, which is an evaluation's, holds only until the env's next reset.
        """
        with self.lifecycle.lock:
            try:
                if self.engine.batches:
                    seed, options = self.engine.batches.reset_arguments(rows, seed, options)
                envs = self.engine.listed(self.engine.owners(rows))
                seeds = seed_list(seed, envs)
                seeds = self.engine.reset(rows, seeds if temporary else self.seeds.fill(envs, seeds), options)
                self.seeds.keep(envs, seeds, temporary)
                self.random.seed(envs, seeds)
                for forget in self.on_reset:
                    forget(rows)
                self.engine.report(rows)
            except EnvPoolError as error:
                reword(error, remedies)
                raise

    def part(self, make: Callable[[Driver], _Part]) -> _Part:
        """Return the pool's one `make(driver)`, which is made on first use and dropped by `close`.

        Whatever holds columns of the table is such a part, so that closing the pool unmaps the segment.
        """
        if make not in self._parts:
            # A part may first be needed inside a call, as when a pool that has loaded a state steps at once.
            if self.lifecycle.unusable:
                self.engine.require_usable()
            self._parts[make] = make(self)
        return self._parts[make]

    def close(self) -> None:
        """End the workers."""
        self._parts.clear()
        self.engine.close()

    def _submit(self, codec: Codec, given: Any, waits: bool) -> Rows:
        engine = self.engine
        engine.begin()
        try:
            request = codec.encode(given)
            objects = engine.admit(request.rows, request.actions, codec.mode)
            objects = codec.hold(request, waits) or objects
        except BaseException:
            engine.end()  # Nothing was sent, so no reset is needed even after Ctrl-C.
            raise
        engine.submit(request.rows, request.actions, objects, codec.mode)
        codec.prepare(request)
        return request.rows
