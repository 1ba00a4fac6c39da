"""The error for a peer library that is not installed."""

from __future__ import annotations

import importlib.util


def require(module: str, extra: str, title: str = "") -> None:
    """Raise ModuleNotFoundError, with the install command, unless `module` can be imported."""
    if importlib.util.find_spec(module) is None:
        raise ModuleNotFoundError(
            f"This needs {title or module}, which is not installed. Run: pip install 'envpool-svc[{extra}]'",
            name=module,
        )
