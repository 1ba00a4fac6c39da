"""The versions of other packages, where our behaviour depends on them."""

from __future__ import annotations

import re
from importlib import metadata

_MIN_TORCHRL = (0, 15)


def minor_version(version: str) -> tuple[int, ...]:
    """Return the first two numbers of a version."""
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


def require_torchrl(what: str) -> None:
    """Raise ImportError if the installed TorchRL is too old. The rest of the library works beside any."""
    try:
        version = metadata.version("torchrl")
    except metadata.PackageNotFoundError:
        return  # A nightly build has another name, and is new enough.
    if minor_version(version) < _MIN_TORCHRL:
        raise ImportError(
            f"{what} needs TorchRL 0.15 or later, but {version} is installed. "
            "Run: pip install 'envpool-svc[torchrl]'",
            name="torchrl",
        )
