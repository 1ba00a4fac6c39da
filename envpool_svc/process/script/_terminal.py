"""Says why an env cannot talk to the terminal from a worker."""

from __future__ import annotations

import io
import sys
from collections.abc import Callable
from typing import Any

_REMEDY = "Pass num_workers=0 to run the envs in the script's own process."


def explain(warn: Callable[[str], None], has_own_debugger: bool) -> None:
    """Have `breakpoint()` raise, and a read of standard input warn, which covers `input` and `pdb`."""

    class Empty(io.FileIO):
        def readinto(self, buffer: Any) -> int:
            return len(self.readall())

        def readall(self) -> bytes:
            warn(f"An env read standard input, which is empty in a worker. {_REMEDY}")
            return b""

    def refuse(*args: object, **kwargs: object) -> None:
        raise RuntimeError(f"breakpoint() needs the terminal, which a worker does not have. {_REMEDY}")

    sys.stdin = io.TextIOWrapper(io.BufferedReader(Empty(0, closefd=False)))
    if not has_own_debugger:
        sys.breakpointhook = refuse
