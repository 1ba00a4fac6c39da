"""Checks a pool's arguments before any process starts, and packs what its workers need."""

from __future__ import annotations

import contextlib
import functools
import math
import numbers
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from envpool_svc.common import require_choice, require_count
from envpool_svc.objects.code import name_of
from envpool_svc.process import registry, script
from envpool_svc.process.captures import Capture, Captures, Packer
from envpool_svc.process.copies import Copies
from envpool_svc.process.launch import STILL_SECONDS, CloseLimits
from envpool_svc.protocol import limits
from envpool_svc.protocol.machine import usable_cpus
from envpool_svc.protocol.messages import Recipe
from envpool_svc.runner.factories import Factories, wants_index
from envpool_svc.specs import Composite, Unbounded

_LONGEST_CLOSE_SECONDS = 600.0
Factory = Callable[..., Any]


@dataclass(frozen=True)
class Options:
    """The settings of `AsyncEnvPool` that concern the engine."""

    info: Composite
    validate: str
    start_timeout: float | None
    step_timeout: float | None
    max_restarts: int
    start_method: str
    threads_per_worker: int | None
    worker_output: str
    close_timeout: float | Literal["auto"] | None = "auto"
    record_crashes: Any = False
    cluster: str | None = None
    cluster_resources: Mapping[str, float] | None = None
    concurrent: bool = False
    batched: bool = False

    def __post_init__(self) -> None:
        if self.batched and (self.concurrent or self.record_crashes):
            raise ValueError(
                f"{'concurrent' if self.concurrent else 'record_crashes'} works on single envs, so it does "
                "not go with batched=True. Leave it out, or make the pool from single envs."
            )
        require_choice("validate", self.validate, ("shape", "full"))
        require_choice("start_method", self.start_method, ("forkserver", "spawn"))
        require_choice("worker_output", self.worker_output, ("once", "inherit"))
        require_choice("cluster", self.cluster, (None, "ray"))
        require_choice("concurrent", self.concurrent, (False, True))
        require_count("max_restarts", self.max_restarts, least=0)
        if self.threads_per_worker is not None:
            require_count("threads_per_worker", self.threads_per_worker)
        for name in ("start_timeout", "step_timeout", *["close_timeout"] * (self.close_timeout != "auto")):
            seconds = getattr(self, name)
            if seconds is not None and not (
                isinstance(seconds, numbers.Real) and 0 < float(seconds) <= math.inf
            ):
                raise ValueError(f"{name} must be a positive number of seconds or None, not {seconds!r}")

    @property
    def close_seconds(self) -> float:
        """The time for an env's `close` that neither computes nor writes."""
        if self.close_timeout == "auto":
            return max(STILL_SECONDS, self.step_timeout or 0)
        return float(self.close_timeout or math.inf)

    @property
    def close_limits(self) -> CloseLimits:
        """The times for each env's `close`, and then for the worker's exit."""
        longest = _LONGEST_CLOSE_SECONDS if self.close_timeout == "auto" else 0
        return CloseLimits(self.close_seconds, max(self.close_seconds, longest))


def default_start_method() -> str:
    """Return `forkserver` where forking is safe, and `spawn` elsewhere."""
    return "forkserver" if sys.platform == "linux" else "spawn"


def info_spec(info_keys: Iterable[str] | Mapping[str, Any]) -> Composite:
    """Return the specs that `info_keys` declares. A bare name is a float64 scalar."""
    if not isinstance(info_keys, Mapping):
        names = [info_keys] if isinstance(info_keys, str) else info_keys
        info_keys = dict.fromkeys(names, Unbounded((), np.float64))
    for name in info_keys:
        if not isinstance(name, str):
            raise TypeError(f"info_keys takes names as strings, not {name!r}")
    return Composite(dict(info_keys))


class Plan:
    """Which factory and arguments make each env, and which envs each worker has."""

    def __init__(
        self,
        make_env: Factory | Iterable[Factory | str] | str,
        num_workers: int | None,
        num_envs: int | None,
        env_kwargs: Mapping[str, Any] | Sequence[Mapping[str, Any]] | None,
        worker_init: Callable[[], object] | None,
        worker_imports: Iterable[str] | str = (),
        batched: bool = False,
    ) -> None:
        if batched:
            _require_batchable(make_env, num_envs, env_kwargs)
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

        share, extra = divmod(num_envs, max(num_workers, 1))
        starts = [worker * share + min(worker, extra) for worker in range(max(num_workers, 1) + 1)]
        self.shares = list(map(range, starts, starts[1:]))
        # The envs for which a factory is called. A batch is made for its first.
        owners = starts[:-1] if batched else range(num_envs)

        factories = several if several is not None else [make_env] * len(owners)
        kwargs = (
            [env_kwargs or {}] * len(owners) if isinstance(env_kwargs, Mapping | None) else list(env_kwargs)
        )
        for name, values in (("make_env", factories), ("env_kwargs", kwargs)):
            if len(values) != len(owners):
                raise ValueError(f"{name} has {len(values)} entries, but there are {num_envs} envs")
        if not all(isinstance(entry, Mapping) for entry in kwargs):
            raise TypeError("env_kwargs must be a dict, or a sequence of one dict an env")

        if batched:
            kwargs = [{**own, "num_envs": len(share)} for own, share in zip(kwargs, self.shares, strict=True)]

        self.batched = batched
        self.num_envs = num_envs
        self.num_workers = num_workers
        self.worker_init = worker_init
        self.worker_imports = _module_names(worker_imports)
        distinct, factory_choices = _distinct(factories)
        make = registry.make_batch if batched else registry.make
        self.factories = [functools.partial(make, f) if isinstance(f, str) else f for f in distinct]
        self.kwargs, kwargs_choices = _distinct(kwargs)
        self.choices = dict(zip(owners, zip(factory_choices, kwargs_choices, strict=True), strict=True))

    def recipe(self) -> Recipe:
        """Pickle what workers need.

        Raises:
            TypeError: something cannot be pickled, or its copies would make envs alike. The message names it.
        """
        init = self.worker_init and Capture(
            f"worker_init {name_of(self.worker_init)}", self.worker_init, self.num_workers
        )
        packer = Packer.of(self._captures(registry.own())._replace(worker_init=init))
        return Recipe(
            range(self.num_envs),
            packer.pickles[: len(self.factories)],
            packer.pickles[len(self.factories) :],
            self.choices,
            packer.worker_init,
            packer.registrations,
            script.capture(packer),
            self.worker_imports,
            batched=self.batched,
        )

    def in_process(self, building: contextlib.ExitStack) -> tuple[Factories, Callable[[], object]]:
        """Return the factories for `num_workers=0`, and the function to call before them. See `Copies`."""
        first_kwargs = len(self.factories)
        places = {env: [factory, first_kwargs + kwargs] for env, (factory, kwargs) in self.choices.items()}
        specs = registry.own if len(places) > 1 else dict
        copy = functools.cache(lambda: Copies(self._captures(specs()), building))
        # The copies are made after `worker_init`, which may set what the factories capture.
        if not (init := self.worker_init):
            copy()
        return Factories.in_process(copy, places, self.batched, building), lambda: init and (init(), copy())

    def _captures(self, specs: dict[str, Any]) -> Captures:
        factory_uses, kwargs_uses = map(Counter, zip(*self.choices.values(), strict=True))
        takes_index = list(map(wants_index, self.factories))
        values = [
            Capture(f"The factory {name_of(each)}", each, uses, uses > 1 and not has_index)
            for each, uses, has_index in zip(self.factories, factory_uses.values(), takes_index, strict=True)
        ]
        values += [Capture("env_kwargs", dict(each), kwargs_uses[at]) for at, each in enumerate(self.kwargs)]
        return Captures(values, specs, self.num_envs, can_choose=any(takes_index) or len(values) > 2)


def _require_batchable(make_env: object, num_envs: int | None, env_kwargs: object) -> None:
    if num_envs is None:
        raise ValueError("batched=True needs num_envs, the number of envs in all the workers' batches")
    if not (isinstance(make_env, str) or callable(make_env)):
        raise TypeError(
            f"batched=True takes one factory or Gymnasium id, not a {type(make_env).__name__}. The factory "
            "is called once per worker, with `num_envs`, and with `env_index` if it has that parameter."
        )
    if not isinstance(env_kwargs, Mapping | None):
        raise TypeError("With batched=True, env_kwargs must be one dict for all batches")
    if env_kwargs and "num_envs" in env_kwargs:
        raise ValueError("With batched=True, the pool gives the factory num_envs: drop it from env_kwargs")


def _module_names(given: Iterable[str] | str) -> list[str]:
    names = [given] if isinstance(given, str) else list(given)
    for name in names:
        if not isinstance(name, str):
            raise TypeError(f"worker_imports takes the names of modules, such as 'torch', not {name!r}")
    # A policy is given TensorDicts, so a worker that runs one needs more than torch itself.
    return [*names, "envpool_svc.pool.rollouts"] if "torch" in names else names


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
