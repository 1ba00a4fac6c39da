"""Gathers a pool's state from its workers and its own books, and hands one back out."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from envpool_svc.common import numbered, plain
from envpool_svc.engine import DUE, NEED_RESET, Engine, calls
from envpool_svc.errors import EnvPoolError
from envpool_svc.pool.checkpoints import _books, _format
from envpool_svc.protocol import Rows
from envpool_svc.protocol.messages import LoadRows, SaveRows, pack
from envpool_svc.runner import saving

_Result = TypeVar("_Result")

_SAVE, _LOAD, _CLONE = "state_dict()", "load_state_dict()", "clone()"
_OTHER_WORKERS = (
    "This state was saved with {} workers, whose global random generators had been drawn from. This pool has "
    "{}, so what envs or policies draw from those generators will differ."
)
_OTHER_VERSIONS = "This state was saved with {}. The envs may not go on as they would have."


def save(engine: Engine, save_front: Callable[[], Any]) -> _format.State:
    """Return the pool's state, with what `save_front` returns as its "front". The caller holds the lock."""
    engine.require(None, *NEED_RESET, beside_stream=True)

    def gather() -> tuple[list[Any], list[Any], list[Any]]:
        snapshots, envs = _save_envs(engine, None, _SAVE)
        return snapshots, envs, calls.apply(engine, _first_envs(engine), saving.save_generators, label=_SAVE)

    snapshots, envs, generators = _without_restarts(engine, gather)
    pool = {
        "schema": _books.schema(engine),
        "batches": _books.batches(engine),
        "envs": envs,
        "streams": [_books.save_streams(engine, env) for env in engine.units.owners(None)],
        "shares": _shares(engine),
        "generators": generators,
        "entropy": dict(engine.seeds.entropy),
        "front": save_front(),
    }
    return _format.encode(engine.num_envs, snapshots, pool)


def load(engine: Engine, state: Any, workers: int) -> Any:
    """Make a pool of `workers` go on from `state`, and return its "front". The caller holds the lock."""
    engine.require(None, DUE, *NEED_RESET)
    snapshots, pool = _format.decode(state, engine.num_envs)
    difference = _books.compare_batches(pool.get("batches"), _books.batches(engine))
    if difference := difference or _books.compare_schemas(pool["schema"], _books.schema(engine)):
        raise _format.refusal(difference)
    versions = _check_envs(engine, None, snapshots, _LOAD, _format.refusal)
    generators = [each for each in pool["generators"] if each]
    same_workers = pool["shares"] == _shares(engine) and len(generators) == workers
    # The warnings come first, so that a filter that makes them errors leaves the pool as it was.
    if versions:
        warnings.warn(_OTHER_VERSIONS.format(", ".join(versions)), stacklevel=3)
    if not same_workers and any(each["drawn"] for each in generators):
        warnings.warn(_OTHER_WORKERS.format(len(generators), workers), stacklevel=3)

    def hand_out() -> None:
        _load_envs(engine, None, snapshots, pool["envs"], _LOAD)
        for env, streams in zip(engine.units.owners(None), pool["streams"], strict=True):
            _books.load_streams(engine, env, streams)
        engine.seeds.entropy = dict(pool["entropy"]) if same_workers else {}
        if same_workers and generators:
            arguments = [pack((each,)) for each in generators]
            calls.apply_each(engine, _first_envs(engine), saving.load_generators, arguments, _LOAD)

    _without_restarts(engine, hand_out)
    _books.mark_ready(engine, None, pool["envs"])
    return pool["front"]


def clone(engine: Engine, source: Any, indices: Any) -> np.ndarray:
    """Make envs copies of env `source`, and return those that have changed. The caller holds the lock."""
    engine.require_single_envs("clone()")
    own = engine.select([source], "source")
    source = engine.listed(own)[0]
    rows = np.setdiff1d(engine.listed(engine.select(indices)), source).astype(np.intp)

    def refusal(reason: str, envs: Sequence[int]) -> EnvPoolError:
        return EnvPoolError(f"Env {source} cannot be cloned: {reason}. No env was changed.", envs)

    engine.require(np.append(rows, source), *NEED_RESET)
    if unlike := [env for env in rows.tolist() if not _books.has_same_specs(engine, env, source)]:
        raise refusal(f"the specs of {numbered('env', unlike)} have other bounds", unlike)
    if not len(rows):
        return rows
    saved = _without_restarts(engine, lambda: _save_envs(engine, own, _CLONE))
    snapshots, envs = (each * len(rows) for each in saved)
    _check_envs(engine, rows, snapshots, _CLONE, refusal)
    _without_restarts(engine, lambda: _load_envs(engine, rows, snapshots, envs, _CLONE))
    _books.mark_ready(engine, rows, envs)
    return rows


def _without_restarts(engine: Engine, work: Callable[[], _Result]) -> _Result:
    """Return `work()`, which is done again after a restart, since its requests then met different envs."""
    while True:
        before = engine.restart_count
        result = work()
        if engine.restart_count == before:
            return result


def _save_envs(engine: Engine, rows: Rows, label: str) -> tuple[list[Any], list[Any]]:
    """Return the snapshot of each env or batch, and what the pool and its worker keep about it."""
    snapshots = calls.apply(engine, rows, saving.save_env, label=label)
    if refused := _refused(engine, rows, snapshots):
        raise EnvPoolError(f"{label} cannot save {refused[0]}", refused[1])
    return snapshots, _books.save_envs(engine, rows, engine.request(label, rows, SaveRows))


def _check_envs(
    engine: Engine, rows: Rows, snapshots: list[bytes], label: str, refusal: Callable[[str, Any], Exception]
) -> list[str]:
    """Raise unless each env can take its snapshot. Return the packages whose versions have changed."""
    arguments = [pack((snapshot, label == _CLONE)) for snapshot in snapshots]
    answers = calls.apply_each(engine, rows, saving.check_env, arguments, label)
    if refused := _refused(engine, rows, answers):
        raise refusal(f"for {refused[0]}", refused[1])
    return sorted({version for answer in answers for version in answer})


def _load_envs(engine: Engine, rows: Rows, snapshots: list[bytes], envs: list[Any], label: str) -> None:
    """Load checked snapshots. Until `mark_ready`, the envs need a reset, as they do if this fails."""
    engine.abandon(rows)
    given = {
        env: pack(_books.load_env(engine, env, saved))
        for env, saved in zip(engine.units.owners(rows), envs, strict=True)
    }
    engine.request(label, rows, lambda own: LoadRows(own, [given[env] for env in own]))
    attributes = (list(saved["attributes"].values()) for saved in envs)
    arguments = [pack(each) for each in zip(snapshots, attributes, strict=True)]
    calls.apply_each(engine, rows, saving.load_env, arguments, label)


def _refused(engine: Engine, rows: Rows, answers: list[Any]) -> tuple[str, list[int]] | None:
    """Return the first refusal's envs and reason as text, and all the envs that refused."""
    pairs = zip(engine.units.owners(rows), answers, strict=True)
    reasons = {env: answer.reason for env, answer in pairs if isinstance(answer, saving.Refusal)}
    if not reasons:
        return None
    first = next(iter(reasons.values()))
    alike = _whole(engine, [env for env, reason in reasons.items() if reason == first])
    return plain(f"{numbered('env', alike)}: {first}"), _whole(engine, list(reasons))


def _whole(engine: Engine, owners: list[int]) -> list[int]:
    return list(engine.listed(engine.units.whole(np.array(owners))))


def _shares(engine: Engine) -> list[int]:
    return [len(share) for share in engine.shares]


def _first_envs(engine: Engine) -> Rows:
    return engine.select([share.start for share in engine.shares])
