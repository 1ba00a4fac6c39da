"""The worker's half of `state_dict`, `load_state_dict` and `clone`. Each function is a remote call."""

from __future__ import annotations

import contextlib
import pickle
import zlib
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

from envpool_svc.common import unpickle
from envpool_svc.envs import snapshots
from envpool_svc.errors import EnvPoolError
from envpool_svc.protocol.messages import pack
from envpool_svc.runner import generators

_NO_WORKERS = (
    "its env had drawn from a global random generator, which with num_workers=0 is the script's and is not "
    "set. Load it into a pool with workers"
)


class Builder:
    """Builds the envs of one worker, and notes what each was like then. A snapshot needs that.

    Attributes:
        worker_states: those of the worker's own generators, after its imports and `worker_init`.
    """

    worker_states: ClassVar[Any] = None

    def __init__(self) -> None:
        self._origins = snapshots.Origins()
        self.settle = self._origins.settle

    def build(self, index: int, make: Any, finish: Callable[[Any], Any]) -> Any:
        """Return `finish(make)`, where `make` is from `Factories.bind`. Call `settle` after the last env."""
        from envpool_svc.envs.internal import global_generators  # The caller must not import Gymnasium.

        if Builder.worker_states is None and (of_worker := generators.save_generators(None, of_worker=True)):
            Builder.worker_states = of_worker["states"]
        read = own.save if (own := generators.current()) else global_generators
        return self._origins.build(index, lambda: finish(make), make.arguments, read)

    def build_alone(self, index: int, make: Any, finish: Callable[[Any], Any]) -> Any:
        """Return what `build` does, for an env that has no neighbours."""
        env = self.build(index, make, finish)
        self.settle()
        return env


class Refusal(NamedTuple):
    """Why an env cannot be saved or loaded. It is an answer, since a traceback would add nothing."""

    reason: str


def save_env(env: Any, attributes: dict[str, bytes]) -> tuple[bytes, dict[str, Any]] | Refusal:
    """Return the env's snapshot, and its entries in the pool's part of a state.

    The snapshot is compressed, since MuJoCo's is mostly zeros and flat textures. `attributes` has the pickled
    arguments of each `set_attr`.
    """
    try:
        snapshot = zlib.compress(pickle.dumps(snapshots.capture(env), 4), 1)
        stored = {name: snapshots.dumps(unpickle(data)) for name, data in attributes.items()}
    except (EnvPoolError, pickle.PicklingError) as error:
        return Refusal(str(error))
    return snapshot, {"attributes": stored, "generators": generators.save_generators(env)}


def save_worker(env: Any) -> dict[str, Any] | None:
    """Return the state of the global generators that a policy in the env's worker draws from, or None."""
    saved = generators.save_generators(env, of_worker=True)
    return saved and saved | {"has_policy_drawn": saved["states"] not in ({}, Builder.worker_states)}


def packages(env: Any) -> set[str]:
    """Return the packages whose classes a state may hold without being trusted."""
    return snapshots.trust_for(env, is_total=False).packages


def check_env(env: Any, snapshot: bytes, saved: dict[str, Any], trusted: bool, is_clone: bool) -> Any:
    """Try all of `load_env` that changes nothing. `saved` has the env's attributes, infos and generators.

    Return a Refusal. Or return `saved` with ordinary pickles, which hold only what `trusted` allows.
    """
    trust = snapshots.trust_for(env, trusted)
    if saved["generators"] and saved["generators"]["states"] and not generators.current():
        return Refusal(_NO_WORKERS)
    try:
        snapshots.prepare_restore(env, _opened(snapshot), trust, is_clone=is_clone)
        attributes = {name: pack(snapshots.loads(data, trust)) for name, data in saved["attributes"].items()}
    except (EnvPoolError, pickle.UnpicklingError) as error:
        return Refusal(str(error))
    infos: list[dict[str, bytes]] = [{} for _ in saved["infos"]]
    for info, stored in zip(infos, saved["infos"], strict=True):
        for key, data in stored.items():
            with contextlib.suppress(Exception):  # An info decides no step.
                info[key] = pack(snapshots.loads(data, trust))
    return saved | {"attributes": attributes, "infos": infos}


def load_env(env: Any, snapshot: bytes, saved: dict[str, Any], trusted: bool, is_clone: bool) -> None:
    """Restore what `check_env` has passed. `saved` is what it returned."""
    # A layer's own `state_dict` may know nothing of these.
    for arguments in saved["attributes"].values():
        env.set_wrapper_attr(*unpickle(arguments))
    snapshots.prepare_restore(env, _opened(snapshot), snapshots.trust_for(env, trusted), is_clone=is_clone)()
    generators.load_generators(env, saved["generators"])


def _opened(snapshot: bytes) -> snapshots.Snapshot:
    return snapshots.upgrade_snapshot(snapshots.loads(zlib.decompress(snapshot), snapshots.Trust(False)))
