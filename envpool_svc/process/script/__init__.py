"""Makes a worker the script's world: its state is carried over, or a warning says what was not."""

from envpool_svc.process.script._imports import after_import
from envpool_svc.process.script._logging import handler_signature
from envpool_svc.process.script._seeds import Seeds
from envpool_svc.process.script._values import is_generator, is_scripts_own, walk
from envpool_svc.process.script._variables import without_mpi
from envpool_svc.process.script._world import World, capture

__all__ = [
    "Seeds",
    "World",
    "after_import",
    "capture",
    "handler_signature",
    "is_generator",
    "is_scripts_own",
    "walk",
    "without_mpi",
]
