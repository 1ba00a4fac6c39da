"""Remote calls: what runs beside each env, and how the engine is asked for it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from envpool_svc.common import numbered
from envpool_svc.engine._arguments import packed
from envpool_svc.engine._engine import Engine
from envpool_svc.errors import EnvError, PoolStateError
from envpool_workers import remote


def call(
    engine: Engine, envs: Sequence[int] | None, name: str, args: Any = (), kwargs: Any = None
) -> list[Any]:
    """Call the method `name` of each env. An attribute that is no method is returned."""
    label = f"call({name!r})"
    arguments = packed(f"An argument of {label}", (name, args, kwargs or {}))
    return engine.apply(label, remote.call, envs, [arguments] * len(engine.listed(envs)))


def get_attr(engine: Engine, envs: Sequence[int] | None, name: str) -> list[Any]:
    """Return the attribute `name` of each env."""
    arguments = [packed("The name", (name,))] * len(engine.listed(envs))
    return engine.apply(f"get_attr({name!r})", remote.get_attr, envs, arguments)


def set_attr(engine: Engine, envs: Sequence[int] | None, name: str, values: Sequence[Any]) -> None:
    """Set the attribute `name` of each env to its own value, which it gets again after a restart."""
    label = f"set_attr({name!r})"
    pickles = {id(value): value for value in values}
    pickles = {key: packed(f"The value of {label}", (name, value)) for key, value in pickles.items()}
    arguments = [pickles[id(value)] for value in values]
    refused: list[int] = []
    try:
        engine.apply(label, remote.set_attr, envs, arguments)
    except EnvError as error:
        refused = error.env_indices
        raise
    finally:
        for env, each in zip(engine.listed(envs), arguments, strict=True):
            if env not in refused:
                engine.crew.restarts.keep_attribute(env, name, each)


def render(engine: Engine, envs: Sequence[int] | None) -> list[Any]:
    """Return each env's frame."""
    if blind := [env for env in engine.listed(envs) if engine.descriptions[env].render_mode is None]:
        raise PoolStateError(
            f"{numbered('env', blind)}: there is no render mode. Build the env with one, as in "
            "env_kwargs={'render_mode': 'rgb_array'}.",
            blind,
        )
    return call(engine, envs, "render")
