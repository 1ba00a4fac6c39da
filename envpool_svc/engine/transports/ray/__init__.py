"""Workers on a Ray cluster. Nothing here is public.

The transport itself is in `cluster`, which imports Ray.
"""

from envpool_svc.engine.transports.ray._placement import Needs
