"""Remote calls: what runs beside each env, and how the engine is asked for it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from envpool_svc.common import notice, numbered
from envpool_svc.engine._engine import Engine
from envpool_svc.engine.inputs import packed
from envpool_svc.errors import PoolStateError
from envpool_svc.protocol import Rows
from envpool_svc.protocol.messages import Call
from envpool_svc.runner import remote


def apply(
    engine: Engine, rows: Rows, function: Any, *args: Any, label: str = "", watch: bool = False
) -> list[Any]:
    """Return `function(env, *args)` for each of `rows`. Errors call it `label`. `Call` has the details."""
    label = label or f"{function.__name__}()"
    arguments = [packed(f"An argument of {label}", args)] * len(engine.units.owners(rows))
    return apply_each(engine, rows, function, arguments, label, watch=watch)


def apply_each(
    engine: Engine,
    rows: Rows,
    function: Callable[..., Any] | str,
    arguments: Sequence[bytes],
    label: str,
    attribute: str = "",
    watch: bool = False,
) -> list[Any]:
    """The same, with each env's own pickled arguments. See `Call` for `attribute`."""
    given = dict(zip(engine.units.owners(rows), arguments, strict=True))
    code = function if isinstance(function, str) else packed(f"The function of {label}", function)
    return engine.request(
        label, rows, lambda own: Call(own, code, [given[env] for env in own], label, attribute, watch)
    )


def infos(engine: Engine, rows: Rows, final: bool) -> list[dict[str, Any]]:
    """Return the whole info dict of each env's current input, or of its last episode's end."""
    return apply(engine, rows, "info", final, label="infos()")


def call(
    engine: Engine, rows: Rows, name: str, args: Any = (), kwargs: Any = None, watch: bool = True
) -> list[Any]:
    """Call the method `name` of each env. An attribute that is no method is returned."""
    return apply(engine, rows, remote.call, name, args, kwargs or {}, label=f"call({name!r})", watch=watch)


def get_attr(engine: Engine, rows: Rows, name: str) -> list[Any]:
    """Return the attribute `name` of each env."""
    return apply(engine, rows, remote.get_attr, name, label=f"get_attr({name!r})")


def set_attr(engine: Engine, rows: Rows, name: str, values: Sequence[Any]) -> None:
    """Set the attribute `name` of each env to its own value, which it gets again after a restart."""
    label = f"set_attr({name!r})"
    if engine.layout.is_batched:
        engine.units.require_whole(rows, label, "Name whole batches, or leave the indices out.")
        if len(set(map(id, values))) > 1:
            raise ValueError(f"{label} sets one attribute of each batch, so it takes no value per env.")
        values = values[: len(engine.units.owners(rows))]
    pickles = {id(value): value for value in values}
    pickles = {key: packed(f"The value of {label}", (name, value)) for key, value in pickles.items()}
    arguments = [pickles[id(value)] for value in values]
    answers = apply_each(engine, rows, remote.set_attr, arguments, label, name, watch=True)
    if near := next(filter(None, answers), None):
        notice(
            f"{label} has made a new attribute, which the env did not have. Did you mean {near!r}?",
            stacklevel=3,
        )


def render(engine: Engine, rows: Rows) -> list[Any]:
    """Return each env's frame."""
    if blind := [env for env in engine.units.owners(rows) if engine.descriptions[env].render_mode is None]:
        raise PoolStateError(
            f"{numbered('env', blind)}: there is no render mode. Build the env with one, as in "
            "env_kwargs={'render_mode': 'rgb_array'}.",
            blind,
        )
    return call(engine, rows, "render", watch=False)
