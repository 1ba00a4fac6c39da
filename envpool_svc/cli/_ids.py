"""Gymnasium ids: which exist, which package registers them, and which one a wrong id may mean."""

from __future__ import annotations

import contextlib
import difflib
import importlib
import re
import sys

# Ids that exist only once their package has been imported.
_REGISTERED_BY = {r"ALE/|\w+NoFrameskip-v": "ale_py", "MiniGrid-|BabyAI-": "minigrid"}


def package_of(env_id: str) -> str | None:
    """Return the package that registers ids of this form, if it is a known one."""
    return next((package for start, package in _REGISTERED_BY.items() if re.match(start, env_id)), None)


def register_known_packages() -> None:
    """Import those of the known packages that are installed."""
    for package in _REGISTERED_BY.values():
        with contextlib.suppress(ImportError):
            importlib.import_module(package)


def is_registered(env_id: str) -> bool:
    """Say whether Gymnasium knows this id. It takes one without a version for the latest."""
    known = getattr(sys.modules.get("gymnasium"), "registry", ())
    return bool(env_id) and any(env_id in (each, each.rpartition("-v")[0]) for each in known)


def suggest_id(env_id: str) -> str:
    """Return ` Did you mean 'ID'?`, or nothing if no registered id is near."""
    import gymnasium

    namespace, _, rest = env_id.lower().rpartition("/")
    name = re.sub(r"[-_]?v\d+$", "", rest)
    # Only names are compared, since a shared version makes short names look alike: Pong-v5 and Ant-v5.
    specs = list(gymnasium.registry.values())
    nearest = difflib.get_close_matches(name, {spec.name.lower() for spec in specs}, n=1)
    if not nearest:
        return ""
    best = max(
        (spec for spec in specs if spec.name.lower() == nearest[0]),
        key=lambda spec: (
            (spec.namespace or "").lower() == namespace != "",
            rest.endswith(f"v{spec.version}"),
            spec.namespace is None,
            spec.version or 0,
        ),
    )
    return f" Did you mean {best.id!r}?"
