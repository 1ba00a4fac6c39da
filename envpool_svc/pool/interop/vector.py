"""What the Gymnasium and SB3 faces share: the envs' spaces, and NumPy actions, observations and infos."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.vector.utils import batch_differing_spaces, batch_space, concatenate, create_empty_array

from envpool_svc.common import notice, numbered, suggestion
from envpool_svc.engine import Codec, Engine, Work, calls
from envpool_svc.engine.inputs import as_numpy, bad_input, split_actions
from envpool_svc.errors import EnvError, PoolStateError, SpecError
from envpool_svc.pool.interop.errors import VECTOR, already_pending, nothing_pending
from envpool_svc.protocol import DONE, LAST_OBSERVATION, Key, Rows, Table, final, name
from envpool_svc.protocol.infos import Columns, place
from envpool_svc.runner import remote
from envpool_svc.specs import Composite, NonTensor, Spec, from_gymnasium, to_gymnasium
from envpool_svc.specs.internal import leaves, reader


class VectorCodec(Codec):
    """Takes one batch of actions for all envs. A subclass decodes the results.

    A codec is apart from its face, so that no reference cycle keeps a dropped pool alive. It holds the
    table and none of its columns, so that closing the pool unmaps the segment.

    Attributes:
        observe: returns a copy of every env's current observation, batched as Gymnasium does it.
    """

    remedies = VECTOR

    def __init__(self, engine: Engine, mode: int) -> None:
        self.mode, self._engine, self._table = mode, engine, engine.table
        root, description = engine.layout.observation_root, engine.layout.description
        of_leaf = functools.partial(_leaf_reader, engine.table)
        self.observe = reader(description.observation, root, of_leaf)
        self._observe_final = reader(description.observation, final(root), of_leaf)
        self._is_nested = isinstance(description.action, Composite)
        engine.configure(whole_infos=True)

    def encode(self, given: Any) -> Work:
        engine = self._engine
        if engine.count_due() == engine.num_envs:
            raise already_pending("step", engine.all_envs)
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

    def wait(self, timeout: float | None = None) -> Any:
        """Finish the step that `step_async` started. After a PoolTimeoutError it can be called again."""
        engine = self._engine
        with engine.lock:
            engine.require_usable()
            if engine.count_due() < engine.num_envs:
                raise nothing_pending("step")
            return engine.recv(self, engine.num_envs, None, timeout)

    def _last_observation(self, env: int) -> Any:
        """Return the last observation of the episode that has just ended."""
        given = self._table[LAST_OBSERVATION][env]
        return self._observe_final(env) if given is None else given

    def _joined_infos(self, key: Key, envs: list[int] | None = None) -> Columns:
        """Return the native batches' infos in the column `key` as one dict, for `envs` or else for all."""
        wanted = np.zeros(self._engine.num_envs, np.bool_)
        wanted[... if envs is None else envs] = True
        infos: Columns = {}
        for share in self._engine.shares:
            if info := self._table[key][share.start]:
                place(infos, len(wanted), info, share.start, wanted[share.start : share.stop])
        return infos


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


def _leaf_reader(table: Table, key: Key, spec: Spec) -> Callable[..., Any]:
    """Return a function that copies one env's value of a leaf, or by default the batch."""
    if not isinstance(spec, NonTensor):
        return lambda env=...: table[key][env].copy()
    space = to_gymnasium(NonTensor(spec.space))

    def read_objects(env: Any = ...) -> Any:
        values = copy.deepcopy(table[key][env])
        if env is not ...:
            return values
        # Gymnasium makes the batch, since a custom space may have registered its own way to batch.
        blank: Any = create_empty_array(space, len(values))
        return concatenate(space, values.tolist(), blank)

    return read_objects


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
