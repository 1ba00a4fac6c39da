"""Opens the pool that the command line describes."""

from __future__ import annotations

import argparse
import contextlib
import inspect
from collections.abc import Iterator
from typing import Any

from envpool_svc.cli._outcome import Outcome, WrongCall, with_flags
from envpool_svc.cli._sources import Factory, Source, Wrapper
from envpool_svc.errors import EnvPoolError
from envpool_svc.pool import AsyncEnvPool
from envpool_svc.protocol import limits


@contextlib.contextmanager
def open_pool(
    options: argparse.Namespace,
    outcome: Outcome,
    rendering: int = 0,
    wrapper: Wrapper | None = None,
    **overrides: Any,
) -> Iterator[AsyncEnvPool]:
    """Give a pool with each setting that `options` has, and add its warnings to `outcome` at the end.

    The first `rendering` envs can render. `wrapper` is applied to each single env, in its worker.
    """
    names = inspect.signature(AsyncEnvPool).parameters
    settings = {name: value for name, value in vars(options).items() if name in names} | overrides
    if settings["num_workers"] == 0 and options.command != "run":
        settings["step_timeout"] = None  # These commands have one by default, and it needs workers.
    source = Source.of_env(options.env, settings["batched"], options.python)
    num_envs = settings["num_envs"] or settings["num_workers"] or 1
    limits.require("envs", num_envs, limits.ENVS)
    factories = [Factory(source, renders=True, wrapper=wrapper)] * min(rendering, num_envs)
    factories += [Factory(source, wrapper=wrapper)] * (num_envs - len(factories))
    settings["num_envs"] = num_envs
    with refusing_arguments():
        pool = AsyncEnvPool(Factory(source) if settings["batched"] else factories, **settings)
    with pool:
        try:
            yield pool
        finally:
            outcome.add_pool_warnings(pool.warnings)


@contextlib.contextmanager
def refusing_arguments() -> Iterator[None]:
    """Turn the pool's refusal of an argument into a wrong call that names the command's flag."""
    try:
        yield
    except NotImplementedError:
        raise WrongCall("The action space has no `sample` method. Give it one, or pass --policy.") from None
    except (TypeError, ValueError) as error:
        if isinstance(error, EnvPoolError):
            raise
        raise WrongCall(with_flags(str(error))) from None
