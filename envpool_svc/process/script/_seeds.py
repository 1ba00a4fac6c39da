"""Derives seeds from the script's global generators, so that a seeded script builds the same envs again."""

from __future__ import annotations

import itertools
import os
import random
import sys

Seeds = list[int]
"""Entropy from `random`, NumPy and torch, or None for one that the script has not seeded."""

# The generators are only read. So without a count, two pools in a row would get the same seeds.
_pools = itertools.count()


def capture() -> Seeds:
    """Return the seeds for one pool."""
    numpy, torch = sys.modules.get("numpy.random"), sys.modules.get("torch")
    states: list[object] = [random.getstate()[1], None, None]
    # Python reseeds `random` in a fork, but forks of an unseeded script share the state of these two.
    if numpy and (source := numpy.get_bit_generator()).seed_seq is None:
        states[1] = (*source.state["state"]["key"].tolist(), source.state["state"]["pos"])
    if torch and torch.initial_seed() < 2**32:
        states[2] = (torch.initial_seed(),)
    count = next(_pools)
    return [
        hash((state, count)) % 2**64 if state else int.from_bytes(os.urandom(8), "big") for state in states
    ]
