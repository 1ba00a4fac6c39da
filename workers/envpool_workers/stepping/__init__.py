"""Builds, resets and steps a worker's envs. Nothing here is public."""

from envpool_workers.stepping._neighbours import Neighbours
from envpool_workers.stepping._runner import Runner

__all__ = ["Neighbours", "Runner"]
