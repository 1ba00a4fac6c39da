"""Captures one env exactly, and restores that into an env from the same factory. Nothing here is public."""

from envpool_svc.envs.snapshots._format_1 import upgrade_pool, upgrade_snapshot
from envpool_svc.envs.snapshots._names import find_ours, load_stored, without_private_names
from envpool_svc.envs.snapshots._origin import Origins
from envpool_svc.envs.snapshots._pickling import PYTHON, Trust, dumps, loads
from envpool_svc.envs.snapshots._snapshot import (
    Snapshot,
    capture,
    capture_learned,
    may_learn,
    prepare_restore,
    restore_learned,
    settings_of,
    trust_for,
)
from envpool_svc.envs.snapshots._variables import apply_settings
