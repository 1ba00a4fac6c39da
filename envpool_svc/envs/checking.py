"""What the command uses of the checker. Nothing here is public.

These names are not in `internal`, because every worker imports that module.
"""

from envpool_svc.envs._batch_check import inspect_batch
from envpool_svc.envs._check import inspect_env
from envpool_svc.envs._check_run import differ
from envpool_svc.envs._findings import Findings
from envpool_svc.envs._report import Report

__all__ = ["Findings", "Report", "differ", "inspect_batch", "inspect_env"]
