"""The checker, for any supported env."""

from __future__ import annotations

from typing import Any

from envpool_svc.envs._adapt import adapt
from envpool_svc.envs._check_run import Policy, record_unusable, require_sound, run_check
from envpool_svc.envs._findings import Findings
from envpool_svc.envs._report import Report
from envpool_svc.specs.internal import Mismatch


def check_env_specs(env: Any, *, steps: int = 1000, seed: int = 0, policy: Policy | None = None) -> Report:
    """Run `env` through resets and `steps` steps, and compare all that it returns with its specs.

    The env is left open, and needs a reset. The caller's global random generators are left as they were.

    Args:
        seed: for the first reset and the random actions.
        policy: takes an observation and gives an action, for an env that refuses random ones.

    Returns:
        A report whose `notes` list doubts that are not failures, such as an ignored seed.

    Raises:
        SpecError: `problems` lists every distinct problem, an exception from the env included.
    """
    return require_sound(adapt(env), steps, seed, policy)


def inspect_env(made: object, *, findings: Findings | None = None, **options: Any) -> Report:
    """Do `run_check` on whatever a factory made. If that is not a usable env, the report says so."""
    findings = findings or Findings()
    try:
        env = adapt(made)
    except TypeError as error:
        findings.problem("env", Mismatch("one env", type(made).__name__, hint=str(error)), "type")
    except Exception as error:
        record_unusable(findings, error)
    else:
        run_check(env, findings=findings, **options)
    return findings.report
