"""Notices when an env replaces or edits a space after it was built."""

from __future__ import annotations

import contextlib
from typing import Any

from envpool_svc.envs._declared import DeclaringEnv
from envpool_svc.specs import Composite, Spec, from_gymnasium


class SpaceWatch:
    """Compares an env's spaces with those that it had at first. A pool reads them only then."""

    def __init__(self, env: Any) -> None:
        # The innermost env too, since a wrapper that sets its own space hides a change below it.
        self._layers = [env] if env.unwrapped is env else [env, env.unwrapped]
        self._first = [_specs(layer) for layer in self._layers]

    def changes(self, when: str) -> list[str]:
        """Return a note for each space that has changed since the last call. `when` is `in reset` or such."""
        notes: dict[str, str] = {}
        for layer, first in zip(self._layers, self._first, strict=True):
            for name, spec in _specs(layer).items():
                if first.get(name, spec) != spec:
                    before, now = (" ".join(repr(each).split()) for each in (first.pop(name), spec))
                    notes.setdefault(
                        name,
                        f"The {name} changed {when}, from {before} to {now}. A pool keeps the first one, for "
                        "its batches and its random actions. Declare one space that fits every episode.",
                    )
        return list(notes.values())


def _specs(layer: Any) -> dict[str, Spec]:
    specs: dict[str, Spec] = {}
    # Under a wrapper, an env may have no spaces, or ones that no spec can stand for.
    with contextlib.suppress(Exception):
        if isinstance(layer, DeclaringEnv):
            specs = layer._current_specs()
        else:
            for role in ("observation", "action"):
                specs[f"{role} space"] = from_gymnasium(getattr(layer, f"{role}_space"))
    # A Composite is copied, since the env may edit it in place.
    return {name: spec.copy() if isinstance(spec, Composite) else spec for name, spec in specs.items()}
