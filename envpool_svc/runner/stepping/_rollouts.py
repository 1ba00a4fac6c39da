"""Runs a whole rollout in the worker: a loop over Episodes that records each step in a table `[N, T]`."""

from __future__ import annotations

import mmap
import traceback
from collections.abc import Callable, Sequence
from time import perf_counter
from typing import Any

import numpy as np

from envpool_svc.common import numbered, plain
from envpool_svc.errors import EnvPoolError
from envpool_svc.protocol import AUTORESET, RESTARTED, WHOLE_INFO, Layout, Recorder, Table, blocks, final
from envpool_svc.protocol.messages import Caught, Collect, Collected, Objects, pack
from envpool_svc.protocol.segment import IMPORT, POLICY
from envpool_svc.runner.jobs import Job, Result, recorded_fields
from envpool_svc.runner.stepping._episodes import Episodes
from envpool_svc.runner.stepping._faults import Faults
from envpool_svc.runner.stepping._journal import Journal
from envpool_svc.runner.stepping._staging import Staging

_SECONDS_BETWEEN_LOOKS = 0.005  # This is how soon a worker notices that the parent wants it to stop.


class Rollouts:
    """While there is a `collect`, a step from the parent runs that whole rollout.

    The envs are in flight until it is over. An env's fault pauses it. A restart sends that env its step
    again, as it always does, and the rollout then goes on from the marked row.

    Args:
        has_request: whether the parent has sent anything, which it does only to stop the rollout.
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
        self.collect: Collect | None = None
        self._episodes, self._layout, self._faults, self._envs = episodes, layout, faults, envs
        self._table, self._outbox, self._has_request, self._load = (
            faults.table,
            faults.outbox,
            has_request,
            load,
        )
        self._emit = faults.outbox.emit
        self._objects = layout.object_keys
        self._state_keys = [field.key for field in layout.current] + [WHOLE_INFO]
        self._mappings: dict[int, mmap.mmap] = {}  # Blocks are used again, and mapping their pages is slow.
        self._staging = Staging()
        self._run: _Run | None = None

    def expect(self, collect: Collect | None) -> None:
        """Drop any rollout under way, and have the next step start this one."""
        self.collect, self._run = collect, None
        self._outbox.emit = self._emit  # Without workers, Ctrl-C may have kept `step` from restoring it.
        if collect:
            self._mappings = {
                inode: own for inode, own in self._mappings.items() if inode in collect.reusable
            }

    def close(self) -> None:
        """Let go of all shared memory, which matters where the worker is the caller's own process."""
        self._mappings, self._staging, self._run = {}, Staging(), None

    def step(self, mode: int, rows: Sequence[int] | None = None) -> None:
        """Start the rollout, or go on with it now that the failed envs `rows` have been rebuilt."""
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
        where = f"in the worker of {numbered('env', self._envs)}"
        text = "".join(traceback.format_exception(error))
        text = (
            f"The rollout, or what its policy set, cannot be stored {where}:\n{text}The pool is still usable."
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
            if run.step == job.steps or (rows is not None and not len(rows)):
                self._staging.finish()
                return Result(run.private, job.agent.save(None), job.scores, run.policy_seconds)
            if rows is not None and len(rows) == len(self._envs):
                rows = None
            if (began := faults.show(0, POLICY)) > look_at:
                if self._has_request():
                    return None
                look_at = began + _SECONDS_BETWEEN_LOOKS
            job.agent.act(run.step, rows)
            run.policy_seconds += perf_counter() - began
            if not self._take_step(run, None if rows is None else rows.tolist()):
                return None

    def _take_step(self, run: _Run, rows: Sequence[int] | None) -> bool:
        """Step `rows`. Once no env is left that has failed in this step, record it, and return True."""
        self._episodes.step(AUTORESET, rows)
        if self._outbox.writes:
            self._outbox.flush()
        if self._faults.failed or run.failed:
            run.failed.update(env - self._envs.start for env in self._faults.failed)
            return False
        if run.recorder:
            run.recorder.record(None, run.step)
        elif run.job.scores:
            run.job.scores.add(self._table, self._envs)
        run.step += 1
        return True

    def _repeat_step(self, run: _Run, rows: Sequence[int]) -> bool:
        # The restart has put back the rows from before the whole rollout, and not those before this step.
        if torn := [row for row in rows if not self._episodes.lacks_only_reset(row)]:
            for key, values in run.before.items():
                self._table[key][torn] = values[torn]
        run.failed.difference_update(rows)
        return self._take_step(run, rows)

    def _start(self) -> _Run:
        collect, envs = self.collect, self._envs
        assert collect is not None
        self._faults.show(0, IMPORT)
        try:
            job, table, file = self._open(collect)
        except OSError as error:
            raise EnvPoolError(f"A worker cannot open the rollout's shared memory: {error}", envs) from error
        for key, values in job.objects.items():
            self._table[key][:] = values[envs.start : envs.stop]
        # A replacement for this worker would need each step in the shared table at once.
        filled = table if RESTARTED in self._table else self._staging.begin(table)
        job.agent.start(self._layout, self._table, filled, envs, job.steps)
        private = {key: column for key, column in table.items() if column.dtype.hasobject}
        run = _Run(
            job,
            None if job.scores else Recorder(self._layout, self._table, filled),
            dict(table) if isinstance(collect.job, bytes) else private,
        )
        if RESTARTED in self._table:
            run.journal = Journal(file, envs.start, collect.serial)
            self._recover(run, run.journal)
        else:
            file.close()
        return run

    def _open(self, collect: Collect) -> tuple[Job, Table, Any]:
        if isinstance(collect.job, bytes):
            job: Job = blocks.load(memoryview(bytearray(collect.job)))
        else:
            with collect.job.open() as file:
                # All workers share these pages, and so the weights, until one writes to them.
                job = blocks.load(memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)))
        assert collect.block is not None
        file = collect.block.open()
        if collect.block.inode not in self._mappings:
            self._mappings[collect.block.inode] = mmap.mmap(file.fileno(), collect.size)
        fields, shape = recorded_fields(self._layout, job.scores), (self._layout.num_envs, job.steps)
        table = Table.allocate(fields, shape, self._mappings[collect.block.inode])
        return job, table.part(slice(self._envs.start, self._envs.stop)), file

    def _commit(self, run: _Run) -> None:
        assert run.journal is not None
        run.before = {key: self._table[key].copy() for key in self._state_keys}
        last = run.step - 1
        objects = {key: own[:, last] for key, own in run.private.items() if own.dtype.hasobject}
        entry = (objects, run.job.agent.save(last)) if run.step else None
        # An evaluation records no steps, so its log would only grow. Its latest entry goes with the state.
        kept, logged = (entry, None) if run.job.scores else (None, entry)
        run.journal.commit(run.step, (run.before, run.job.scores, kept), logged)

    def _recover(self, run: _Run, journal: Journal) -> None:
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


class _Run:
    """One rollout under way.

    Attributes:
        private: the columns that go to the parent in a message.
        failed: the rows that have yet to finish the step under way, because their envs have failed.
        before: with `max_restarts`, the rows as they were before that step.
    """

    def __init__(self, job: Job, recorder: Recorder | None, private: dict[Any, np.ndarray]) -> None:
        self.job, self.recorder, self.private = job, recorder, private
        self.step, self.policy_seconds = 0, 0.0
        self.failed: set[int] = set()
        self.journal: Journal | None = None
        self.before: dict[Any, np.ndarray] = {}
