"""Walks over nested specs."""

from __future__ import annotations

from collections.abc import Hashable

from envpool_svc.specs._base import Spec
from envpool_svc.specs._composite import Composite


def is_tuple(composite: Composite) -> bool:
    """Say whether the env's own value is a tuple, and not a dict."""
    return composite._is_tuple()


def children(composite: Composite) -> list[tuple[str, Hashable, Spec]]:
    """Return each child's name in a batch, its key or index in the env's own value, and its spec."""
    return composite._children()


def leaves(spec: Spec) -> list[tuple[tuple[str, ...], Spec]]:
    """Return the path and spec of every leaf, depth first. A leaf itself has the path `()`."""
    if not isinstance(spec, Composite):
        return [((), spec)]
    return [((name, *path), leaf) for name, child in spec._specs.items() for path, leaf in leaves(child)]
