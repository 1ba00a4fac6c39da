"""Which factory makes each env, in which worker, and the pickles that carry the factories there."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import cloudpickle

from envpool_svc.common import require_count
from envpool_svc.exchange import limits
from envpool_svc.exchange.machine import usable_cpus
from envpool_svc.exchange.messages import Recipe
from envpool_workers import registry as _registry

Factory = Callable[..., Any]


class Plan:
    """Which factory and arguments make each env, and which envs each worker has."""

    def __init__(
        self,
        make_env: Factory | Iterable[Factory] | str,
        num_workers: int | None,
        num_envs: int | None,
        env_kwargs: Mapping[str, Any] | Sequence[Mapping[str, Any]] | None,
        worker_init: Callable[[], object] | None,
    ) -> None:
        if num_workers is not None:
            num_workers = require_count("num_workers", num_workers, least=0)
            limits.require("workers", num_workers, limits.WORKERS)
        if worker_init is not None and not callable(worker_init):
            raise TypeError(f"worker_init must be callable, not {type(worker_init).__name__}")
        several = None if isinstance(make_env, str) or callable(make_env) else _factory_list(make_env)
        if num_envs is None:
            num_envs = len(several) if several is not None else num_workers or 1
        num_envs = require_count("num_envs", num_envs)
        limits.require("envs", num_envs, limits.ENVS)
        if num_workers is None:
            num_workers = min(usable_cpus(), num_envs)
        if num_envs < num_workers:
            raise ValueError(f"{num_workers} workers need at least as many envs, but there are {num_envs}")

        factories = several if several is not None else [make_env] * num_envs
        kwargs = [env_kwargs or {}] * num_envs if isinstance(env_kwargs, Mapping | None) else list(env_kwargs)
        for name, values in (("make_env", factories), ("env_kwargs", kwargs)):
            if len(values) != num_envs:
                raise ValueError(f"{name} has {len(values)} entries, but there are {num_envs} envs")
        if not all(isinstance(entry, Mapping) for entry in kwargs):
            raise TypeError("env_kwargs must be a dict, or a sequence of one dict an env")

        self.num_envs = num_envs
        self.num_workers = num_workers
        self.worker_init = worker_init
        distinct, factory_choices = _distinct(factories)
        self.factories = [functools.partial(_registry.make, f) if isinstance(f, str) else f for f in distinct]
        self.kwargs, kwargs_choices = _distinct(kwargs)
        self.choices = list(zip(factory_choices, kwargs_choices, strict=True))
        share, extra = divmod(num_envs, max(num_workers, 1))
        starts = [worker * share + min(worker, extra) for worker in range(max(num_workers, 1) + 1)]
        self.shares = list(map(range, starts, starts[1:]))

    def recipe(self) -> Recipe:
        """Pickle what workers need.

        Raises:
            TypeError: something cannot be pickled. The message names it.
        """
        return Recipe(
            range(self.num_envs),
            [_pickled(f"The factory {_name(factory)}", factory) for factory in self.factories],
            [_pickled("env_kwargs", dict(kwargs)) for kwargs in self.kwargs],
            self.choices,
            self.worker_init and _pickled(f"worker_init {_name(self.worker_init)}", self.worker_init),
            _registry.export(),
        )


def _factory_list(make_env: Any) -> list[Any]:
    factories = list(make_env) if isinstance(make_env, Iterable) else [make_env]
    for factory in factories:
        if not (callable(factory) or isinstance(factory, str)):
            raise TypeError(
                "make_env must be a callable, a sequence of them, or a Gymnasium id, but it holds a "
                f"{type(factory).__name__}. Pass a function that builds the env, such as `lambda: MyEnv()`."
            )
    return factories


def _distinct(values: Sequence[Any]) -> tuple[list[Any], list[int]]:
    by_identity = {id(value): value for value in values}
    places = {identity: place for place, identity in enumerate(by_identity)}
    return list(by_identity.values()), [places[id(value)] for value in values]


def _name(function: object) -> str:
    function = getattr(function, "func", function)
    code = getattr(function, "__code__", None)
    place = f" ({code.co_filename}:{code.co_firstlineno})" if code else ""
    return f"{getattr(function, '__qualname__', type(function).__name__)}{place}"


def _pickled(what: str, value: object) -> bytes:
    try:
        return cloudpickle.dumps(value)
    except Exception as error:
        culprits = ", ".join(repr(name) for name, part in _named_parts(value) if not _can_pickle(part))
        raise TypeError(
            f"{what} cannot be sent to a worker{f', because of {culprits}' if culprits else ''}: {error}. "
            "Create that object inside the factory."
        ) from error


def _named_parts(value: Any) -> list[tuple[str, object]]:
    if isinstance(value, dict):
        return list(value.items())
    if isinstance(value, functools.partial):
        return [*_named_parts(value.func), *value.keywords.items()]
    if not inspect.isfunction(value):
        return list(getattr(value, "__dict__", {}).items())
    variables = inspect.getclosurevars(value)
    return [*variables.nonlocals.items(), *variables.globals.items()]


def _can_pickle(value: object) -> bool:
    try:
        cloudpickle.dumps(value)
    except Exception:
        return False
    return True
