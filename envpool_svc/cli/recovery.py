"""How a Minari dataset gets its env back. Nothing here is public.

Datasets name `make` as their entry point, so its module, name and arguments must stay as they are.
"""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import sys
from typing import TYPE_CHECKING, Any

from envpool_svc.cli._sources import Source, build

if TYPE_CHECKING:
    from envpool_svc.pool import AsyncEnvPool


def env_spec_json(pool: AsyncEnvPool, options: argparse.Namespace) -> str:
    """Return the Gymnasium EnvSpec, as JSON, from which `gymnasium.make` builds the run's env 0."""
    from gymnasium.envs.registration import EnvSpec

    source = Source.of_env(options.env)
    # The spec of what a factory made is not used, since it misses whatever else the factory did to the env.
    spec = None if source.module else pool.get_attr("spec", 0)[0]
    if spec is not None:
        kwargs = dict(spec.kwargs)
        if options.video and "render_mode" not in options.env_kwargs:
            kwargs.pop("render_mode", None)
        # A registration may hold a class or other objects, which JSON cannot.
        with contextlib.suppress(TypeError, ValueError):
            return dataclasses.replace(spec, kwargs=kwargs).to_json()
    return EnvSpec(
        "envpool-run/Recorded-v0",
        entry_point=f"{__name__}:{make.__name__}",
        kwargs={"envpool_source": dataclasses.asdict(source), **options.env_kwargs},
        order_enforce=False,
        disable_env_checker=True,
    ).to_json()


def make(envpool_source: dict[str, Any], **kwargs: Any) -> Any:
    """Build a Gymnasium env from the `name`, `module` and `folder` of its source."""
    from envpool_svc.envs.internal import adapt

    before = list(sys.path)
    try:
        return adapt(build(Source(**envpool_source).load(), 0, kwargs))
    finally:
        # The caller's own imports keep their order, and the env's later ones still find its siblings.
        sys.path[:] = [*before, *(entry for entry in sys.path if entry not in before)]
