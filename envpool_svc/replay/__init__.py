"""A replay buffer that keeps envs and episodes apart, whatever the order in which steps arrive."""

from envpool_svc.replay import _migration
from envpool_svc.replay._buffer import ReplayBuffer

__all__ = ["ReplayBuffer"]

# Pickles store this name, so it must be a public one.
ReplayBuffer.__module__ = __name__
_migration.register_old_modules()
