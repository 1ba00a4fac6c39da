"""A Gymnasium VectorEnv that is built as AsyncVectorEnv is. This imports no torch."""

from envpool_svc.gymnasium._vector_env import PoolVectorEnv

__all__ = ["PoolVectorEnv"]
