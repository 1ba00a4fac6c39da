"""Writes an env's record while it runs."""

from __future__ import annotations

import contextlib
import mmap
import pickle
from collections.abc import Callable, Iterator
from typing import Any

from numpy import int64, ndarray

from envpool_svc.envs.internal import adapt, global_generators
from envpool_svc.envs.snapshots import capture, settings_of
from envpool_svc.protocol.blocks import Address
from envpool_svc.protocol.messages import pack
from envpool_svc.runner import saving
from envpool_svc.runner.crashes._log import (
    CALL,
    HEAD,
    OUTCOME,
    RAISED,
    RAW_STEP,
    RESET,
    RETURNED,
    STEP,
    begin_record,
    outcome_of,
)

_MIN_ROOM = 256 << 10
_MIN_ENTRIES = 16
_OVERHEAD = HEAD.size + OUTCOME.size
# A snapshot at every reset would cost more than short episodes do, so a record may hold several episodes.
_MIN_BYTES_PER_START = 64 << 10
_RAISED = OUTCOME.pack(RAISED, 0, 0.0)


def record(records: Address, index: int, made: object) -> Any:
    """Return what a factory made as an env that keeps its record in the file `records`."""
    env = adapt(made)
    recorder = CrashRecorder(env, records, index)
    # A wrapper would change what remote calls and snapshots find as the outermost layer.
    vars(env).update(step=recorder.step, reset=recorder.reset)
    return env


def remote_call(env: Any, function: bytes, arguments: bytes) -> contextlib.AbstractContextManager[None]:
    """Return a context that records a remote call, which may change the env, if that env keeps a record."""
    recorder = getattr(getattr(env, "step", None), "__self__", None)
    return (
        recorder.call(function, arguments)
        if isinstance(recorder, CrashRecorder)
        else contextlib.nullcontext()
    )


class CrashRecorder:
    """Starts the record anew, from a snapshot, at some resets and whenever its room is full."""

    def __init__(self, env: Any, records: Address, index: int) -> None:
        self._env, self._records, self._index = env, records, index
        self._step, self._reset = env.step, env.reset
        self._log: mmap.mmap | None = None
        self._settings: object = None
        self._room = 0
        self._form: object = None  # The type, dtype and shape of the last STEP's action, if it has them.
        self._is_inside = False  # An env may call its own `step` or `reset`, and a replay will too.

    def step(self, action: Any) -> Any:
        if self._is_inside:
            return self._step(action)
        kind = type(action)
        form = (kind is ndarray or kind is int64) and (kind, action.dtype, action.shape)
        if form == self._form and action.nbytes + _OVERHEAD <= self._room:
            log = self._write(RAW_STEP, action.tobytes())
        else:
            log = self._write(STEP, pack(action))
            self._form = form if form and not action.dtype.hasobject else None
        return self._run(log, self._step, action)

    def reset(self, **arguments: Any) -> Any:
        if self._is_inside:
            return self._reset(**arguments)
        # A seeded reset may come with new seeds for the global generators, which only a start holds.
        if arguments.get("seed") is not None or (self._log and self._log.tell() > _MIN_BYTES_PER_START):
            self._room = 0
        return self._run(self._write(RESET, pack(arguments)), lambda given: self._reset(**given), arguments)

    @contextlib.contextmanager
    def call(self, function: bytes, arguments: bytes) -> Iterator[None]:
        if saving.__name__.encode() in function:
            # Saving changes nothing, and after a load the record starts anew from the loaded state.
            self._room = 0 if saving.load_env.__name__.encode() in function else self._room
            yield
            return
        log, outcome = self._write(CALL, pickle.dumps((function, arguments))), _RAISED
        self._is_inside = True
        try:
            yield
            outcome = OUTCOME.pack(RETURNED, 0, 0.0)
        finally:
            self._is_inside = False
            log.write(outcome)

    def _run(self, log: mmap.mmap, method: Callable[[Any], Any], argument: Any) -> Any:
        self._is_inside, outcome = True, _RAISED
        try:
            result = method(argument)
            outcome = outcome_of(result)
            return result
        finally:
            self._is_inside = False
            log.write(outcome)

    def _write(self, kind: int, data: bytes) -> mmap.mmap:
        size = len(data) + _OVERHEAD
        if size > self._room or self._log is None:
            self._log = self._start(max(_MIN_ROOM, size * (2 if kind == CALL else _MIN_ENTRIES)))
        self._room -= size
        self._log.write(HEAD.pack(kind, len(data)) + data)
        return self._log

    def _start(self, room: int) -> mmap.mmap:
        snapshot = None
        # An env that is never seeded makes its generator on first use, which must not be after the snapshot.
        getattr(self._env.unwrapped, "np_random", None)
        # Without a snapshot the replay starts from a new env, and says so if that takes another course.
        with contextlib.suppress(Exception):
            self._settings = settings_of(self._env) if self._settings is None else self._settings
            snapshot = capture(self._env, partial=True)
        start = pickle.dumps((snapshot, global_generators(), self._settings or {}), 4)
        log = begin_record(self._records, self._index, start, room)
        self._room, self._form = room, None
        return log
