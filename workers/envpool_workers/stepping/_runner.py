"""Carries out the parent's commands on one worker's envs. It does no I/O, so it also runs in-process."""

from __future__ import annotations

import contextlib
import dataclasses
import pickle
import traceback
from collections.abc import Callable, Iterator, Sequence
from time import perf_counter
from typing import Any

from envpool_svc.envs.internal import OLD_RESET, OLD_STEP, adapt, describe
from envpool_svc.errors import Problem, SpecError
from envpool_svc.exchange import METERS, STEPS, Layout, Table, name
from envpool_svc.exchange import messages as _messages
from envpool_svc.exchange import segment as _segment
from envpool_svc.exchange.messages import pack
from envpool_svc.specs.internal import Description, Mismatch
from envpool_workers.factories import Factories
from envpool_workers.stepping._stepper import Step, Stepper

_MOST_CHARACTERS = 20_000
# What Gymnasium's wrappers raise round an env that follows the old Gym API.
_OLD_API = {
    "(expected 5, got 4)": OLD_STEP,
    "reset() got an unexpected keyword argument": OLD_RESET,
    "The result returned by `env.reset()` was not a tuple": OLD_RESET,
}


class Runner:
    """One worker's envs.

    Args:
        emit: sends a message to the parent.
        map_columns: returns the columns of a layout, cut to the given envs.
        prepare: called once with no envs built yet.
        seed_globals: seeds the process's global generators.
        load: unpickles what the parent sends.

    Attributes:
        step: the stepper's `step`, for some rows or all. It changes with the settings.
    """

    def __init__(
        self,
        factories: Factories,
        board: memoryview[float],
        emit: Callable[[Any], None],
        map_columns: Callable[[Layout, range], Table],
        prepare: Callable[[], object] = lambda: None,
        seed_globals: Callable[[Sequence[int] | None], None] = lambda entropy: None,
        load: Callable[[bytes], Any] = pickle.loads,
    ) -> None:
        self._load = load
        self._factories = factories
        self._board = board
        self._emit = emit
        self._map_columns = map_columns
        self._prepare = prepare
        self._seed_globals = seed_globals
        self._indices = range(0)
        self._envs: list[Any] = []
        self._descriptions: list[Any] = []
        self._attributes: dict[int, list[bytes]] = {}
        self._outbox: list[Any] = []
        self._sends_spans = False
        self._stepper: Stepper
        self.step: Step

    def step_some(self, mode: int, envs: Sequence[int]) -> None:
        """Step `envs`."""
        self.step(mode, [env - self._indices.start for env in envs])

    def handle(self, message: Any) -> None:
        """Carry out a command from `_messages`."""
        name, start = type(message).__name__.lower(), perf_counter()
        getattr(self, f"_on_{name}")(message)
        if self._sends_spans and hasattr(message, "envs"):
            self._emit(_messages.Span(name, start, perf_counter(), len(message.envs)))
        if self._outbox:
            self._stepper.send_objects()
        self._board[_segment.PHASE] = _segment.IDLE

    def _on_build(self, build: _messages.Build) -> None:
        self._indices = build.envs
        self._rows = range(len(build.envs))
        self._envs = [None] * len(build.envs)
        self._descriptions = [None] * len(build.envs)
        with self._attempt(0, _segment.IMPORT, "worker_init"):
            self._seed_globals(build.entropy)
            self._prepare()
            for row in self._rows:
                with self._attempt(row, _segment.FACTORY):
                    self._build(row)

    def _build(self, row: int) -> None:
        index = self._indices[row]
        self._show(row, _segment.IMPORT)
        make = self._factories.bind(index)
        self._show(row, _segment.FACTORY)
        self._envs[row] = env = adapt(make())
        self._descriptions[row] = description = describe(env)
        self._emit(_messages.Described(index, _pack_description(description)))
        for arguments in self._attributes.get(row, ()):
            env.set_wrapper_attr(*self._load(arguments))

    def _on_attach(self, attach: _messages.Attach) -> None:
        layout: Layout = self._load(attach.layout)
        # After a restart, a factory may have failed. The parent will ask for that env again.
        descriptions = [own or layout.description for own in self._descriptions]
        columns = self._map_columns(layout, self._indices)
        self._stepper = Stepper(
            self._envs,
            self._indices.start,
            descriptions,
            layout,
            columns,
            self._board,
            attach.check_bounds,
            self._emit,
            self._fail,
        )
        self._outbox, self.step = self._stepper.outbox, self._stepper.step

    def _on_settings(self, settings: _messages.Settings) -> None:
        self._stepper.send_whole_infos(settings.whole_infos)
        self._sends_spans = settings.spans
        self.step = self._step_with_span if settings.spans else self._stepper.step
        self._emit(_messages.Settled(settings.serial))

    def _step_with_span(self, mode: int, rows: Sequence[int] = ()) -> None:
        start, rows = perf_counter(), rows or self._rows
        self._stepper.step(mode, rows)
        self._emit(_messages.Span("step", start, perf_counter(), len(rows)))

    def _on_objects(self, objects: _messages.Objects) -> None:
        for key, env, data in objects.writes:
            row = env - self._indices.start
            try:
                self._stepper.columns[key or ()][row] = self._load(data)
            except Exception as error:
                self._stepper.skip(row)
                self._fail(row, error, "unpickling its action")

    def _on_reset(self, reset: _messages.Reset) -> None:
        if reset.entropy is not None:
            self._seed_globals(reset.entropy)
        for env, seed, options in zip(reset.envs, reset.seeds, reset.options, strict=True):
            with self._attempt(env - self._indices.start, _segment.RESET) as row:
                if self._envs[row] is None:
                    self._build(row)
                self._stepper.reset(row, seed, self._load(options))

    def _on_call(self, call: _messages.Call) -> None:
        for env, arguments in zip(call.envs, call.arguments, strict=True):
            with self._attempt(env - self._indices.start, _segment.CALL, call.label) as row:
                result = self._load(call.function)(self._envs[row], *self._load(arguments))
                self._emit(_messages.Answer(env, pack(result)))

    def _on_infos(self, infos: _messages.Infos) -> None:
        kept = self._stepper.final_infos if infos.final else self._stepper.infos
        for env in infos.envs:
            with self._attempt(env - self._indices.start, _segment.CALL, "infos()") as row:
                self._emit(_messages.Answer(env, pack(kept[row] or {})))

    def _on_revive(self, revive: _messages.Revive) -> None:
        rows = [env - self._indices.start for env in revive.envs]
        for key, values in revive.rows.items():
            self._stepper.columns[key][rows] = values
        self._stepper.mark_lost(rows)
        for row, seed, attributes in zip(rows, revive.seeds, revive.attributes, strict=True):
            self._attributes[row] = attributes
            with self._attempt(row, _segment.FACTORY):
                if revive.rebuild:
                    self._close(row)
                    self._build(row)
                elif self._envs[row] is None:
                    continue
                else:
                    for arguments in attributes:
                        self._envs[row].set_wrapper_attr(*self._load(arguments))
                # Later resets go on from this seed, and remote calls meet an env that is ready.
                self._show(row, _segment.RESET)
                self._envs[row].reset(seed=seed)

    def _on_close(self, close: _messages.Close) -> None:
        for row in range(len(self._envs)):
            self._close(row)

    def _close(self, row: int) -> None:
        env, self._envs[row] = self._envs[row], None
        self._show(row, _segment.CLOSE)
        try:
            if env is not None:
                env.close()
        except (Exception, SystemExit) as error:
            self._emit(_raised(self._indices[row], "close", error))

    def _show(self, row: int, phase: int) -> None:
        self._board[_segment.SINCE] = perf_counter()
        self._board[_segment.ENV] = row
        self._board[_segment.PHASE] = phase

    @contextlib.contextmanager
    def _attempt(self, row: int, phase: int, doing: str = "") -> Iterator[int]:
        self._show(row, phase)
        try:
            yield row
        except BaseException as error:
            self._fail(row, error, doing)

    def _fail(self, row: int, error: BaseException, doing: str = "") -> None:
        if isinstance(error, KeyboardInterrupt | GeneratorExit):
            raise error
        self._outbox[:] = [write for write in self._outbox if write[1] != row]
        index, phase = self._indices[row], _segment.PHASE_NAMES[int(self._board[_segment.PHASE])]
        if isinstance(error, Mismatch):
            step = None
            if phase == "step":
                step = int(self._stepper.columns[METERS][row, STEPS]) + 1
            problem = Problem(name(error.path) or "result", error.expected, error.found, phase, step)
            self._emit(_messages.Refused(index, [problem], error.hint))
        elif isinstance(error, SpecError) and error.problems and phase != "call":
            # From describing the env, or from a transform that found the inner env's data unfit.
            self._emit(_messages.Refused(index, error.problems, str(error)))
        else:
            self._emit(_raised(index, doing or phase, error))


def _raised(env: int, doing: str, error: BaseException) -> _messages.Raised:
    summary = "".join(traceback.format_exception_only(error)).strip()[:_MOST_CHARACTERS]
    hint = next((hint for sign, hint in _OLD_API.items() if sign in summary), "")
    pickled = None
    with contextlib.suppress(Exception):
        pickled = pack(error)
    # Frames of this package come first and tell the user nothing.
    frames = error.__traceback__
    while frames and frames.tb_next and _is_ours(frames.tb_frame.f_globals.get("__name__", "")):
        frames = frames.tb_next
    text = "".join(traceback.format_exception(type(error), error, frames))[-_MOST_CHARACTERS:]
    return _messages.Raised(env, doing, summary, text, pickled, hint)


def _is_ours(module: str) -> bool:
    return module.startswith(("envpool_workers.", "contextlib"))


def _pack_description(description: Description) -> bytes:
    metadata = {}
    for key, value in description.metadata.items():
        with contextlib.suppress(Exception):
            pickle.dumps(value)
            metadata[key] = value
    return pack(dataclasses.replace(description, metadata=metadata))
