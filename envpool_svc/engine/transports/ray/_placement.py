"""Decides which nodes of a cluster get which workers."""

from __future__ import annotations

import math
import numbers
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from envpool_svc.common import numbered, plain, size, suggestion
from envpool_svc.errors import LimitError

_UNITS = 10_000  # Ray counts resources in ten-thousandths.


class Node(NamedTuple):
    id: str
    name: str
    total: Mapping[str, float]
    free: Mapping[str, float]


class Needs:
    """The resources that each worker reserves."""

    def __init__(self, resources: Mapping[str, float] | None) -> None:
        resources = {"CPU": 1} if resources is None else resources
        if not isinstance(resources, Mapping):
            raise TypeError(f"cluster_resources must be a dict such as {{'CPU': 0.5}}, not {resources!r}")
        for name, amount in resources.items():
            if not isinstance(name, str) or isinstance(amount, bool) or not isinstance(amount, numbers.Real):
                raise TypeError(f"cluster_resources maps names to numbers, not {name!r} to {amount!r}")
            if not (amount == 0 or 1 / _UNITS <= float(amount) < math.inf):
                raise ValueError(f"cluster_resources[{name!r}] must be 0, or at least 0.0001, not {amount!r}")
            if name == "GPU" and float(amount) > 1 and amount % 1:
                raise ValueError(f"cluster_resources['GPU'] must be a whole number above 1, not {amount!r}")
            if name == "object_store_memory":
                raise ValueError(f"Ray cannot reserve {name!r}. Use 'memory' in cluster_resources.")
        self._units = {name: _units(amount) for name, amount in resources.items() if amount}

    def of(self, workers: int) -> dict[str, float]:
        """Return what that many workers reserve."""
        return {name: units * workers / _UNITS for name, units in self._units.items()}

    def text(self, workers: int) -> str:
        """Return `of(workers)` in words."""
        return _amounts(self.of(workers)) or "no resources"

    def place(self, workers: Sequence[int], nodes: Sequence[Node]) -> list[tuple[Node, range]]:
        """Divide `workers` into hosts, over all nodes, in proportion to their room.

        Raises:
            LimitError: they do not fit.
        """
        rooms = [self._room(node.free, len(workers)) for node in nodes]
        if sum(rooms) < len(workers):
            raise LimitError(self._shortage(workers, nodes, sum(rooms)))
        # Each place on a node is ranked by how full the node is before it is taken.
        places = sorted(
            (taken / room, -room, at)
            for at, room in enumerate(rooms)
            for taken in range(min(room, len(workers)))
        )
        chosen = sorted(at for *_, at in places[: len(workers)])

        # A host's workers share its CUDA_VISIBLE_DEVICES, so it has those of one GPU, or a single worker.
        most = max(_UNITS // self._units["GPU"], 1) if "GPU" in self._units else len(workers)
        hosts: list[tuple[Node, range]] = []
        for worker, at in zip(sorted(workers), chosen, strict=True):
            last, held = hosts[-1] if hosts else (None, range(0))
            if last is nodes[at] and held.stop == worker and len(held) < most:
                hosts[-1] = (nodes[at], range(held.start, worker + 1))
            else:
                hosts.append((nodes[at], range(worker, worker + 1)))
        return hosts

    def _room(self, free: Mapping[str, float], unlimited: int) -> int:
        rooms = []
        for name, units in self._units.items():
            # A share of a GPU cannot span two devices.
            device = _UNITS if name == "GPU" and units < _UNITS else units
            whole, rest = divmod(_units(free.get(name, 0)), device)
            rooms.append(whole * (device // units) + rest // units)
        return min(rooms, default=unlimited)

    def _shortage(self, workers: Sequence[int], nodes: Sequence[Node], room: int) -> str:
        free = {name: sum(node.free.get(name, 0) for node in nodes) for name in self._units}
        total = {name: sum(node.total.get(name, 0) for node in nodes) for name in self._units}
        known = {name for node in nodes for name in node.total}
        unknown = "".join(
            f" No node has {name!r}.{suggestion(name.upper(), known - {'CPU'} if name == 'GPU' else known)}"
            for name in self._units
            if name not in known
        )
        return plain(
            f"The Ray cluster has room for {room} of {numbered('worker', workers)}. They need "
            f"{self.text(len(workers))} ({self.text(1)} each), and it has {_amounts(free)} free, of "
            f"{_amounts(total)} on {len(nodes)} node{'s' * (len(nodes) != 1)}.{unknown} "
            "Add nodes, use fewer workers, or lower cluster_resources."
        )


def _units(amount: float) -> int:
    # Rounded down, so that three thirds fit in one.
    return math.floor(float(amount) * _UNITS + 1e-6)


def _amounts(resources: Mapping[str, float]) -> str:
    return " and ".join(
        f"{size(amount)} of memory" if name == "memory" else f"{amount:g} {name}"
        for name, amount in resources.items()
    )
