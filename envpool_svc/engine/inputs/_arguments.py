"""Checks the env indices, seeds and options that calls are given."""

from __future__ import annotations

import itertools
import numbers
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence, Sized
from typing import Any

import numpy as np

from envpool_svc.common import require_count
from envpool_svc.engine.inputs._actions import FEW, bad_input
from envpool_svc.errors import LimitError
from envpool_svc.protocol import Rows
from envpool_svc.protocol.messages import LoanOptions, pack
from envpool_svc.specs.internal import value_text


def select(indices: Any, num_envs: int, key: str = "env_indices") -> Rows:
    """Return one index, or a sequence, array or tensor of them, as checked rows. None is all envs."""
    if indices is None:
        return None
    if type(indices) is np.ndarray and indices.dtype == np.intp and indices.ndim == 1 and len(indices) > FEW:
        # Many good indices are passed without a Python loop. Bad ones go on, to be described.
        if np.array_equal(indices, np.arange(num_envs)):
            return None
        if indices.min() >= 0 and indices.max() < num_envs and np.bincount(indices).max() == 1:
            return indices.copy()
    envs = _env_list(indices, num_envs, key)
    return None if len(envs) == num_envs and envs == sorted(envs) else np.array(envs, np.intp)


def _env_list(indices: Any, num_envs: int, key: str) -> list[int]:
    values = indices.tolist() if hasattr(indices, "tolist") else indices
    # Among more indices than envs, one is out of range or repeated, so a huge range is never built.
    envs = list(itertools.islice(values, num_envs + 1)) if isinstance(values, Iterable) else [values]
    if set(map(type, envs)) != {int}:
        envs = [env.tolist() if hasattr(env, "tolist") else env for env in envs]
        envs = [env[0] if isinstance(env, list) and len(env) == 1 else env for env in envs]
        for env in envs:
            if type(env) is not int:
                hint = "; turn a mask into indices with nonzero()" if isinstance(env, bool) else ""
                raise bad_input(key, "integers", value_text(env) + hint)
    if envs and (min(envs) < 0 or max(envs) >= num_envs):
        outside = next(env for env in envs if not 0 <= env < num_envs)
        raise bad_input(key, f"indices in 0..{num_envs - 1}", str(outside))
    if len(set(envs)) < len(envs):
        repeated, _ = Counter(envs).most_common(1)[0]
        raise bad_input(key, "each env at most once", f"{repeated} repeated", [repeated])
    return envs


def seed_list(seed: Any, envs: Sequence[int]) -> list[int | None]:
    """Return one seed for each of `envs`. An int gives env `i` the seed `seed + i`."""
    seed = seed.tolist() if hasattr(seed, "tolist") else seed
    if seed is None:
        return [None] * len(envs)
    if isinstance(seed, numbers.Number | str):
        first = require_count("seed", seed, least=0)
        return [first + env for env in envs]
    return [
        each if each is None else require_count("seed", each, least=0) for each in _each("seed", seed, envs)
    ]


def options_list(options: Any, envs: Sequence[int]) -> list[bytes]:
    """Return the pickled reset options for each of `envs`."""
    if isinstance(options, Mapping | None):
        return [packed("options", options)] * len(envs)
    entries = _each("options", options, envs)
    if not all(isinstance(entry, Mapping | None) for entry in entries):
        raise TypeError("options must be a dict, or a sequence of one dict or None for each env")
    return [packed("options", entry) for entry in entries]


def packed_options(
    what: str, options: Any, *, whole_infos: bool = False, max_steps: int | None = None
) -> bytes:
    """Return the pickled LoanOptions for the reset of a lent env. Errors call its options `what`."""
    if not isinstance(options, Mapping | None):
        raise TypeError(f"{what} must be a dict of reset options or None, not {value_text(options)}")
    return packed(what, LoanOptions(options, whole_infos, max_steps))


def packed(what: str, value: object) -> bytes:
    """Pickle a caller's value, or raise a TypeError that names it as `what`."""
    try:
        return pack(value)
    except LimitError:
        raise
    except Exception as error:
        raise TypeError(f"{what} cannot be sent to a worker: {error}") from error


def _each(name: str, values: Iterable[Any], envs: Sequence[int]) -> list[Any]:
    entries = list(itertools.islice(values, len(envs) + 1))
    if len(entries) != len(envs):
        is_uncounted = len(entries) > len(envs) and not isinstance(values, Sized)
        count = "more" if is_uncounted else len(values if isinstance(values, Sized) else entries)
        raise ValueError(f"{name} has {count} entries, but {len(envs)} envs are being reset")
    return entries
