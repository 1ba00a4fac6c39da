"""Loops over the Engine that run a policy. Nothing here is public."""

from envpool_svc.pool.rollouts._actor import Actor, Policy
from envpool_svc.pool.rollouts._collection import Collection
from envpool_svc.pool.rollouts._episodes import EpisodeLoop, plays
from envpool_svc.pool.rollouts._evaluate import (
    evaluate,
    evaluate_in_workers,
    evaluation_result,
    start_evaluation,
)
from envpool_svc.pool.rollouts._rollout import rollout
from envpool_svc.pool.rollouts._shipping import ShippedPolicy
from envpool_svc.pool.rollouts._stream import stream

__all__ = [
    "Actor",
    "Collection",
    "EpisodeLoop",
    "Policy",
    "ShippedPolicy",
    "evaluate",
    "evaluate_in_workers",
    "evaluation_result",
    "plays",
    "rollout",
    "start_evaluation",
    "stream",
]
