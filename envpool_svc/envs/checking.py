"""The checker, for any supported env. Only `check_env_specs` is public.

These names are not in `internal`, because every worker imports that module.
"""

from __future__ import annotations

from typing import Any

from envpool_svc.envs._adapt import adapt
from envpool_svc.envs._batches import Batch
from envpool_svc.envs._checker import Policy, differ, record_unusable, require_sound, run_check
from envpool_svc.envs._report import Findings, Report
from envpool_svc.specs.internal import Mismatch

__all__ = ["Findings", "Report", "check_env_specs", "differ", "inspect_env"]


def check_env_specs(env: Any, *, steps: int = 1000, seed: int = 0, policy: Policy | None = None) -> Report:
    """Run `env` through resets and `steps` steps, and compare all that it returns with its specs.

    The env is left open, and needs a reset. The caller's global random generators are left as they were.

    Args:
        env: any env that a pool's factory may return.
        steps: how many steps to take.
        seed: for the first reset and the random actions.
        policy: takes an observation and gives an action, for an env that refuses random ones.

    Returns:
        A report whose `notes` list doubts that are not failures, such as an ignored seed.

    Raises:
        SpecError: `problems` lists every distinct problem, an exception from the env included.
    """
    return require_sound(adapt(env), steps, seed, policy)


def inspect_env(made: object, *, findings: Findings | None = None, **options: Any) -> Report:
    """Do `run_check` on a Batch, or on what a factory made. If that is no usable env, the report says so."""
    findings = findings or Findings()
    try:
        env = made if isinstance(made, Batch) else adapt(made)
    except TypeError as error:
        findings.problem("env", Mismatch("one env", type(made).__name__, hint=str(error)), "type")
    except Exception as error:
        record_unusable(findings, error)
    else:
        run_check(env, findings=findings, **options)
    return findings.report
