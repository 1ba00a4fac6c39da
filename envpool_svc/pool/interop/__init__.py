"""The faces: a pool behind the interface of Gymnasium, Stable-Baselines3 or TorchRL.

Each face is a module of its own, so that using one does not import the others' libraries.
"""

from __future__ import annotations

import importlib.util
from typing import TYPE_CHECKING, Any, Literal, Protocol, TypedDict, TypeVar

from envpool_svc.common import require_choice

if TYPE_CHECKING:
    import os
    from collections.abc import Callable, Iterable, Mapping, Sequence

    import torch


class _PoolCalls(Protocol):
    """What a face uses of AsyncEnvPool, which imports the faces and so cannot be imported by them."""

    @property
    def num_workers(self) -> int: ...
    def state_dict(self) -> dict[str, Any]: ...
    @property
    def load_state_dict(self) -> Callable[..., None]: ...
    def close(self) -> None: ...


Pool = TypeVar("Pool", bound=_PoolCalls)


class PoolOptions(TypedDict, total=False):
    """The keywords that PoolVectorEnv and PoolVecEnv pass on to AsyncEnvPool, which describes them."""

    num_workers: int | None
    num_envs: int | None
    batched: bool
    env_kwargs: Mapping[str, Any] | Sequence[Mapping[str, Any]] | None
    device: torch.device | str | int
    info_keys: Iterable[str] | Mapping[str, Any]
    extra_keys: Literal["raise", "carry"]
    validate: Literal["shape", "full"]
    start_timeout: float | None
    step_timeout: float | None
    close_timeout: float | Literal["auto"] | None
    max_restarts: int
    worker_init: Callable[[], object] | None
    worker_imports: Iterable[str]
    threads_per_worker: int | None
    worker_output: Literal["once", "inherit"]
    sync_timing: bool
    concurrent: bool
    record_crashes: bool | str | os.PathLike[str]
    cluster: Literal["ray"] | None
    cluster_resources: Mapping[str, float] | None


def start_method_for(argument: str, method: str | None) -> Literal["forkserver", "spawn"] | None:
    """Return the pool's `start_method`. "fork" is its default, since a pool never forks the caller."""
    require_choice(argument, method, (None, "fork", "forkserver", "spawn"))
    return "spawn" if method == "spawn" else "forkserver" if method == "forkserver" else None


def require_extra(module: str, extra: str, title: str = "") -> None:
    """Raise ModuleNotFoundError, with the install command, unless `module` can be imported."""
    if importlib.util.find_spec(module) is None:
        raise ModuleNotFoundError(
            f"This needs {title or module}, which is not installed. Run: pip install 'envpool-svc[{extra}]'",
            name=module,
        )
