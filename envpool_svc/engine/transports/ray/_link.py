"""The driver's side of Ray: the connection, the nodes, and the link to one host."""

from __future__ import annotations

import contextlib
import os
import pickle
from collections import deque
from time import perf_counter
from typing import Any

import ray
from ray._private.state import available_resources_per_node  # Ray's public API has only the sum.
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from envpool_svc.engine.transports.ray._host import Host
from envpool_svc.engine.transports.ray._placement import Node
from envpool_svc.engine.transports.ray._wire import Reply, Request, RowBytes, Setup
from envpool_svc.errors import EnvPoolError

_THREADS = 4  # For a waiting call, the one that takes over from it, and `usage` or `close`.
# Ray would kill the keeper along with its actor, and leave nobody to end what the envs have started.
_RUNTIME_ENV = {"env_vars": {"RAY_kill_child_processes_on_worker_exit": "0"}}


def connect() -> None:
    """Keep the caller's connection, or make one to RAY_ADDRESS. This never starts a cluster."""
    address = os.environ.get("RAY_ADDRESS", "")
    if ray.util.client.ray.is_connected() or (not ray.is_initialized() and "://" in address):
        raise EnvPoolError(
            "cluster='ray' does not work through Ray Client (ray://). Run this program on a node of the "
            "cluster, for example with `ray job submit`."
        )
    if ray.is_initialized():
        return
    # Given either of these, `ray.init` would start a cluster.
    if address in ("", "local"):
        raise EnvPoolError(
            "cluster='ray' needs a Ray cluster, but this process is not connected to one, and RAY_ADDRESS "
            "names none. Call ray.init(...) first, or set RAY_ADDRESS to `auto` or HOST:PORT."
        )
    try:
        ray.init(address)
    except (ConnectionError, ValueError) as error:
        raise EnvPoolError(f"No Ray cluster answers at RAY_ADDRESS={address!r}: {error}") from error


def require_connection() -> None:
    """Raise RayError after `ray.shutdown()`, when any call into Ray would start a new cluster."""
    if not ray.is_initialized():
        raise ray.exceptions.RayError("This process has disconnected, with ray.shutdown().")


def nodes() -> list[Node]:
    """Return the living nodes. What is free on each may be a fraction of a second old."""
    if not ray.is_initialized():
        return []
    free = available_resources_per_node()
    found = [
        Node(key, f"{node['NodeManagerHostname']}/{key[:8]}", node["Resources"], free.get(key, {}))
        for node in ray.nodes()
        if node["Alive"] and (key := node["NodeID"])
    ]
    return sorted(found, key=lambda node: node.name)


class HostLink:
    """One host, from the driver.

    Attributes:
        calls: the unanswered calls, oldest first, each with when it was made.
        is_up: whether the first call, which opens the host, has been answered.
        silence: for how many seconds the oldest call has been waited for.
        offset: what turns the host's `perf_counter` into this process's.
    """

    def __init__(self, node: Node, resources: dict[str, float], setup: Setup) -> None:
        self.node, self.workers, self.envs = node.name, setup.workers, setup.recipe.envs
        self.is_up = False
        self.heard = perf_counter()
        self.silence = self.offset = 0.0
        self.is_lockstep = self.has_stepped = False
        self._epoch = self._serial = 0
        custom = dict(resources)
        actor: Any = ray.remote(Host)
        self.actor = actor.options(
            num_cpus=custom.pop("CPU", 0),
            num_gpus=custom.pop("GPU", 0),
            memory=custom.pop("memory", None),
            resources=custom,
            max_concurrency=_THREADS,
            enable_task_events=False,
            runtime_env=_RUNTIME_ENV,
            # If another job has just taken the room, fail instead of queueing for it.
            scheduling_strategy=NodeAffinitySchedulingStrategy(node.id, False, _fail_on_unavailable=True),
        ).remote()
        has_working_dir = "working_dir" in ray.get_runtime_context().runtime_env
        self.calls = deque([(self.actor.open.remote(setup, has_working_dir), perf_counter())])

    def request(self, lockstep: bool, commands: list[tuple[int, Any]], actions: RowBytes | None) -> None:
        """Send commands, if there are any, and ask for events."""
        require_connection()
        request = Request(self._epoch, self._serial, lockstep, commands, actions)
        self._serial += 1
        self.is_lockstep = lockstep
        self.has_stepped |= actions is not None
        # Ray passes bytes as they are, for less than its own pickling costs.
        data, sent = pickle.dumps(request, pickle.HIGHEST_PROTOCOL), perf_counter()
        self.calls.append((self.actor.exchange.remote(data), sent))

    def take(self) -> Reply | None:
        """Return the first answer among the calls that are over, of which the oldest is one.

        This raises Ray's error for a call that has failed.
        """
        while True:
            call, sent = self.calls[0]
            data: Any = ray.get(call)
            self.is_up, self.heard, self.silence = True, perf_counter(), 0.0
            self.calls.popleft()
            if data:
                break
            # A call that a later one took over from has nothing to say.
            if not (self.calls and ray.wait([self.calls[0][0]], timeout=0)[0]):
                return None
        reply: Reply = pickle.loads(data)
        # The least correction by which no message arrives before it was sent. It follows a drift too.
        self.offset = min(max(self.offset, sent - reply.received), self.heard - reply.replied)
        return reply

    def start_epoch(self) -> None:
        """Have the host stop waiting for requests that an interrupt has lost."""
        self._epoch += 1
        self._serial = 0

    def kill(self) -> None:
        """End the actor. Its keeper ends the workers."""
        with contextlib.suppress(ValueError, ray.exceptions.RayError):
            require_connection()
            ray.kill(self.actor)
