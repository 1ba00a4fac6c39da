"""Captures one env exactly, and restores that into an env from the same factory. Nothing here is public."""

from envpool_svc.envs.snapshots._format_1 import upgrade_pool, upgrade_snapshot
from envpool_svc.envs.snapshots._origin import Origins
from envpool_svc.envs.snapshots._pickling import Trust, dumps, find_ours, loads
from envpool_svc.envs.snapshots._snapshot import (
    Snapshot,
    capture,
    capture_learned,
    changed_versions,
    may_learn,
    prepare_restore,
    restore_learned,
    trust_for,
)
