"""Transforms for a TransformedEnv. They run in the worker, on NumPy data, and change the specs to match."""

from envpool_svc.envs._array_transforms import (
    CatFrames,
    CatTensors,
    DoubleToFloat,
    ObservationNorm,
    RescaleAction,
)
from envpool_svc.envs._episode_transforms import RewardClipping, RewardScaling, RewardSum, StepCounter
from envpool_svc.envs._transform import Compose, Transform

__all__ = [
    "CatFrames",
    "CatTensors",
    "Compose",
    "DoubleToFloat",
    "ObservationNorm",
    "RescaleAction",
    "RewardClipping",
    "RewardScaling",
    "RewardSum",
    "StepCounter",
    "Transform",
]
