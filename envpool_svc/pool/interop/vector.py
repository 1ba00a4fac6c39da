"""What the Gymnasium and SB3 faces share: the envs' spaces, and NumPy actions, observations and infos."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.error import AlreadyPendingCallError, NoAsyncCallError
from gymnasium.vector.utils import batch_differing_spaces, batch_space, concatenate, create_empty_array

from envpool_svc.common import notice, numbered, suggestion
from envpool_svc.engine import Codec, Engine, Work, calls
from envpool_svc.engine.inputs import as_numpy, bad_input, split_actions
from envpool_svc.errors import EnvError, PoolStateError, SpecError
from envpool_svc.pool.interop.errors import VECTOR, also
from envpool_svc.protocol import DONE, LAST_OBSERVATION, Key, Rows, Table, final, name
from envpool_svc.protocol.infos import Columns, place
from envpool_svc.runner import remote
from envpool_svc.specs import Composite, NonTensor, Spec, from_gymnasium, to_gymnasium
from envpool_svc.specs.internal import children, is_tuple, leaves


class VectorCodec(Codec):
    """Takes one batch of actions for all envs. A subclass decodes the results.

    A codec is apart from its face, so that no reference cycle keeps a dropped pool alive. It holds the
    table and none of its columns, so that closing the pool unmaps the segment.
    """

    remedies = VECTOR

    def __init__(self, engine: Engine, mode: int) -> None:
        self.mode, self._engine, self._table = mode, engine, engine.table
        self.observations = Observations(engine)
        self._is_nested = isinstance(engine.layout.description.action, Composite)
        with engine.lock:
            engine.configure(whole_infos=True)

    def encode(self, given: Any) -> Work:
        engine = self._engine
        if engine.count_due() == engine.num_envs:
            error = PoolStateError("A step is in flight. Call step_wait() first.", engine.all_envs)
            raise also(error, AlreadyPendingCallError, name="step")
        if not self._is_nested:
            return Work(None, [engine.checks[0](as_numpy(given), engine.all_envs)])
        parts = split_actions(engine.layout.action_root, engine.layout.description.action, given)
        known = [check.field.key for check in engine.checks]
        for key in parts:
            if key not in known:
                near = suggestion(name(key), map(name, known))
                raise bad_input(name(key), "no such key", f"a value.{near}")
        for key in known:
            if key not in parts:
                raise bad_input(name(key), "a value for each env", "no such key")
        checked = [check(as_numpy(parts[check.field.key]), engine.all_envs) for check in engine.checks]
        return Work(None, checked)


def step_wait(engine: Engine, codec: Codec, timeout: float | None = None) -> Any:
    """Finish the step that `step_async` started. After a PoolTimeoutError it can be called again."""
    with engine.lock:
        engine.require_usable()
        if engine.count_due() < engine.num_envs:
            error = PoolStateError("step_wait() has no step to wait for. Call step_async() first.")
            raise also(error, NoAsyncCallError, name="step")
        return engine.recv(codec, engine.num_envs, None, timeout)


def reset(engine: Engine, codec: Codec, rows: Rows, seed: Any, options: Any) -> None:
    """Reset `rows`, and drop the other envs' steps in flight, so that all can step together again."""
    if rows is not None:
        dropped = np.setdiff1d(engine.due(), rows)
        if ended := dropped[engine.table[DONE][dropped, 0]].tolist():
            raise PoolStateError(
                f"{numbered('env', ended)}: the episode ended in a step whose results are dropped, so it "
                "would run into the next one. Add these envs to the reset's mask.",
                ended,
            )
    engine.reset(rows, seed, options, codec.remedies)
    if len(others := engine.due()):
        dropping = Codec()
        dropping.remedies = codec.remedies
        engine.recv(dropping, len(others), None, among=others)


def overrides(face: object, base: type, call: str) -> bool:
    """Return whether a subclass replaces a half of `call`. As in the peers, the call must then use both."""
    halves = f"{call}_async", f"{call}_wait"
    return any(getattr(type(face), half) is not getattr(base, half) for half in halves)


class Observations:
    """Copies observations out of the table, in the containers that the env uses.

    It holds the engine's dict of columns and no column, so that closing the pool unmaps the segment.

    Attributes:
        batch: returns the current observation of every env, batched as Gymnasium does it.
    """

    def __init__(self, engine: Engine) -> None:
        layout, columns = engine.layout, engine.table
        root, spec = layout.observation_root, layout.description.observation
        self.batch = _reader(root, spec, lambda key, leaf: _batch(columns, key, leaf))
        self._last = _reader(final(root), spec, lambda key, leaf: _row(columns, key))
        self._columns = columns

    def last(self, env: int) -> Any:
        """Return the last observation of the episode that has just ended."""
        given = self._columns[LAST_OBSERVATION][env]
        return self._last(env) if given is None else given


def _reader(key: Key, spec: Spec, leaf: Callable[[Key, Spec], Callable[..., Any]]) -> Callable[..., Any]:
    if not isinstance(spec, Composite):
        return leaf(key, spec)
    parts = {native: _reader((*key, name), child, leaf) for name, native, child in children(spec)}
    if is_tuple(spec):
        return lambda *row: tuple(read(*row) for read in parts.values())
    return lambda *row: {native: read(*row) for native, read in parts.items()}


def _batch(columns: Table, key: Key, spec: Spec) -> Callable[[], Any]:
    if not isinstance(spec, NonTensor):
        return lambda: columns[key].copy()
    # Through Gymnasium, where a custom space may have registered its own way to batch.
    space = to_gymnasium(NonTensor(spec.space))
    blank: Any = functools.partial(create_empty_array, space, len(columns[key]))
    return lambda: concatenate(space, copy.deepcopy(columns[key].tolist()), blank())


def _row(columns: Table, key: Key) -> Callable[[int], Any]:
    if columns[key].dtype.hasobject:
        return lambda env: copy.deepcopy(columns[key][env])
    return lambda env: columns[key][env].copy()


def joined_infos(engine: Engine, key: Key, envs: list[int] | None = None) -> Columns:
    """Return the native batches' infos in the column `key` as one dict, for `envs` or else for all."""
    wanted = (
        np.ones(engine.num_envs, np.bool_)
        if envs is None
        else np.bincount(envs, minlength=engine.num_envs) > 0
    )
    infos: Columns = {}
    for share in engine.shares:
        if info := engine.table[key][share.start]:
            place(infos, engine.num_envs, info, share.start, wanted[share.start : share.stop])
    return infos


def own_spaces(engine: Engine, role: str, envs: Sequence[int]) -> list[Space[Any]]:
    """Return a copy of each env's "observation" or "action" space, or else the space of its spec."""
    rebuilt = [to_gymnasium(getattr(engine.descriptions[env], role)) for env in envs]
    if engine.layout.is_batched:
        return rebuilt
    try:
        given = calls.apply(engine, np.array(envs, np.intp), remote.space, role)
    except EnvError as error:
        notice(
            f"The env's {role} space cannot be pickled ({error.__cause__!r}). A plain space with the same "
            "bounds takes its place, without its seed or its own methods."
        )
        return rebuilt
    return [own if _fits(own, plain) else plain for own, plain in zip(given, rebuilt, strict=True)]


def distinct_spaces(engine: Engine, role: str) -> list[Space[Any]]:
    """Return the space of every env or, if their specs are equal, only the first: an image's is large."""
    if engine.layout.is_batched:
        # A batch has only the space of one row, and the pool's batches may differ in its bounds.
        own = [getattr(engine.descriptions[share.start], role) for share in engine.shares]
        if all(spec == own[0] for spec in own):
            return [to_gymnasium(own[0])]
    specs: list[Spec] = [getattr(description, role) for description in engine.descriptions]
    are_equal = all(spec is specs[0] or spec == specs[0] for spec in specs)
    return own_spaces(engine, role, range(1 if are_equal else len(specs)))


def batched_space(spaces: Sequence[Space[Any]], num_envs: int) -> Space[Any]:
    """Return the space of a batch, given one space for all envs or one for each."""
    if len(spaces) == 1:
        return batch_space(spaces[0], num_envs)
    try:
        return batch_differing_spaces(list(spaces))
    except (TypeError, AssertionError):
        # Gymnasium takes only its own classes here, and no subclass of them.
        return batch_differing_spaces([to_gymnasium(from_gymnasium(space)) for space in spaces])


def _fits(own: Any, plain: Space[Any]) -> bool:
    """Return whether `own` has the arrays of `plain`. An env may have no space, or may have replaced it."""
    try:
        return isinstance(own, Space) and _arrays(own) == _arrays(plain)
    except SpecError:
        return False


def _arrays(space: Space[Any]) -> dict[tuple[str, ...], Spec | None]:
    # A custom space need not define equality, so only its place counts.
    return {
        path: None if isinstance(leaf, NonTensor) else leaf for path, leaf in leaves(from_gymnasium(space))
    }
