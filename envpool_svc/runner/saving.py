"""The worker's half of `state_dict`, `load_state_dict` and `clone`. Each function is a remote call."""

from __future__ import annotations

import pickle
import zlib
from typing import Any, NamedTuple

from envpool_svc.common import unpickle
from envpool_svc.envs.snapshots import capture, changed_versions, prepare_restore
from envpool_svc.errors import EnvPoolError


class Refusal(NamedTuple):
    """Why an env cannot be saved or loaded. It is an answer, since a traceback would add nothing."""

    reason: str


def save_env(env: Any) -> bytes | Refusal:
    """Return the env's snapshot. It is compressed, since MuJoCo's is mostly zeros and flat textures."""
    try:
        return zlib.compress(pickle.dumps(capture(env), 4), 1)
    except EnvPoolError as error:
        return Refusal(str(error))


def check_env(env: Any, saved: bytes, any_arguments: bool) -> list[str] | Refusal:
    """Try all of `load_env` that changes nothing, and return the packages whose versions have changed."""
    snapshot = pickle.loads(zlib.decompress(saved))
    try:
        prepare_restore(env, snapshot, any_arguments=any_arguments)
    except EnvPoolError as error:
        return Refusal(str(error))
    return changed_versions(snapshot)


def load_env(env: Any, saved: bytes, attributes: list[bytes]) -> None:
    """Restore a snapshot that `check_env` has passed. `attributes` are the arguments of each `set_attr`."""
    # A layer's own `state_dict` may know nothing of these.
    for arguments in attributes:
        env.set_wrapper_attr(*unpickle(arguments))
    prepare_restore(env, pickle.loads(zlib.decompress(saved)), any_arguments=True)()


def save_generators(env: Any) -> dict[str, Any] | None:
    """Return the global generators of the env's worker, or None in the caller's process."""
    generators = _generators()
    return generators.save() if generators else None


def load_generators(env: Any, saved: dict[str, Any]) -> None:
    """Set the global generators of the env's worker."""
    if generators := _generators():
        generators.load(saved)


def _generators() -> Any:
    # The parent imports this module to name its functions, and must not import Gymnasium with it.
    from envpool_svc.runner.generators import Generators

    return Generators.of_process
