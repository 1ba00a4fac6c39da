"""Loops over the Driver that run a policy. Nothing here is public."""

from envpool_svc.rollouts._actor import Actor, Policy
from envpool_svc.rollouts._evaluate import evaluate
from envpool_svc.rollouts._rollout import rollout

__all__ = ["Actor", "Policy", "evaluate", "rollout"]
