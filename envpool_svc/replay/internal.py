"""What this package offers the rest of the library. None of it is public."""

from envpool_svc.replay.saved import RunWriter, remove

__all__ = ["RunWriter", "remove"]
