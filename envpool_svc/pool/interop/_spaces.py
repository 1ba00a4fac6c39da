"""The envs' own space objects, which keep their seeds and their classes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.vector.utils import batch_differing_spaces, batch_space

from envpool_svc.common import notice
from envpool_svc.engine import Engine, calls
from envpool_svc.errors import EnvError, SpecError
from envpool_svc.runner import face_calls
from envpool_svc.specs import NonTensor, Spec, from_gymnasium, to_gymnasium
from envpool_svc.specs.internal import leaves


def own_spaces(engine: Engine, role: str, envs: Sequence[int]) -> list[Space[Any]]:
    """Return a copy of each env's "observation" or "action" space, or else the space of its spec."""
    rebuilt = [to_gymnasium(getattr(engine.descriptions[env], role)) for env in envs]
    if engine.layout.is_batched:
        return rebuilt
    try:
        given = calls.apply(engine, np.array(envs, np.intp), face_calls.space, role)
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


def batched(spaces: Sequence[Space[Any]], num_envs: int) -> Space[Any]:
    """Return the space of a batch, given one space for all envs or one for each."""
    if len(spaces) == 1:
        return batch_space(spaces[0], num_envs)
    try:
        return batch_differing_spaces(list(spaces))
    except (TypeError, AssertionError):
        # Gymnasium takes only its own classes here, and no subclass of them.
        return batch_differing_spaces([to_gymnasium(from_gymnasium(space)) for space in spaces])


def _fits(own: Any, plain: Space[Any]) -> bool:
    """An env may declare a spec and no space, or may have replaced its space since the pool started."""
    try:
        return isinstance(own, Space) and _arrays(own) == _arrays(plain)
    except SpecError:
        return False


def _arrays(space: Space[Any]) -> dict[tuple[str, ...], Spec | None]:
    # A custom space need not define equality, so only its place counts.
    return {
        path: None if isinstance(leaf, NonTensor) else leaf for path, leaf in leaves(from_gymnasium(space))
    }
