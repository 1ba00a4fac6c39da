"""The names that cli/_schema.py still uses."""

from envpool_svc.engine._engine import Engine as Driver
from envpool_svc.engine._work import Codec
from envpool_svc.engine._work import Work as Request

__all__ = ["Codec", "Driver", "Request"]
