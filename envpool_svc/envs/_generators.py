"""The global random generators, from which an env may draw: protecting them, and noticing their use."""

from __future__ import annotations

import contextlib
import pickle
import random
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np


@contextlib.contextmanager
def borrowed_generators(seed: int | None = None) -> Iterator[None]:
    """Seed the generators of `random`, NumPy and, if it is imported, torch; then put them back.

    With no seed they go on from where they are.
    """
    states = global_generators()
    try:
        if seed is not None:
            random.seed(seed)
            np.random.seed(seed % 2**32)
            if "torch" in states:
                # Not `torch.manual_seed`, which also seeds every GPU.
                sys.modules["torch"].default_generator.manual_seed(seed % 2**64)
        yield
    finally:
        set_global_generators(states)


def global_generators() -> dict[str, Any]:
    """Return the states of the generators of `random`, NumPy and, if it is imported, torch."""
    states: dict[str, Any] = {
        "random": random.getstate(),
        "np.random": pickle.dumps(np.random.get_state(legacy=False)),
    }
    if (torch := sys.modules.get("torch")) is not None:
        states["torch"] = torch.get_rng_state().numpy().tobytes()
    return states


def set_global_generators(states: dict[str, Any]) -> None:
    """Set the generators to some or all of what `global_generators` returned. This imports no torch."""
    if "random" in states:
        random.setstate(states["random"])
        np.random.set_state(pickle.loads(states["np.random"]))
    if "torch" in states and (torch := sys.modules.get("torch")) is not None:
        torch.set_rng_state(torch.frombuffer(bytearray(states["torch"]), dtype=torch.uint8))
