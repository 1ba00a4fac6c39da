"""The record of how a run was made, which is kept with its data."""

from __future__ import annotations

import argparse
import importlib.metadata
import platform
from typing import Any

from envpool_svc.pool import AsyncEnvPool

FILE_NAME = "envpool-run.json"
_OPTIONS = ("env", "env_kwargs", "seed", "policy", "steps", "min_get", "info_keys", "max_restarts", "device")


def provenance(options: argparse.Namespace, pool: AsyncEnvPool) -> dict[str, Any]:
    """Return the options that decide a run's data, and the versions of Python and its packages, as JSON."""
    # All packages, because those that an env imports are seen only in its worker.
    found = [each.metadata for each in importlib.metadata.distributions()]
    # Reversed, since of two installed copies Python imports the first.
    versions = {each["Name"].lower(): each["Version"] for each in reversed(found) if "Name" in each}
    return {name: getattr(options, name) for name in _OPTIONS} | {
        "num_envs": pool.num_envs,
        "num_workers": pool.num_workers,
        "versions": {"python": platform.python_version(), **dict(sorted(versions.items()))},
    }
