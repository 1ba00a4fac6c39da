"""`--out`: saves a run's transitions, and how they were made."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from tensordict import TensorDict

from envpool_svc.cli._opening import counted
from envpool_svc.cli._outcome import Failure, refusing
from envpool_svc.cli._provenance import FILE_NAME
from envpool_svc.replay.internal import RunWriter, remove


@contextlib.contextmanager
def saving(path: Path, provenance: dict[str, Any], kept: list[str]) -> Iterator[Callable[[TensorDict], None]]:
    """Yield the function that saves a batch of transitions. At the end, say in `kept` what was saved."""
    with refusing("--out"):
        is_new = not path.exists()
        writer = RunWriter(path)

    def save(transitions: TensorDict) -> None:
        try:
            writer.append(transitions)
        except TypeError as error:
            raise Failure(f"--out: {error}") from error

    try:
        with writer:
            (writer.path / FILE_NAME).write_text(json.dumps(provenance, indent=1) + "\n")
            yield save
    finally:
        if writer.rows:
            kept.append(f"{counted(writer.rows, 'transition')} in {path}")
        else:
            # An empty run would refuse the next attempt.
            remove(writer.path)
            (writer.path / FILE_NAME).unlink(missing_ok=True)
            if is_new and not any(writer.path.iterdir()):
                writer.path.rmdir()
