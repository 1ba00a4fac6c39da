"""The worker's part of a rollout: it steps, and records each step in a table `[N, T]`."""

from __future__ import annotations

import mmap
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any

import numpy as np

from envpool_svc.common import numbered, plain
from envpool_svc.errors import EnvPoolError
from envpool_svc.protocol import (
    AUTORESET,
    RESTARTED,
    WHOLE_INFO,
    Key,
    Layout,
    Recorder,
    Table,
    aligned,
    blocks,
    final,
)
from envpool_svc.protocol.messages import Caught, Collect, Collected, Objects, pack
from envpool_svc.protocol.segment import IMPORT, POLICY
from envpool_svc.runner.jobs import Job, Result, map_rollout
from envpool_svc.runner.records import Starts
from envpool_svc.runner.stepping._episodes import Episodes
from envpool_svc.runner.stepping._faults import Faults
from envpool_svc.runner.stepping._journal import Journal

_SECONDS_BETWEEN_LOOKS = 0.005  # This is how soon a worker notices that the parent wants it to stop.

_MIN_STAGED_ENVS = 256
_STAGED_ROW_BYTES = (1, 2, 4, 8, 16)  # NumPy moves items of these sizes fast. For others, nothing is gained.
_MAX_STAGED_BYTES = 16 << 20  # Each staged column takes its memory twice.
_PADDING_ROWS = 64  # Without these, one env's steps would often compete for the same few cache sets.


class Rollouts:
    """Carries out the steps in the mode ROLLOUT. Only the source of the actions differs.

    If the parent gives them, each of its steps is recorded at the place that it has noted for the env. With
    a job, one step from the parent runs the whole rollout, and the envs are in flight until that is over.
    An env's fault pauses it. A restart sends that env its step again, as it always does, and the rollout
    then goes on from the marked row.

    Args:
        has_request: whether the parent has sent anything, which it does only to stop a job.
    """

    def __init__(
        self,
        episodes: Episodes,
        layout: Layout,
        faults: Faults,
        envs: range,
        has_request: Callable[[], bool],
        load: Callable[[bytes], Any],
    ) -> None:
        self._episodes, self._layout, self._faults, self._envs = episodes, layout, faults, envs
        self._table, self._outbox = faults.table, faults.outbox
        self._has_request, self._load = has_request, load
        self._emit = faults.outbox.emit
        self._objects = layout.object_keys
        self._state_keys = [each.key for each in layout.current] + [WHOLE_INFO]
        self._mappings: dict[int, mmap.mmap] = {}  # Blocks are used again, and mapping their pages is slow.
        self._staging = Staging()
        self._collect: Collect | None = None
        self._run: _JobProgress | None = None
        self._recording: tuple[Recorder, np.ndarray] | None = None  # With the parent's places for the steps.

    @property
    def has_job(self) -> bool:
        return bool(self._collect and self._collect.job)

    def expect(self, collect: Collect | None) -> None:
        """Drop any job under way, and have the next steps belong to this rollout."""
        self._collect, self._run, self._recording = collect, None, None
        self._outbox.emit = self._emit  # Without workers, Ctrl-C may have kept `_run_job` from restoring it.
        if collect:
            self._mappings = {
                inode: own for inode, own in self._mappings.items() if inode in collect.reusable
            }

    def close(self) -> None:
        """Let go of all shared memory, which matters where the worker is the caller's own process."""
        self.expect(None)
        self._mappings, self._staging = {}, Staging()

    def step(self, rows: Sequence[int] | None) -> None:
        """Step and record some rows, or all. With a job, start it, or go on now that `rows` are rebuilt."""
        if self._recording is None and not self._begin_recording(rows):
            return
        assert self._recording
        (recorder, places), failed = self._recording, self._faults.failed
        self._episodes.step(AUTORESET, rows)
        if failed:
            rows = [row for row in rows or range(len(places)) if self._envs[row] not in failed]
        if rows is None or type(rows) is range:
            run = slice(None) if rows is None else slice(rows.start, rows.stop)
            if len(steps := set(places[run].tolist())) == 1:
                recorder.record(run, steps.pop())
                return
        listed = np.arange(len(places)) if rows is None else np.array(rows, np.intp)
        recorder.record(listed, places.take(listed))

    def _begin_recording(self, rows: Sequence[int] | None) -> bool:
        """Get ready to record the parent's steps, and return True. With a job or no rollout, step instead."""
        collect, own = self._collect, slice(self._envs.start, self._envs.stop)
        if collect is None:  # An interrupt has ended the rollout.
            self._episodes.step(AUTORESET, rows)
        elif collect.job:
            self._run_job(rows)
        else:
            try:
                table, places = map_rollout(self._layout, collect.steps, self._map(collect))
            except OSError as error:
                for row in rows or range(len(self._envs)):
                    self._faults.report(row, error, "the mapping of the rollout's shared memory")
                return False
            # The parent holds the objects, so it records those itself.
            shared = Table({key: column[own] for key, column in table.items() if not column.dtype.hasobject})
            self._recording = Recorder(self._layout, self._table, shared), places[own]
        return self._recording is not None

    def _map(self, collect: Collect) -> mmap.mmap:
        assert collect.block is not None
        if collect.block.inode not in self._mappings:
            with collect.block.open() as file:
                self._mappings[collect.block.inode] = mmap.mmap(file.fileno(), collect.size)
        return self._mappings[collect.block.inode]

    def _run_job(self, rows: Sequence[int] | None) -> None:
        outbox, emit = self._outbox, self._emit
        # The policy needs the objects that envs return. The parent needs only the last of them.
        outbox.emit = lambda message: self._store(message) if type(message) is Objects else emit(message)
        try:
            if (result := self._advance(rows)) is not None:
                emit(Collected(pack(result)))
                self._run = None
        except Exception as error:
            emit(self._failure(error))
            if self._run is None:
                return  # No env has stepped, so the parent's objects are current, and ours may not be.
        finally:
            outbox.emit = emit
        for key in self._objects if outbox.sends_whole_infos else self._objects[:-1]:
            for row, value in enumerate(self._table[key]):
                outbox.resend_info(row)
                outbox.put(key, row, value)

    def _failure(self, error: Exception) -> Collected:
        """Report an error that is no env's, as when the policy sets a value that cannot be sent."""
        if isinstance(error, EnvPoolError):
            return Collected(b"", Caught(error), Caught(error.__cause__) if error.__cause__ else b"")
        text = (
            f"The rollout, or what its policy set, cannot be stored in the worker of "
            f"{numbered('env', self._envs)}:\n{''.join(traceback.format_exception(error))}"
            "The pool is still usable."
        )
        return Collected(b"", Caught(EnvPoolError(plain(text), self._envs)), Caught(error))

    def _advance(self, rebuilt: Sequence[int] | None) -> Result | None:
        if (run := self._run) is None:
            run = self._run = self._start()
        elif not self._repeat_step(run, rebuilt or range(len(self._envs))):
            return None
        job, faults, look_at = run.job, self._faults, perf_counter() + _SECONDS_BETWEEN_LOOKS
        while True:
            if run.journal:
                self._commit(run)
            rows = None if job.scores is None else job.scores.stepping(self._envs)
            if run.step == run.steps or (rows is not None and not len(rows)):
                self._staging.finish()
                faults.show(0, POLICY)
                job.agent.check(lambda: faults.show(0, POLICY))  # Each call gets its own `step_timeout`.
                return Result(run.private, job.agent.save(None), job.scores, run.policy_seconds)
            if rows is not None and len(rows) == len(self._envs):
                rows = None
            if (began := faults.show(0, POLICY)) > look_at:
                if self._has_request():
                    return None
                look_at = began + _SECONDS_BETWEEN_LOOKS
            run.starts = job.scores.starts(self._envs) if job.scores else None
            if run.starts:
                job.agent.begin(run.starts)
            else:
                job.agent.act(run.step, rows)
            run.policy_seconds += perf_counter() - began
            if not self._take_step(run, None if rows is None else rows.tolist()):
                return None

    def _take_step(self, run: _JobProgress, rows: Sequence[int] | None) -> bool:
        """Step `rows`. Once no env is left that has failed in this step, record it, and return True.

        Where an evaluation has episodes to start, their resets take the place of a step.
        """
        scores = run.job.scores
        if starts := run.starts:
            for row, seed, options in zip(starts.rows.tolist(), starts.seeds, starts.options, strict=True):
                if rows is None or row in rows:
                    self._episodes.reset([row], [seed], [self._load(options)])
        else:
            self._episodes.step(scores.mode if scores else AUTORESET, rows)
        if self._outbox.writes:
            self._outbox.flush()
        if self._faults.failed or run.failed:
            run.failed.update(env - self._envs.start for env in self._faults.failed)
            return False
        if run.recorder:
            run.recorder.record(slice(None), run.step)
        elif scores and starts:
            scores.mark_started()
        elif scores:
            scores.add(self._table, self._envs)
        run.step += 1
        return True

    def _repeat_step(self, run: _JobProgress, rows: Sequence[int]) -> bool:
        # The restart has put back the rows from before the whole rollout, and not those before this step.
        if torn := [row for row in rows if not self._episodes.lacks_only_reset(row)]:
            for key, values in run.before.items():
                self._table[key][torn] = values[torn]
        run.failed.difference_update(rows)
        return self._take_step(run, rows)

    def _start(self) -> _JobProgress:
        collect, envs = self._collect, self._envs
        assert collect is not None and collect.block is not None
        self._faults.show(0, IMPORT)
        try:
            job, memory = _load_job(collect), self._map(collect)
            # A replacement for this worker goes on from the journal.
            file = collect.block.open() if RESTARTED in self._table else None
        except OSError as error:
            raise EnvPoolError(f"A worker cannot open the rollout's shared memory: {error}", envs) from error
        own = slice(envs.start, envs.stop)
        table = Table() if job.scores else map_rollout(self._layout, collect.steps, memory)[0].part(own)
        for key, values in job.objects.items():
            self._table[key][:] = values[own]
        # A replacement would need each step in the shared table at once.
        filled = table if file else self._staging.begin(table)
        job.agent.start(self._layout, self._table, filled, envs, collect.steps)
        if job.scores and (first := job.scores.starts(envs, of_all=True)):
            job.agent.begin(first)
        private = {key: column for key, column in table.items() if column.dtype.hasobject}
        run = _JobProgress(
            job,
            collect.steps,
            None if job.scores else Recorder(self._layout, self._table, filled),
            dict(table) if isinstance(collect.job, bytes) else private,
        )
        if file:
            worker = job.shares.index(envs)
            run.journal = Journal(file, aligned(collect.size), worker, len(job.shares), collect.serial)
            self._recover(run, run.journal)
        return run

    def _commit(self, run: _JobProgress) -> None:
        assert run.journal is not None
        run.before = {key: self._table[key].copy() for key in self._state_keys}
        last = run.step - 1
        objects = {key: own[:, last] for key, own in run.private.items() if own.dtype.hasobject}
        entry = (objects, run.job.agent.save(last)) if run.step else None
        # An evaluation records no steps, so its log would only grow. Its latest entry goes with the state.
        kept, logged = (entry, None) if run.job.scores else (None, entry)
        run.journal.commit(run.step, (run.before, run.job.scores, kept), logged)

    def _recover(self, run: _JobProgress, journal: Journal) -> None:
        """Take over from the worker that this one has replaced, if that had begun."""
        if latest := journal.latest():
            run.step, (before, scores, kept) = latest[0], self._load(latest[1])
            run.job = run.job._replace(scores=scores)
            for key, values in before.items():
                self._table[key][...] = values
            entries = [(run.step - 1, kept)] if kept else enumerate(map(self._load, journal.entries()))
            for step, (objects, saved) in entries:
                run.job.agent.restore(step, saved)
                for key, values in objects.items():
                    run.private[key][:, step] = values

    def _store(self, objects: Objects) -> None:
        for key, env, data in objects.writes:
            row = env - self._envs.start
            if key is not None:
                self._table[key][row] = self._load(data) if data else None
                continue
            for each in self._objects:
                self._table[final(each)][row] = self._table[each][row]


@dataclass
class _JobProgress:
    """One rollout under way.

    Attributes:
        private: the columns that go to the parent in a message.
        starts: the resets that take the place of the step under way.
        failed: the rows that have yet to finish the step under way, because their envs have failed.
        before: with `max_restarts`, the rows as they were before that step.
    """

    job: Job
    steps: int
    recorder: Recorder | None
    private: dict[Key, np.ndarray]
    step: int = 0
    policy_seconds: float = 0.0
    starts: Starts | None = None
    failed: set[int] = field(default_factory=set)
    journal: Journal | None = None
    before: dict[Key, np.ndarray] = field(default_factory=dict)


class Staging:
    """Lets a worker with many envs record a job step by step in adjacent memory.

    In a column `[N, T]`, the narrow rows of one step lie in N cache lines, which push the envs' own data out
    of the caches. So they are gathered as `[T, N]`, and transposed once at the end. The memory is kept from
    one rollout to the next, since faulting in new pages is slow.
    """

    def __init__(self) -> None:
        self._rollout = Table()
        self._staged: dict[Key, np.ndarray] = {}

    def begin(self, rollout: Table) -> Table:
        """Return a table to fill in the place of `rollout`."""
        kept, self._staged, self._rollout = self._staged, {}, rollout
        for key, column in rollout.items():
            if _is_worth_staging(column):
                envs, steps, *shape = column.shape
                if key not in kept or kept[key].shape != column.shape:
                    steps_first = np.empty((steps, envs + _PADDING_ROWS, *shape), column.dtype)
                    kept[key] = steps_first[:, :envs].swapaxes(0, 1)
                self._staged[key] = kept[key]
        return Table(rollout | self._staged)

    def finish(self) -> None:
        """Copy what has been staged into the rollout."""
        rollout, self._rollout = self._rollout, Table()
        for key in self._staged.keys() & rollout.keys():
            _as_items(rollout[key])[...] = _as_items(self._staged[key])


def _is_worth_staging(column: np.ndarray) -> bool:
    is_small = not column.dtype.hasobject and 0 < column.nbytes <= _MAX_STAGED_BYTES
    return is_small and len(column) >= _MIN_STAGED_ENVS and column[:1, :1].nbytes in _STAGED_ROW_BYTES


def _as_items(column: np.ndarray) -> np.ndarray:
    """Return a view `[N, T]` in which each row is one item."""
    return column.reshape(*column.shape[:2], -1).view(f"V{column[:1, :1].nbytes}")[..., 0]


def _load_job(collect: Collect) -> Job:
    if isinstance(collect.job, bytes):
        return blocks.load(memoryview(bytearray(collect.job)))
    assert collect.job is not None
    with collect.job.open() as file:
        # All workers share these pages, and so the weights, until one writes to them.
        return blocks.load(memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)))
