"""Protection for the caller's global random generators, from which an env may draw."""

from __future__ import annotations

import contextlib
import random
import sys
from collections.abc import Iterator

import numpy as np


@contextlib.contextmanager
def borrowed_generators(seed: int | None = None) -> Iterator[None]:
    """Seed the generators of `random`, NumPy and, if it is imported, torch; then put them back.

    With no seed they go on from where they are.
    """
    torch = sys.modules.get("torch")
    with contextlib.ExitStack() as undo:
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state(legacy=False))
        if torch is not None:
            undo.callback(torch.set_rng_state, torch.get_rng_state())
        if seed is not None:
            random.seed(seed)
            np.random.seed(seed % 2**32)
            if torch is not None:
                # Not `torch.manual_seed`, which also seeds every GPU.
                torch.default_generator.manual_seed(seed % 2**64)
        yield
