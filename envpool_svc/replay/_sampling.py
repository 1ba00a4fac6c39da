"""Draws rows by priority, and walks along their links for n-step returns, slices and episodes."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from envpool_svc.errors import PoolStateError
from envpool_svc.replay._ring_buffer import Ring
from envpool_svc.replay._rows import ENDINGS, IS_INIT, REWARD, STEP_COUNT, TERMINATED, Key, RowFormat, Rows

# A wide tree under a flat top has few levels, and each level costs a few NumPy calls.
_FAN = 16
_MAX_AT_TOP = 4096
_EPSILON = 1e-8
_MIN_MASS, _MAX_MASS = 1e-150, 1e150


class Priorities:
    """Holds each slot's mass, `(priority + 1e-8) ** alpha`, or 0 while the slot is empty.

    A draw takes time logarithmic in the capacity. A node of the tree is always recomputed from its
    children, so no rounding error builds up, and the tree depends on nothing but the masses.
    """

    def __init__(self, capacity: int, alpha: float) -> None:
        self.alpha = alpha
        self.highest = 1.0
        lengths = [capacity]
        while lengths[-1] > _MAX_AT_TOP:
            lengths.append(-(-lengths[-1] // _FAN))
        lengths = [-(-length // _FAN) * _FAN for length in lengths]
        self._sums = [np.zeros(length) for length in lengths]
        self._minima = [np.full(length, np.inf) for length in lengths]

    @property
    def masses(self) -> np.ndarray:
        return self._sums[0]

    def mass(self, priority: np.ndarray | float) -> np.ndarray:
        # The limits keep sums and ratios finite, and every stored row drawable.
        with np.errstate(over="ignore", under="ignore"):
            return np.minimum(np.maximum(np.power(priority + _EPSILON, self.alpha), _MIN_MASS), _MAX_MASS)

    def __setitem__(self, slots: np.ndarray, masses: np.ndarray | float) -> None:
        if not len(slots):
            return
        self._sums[0][slots] = masses
        self._minima[0][slots] = self._sums[0][slots]
        nodes = slots
        for level in range(1, len(self._sums)):
            nodes = nodes // _FAN
            # New rows are neighbours, so most of their parents repeat.
            nodes = np.concatenate((nodes[:1], nodes[1:][nodes[1:] != nodes[:-1]]))
            self._sums[level][nodes] = _children(self._sums[level - 1], nodes).sum(axis=1)
            self._minima[level][nodes] = _children(self._minima[level - 1], nodes).T.copy().min(axis=0)

    def draw(self, count: int, generator: np.random.Generator) -> np.ndarray:
        # A fresh number at each level, scaled to that node's own sum, cannot be rounded onto an empty slot.
        chances = generator.random((len(self._sums), count))
        running = self._sums[-1].cumsum()
        nodes = running.searchsorted(chances[-1] * running[-1], side="right")
        for level in reversed(range(len(self._sums) - 1)):
            running = _children(self._sums[level], nodes).cumsum(axis=1)
            nodes = nodes * _FAN + (running > (chances[level] * running[:, -1])[:, None]).argmax(axis=1)
        return nodes

    def weights(self, slots: np.ndarray, beta: float) -> np.ndarray:
        """Return importance weights, scaled so that the least likely stored row has 1."""
        return ((self._minima[-1].min() / self.masses.take(slots)) ** beta).astype(np.float32)


def _children(level: np.ndarray, nodes: np.ndarray) -> np.ndarray:
    return level.reshape(-1, _FAN).take(nodes, axis=0)


def read_steps(ring: Ring, slots: np.ndarray, n_step: int, gamma: float) -> Rows:
    """Return the rows in `slots` and their `discount`, with `next` up to `n_step` steps on."""
    if n_step == 1:
        rows = ring.read(slots, slots)
        discount = np.array(gamma, np.float32)
    else:
        rewards, flags = _accumulated(ring.row_format)
        path = _walk(ring.following, slots, n_step)
        present = path >= 0
        ends = {key: _along(ring, key, path).astype(bool) for key in flags}
        for key, ended in ends.items():
            if key[-1] == "truncated":
                # A truncated agent needs its value at that very step: later, its slot is empty.
                cut = ended & ~ends.get((*key[:-1], "terminated"), np.False_)
                present &= ~_after(cut.reshape(*path.shape, -1).any(axis=2))
        taken = present.sum(axis=0)
        last = path[taken - 1, np.arange(len(slots))]
        rows = ring.read(slots, last)
        powers = gamma ** np.arange(len(path) + 1.0)
        for key in rewards:
            values = _along(ring, key, path)
            counted = _leading(present, values)
            dead = ends.get((*key[:-1], "terminated"))
            if dead is not None and all(map(_fits, dead.shape, values.shape)) and dead.ndim <= values.ndim:
                counted = counted & ~_leading(_after(dead), values)
            total = (np.where(counted, values, 0) * _leading(powers[:-1], values)).sum(axis=0)
            rows[key] = total.astype(np.result_type(values.dtype, np.float32))
        for key, ended in ends.items():
            rows[key] = (ended & _leading(present, ended)).any(axis=0).astype(rows[key].dtype)
        discount = powers[taken, None].astype(np.float32)
    rows["discount",] = np.where(rows[TERMINATED].reshape(-1, 1), np.float32(0), discount)
    return rows


def _accumulated(row_format: RowFormat) -> tuple[list[Key], list[Key]]:
    """Return the keys of the rewards, and of the flags of agents, which may leave before the env ends."""
    nested = [
        key
        for key, leaf in row_format.leaves.items()
        if len(key) > 2 and key[0] == "next" and leaf.dtype is not None
        if not {"info", "observation"}.intersection(key)
    ]
    # What stands at the root too is an observation or a carried state, whatever its name.
    rewards = [key for key in nested if key[-1] == "reward" and key[1:] not in row_format.leaves]
    groups = {key[:-1] for key in rewards} | {
        ("next", *key) for key, added in row_format.nodes.items() if added
    }
    flags = [key for key in nested if key[:-1] in groups and key[-1] in ("terminated", "truncated", "done")]
    return [REWARD, *rewards], flags


def _along(ring: Ring, key: Key, path: np.ndarray) -> np.ndarray:
    """Return a key's values `[steps, n, ...]`. Past the end of a sequence, they are its first row's."""
    values = ring.row_format.leaves[key].as_numbers(
        ring.take(key, np.where(path >= 0, path, path[0]).ravel())
    )
    return values.reshape(path.shape + values.shape[1:])


def _after(flags: np.ndarray) -> np.ndarray:
    """Return where an earlier step had its flag set."""
    return flags.cumsum(axis=0) > flags


def _leading(array: np.ndarray, like: np.ndarray) -> np.ndarray:
    """Return `array` so that it broadcasts against the leading dimensions of `like`."""
    return array.reshape(array.shape + (1,) * (like.ndim - array.ndim))


def _fits(length: int, other: int) -> bool:
    return length in (1, other)


def _walk(following: np.ndarray, starts: np.ndarray, length: int) -> np.ndarray:
    """Return slots `[at most length, n]` from each start on, with -1 after the end of a sequence."""
    path = [starts]
    while len(path) < length and path[-1].max() >= 0:
        path.append(following.take(path[-1]))
    return np.array(path)


def draw_slices(
    ring: Ring, length: int, count: int, stored: range, draw: Callable[..., np.ndarray]
) -> np.ndarray:
    """Return the slots `[count, length]` of slices, each drawn from all that are stored.

    Args:
        stored: the indices of the stored rows.
        draw: gives so many random slots, from those in its second argument if it has one.
    """
    # Trying random starts costs nothing more in a larger buffer. Only where too few of them begin a
    # whole slice is it cheaper to list those that do.
    found = np.empty((0, length), np.int64) if length <= len(stored) else None
    tries = 2 * count
    while found is not None and tries * length < 4 * len(stored):
        path = _walk(ring.following, draw(tries), length)
        if len(path) == length:
            found = np.concatenate((found, path.T[path[-1] >= 0]))
        if len(found) >= count:
            return found[:count]
        tries *= 4
    slots = np.arange(stored[0], stored[-1] + 1) % ring.capacity
    lengths = _lengths(ring.following)[slots]
    if lengths.max() < length:
        raise PoolStateError(
            f"No slice of {length} steps is stored: the longest unbroken run of one episode has "
            f"{lengths.max()}. Ask for shorter slices, or store more steps. "
            "If you store copies of batches, give each pool its own source, and keep observations unchanged."
        )
    return _walk(ring.following, draw(count, slots[lengths >= length]), length).T


def episode_starts(ring: Ring, stored: range) -> list[int]:
    """Return the indices of the stored rows that begin an episode."""
    indices = np.arange(stored.start, stored.stop)
    slots = indices % ring.capacity
    has_flag = IS_INIT in ring.row_format.leaves
    begins = ring.take(IS_INIT, slots) != 0 if has_flag else ring.take(STEP_COUNT, slots) == 0
    return indices[begins.reshape(-1)].tolist()


def read_episode(ring: Ring, start: int) -> Rows | None:
    """Return the rows from the slot `start` to the end of its episode, or None if some are not stored."""
    path = [start]
    while (slot := ring.following.item(path[-1])) >= 0:
        path.append(slot)
    slots = np.array(path)
    if not any(ring.take(key, slots[-1:]).any() for key in ENDINGS if key in ring.row_format.leaves):
        return None
    return ring.read(slots, slots)


def _lengths(following: np.ndarray) -> np.ndarray:
    """Return the number of rows from each slot to the end of its sequence, by doubling the stride."""
    lengths = np.ones(len(following), np.int64)
    lengths[-1] = 0
    while following.max() >= 0:
        lengths += lengths.take(following)
        following = following.take(following)
    return lengths
