"""Worker processes on this machine. Nothing here is public."""

from envpool_svc.engine.transports.local._transport import Local
from envpool_svc.engine.transports.local._tree import environment
