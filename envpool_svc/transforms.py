"""Transforms for a TransformedEnv. They run in the worker, on NumPy data, and change the specs to match."""

from envpool_svc.envs.internal import (
    ActionChunks,
    CatFrames,
    CatTensors,
    Compose,
    DoubleToFloat,
    ObservationNorm,
    RescaleAction,
    RewardClipping,
    RewardScaling,
    RewardSum,
    StepCounter,
    Transform,
)

__all__ = [
    "ActionChunks",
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
