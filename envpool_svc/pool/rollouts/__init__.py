"""Loops over the Engine that run a policy. Nothing here is public."""

from envpool_svc.pool.rollouts._actor import Actor, Policy
from envpool_svc.pool.rollouts._collection import Collection, stream
from envpool_svc.pool.rollouts._episodes import EpisodeLoop
from envpool_svc.pool.rollouts._evaluate import Evaluation
from envpool_svc.pool.rollouts._rollout import DeviceRollout, Rollout
from envpool_svc.pool.rollouts._shipping import ShippedPolicy
