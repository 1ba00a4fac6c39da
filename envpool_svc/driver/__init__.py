"""The one path from a front to the engine and back. Nothing here is public."""

from envpool_svc.driver._codec import Codec, Request
from envpool_svc.driver._driver import Driver

__all__ = ["Codec", "Driver", "Request"]
