"""Where workers run: on this machine, in this process, or on Ray. Nothing here is public."""

from envpool_svc.engine.transports._base import Death, Transport, Usage
