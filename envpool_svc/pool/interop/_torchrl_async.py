"""The bookkeeping behind the `async_*_send` and `async_*_recv` methods of TorchRL's AsyncEnvPool."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from tensordict import NonTensorData, NonTensorStack, TensorDict, TensorDictBase

from envpool_svc.common import numbered, require_count
from envpool_svc.engine import Engine
from envpool_svc.errors import PoolStateError


class Sent(NamedTuple):
    """One env's share of a send. `call` names its methods, and `alone` says that it was sent by an int."""

    call: str
    alone: bool
    batch: TensorDictBase
    row: int


class Mailbox:
    """As in TorchRL, a result goes only to the `recv` that matches its `send`. Callers hold the lock.

    Attributes:
        sent: for each env whose result has not been received, its call and its input.
    """

    def __init__(self, engine: Engine) -> None:
        self.sent: dict[int, Sent] = {}
        self._engine = engine

    def address(self, batch: TensorDictBase | None, env_index: Any) -> tuple[TensorDictBase, list[int]]:
        """Return a copy of a send's input, with one batch dimension, and the envs of its rows."""
        engine = self._engine
        if env_index is None and batch is not None:
            env_index = batch.get("env_index", None)
            if isinstance(env_index, NonTensorData) and isinstance(env_index.data, Iterable):
                env_index = env_index.data  # What `td["env_index"] = range(4)` stores.
        envs = list(engine.listed(engine.select(env_index, "env_index")))
        if batch is None:
            batch = TensorDict(batch_size=[len(envs)])
        batch = batch.exclude("env_index").detach().clone()
        batch = batch if batch.batch_dims else batch.unsqueeze(0)
        if batch.batch_size != (len(envs),):
            raise ValueError(
                f"The input has the batch size {list(batch.batch_size)}, but is for {len(envs)} envs. "
                "Name the env of each row in `env_index`."
            )
        self.require_free(envs)
        return batch, envs

    def require_free(self, envs: Iterable[int]) -> None:
        """Raise if a result for one of `envs` has not been received."""
        if self.sent and (busy := [env for env in envs if env in self.sent]):
            call = self.sent[busy[0]].call
            raise PoolStateError(f"{numbered('env', busy)}: a result is due. Call {call}_recv() first.", busy)

    def post(self, call: str, alone: bool, batch: TensorDictBase, envs: list[int]) -> None:
        """Note a send."""
        self.sent.update((env, Sent(call, alone, batch, row)) for row, env in enumerate(envs))

    def drop(self, envs: Iterable[int]) -> None:
        """Forget what `envs` were sent."""
        for env in envs:
            self.sent.pop(env, None)

    def due(
        self, call: str, min_get: int, env_index: Any, max_get: int | None
    ) -> tuple[np.ndarray, int, int | None]:
        """Return the envs whose results a `recv` may take, and the least and the most that it takes."""
        if env_index is None:
            least = require_count("min_get", min_get)
            most = None if max_get is None else require_count("max_get", max_get, least)
            due = [env for env, sent in self.sent.items() if sent.call == call and not sent.alone]
        else:
            named = self._engine.listed(self._engine.select(env_index, "env_index"))
            least, most = len(named), None
            due = [env for env in named if env in self.sent and self.sent[env].call == call]
        if len(due) < least:
            self._engine.require_usable()
            raise PoolStateError(
                f"{call}_recv() would wait for ever: it needs {least} results, and {len(due)} are due. Call "
                f"{call}_send() first. A send with an int `env_index` needs a recv with the same."
            )
        return np.array(due, np.intp), least, most

    def receive(self, envs: list[int]) -> TensorDictBase:
        """Return the inputs that were sent to `envs`, and forget them."""
        return _gathered([self.sent.pop(env) for env in envs])


def labelled(batch: Any, envs: list[int], alone: bool) -> Any:
    """Return `batch` with `env_index` as TorchRL has it: Python ints. For one env alone, return its row."""
    if alone:
        return batch[0].set("env_index", NonTensorData(envs[0]))
    return batch.set("env_index", NonTensorStack(*(NonTensorData(env, device=batch.device) for env in envs)))


def _gathered(shares: list[Sent]) -> Any:
    runs: list[tuple[Any, list[int]]] = []
    for share in shares:
        if not runs or runs[-1][0] is not share.batch:
            runs.append((share.batch, []))
        runs[-1][1].append(share.row)
    parts = [batch if rows == list(range(len(batch))) else batch[torch.tensor(rows)] for batch, rows in runs]
    if len(parts) == 1:
        return parts[0]
    keys = [set(part.keys(True, True)) for part in parts]
    if any(own != keys[0] for own in keys):
        # One send had keys, such as a policy's outputs, that another lacked. They are zero there.
        every = parts[0][:1].copy()
        for part in parts:
            every.update(part[:1])
        parts = [every.new_zeros(len(part)).update(part) for part in parts]
    return torch.cat(parts)
