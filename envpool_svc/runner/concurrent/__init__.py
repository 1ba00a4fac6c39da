"""The worker's side of `concurrent=True`: envs that wait side by side. Nothing here is public."""

from envpool_svc.runner.concurrent._runner import ConcurrentRunner
