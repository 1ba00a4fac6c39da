"""`envpool-run serve`: lends a pool's envs to WebSocket clients, one env to each connection."""

from __future__ import annotations

import argparse
import asyncio
import base64
import contextlib
import hmac
import json
import logging
import math
import os
import resource
import signal
import socket
import sys
import uuid
from http import HTTPStatus
from time import monotonic
from typing import Any
from urllib.parse import unquote_to_bytes

from websockets.asyncio.server import ServerConnection
from websockets.asyncio.server import serve as serve_websockets
from websockets.exceptions import ConnectionClosed
from websockets.http11 import Request, Response

from envpool_svc.cli import _openenv
from envpool_svc.cli._openenv import ProtocolError
from envpool_svc.cli._opening import open_pool
from envpool_svc.cli._outcome import Outcome, WrongCall, refusing
from envpool_svc.common import plain
from envpool_svc.common.remedies import without_remedy
from envpool_svc.errors import EnvPoolError, PoolStateError, SpecError
from envpool_svc.pool import AsyncEnvPool
from envpool_svc.pool.leases import REBUILT

_log = logging.getLogger("envpool_svc")

_DEFAULT_ENVS, _MAX_DEFAULT_WORKERS = 8, 64
_LOCAL_NAMES = ("127.0.0.1", "localhost")
_MAX_PORT = 65535
_SPARE_DESCRIPTORS = 512
_FAREWELL_SECONDS = 2.0


def serve(options: argparse.Namespace, outcome: Outcome) -> None:
    """Serve until a signal arrives, or until the pool has failed for good."""
    if options.batched:
        raise WrongCall("serve lends envs one by one, so it cannot go with --batched.")
    if options.port > _MAX_PORT:
        raise WrongCall(f"--port must be at most {_MAX_PORT}, not {options.port}.")
    # The envs must not inherit the token, since many of them run a model's commands.
    token = checked_token(os.environ.pop("ENVPOOL_TOKEN", None), options.host)
    options.num_envs = options.num_envs or options.num_workers or _DEFAULT_ENVS
    if options.num_workers is None:
        options.num_workers = min(options.num_envs, _MAX_DEFAULT_WORKERS)
    if options.max_restarts is None:
        options.max_restarts = sys.maxsize if options.num_workers else 0
    max_clients = _make_room_for(options.num_envs + options.max_waiting, options.num_workers)
    is_ipv6 = ":" in options.host
    with refusing(f"--host {options.host} --port {options.port}"):
        family = socket.AF_INET6 if is_ipv6 else socket.AF_INET
        listener = socket.create_server((options.host, options.port), family=family)
    url = f"http://{f'[{options.host}]' if is_ipv6 else options.host}:{listener.getsockname()[1]}"
    with listener, open_pool(options, outcome) as pool:
        raise asyncio.run(Service(pool, options, token, max_clients).run(listener, url))


def checked_token(token: str | None, host: str) -> bytes | None:
    """Return the token that clients must give. Raise if `host` needs one and there is none."""
    if token is None and host not in _LOCAL_NAMES:
        raise WrongCall(f"--host {host} may let other machines in. Set a secret in ENVPOOL_TOKEN first.")
    if token is not None and not token.strip():
        raise WrongCall("ENVPOOL_TOKEN is empty. Put a secret in it, or unset it.")
    return None if token is None else os.fsencode(token.strip())


def _make_room_for(clients: int, workers: int) -> int:
    """Raise the limit on open files, and return how many of the clients fit within it."""
    reserved = 4 * workers + _SPARE_DESCRIPTORS
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    limit = clients + reserved if hard == resource.RLIM_INFINITY else min(clients + reserved, hard)
    if soft != resource.RLIM_INFINITY and soft < limit:
        resource.setrlimit(resource.RLIMIT_NOFILE, (limit, hard))
    if limit < clients + reserved:
        clients = max(limit - reserved, 1)
        _log.warning("The limit on open files leaves room for %d clients. Raise `ulimit -Hn`.", clients)
    return clients


class Service:
    """Admits requests, answers those in plain HTTP, and gives each WebSocket connection a Session."""

    def __init__(
        self, pool: AsyncEnvPool, options: argparse.Namespace, token: bytes | None, max_clients: int
    ) -> None:
        self.pool, self.options, self.action_spec = pool, options, pool.action_spec
        self.sessions: set[Session] = set()
        self._token, self._max_clients = token, max_clients
        self._schemas = _openenv.schemas(pool.observation_spec, self.action_spec)

    async def run(self, listener: socket.socket, url: str) -> BaseException:
        """Serve until `stop`, close the pool, and return the reason."""
        loop = asyncio.get_running_loop()
        self.stopped: asyncio.Future[BaseException] = loop.create_future()
        for number in (signal.SIGINT, signal.SIGTERM):
            loop.add_signal_handler(number, self.stop, KeyboardInterrupt(number))
        async with serve_websockets(
            self._serve_client,
            sock=listener,
            backlog=socket.SOMAXCONN,
            process_request=self._answer_http,
            # A message up to twice the limit is read, so that its client gets an error and can go on.
            max_size=2 * _openenv.MAX_MESSAGE_BYTES,
            max_queue=1,
            compression=None,
            # A trainer that generates on its event loop answers no ping for minutes.
            ping_timeout=None,
            # The library's own records can quote a request, and with it the token.
            logger=logging.Logger("websockets", logging.CRITICAL),
        ) as server:
            print(f"Serving on {url}", flush=True)
            await self.stopped
            server.close(close_connections=False)  # Each session tells its client why it ends.
            await asyncio.to_thread(self.pool.close)
        return self.stopped.result()

    def stop(self, reason: BaseException) -> None:
        """Have `run` end, and return the first reason that was given."""
        if not self.stopped.done():
            self.stopped.set_result(reason)

    def full(self, advice: str) -> ProtocolError:
        """Return the error that tells a client that the server is alive, and has no env for it."""
        (held, waiting), envs = self._load(), self.pool.num_envs
        text = f"The server is full: {held} of {envs} envs are held, and {waiting} clients wait. {advice}"
        return ProtocolError("CAPACITY_REACHED", text, active_sessions=held, max_sessions=envs)

    def _load(self) -> tuple[int, int]:
        """Return the numbers of clients that hold an env, and that wait for one."""
        held = sum(session.env.done() for session in self.sessions)
        return held, len(self.sessions) - held

    async def _answer_http(self, connection: ServerConnection, request: Request) -> Response | None:
        """Return the response to a request, or None to open a WebSocket."""
        path = request.path.partition("?")[0]
        host, origin, authorization = (
            ",".join(request.headers.get_all(name)) for name in ("Host", "Origin", "Authorization")
        )
        # A web page can point its own host name at 127.0.0.1, but it cannot know the token.
        is_local = host.lower().partition(":")[0] in _LOCAL_NAMES
        if (origin and origin.partition("://")[2].lower() != host.lower()) or not (is_local or self._token):
            return connection.respond(HTTPStatus.FORBIDDEN, "This origin or host name is refused.\n")
        if self._token and path != "/health" and not _has_token(authorization, self._token):
            response = connection.respond(HTTPStatus.UNAUTHORIZED, "Give the token as the URL's password.\n")
            response.headers["WWW-Authenticate"] = 'Basic realm="envpool"'
            return response
        body: dict[str, Any]
        match path:
            case "/ws":
                return None
            case "/health":
                body = {"status": "healthy"}
            case "/schema":
                body = self._schemas
            case "/stats":
                body = (await asyncio.to_thread(self.pool.stats)).to_dict()
                body |= zip(("envs_held", "clients_waiting"), self._load(), strict=True)
            case _:
                return connection.respond(HTTPStatus.NOT_FOUND, "Use /ws, /health, /schema or /stats.\n")
        response = connection.respond(HTTPStatus.OK, json.dumps(body))
        del response.headers["Content-Type"]
        response.headers["Content-Type"] = "application/json"
        return response

    async def _serve_client(self, connection: ServerConnection) -> None:
        if len(self.sessions) >= self._max_clients:
            farewell: ProtocolError | None = self.full("No more clients may wait. Connect again later.")
        else:
            farewell = await Session(self, connection).run()
        # A client that reads nothing would keep a send waiting for ever.
        abort = asyncio.get_running_loop().call_later(_FAREWELL_SECONDS, connection.transport.abort)
        with contextlib.suppress(ConnectionClosed):
            if farewell:
                await connection.send(farewell.answer())
            await connection.close()
        abort.cancel()


def _has_token(authorization: str, token: bytes) -> bool:
    scheme, _, credentials = authorization.partition(" ")
    given = credentials.encode(errors="surrogateescape")
    if scheme.lower() == "basic":
        try:
            given = base64.b64decode(given).partition(b":")[2]
        except ValueError:
            return False
    # Some clients decode the percent signs in a URL's password, and others do not.
    return hmac.compare_digest(given, token) | hmac.compare_digest(unquote_to_bytes(given), token)


class Session:
    """One connection, from its wait for an env until it has given the env back. `env` is that wait."""

    def __init__(self, service: Service, connection: ServerConnection) -> None:
        self._service, self._connection, self._options = service, connection, service.options
        self._lease = contextlib.AsyncExitStack()
        self._silent_since = monotonic()
        self._episode_id: str | None = None
        self._step_count = 0
        self._queue_for_env()

    async def run(self) -> ProtocolError | None:
        """Serve until the client leaves or is silent for too long. Return the last error to send it."""
        self._service.sessions.add(self)
        work = self._answer_messages(), self._connection.wait_closed()
        tasks, limit = list(map(asyncio.ensure_future, work)), self._options.idle_timeout
        endings: list[asyncio.Future[Any]] = [*tasks, self._service.stopped]
        try:
            while (left := min(self._silent_since - monotonic(), 0) + limit) > 0:
                done, _ = await asyncio.wait(endings, timeout=left, return_when=asyncio.FIRST_COMPLETED)
                if self._service.stopped.done():
                    return ProtocolError("SESSION_ERROR", "The server is stopping.")
                if done:
                    return done.pop().result()
            return ProtocolError("SESSION_ERROR", f"The session has ended after {limit:g} s of silence.")
        except ConnectionClosed:
            return None
        except Exception as error:
            # An env's own fault never gets here, so the pool or the server has failed as a whole.
            self._service.stop(error)
            return ProtocolError("SESSION_ERROR", f"The server is stopping: {_summary(error)}")
        finally:
            self._service.sessions.remove(self)
            for task in (*tasks, self.env):
                task.cancel()
            await asyncio.gather(*tasks, self.env, return_exceptions=True)
            await self._lease.aclose()

    def _queue_for_env(self) -> None:
        self.env = asyncio.create_task(self._lease.enter_async_context(self._service.pool.lease()))

    async def _answer_messages(self) -> None:
        while True:
            raw = await self._connection.recv(decode=False)
            self._silent_since = math.inf
            try:
                kind, data = _openenv.read_message(raw)
                if kind == "close":
                    return
                answer = await self._answer(kind, data)
            except ProtocolError as error:
                kind, answer = "error", error.answer()
            self._silent_since = monotonic()
            await self._connection.send(answer)
            if kind in ("error", "state"):
                await asyncio.sleep(0)  # Nothing above waits during a flood of these, so others go first.

    async def _answer(self, kind: str, data: dict[str, Any]) -> str:
        if kind == "state":
            state = {"episode_id": self._episode_id, "step_count": self._step_count}
            return _openenv.write_message("state", state)
        try:
            return await (self._reset(data) if kind == "reset" else self._step(data))
        except ProtocolError:
            raise
        except Exception as error:
            if self._service.pool._engine.unusable:
                raise
            if isinstance(error, SpecError) and any(each.phase == "input" for each in error.problems):
                raise _openenv.invalid(without_remedy(error)) from None
            # The pool has logged the faults after which it restarted something.
            if not (isinstance(error, PoolStateError) or str(error).endswith(REBUILT)):
                text = plain(f"{type(error).__name__}: {without_remedy(error)}")
                _log.warning("A client's %s failed: %s", kind, text)
            advice = "" if isinstance(error, PoolStateError) else " Reset to go on."
            raise ProtocolError("EXECUTION_ERROR", f"{_summary(error).rstrip('.')}.{advice}") from None

    async def _reset(self, data: dict[str, Any]) -> str:
        if not self.env.done():
            await asyncio.wait([self.env], timeout=self._options.wait_timeout)
        if not self.env.done():
            raise self._service.full("This connection keeps its place. Send the reset again.")
        seed, episode_id = data.pop("seed", None), data.get("episode_id")
        self._episode_id = None
        try:
            observation, info = await self.env.result().reset(seed=seed, options=data or None)
        except EnvPoolError:
            # The env may be broken for good. If another is free, the client's next reset gets that one.
            if len(self._service.sessions) < self._service.pool.num_envs:
                await self._lease.aclose()
                self._queue_for_env()
            raise
        self._episode_id = episode_id if isinstance(episode_id, str) else str(uuid.uuid4())
        self._step_count = 0
        return _openenv.observation_answer(observation, None, False, False, info)

    async def _step(self, data: dict[str, Any]) -> str:
        if self._episode_id is None:
            raise ProtocolError("EXECUTION_ERROR", "No episode has begun. Send a reset before a step.")
        action = _openenv.read_action(self._service.action_spec, data)
        observation, reward, terminated, truncated, info = await self.env.result().step(action)
        self._step_count += 1
        return _openenv.observation_answer(observation, reward, terminated or truncated, truncated, info)


def _summary(error: Exception) -> str:
    """Return an error's first line. The rest can hold what a worker printed for other clients."""
    return str(error).partition("\n")[0]
