"""Workers on a Ray cluster. The transport is in `cluster`, which imports Ray. Nothing here is public."""

from envpool_svc.engine.transports.ray._placement import Needs
