"""The pool, whose batches are TensorDicts."""

from envpool_svc.pool._pool import AsyncEnvPool

__all__ = ["AsyncEnvPool"]
