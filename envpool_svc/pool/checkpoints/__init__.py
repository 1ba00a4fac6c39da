"""Saves a pool's state, loads one, and clones envs. Nothing here is public."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from envpool_svc.common import numbered, plain
from envpool_svc.engine import DUE, FINISHED, NEED_RESET, READY, Engine, calls
from envpool_svc.envs.snapshots import Trust
from envpool_svc.errors import EnvPoolError
from envpool_svc.pool.checkpoints import _format
from envpool_svc.protocol import METERS, Meter, Rows
from envpool_svc.protocol.messages import pack
from envpool_svc.runner import generators, saving

_Result = TypeVar("_Result")
_Saved = dict[str, Any]

_SAVE, _LOAD, _CLONE = "state_dict()", "load_state_dict()", "clone()"


def save(engine: Engine, save_front: Callable[[], Any]) -> _format.State:
    """Return the pool's state, with what `save_front` returns as its "front". The caller holds the lock."""

    def gather() -> _format.State:
        engine.require(None, *NEED_RESET, beside_stream=True)
        snapshots, envs = _save_envs(engine, None, _SAVE)
        pool = {
            "envs": envs,
            "generators": calls.apply(engine, _first_envs(engine), saving.save_worker, label=_SAVE),
            "streams": [_save_streams(engine, env) for env in engine.units.owners(None)],
            "shares": list(map(len, engine.shares)),
            "entropy": dict(engine.seeds.entropy),
            "front": save_front(),
        }
        return _format.encode(engine, snapshots, pool)

    # A signal handler that stepped the envs meanwhile would leave a state whose parts do not fit together.
    return engine.hold(_SAVE, _without_restarts, engine, gather)


def _trust_of(engine: Engine, trusted: bool) -> Trust:
    """Return what the caller's process may build from a state."""
    if type(trusted) is not bool:
        raise TypeError(f"trusted must be True or False, not {trusted!r}")
    engine.require(None, DUE, *NEED_RESET)
    if trusted:
        return Trust(True)
    return Trust(False, set().union(*calls.apply(engine, None, saving.packages, label=_LOAD)))


def face_part(engine: Engine, state: Any, key: str, trusted: bool) -> Any:
    """Return the value that a face has pickled into a state under `key`, or None."""
    if not isinstance(state, Mapping) or key not in state:
        return None
    return _format.opened(lambda: state[key], _trust_of(engine, trusted))


def load(engine: Engine, state: Any, workers: int, trusted: bool = False) -> Any:
    """Make a pool of `workers` go on from `state`, and return its "front". The caller holds the lock."""
    snapshots, pool = _format.decode(engine, state, _trust_of(engine, trusted), workers)
    has_same_workers = pool["shares"] == list(map(len, engine.shares)) and workers > 0
    if not has_same_workers and any(each and each["has_policy_drawn"] for each in pool["generators"]):
        raise _format.refusal(
            "a policy has drawn random numbers in its workers, and other workers would draw other numbers. "
            f"Make the pool with num_workers={len(pool['shares'])}"
        )
    load_envs = _prepare_load(engine, None, snapshots, pool["envs"], _LOAD, trusted, _format.refusal)

    def hand_out() -> None:
        load_envs()
        for env, streams in zip(engine.units.owners(None), pool["streams"], strict=True):
            _load_streams(engine, env, streams)
        engine.seeds.entropy = dict(pool["entropy"]) if has_same_workers else {}
        if has_same_workers:
            arguments = [pack((each, True)) for each in pool["generators"]]
            calls.apply_each(engine, _first_envs(engine), generators.load_generators, arguments, _LOAD)

    _without_restarts(engine, hand_out)
    _resume(engine, None, pool["envs"])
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
    specs = [(each.observation, each.action) for each in engine.descriptions]
    if unlike := [env for env in rows.tolist() if specs[env] != specs[source]]:
        raise refusal(f"the specs of {numbered('env', unlike)} have other bounds", unlike)
    if not len(rows):
        return rows
    snapshots, envs = _without_restarts(engine, lambda: _save_envs(engine, own, _CLONE))
    snapshots, envs = snapshots * len(rows), envs * len(rows)
    _without_restarts(engine, _prepare_load(engine, rows, snapshots, envs, _CLONE, True, refusal))
    _resume(engine, rows, envs)
    return rows


def _without_restarts(engine: Engine, work: Callable[[], _Result]) -> _Result:
    """Return `work()`, which is done again after a restart, since its requests then met different envs."""
    while True:
        before = engine.restart_count
        result = work()
        if engine.restart_count == before:
            return result


def _save_envs(engine: Engine, rows: Rows, label: str) -> tuple[list[bytes], list[_Saved]]:
    """Return the snapshot of each env or batch, and what the pool and its worker keep about it."""
    owners, table = engine.units.owners(rows), engine.table
    arguments = [pack((engine.attributes.get(env, {}),)) for env in owners]
    answers = calls.apply_each(engine, rows, saving.save_env, arguments, label)
    if refused := _refused(engine, rows, answers):
        raise EnvPoolError(f"{label} cannot save {refused[0]}", refused[1])
    in_workers = calls.apply(engine, rows, "save", label=label)
    is_ready = np.zeros(engine.num_envs, np.bool_)
    is_ready[engine.envs_in(READY, FINISHED)] = True
    envs = []
    for env, (_, saved), kept in zip(owners, answers, in_workers, strict=True):
        own = _rows_of(engine, env)
        saved["columns"] = {
            field.key: copy.deepcopy(table[field.key][own]) for field in engine.layout.current
        }
        saved["return"], saved["is_ready"] = (
            table[METERS][own, Meter.RETURN].tolist(),
            bool(is_ready[own].all()),
        )
        envs.append(saved | {"origin": engine.seeds.origin(env), "infos": kept.pop("infos"), "kept": kept})
    return [snapshot for snapshot, _ in answers], envs


def _prepare_load(
    engine: Engine,
    rows: Rows,
    snapshots: list[bytes],
    envs: list[_Saved],
    label: str,
    trusted: bool,
    refusal: Callable[[str, Any], Exception],
) -> Callable[[], None]:
    """Raise `refusal` unless the envs can take what `_save_envs` returned. Return the function that loads it.

    From that function's start until `_resume`, the envs need a reset, and so they do if it fails.
    """

    def call(function: Any, parts: list[_Saved]) -> list[Any]:
        pairs = zip(snapshots, parts, strict=True)
        arguments = [pack((snapshot, part, trusted, label == _CLONE)) for snapshot, part in pairs]
        return calls.apply_each(engine, rows, function, arguments, label)

    stored = [{key: saved[key] for key in ("attributes", "infos", "generators")} for saved in envs]
    checked = call(saving.check_env, stored)
    if refused := _refused(engine, rows, checked):
        raise refusal(f"for {refused[0]}", refused[1])

    def load_envs() -> None:
        engine.abandon(rows)
        table, given = engine.table, []
        for env, saved, part in zip(engine.units.owners(rows), envs, checked, strict=True):
            own, shared = _rows_of(engine, env), {}
            for field in engine.layout.current:
                # Only a pool with `max_restarts` has the flag for a lost step.
                table[field.key][own] = value = copy.deepcopy(saved["columns"].get(field.key, False))
                if field.shared:
                    shared[field.key] = value
            table[METERS][own, Meter.RETURN] = saved["return"]
            engine.attributes[env] = dict(part["attributes"])
            engine.seeds.set_origin(env, *saved["origin"])
            # A worker on another machine has a table of its own.
            row = {"columns": shared, "return": saved["return"], "infos": part["infos"], **saved["kept"]}
            given.append(pack((row,)))
        calls.apply_each(engine, rows, "load", given, label)
        call(saving.load_env, checked)

    return load_envs


def _resume(engine: Engine, rows: Rows, envs: list[_Saved]) -> None:
    """Let those of the loaded envs step that could when they were saved."""
    sizes = [len(engine.units.envs_of(owner)) for owner in engine.units.owners(rows)]
    engine.resume(rows, np.repeat([saved["is_ready"] for saved in envs], sizes).tolist())


def _save_streams(engine: Engine, env: int) -> _Saved:
    """Return what a clone keeps as its own: its random actions, and what its later seeds follow from."""
    return {
        "actions": engine.random.save(env),
        "seed": engine.seeds.lasting.get(env),
        "is_temporary": env in engine.seeds.temporary,
    }


def _load_streams(engine: Engine, env: int, saved: _Saved) -> None:
    """Take in what `_save_streams` returned."""
    engine.random.load(env, saved["actions"])
    (engine.seeds.temporary.add if saved["is_temporary"] else engine.seeds.temporary.discard)(env)
    engine.seeds.lasting.pop(env, None)
    if saved["seed"] is not None:
        engine.seeds.lasting[env] = saved["seed"]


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


def _rows_of(engine: Engine, owner: int) -> int | slice:
    envs = engine.units.envs_of(owner)
    return slice(envs.start, envs.stop) if engine.layout.is_batched else owner


def _first_envs(engine: Engine) -> Rows:
    return engine.select([share.start for share in engine.shares])
