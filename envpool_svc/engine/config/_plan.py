"""Which factory makes each env, in which worker, and the pickles that carry the factories there."""

from __future__ import annotations

import contextlib
import functools
import itertools
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from envpool_svc.common import notice, require_count
from envpool_svc.engine.config._pickling import Pickled, name_of
from envpool_svc.process import registry as _registry
from envpool_svc.process import script
from envpool_svc.protocol import limits
from envpool_svc.protocol.machine import usable_cpus
from envpool_svc.protocol.messages import Recipe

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
        # For each worker, the envs for which it calls a factory. A batch is made for its first.
        self._owners = [share[:1] for share in self.shares] if batched else self.shares
        owners = list(itertools.chain.from_iterable(self._owners))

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
        make = _registry.make_batch if batched else _registry.make
        self.factories = [functools.partial(make, f) if isinstance(f, str) else f for f in distinct]
        self.kwargs, kwargs_choices = _distinct(kwargs)
        self.choices = dict(zip(owners, zip(factory_choices, kwargs_choices, strict=True), strict=True))
        if not num_workers and any(self.kwargs):
            # Each env gets a copy of its arguments here too, but they need not be picklable.
            with contextlib.suppress(TypeError):
                copied = [Pickled("env_kwargs", dict(kwargs)) for kwargs in self.kwargs]
                self._warn([copied[choice] for choice in kwargs_choices])

    def recipe(self) -> Recipe:
        """Pickle what workers need, and warn of what their copies will not do.

        Raises:
            TypeError: something cannot be pickled. The message names it.
        """
        factories = [Pickled(f"The factory {name_of(factory)}", factory) for factory in self.factories]
        kwargs = [Pickled("env_kwargs", dict(kwargs)) for kwargs in self.kwargs]
        # A worker loads each factory once, and the arguments once for each env.
        copies = [kwargs[choice] for _, choice in self.choices.values()]
        copies += [factories[at] for share in self._owners for at in {self.choices[env][0] for env in share}]
        init = self.worker_init and Pickled(f"worker_init {name_of(self.worker_init)}", self.worker_init)
        copies += [init] * self.num_workers if init else []
        self._warn(copies)
        named = _registry.entry_modules(pickled.data for pickled in copies)
        named.update(*(pickled.modules for pickled in set(copies)))
        return Recipe(
            range(self.num_envs),
            [pickled.data for pickled in factories],
            [pickled.data for pickled in kwargs],
            self.choices,
            init.data if init else None,
            _registry.export(self._dump_registration),
            script.capture(named),
            self.worker_imports,
            batched=self.batched,
        )

    def _warn(self, copies: list[Pickled]) -> None:
        for text in self._warnings(Counter(copies)):
            notice(text, stacklevel=_levels_to_caller())

    def _warnings(self, copies: Counter[Pickled]) -> Iterator[str]:
        generators: Counter[int] = Counter()
        for pickled, count in copies.items():
            yield from pickled.losses()
            for identity, text in pickled.generators(self.num_envs).items():
                generators[identity] += count
                if generators[identity] - count < 2 <= generators[identity]:
                    yield text

    def _dump_registration(self, what: str, spec: object) -> tuple[bytes, list[str]]:
        pickled = Pickled(what, spec)
        return pickled.data, list(self._warnings(Counter({pickled: self.num_workers})))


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


def _levels_to_caller() -> int:
    """Return the `stacklevel` at which this function's caller names the first line outside the library."""
    frame, levels = sys._getframe(1), 1
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("envpool_svc."):
        frame, levels = frame.f_back, levels + 1
    return levels
