"""A pool's arguments, checked. Nothing here is public."""

from envpool_svc.engine.config._options import Options, default_start_method, info_spec
from envpool_svc.engine.config._plan import Pickled, Plan
from envpool_svc.process.captures import global_generators, name_of, unpicklable

__all__ = [
    "Options",
    "Pickled",
    "Plan",
    "default_start_method",
    "global_generators",
    "info_spec",
    "name_of",
    "unpicklable",
]
