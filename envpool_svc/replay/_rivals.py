"""Keeps apart the envs of several pools that share a source, and so an `env_index`.

`_chains` offers each row only the newest row of its env. Here, every row that was passed over with its
episode unfinished waits as a rival. One pool leaves rivals too, by a reset or a gap, and its user may have
changed its observations. So the links stay as they are until the rows show a second pool, in one of two ways:

- A row's observation continues a rival, and not the newest row, though both have the right `step_count`.
- `step_count` falls without a reset, to that of a rival which an earlier row has made suspect.

From then on a row follows only the one candidate whose next observation it has.
"""

from __future__ import annotations

import dataclasses
import functools
import zlib
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from envpool_svc.replay._chains import Links
from envpool_svc.replay._layout import Layout, Rows, same
from envpool_svc.replay._ring import Ring

# Resets and gaps add rivals and guesses without end, so each env keeps only its latest.
_MAX_KEPT = 32


class _Rival(NamedTuple):
    row: int
    checksum: int
    """Of its next observation. It outlasts the row, whose successor must still be recognised."""
    can_lead: bool = True
    """False once the row may have had its successor, so that it only counts as a candidate."""
    is_suspect: bool = False
    """Whether a row that could have followed it was linked by a guess, or another rival interrupted it."""


class _Env(NamedTuple):
    waiting: dict[int, tuple[_Rival, ...]]
    """The rivals, by the `step_count` that would follow them."""
    guesses: tuple[int, ...] = ()
    """Rows whose links are right only if there is one pool."""
    is_changed: bool = False
    """Whether a row has followed another without having its next observation."""


_NEW_ENV = _Env({})


@dataclasses.dataclass
class Rivals:
    """What is known of one source. A write changes a copy, which replaces it together with the rows."""

    envs: dict[int, _Env] = dataclasses.field(default_factory=dict)
    is_shared: bool = False
    has_lost_links: bool = False

    @functools.cached_property
    def steps(self) -> np.ndarray:
        """The step counts at which any env has a rival, in order."""
        return np.array(sorted(set().union(*(env.waiting for env in self.envs.values()))), np.int64)

    def to_json(self) -> list[Any]:
        envs = [[number, list(env.waiting.items()), *env[1:]] for number, env in self.envs.items()]
        return [envs, self.is_shared, self.has_lost_links]

    @classmethod
    def from_json(cls, saved: list[Any]) -> Rivals:
        envs = {}
        for number, waiting, guesses, is_changed in saved[0]:
            rivals = {step: tuple(_Rival(*rival) for rival in group) for step, group in waiting}
            envs[number] = _Env(rivals, tuple(guesses), is_changed)
        return cls(envs, *saved[1:])


class Review:
    """Goes over one write's links, and corrects `links.previous` in place.

    Attributes:
        rivals: the source's rivals after the write.
        cuts: the rows of earlier writes that turn out not to lead to the row that follows them.
    """

    def __init__(
        self, rivals: Rivals, layout: Layout, ring: Ring | None, stored: range, rows: Rows, links: Links
    ) -> None:
        self.rivals = rivals
        self.cuts: list[int] = []
        self._ring, self._stored, self._rows, self._links = ring, stored, rows, links
        self._keys = layout.observations
        self._roots = [rows[key] for key in self._keys]
        breaks = (links.previous < 0) & ((links.newest >= 0) | ~links.is_init)
        differs = self._differing_positions()
        if not np.count_nonzero(breaks) and not len(differs):
            # Nothing adds a rival, so only the rows at the step of a known one need a look.
            (positions,) = _is_among(links.steps, rivals.steps).nonzero()
            if not len(positions):
                return
        else:
            positions = np.arange(len(breaks))
        self.rivals = dataclasses.replace(rivals, envs=dict(rivals.envs))
        different = set(differs)
        columns = (column[positions].tolist() for column in (links.envs, links.steps, breaks))
        for position, number, step, is_break in zip(positions.tolist(), *columns, strict=True):
            env = self.rivals.envs.get(number, _NEW_ENV)
            if is_break or (position in different and (step in env.waiting or not env.is_changed)):
                self._place(position, number, step)
            elif step in env.waiting:
                checksum = _checksum(roots[position] for roots in self._roots)
                if self.rivals.is_shared or checksum in [rival.checksum for rival in env.waiting[step]]:
                    self._place(position, number, step)

    def _differing_positions(self) -> list[int]:
        """Return the rows that follow a stored one without having its next observation."""
        previous = self._links.previous
        (joins,) = ((previous >= self._stored.start) & (previous < self._stored.stop)).nonzero()
        differs: list[int] = []
        if self._ring is not None and len(joins):
            slots = previous.take(joins) % self._ring.capacity
            for key, roots in zip(self._keys, self._roots, strict=True):
                held, at = self._ring.last_nexts(key, slots)
                differs += joins[~same(held, at, roots, joins)].tolist()
        return differs

    def _place(self, position: int, number: int, step: int) -> None:
        links = self._links
        env = self.rivals.envs.get(number, _NEW_ENV)
        waiting, expected = dict(env.waiting), int(links.expected[position])
        newest, follows = self._as_rival(int(links.newest[position])), links.previous[position] >= 0
        rivals = [] if links.is_init[position] else list(waiting.pop(step, ()))
        candidates = [*rivals, newest] if follows and newest else rivals
        checksum = _checksum(roots[position] for roots in self._roots)
        matches = [candidate for candidate in candidates if candidate.checksum == checksum]
        resumed = [rival for rival in rivals if rival in matches or env.is_changed]

        if newest and not self.rivals.is_shared:
            is_continued = follows and matches and newest not in matches
            if is_continued or (step < expected and any(rival.is_suspect for rival in resumed)):
                self._share()
                env = _NEW_ENV

        if self.rivals.is_shared:
            rivals = self._choose(position, candidates, matches)
        elif not follows:
            # This row begins a new sequence, but it may be the successor of one of these.
            rivals = _spent(rivals, resumed)
        elif newest and matches != [newest]:
            env = _Env(waiting, (*env.guesses, newest.row)[-_MAX_KEPT:], env.is_changed or not matches)
            rivals = _spent(rivals or candidates, matches or candidates, is_suspect=True)

        if rivals:
            waiting[step] = tuple(rivals[-_MAX_KEPT:])
        if newest and not follows:
            passed_over = newest._replace(is_suspect=bool(resumed))
            waiting[expected] = (*waiting.pop(expected, ()), passed_over)[-_MAX_KEPT:]
        if len(waiting) > _MAX_KEPT:
            del waiting[next(iter(waiting))]
        self.rivals.envs[number] = _Env(waiting, env.guesses, env.is_changed)

    def _choose(self, position: int, candidates: list[_Rival], matches: list[_Rival]) -> list[_Rival]:
        """Link a row of a shared source if its predecessor is certain, and return the candidates left."""
        self._links.previous[position] = -1
        if candidates and len(matches) != 1:
            self.rivals.has_lost_links = True
        if not matches:
            # Its predecessor may never have been stored, so all of these may yet get their own.
            return candidates
        chosen = matches[0]
        if len(matches) == 1 and chosen.can_lead and chosen.row >= self._stored.start:
            self._links.previous[position] = chosen.row
        return _spent([rival for rival in candidates if rival != chosen], matches)

    def _share(self) -> None:
        """Note that the source has several pools, and take back the links that were guessed."""
        guesses = [row for env in self.rivals.envs.values() for row in env.guesses]
        self._links.previous[np.isin(self._links.previous, guesses)] = -1
        self.cuts = [row for row in guesses if row in self._stored]
        self.rivals.envs = {number: _Env(env.waiting) for number, env in self.rivals.envs.items()}
        self.rivals.is_shared, self.rivals.has_lost_links = True, bool(guesses)

    def _as_rival(self, row: int) -> _Rival | None:
        twins = [("next", *key) for key in self._keys]
        if row >= self._stored.stop:
            position = self._links.kept[row - self._stored.stop]
            return _Rival(row, _checksum(self._rows[twin][position] for twin in twins))
        if self._ring is None or row < self._stored.start:
            return None
        slots = np.array([row % self._ring.capacity])
        return _Rival(row, _checksum(self._ring.take(twin, slots)[0] for twin in twins))


def _is_among(values: np.ndarray, ordered: np.ndarray) -> np.ndarray:
    # np.isin takes several times as long on arrays as small as a write.
    if not len(ordered):
        return np.zeros(len(values), bool)
    return ordered.take(ordered.searchsorted(values), mode="clip") == values


def _spent(rivals: list[_Rival], among: list[_Rival], is_suspect: bool = False) -> list[_Rival]:
    return [
        _Rival(rival.row, rival.checksum, False, rival.is_suspect or is_suspect) if rival in among else rival
        for rival in rivals
    ]


def _checksum(values: Iterable[Any]) -> int:
    checksum = 0
    for value in values:
        is_numeric = isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject
        checksum = zlib.crc32(value.tobytes() if is_numeric else ascii(value).encode(), checksum)
    return checksum
