"""A leased env, as its holder sees it. All of this runs on the holder's event loop."""

from __future__ import annotations

from typing import Any

import numpy as np

from envpool_svc.common import require_count, unpickle
from envpool_svc.engine import Engine
from envpool_svc.engine.inputs import as_numpy, bad_input, packed, packed_options, split_actions
from envpool_svc.errors import EnvError, PoolStateError
from envpool_svc.pool.leases._lender import Holder, Lender, Step
from envpool_svc.protocol import name as key_name
from envpool_svc.protocol.messages import Call, Reset, pack
from envpool_svc.runner import remote
from envpool_svc.specs import Composite


class Lease:
    """An async context manager that waits for a free env, and gives it back however its block ends.

    Args:
        pool: kept alive for as long as the lease is.
    """

    def __init__(self, lender: Lender, pool: object) -> None:
        self._lender, self._pool = lender, pool
        self._holder: Holder | None = None

    async def __aenter__(self) -> LeasedEnv:
        if self._holder:
            raise PoolStateError("This lease is in use. Call lease() once for each `async with`.")
        self._holder = holder = Holder()
        try:
            await self._lender.ask(holder, None)
        except BaseException:
            await self.__aexit__()
            raise
        return LeasedEnv(self._lender, holder)

    async def __aexit__(self, *exception: object) -> None:
        # Nothing is awaited here, so a second cancellation cannot keep the env from going back.
        if self._holder:
            self._lender.give_back(self._holder)
        self._holder = None


class LeasedEnv:
    """One env with Gymnasium's tuples. It does one thing at a time, and what it returns is the caller's.

    Attributes:
        env_index: its index in the pool.
    """

    def __init__(self, lender: Lender, holder: Holder) -> None:
        self.env_index = holder.env
        self._lender, self._holder, self._engine = lender, holder, lender.engine
        self._rows = np.array([holder.env], np.intp)

    async def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        """Begin an episode, and return `observation, info`."""
        seed = None if seed is None else require_count("seed", seed, least=0)
        request = Reset([self.env_index], [seed], [packed_options("options", options)], None)
        return await self._lender.ask(self._holder, request)

    async def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        """Return `observation, reward, terminated, truncated, info`.

        Raises:
            PoolStateError: no episode is under way.
            SpecError: the action does not fit the env's space. Nothing was sent.
            EnvError, SpecError, WorkerDiedError: the env failed, or was lost to a restart. It needs a reset.
        """
        actions = _checked(self._engine, action, self.env_index)
        step = Step(actions, self._engine.pack_objects(self._rows, actions))
        return await self._lender.ask(self._holder, step)

    async def call(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        """Call a method of the env, through any wrappers. An attribute that is no method is returned."""
        label = f"call({name!r})"
        arguments = packed(f"An argument of {label}", (name, args, kwargs))
        request = Call([self.env_index], pack(remote.call), [arguments], label)
        answer = await self._lender.ask(self._holder, request)
        try:
            return unpickle(answer)
        except Exception as error:
            text = f"The result of {label} cannot be unpickled here: {error!r}"
            raise EnvError(text, [self.env_index]) from error

    def __repr__(self) -> str:
        return f"LeasedEnv(env_index={self.env_index})"


def _checked(engine: Engine, action: Any, env: int) -> list[np.ndarray]:
    """Return one action as a batch of one for each action key."""
    root, spec = engine.layout.action_root, engine.layout.description.action
    parts = split_actions(root, spec, [action]) if isinstance(spec, Composite) else {root: [action]}
    actions = []
    for check in engine.checks:
        if (batch := parts.get(check.field.key)) is None:
            raise bad_input(key_name(check.field.key), "a value", "no such key")
        actions.append(check(as_numpy(batch) if check.field.shared else batch, [env]))
    return actions
