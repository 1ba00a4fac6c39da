"""Captures one env exactly, and restores that into an env from the same factory. Nothing here is public."""

from envpool_svc.envs.snapshots._snapshot import Snapshot, capture, changed_versions, prepare_restore

__all__ = ["Snapshot", "capture", "changed_versions", "prepare_restore"]
