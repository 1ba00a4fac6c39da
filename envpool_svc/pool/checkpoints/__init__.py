"""Saves a pool's state, loads one, and clones envs. Nothing here is public."""

from envpool_svc.pool.checkpoints._format import State
from envpool_svc.pool.checkpoints._pool_state import clone, load, save

__all__ = ["State", "clone", "load", "save"]
