"""Records what each env is asked to do, and replays that after a crash. Nothing here is public.

The parent imports this, so it leaves out `recorder`, which imports Gymnasium.
"""

from envpool_svc.runner.crashes._crash import Crash, replay_crash
from envpool_svc.runner.crashes._log import Entry, index_size, read_record

__all__ = ["Crash", "Entry", "index_size", "read_record", "replay_crash"]
