"""Builds, resets and steps a worker's envs. Nothing here is public."""

from envpool_svc.runner.stepping._neighbours import Neighbours
from envpool_svc.runner.stepping._runner import Runner
