"""Streams a run's transitions to a directory that `ReplayBuffer.load` opens."""

from __future__ import annotations

import contextlib
import os
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
from tensordict import TensorDictBase

from envpool_svc.errors import PoolStateError
from envpool_svc.replay import _chains, _manifest, _values
from envpool_svc.replay._format import CHUNK_BYTES, Lengths, Tables
from envpool_svc.replay._layout import ENV_INDEX, Layout, Rows, check_batch

_SECONDS_BETWEEN_COMMITS = 1.0
_MAX_PENDING_BATCHES = 512


class _Progress(NamedTuple):
    """All that a flush changes. It is replaced whole, so Ctrl-C finds it either before or after."""

    tables: Tables
    lengths: Lengths
    tails: np.ndarray
    pending: list[Rows]


class RunWriter:
    """A context manager that appends transitions to `path`, holding at most about 8 MiB of them.

    From the end of the constructor on, the directory can always be loaded. After `close`, it has every
    append that returned, and all or none of one that was interrupted. If the process is killed, it
    lacks about the last second of appends.

    Raises:
        FileExistsError: `path` already holds a run or a saved buffer, or is a file.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser().absolute()
        self.path.mkdir(parents=True, exist_ok=True)
        self._closed = False
        self._pending_bytes = 0
        self._committed_at = time.monotonic()
        with contextlib.ExitStack() as stack:
            stack.enter_context(_manifest.running(self.path))
            self._progress = self._begin(None)
            self._release = stack.pop_all().close

    def __enter__(self) -> RunWriter:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def rows(self) -> int:
        """The number of transitions on disk: after `close`, all but the lost and the skipped ones."""
        return self._progress.lengths["previous"]

    def append(self, transitions: TensorDictBase) -> None:
        """Add transitions `[n]` or `[N, T]`. It raises as `ReplayBuffer.extend` and `save` do."""
        if self._closed:
            raise PoolStateError(f"The run in {str(self.path)!r} is closed.")
        check_batch(transitions)
        if not transitions.batch_size.numel():
            return
        layout = self._progress.tables.layout or Layout.of(transitions)
        rows = {key: array.copy() for key, array in _values.encode(layout.flatten(transitions)).items()}
        if not len(rows[ENV_INDEX]):
            return
        _chains.env_indices(rows)
        if self._progress.tables.layout is None:
            self._progress = self._begin(layout)
        self._progress.pending.append(rows)
        for array in rows.values():
            self._pending_bytes += sum(map(len, array.flat)) if array.dtype == object else array.nbytes
        if (
            self._pending_bytes >= CHUNK_BYTES
            or len(self._progress.pending) >= _MAX_PENDING_BATCHES
            or time.monotonic() - self._committed_at >= _SECONDS_BETWEEN_COMMITS
        ):
            self._flush()

    def close(self) -> None:
        """Write what is pending. Ctrl-C meanwhile is raised once that is done. It can be repeated."""
        try:
            self._closed = True
            self._flush()
        except KeyboardInterrupt:
            self.close()
            raise
        finally:
            self._release()

    def _begin(self, layout: Layout | None) -> _Progress:
        # Once published, the tables need no lock, since no save replaces a run that is under way.
        with _manifest.new_tables(self.path, layout) as tables:
            lengths = tables.begin()
            tables.commit(lengths, durable=True)
            _manifest.publish(tables, {})
        return _Progress(tables, lengths, _chains.NO_TAILS, [])

    def _flush(self) -> None:
        tables, lengths, tails, pending = self._progress
        if pending:
            rows = {key: np.concatenate([batch[key] for batch in pending]) for key in pending[0]}
            links = _chains.link(rows, lengths["previous"], tails)
            lengths = tables.append(lengths, *links.to_store(rows))
            self._progress = _Progress(tables, lengths, links.tails, [])
        # Tables with no layout never change, and an interrupted first append may have replaced them.
        if tables.layout is not None:
            tables.commit(lengths)
        self._pending_bytes = 0
        self._committed_at = time.monotonic()
