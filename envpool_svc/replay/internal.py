"""What this package offers the rest of the library. None of it is public."""

from envpool_svc.replay._manifest import remove
from envpool_svc.replay._writer import RunWriter

__all__ = ["RunWriter", "remove"]
