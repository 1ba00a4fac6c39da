"""The one path from a front to the engine and back. Nothing here is public."""

from envpool_svc.engine.driver._borrower import Borrower, packed_options
from envpool_svc.engine.driver._codec import Codec, Request
from envpool_svc.engine.driver._driver import Driver

__all__ = ["Borrower", "Codec", "Driver", "Request", "packed_options"]
