"""Lends single envs to coroutines, in NumPy alone. Nothing here is public."""

from envpool_svc.pool.leases._env import Lease, LeasedEnv
from envpool_svc.pool.leases._lender import Lender

__all__ = ["Lease", "LeasedEnv", "Lender"]
