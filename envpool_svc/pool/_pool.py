"""AsyncEnvPool: the public front of the engine."""

from __future__ import annotations

import copy
import sys
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence, Sized
from typing import TYPE_CHECKING, Any, Literal, Protocol, cast

from envpool_svc.errors import EnvPoolError

if sys.platform == "win32":
    raise EnvPoolError("envpool-svc needs POSIX processes, which Windows lacks. Run it under WSL.")

from envpool_svc.common import require_choice, require_count, require_timeout
from envpool_svc.engine import calls, start
from envpool_svc.engine.config import Options, Plan, default_start_method, info_spec
from envpool_svc.pool import checkpoints
from envpool_svc.pool.leases import Lease, Lender

if TYPE_CHECKING:
    import os
    from contextlib import AbstractContextManager

    import torch
    from gymnasium.vector import AutoresetMode
    from tensordict import TensorDict

    from envpool_svc.engine.relays import WarningRecord
    from envpool_svc.engine.stats import Stats
    from envpool_svc.pool._front import Front
    from envpool_svc.pool.interop.gymnasium import GymnasiumFace
    from envpool_svc.pool.interop.sb3 import SB3Face
    from envpool_svc.pool.interop.torchrl import TorchRLFace
    from envpool_svc.pool.rollouts import Policy
    from envpool_svc.protocol import Schema
    from envpool_svc.specs import Spec

    class ArrayOrTensor(Protocol):
        def tolist(self) -> Any: ...

    Indices = int | Sequence[int] | ArrayOrTensor | None
    Seeds = Indices | Sequence[int | None]
    ResetOptions = Mapping[str, Any] | None

    class EnvSpec(Spec):
        """Tells a type checker that a pool's spec may be of any class, since only the env knows which."""

        def __getattr__(self, name: str) -> Any: ...
        def __getitem__(self, key: str | tuple[str, ...]) -> EnvSpec: ...


class AsyncEnvPool:
    """Steps many envs in parallel processes, and returns TensorDicts with one row for each env.

    An *input* has `observation`, `env_index`, `step_count` and `is_init`. A *transition* adds `action` and,
    under `next`, the step's `observation`, `reward`, `terminated`, `truncated` and `done`. What a call
    returns is yours to keep. The constructor builds every env, and resets none.

    A method's `env_indices` is one index or a sequence of distinct ones, and None is all envs. Results follow
    its order. Calls that reach into envs wait for their steps in flight, and keep those for `recv`.

    Args:
        make_env: a function that returns a new env, a Gymnasium id such as "ale_py:ALE/Pong-v5", or a
            sequence with one of these for each env. A parameter named `env_index` gets the env's index.
        num_workers: the number of processes, each of which steps its envs in turn. By default there is one
            for each usable CPU, and at most one for each env. 0 steps the envs in this process.
        num_envs: the number of envs. By default it is the length of `make_env`, or `num_workers`, or 1.
        batched: whether `make_env` takes `num_envs=`, and makes one vector env for each worker.
        env_kwargs: arguments for `make_env` or `gymnasium.make`, as a dict, or one dict for each env.
        device: the CPU or CUDA device on which batches arrive. An int is a CUDA index.
        info_keys: the info keys to put in batches: names of numbers, or a dict of names to specs or spaces.
        extra_keys: "raise" refuses an input's unknown keys. "carry" returns them in the transition, and makes
            `next/KEY` the `KEY` of the next input, as a rollout always does.
        validate: "shape" checks the keys, shapes and dtypes of what envs return. "full" also checks bounds,
            NaN and infinity, and actions that are objects.
        start_timeout: the seconds that a worker may take to build its envs, or None for no limit.
        step_timeout: the seconds that one env's step, reset or call may take before its worker is killed.
        close_timeout: the seconds that each env's `close` may take, or None for no limit. "auto" allows 600
            while the env computes or writes, and 5 while it stands still.
        max_restarts: how often each worker, or an env in it, is rebuilt after a failure. The step that was
            lost has `next/restarted`.
        start_method: "forkserver", the default on Linux, forks the workers from one new interpreter.
            "spawn" makes each worker a new interpreter.
        worker_init: is called with no arguments in each new worker, before it imports and builds its envs.
        worker_imports: modules to import before the workers are forked, so that they share that memory.
        threads_per_worker: sets `OMP_NUM_THREADS` and its equivalents for MKL, OpenBLAS, NumExpr and vecLib.
            By default each keeps your value, or else takes your `OMP_NUM_THREADS`, or else 1.
        worker_output: "once" relays what workers print, and merges equal lines while they build their envs.
            "inherit" lets them write straight to your descriptors, so errors cannot quote their output.
        sync_timing: whether to wait for the GPU between the phases that `stats` times.
        concurrent: whether a worker's envs wait side by side. Their methods may then be `async def`.
        record_crashes: True lets an error `reproduce` or `save` its crash. A directory also gets a program
            that replays each crash.
        cluster: "ray" runs the workers on a Ray cluster.
        cluster_resources: what each worker reserves there, by default `{"CPU": 1}`.

    Raises:
        TypeError, ValueError: an argument is wrong, or a factory cannot be pickled.
        EnvError: a factory raised.
        SpecError: the envs differ in keys, shapes or dtypes.
        WorkerDiedError: a worker ended, or did not start within `start_timeout`.
        LimitError: the pool is past a limit, or past the machine's memory or descriptors.
    """

    def __init__(
        self,
        make_env: Callable[..., Any] | Iterable[Callable[..., Any] | str] | str,
        num_workers: int | None = None,
        *,
        num_envs: int | None = None,
        batched: bool = False,
        env_kwargs: Mapping[str, Any] | Sequence[Mapping[str, Any]] | None = None,
        device: torch.device | str | int = "cpu",
        info_keys: Iterable[str] | Mapping[str, Any] = (),
        extra_keys: Literal["raise", "carry"] = "raise",
        validate: Literal["shape", "full"] = "shape",
        start_timeout: float | None = 120.0,
        step_timeout: float | None = None,
        close_timeout: float | Literal["auto"] | None = "auto",
        max_restarts: int = 0,
        start_method: Literal["forkserver", "spawn"] | None = None,
        worker_init: Callable[[], object] | None = None,
        worker_imports: Iterable[str] = (),
        threads_per_worker: int | None = None,
        worker_output: Literal["once", "inherit"] = "once",
        sync_timing: bool = False,
        concurrent: bool = False,
        record_crashes: bool | str | os.PathLike[str] = False,
        cluster: Literal["ray"] | None = None,
        cluster_resources: Mapping[str, float] | None = None,
    ) -> None:
        require_choice("extra_keys", extra_keys, ("raise", "carry"))
        plan = Plan(make_env, num_workers, num_envs, env_kwargs, worker_init, worker_imports, batched)
        options = Options(
            info=info_spec(info_keys),
            validate=validate,
            start_timeout=start_timeout,
            step_timeout=step_timeout,
            close_timeout=close_timeout,
            max_restarts=max_restarts,
            start_method=start_method or default_start_method(),
            threads_per_worker=threads_per_worker,
            worker_output=worker_output,
            concurrent=concurrent,
            record_crashes=record_crashes,
            cluster=cluster,
            cluster_resources=cluster_resources,
            batched=batched,
        )
        if device != "cpu":
            from envpool_svc.pool.tensors import resolve_device

            device = resolve_device(device)
        self._carry = extra_keys == "carry"
        self._num_workers = plan.num_workers
        self._made_front: Front | None = None
        self._engine = start(plan, options, device, sync_timing)
        self._lender = Lender(self._engine)
        weakref.finalize(self, self._engine.close, deliver_warnings=False)

    @property
    def num_envs(self) -> int:
        """The number of envs."""
        return self._engine.num_envs

    @property
    def num_workers(self) -> int:
        """The number of worker processes."""
        return self._num_workers

    @property
    def worker_pids(self) -> list[int]:
        """The workers' process ids, in order. A worker that is just being restarted has none."""
        pids = map(self._engine.pid, range(self._num_workers))
        return [pid for pid in pids if pid is not None]

    @property
    def observation_spec(self) -> EnvSpec:
        """The observation spec of env 0. Other envs may differ in bounds."""
        return cast("EnvSpec", copy.deepcopy(self._engine.layout.description.observation))

    @property
    def action_spec(self) -> EnvSpec:
        """The action spec of env 0. Other envs may differ in bounds."""
        return cast("EnvSpec", copy.deepcopy(self._engine.layout.description.action))

    @property
    def schema(self) -> Schema:
        """Every key of the pool's batches. `str()` is a table, and `to_dict()` is plain JSON."""
        return self._engine.schema

    @property
    def warnings(self) -> list[WarningRecord]:
        """The workers' distinct warnings, whether or not they were shown."""
        return self._engine.warnings.records()

    def reset(
        self,
        seed: Seeds = None,
        options: ResetOptions | Sequence[ResetOptions] = None,
        *,
        env_indices: Indices = None,
    ) -> TensorDict:
        """Reset the envs of `env_indices`, and return their input. Their steps in flight are discarded.

        Args:
            seed: an int gives env `i` the seed `seed + i`. A list has one seed or None for each row.
            options: the options of each env's `reset`, as a dict, or one dict or None for each row.
        """
        with self._engine.lock:
            return self._front.reset(self._engine.select(env_indices), seed, options)

    def step_and_maybe_reset(self, td: Any) -> tuple[TensorDict, TensorDict]:
        """Step the envs of `td`. Return their transition, and their next input with finished envs reset.

        `td` is an input batch with `action` set, or bare actions for all envs.

        Raises:
            SchemaKeyError, SpecError: the input is wrong. Nothing was sent.
            EnvError, SpecError: an env failed. `recv()` has the other envs' results.
        """
        return self._engine.step((self._made_front or self._front).autoreset, td)

    def step(self, td: Any) -> TensorDict:
        """Step the envs of `td`, and return their transition. A finished env must be reset by the caller."""
        return self._engine.step(self._front.no_autoreset, td)[0]

    def observe(self, env_indices: Indices = None) -> TensorDict:
        """Return the current input of the envs of `env_indices`, which must have no step in flight."""
        with self._engine.lock:
            return self._front.observe(self._engine.select(env_indices))

    def send(self, td: Any) -> None:
        """Start what `step_and_maybe_reset(td)` does, and return at once. `td` may be changed afterwards."""
        (self._made_front or self._front).send(td)

    def recv(
        self, min_get: int = 1, *, max_get: int | None = None, timeout: float | None = None
    ) -> tuple[TensorDict, TensorDict]:
        """Return the transitions of the envs whose steps have finished, and their next inputs.

        Args:
            min_get: the number of envs to wait for. `env_index` says which envs the rows belong to.
            max_get: the most rows to return. The earliest are taken.
            timeout: the most seconds to wait.

        Raises:
            PoolTimeoutError: too few finished in time. Their results wait for the next call.
            PoolStateError: fewer than `min_get` steps are in flight.
        """
        least = require_count("min_get", min_get)
        most = None if max_get is None else require_count("max_get", max_get, least)
        return self._engine.recv((self._made_front or self._front).autoreset, least, most, timeout)

    def rand_action(self, td: TensorDict) -> TensorDict:
        """Set a random action in `td`, and return it. Each env's stream follows from its reset seed."""
        with self._engine.lock:
            return self._front.rand_action(td)

    def rollout(
        self,
        steps: int,
        policy: Policy | None = None,
        *,
        groups: int = 1,
        min_get: int | None = None,
        in_workers: bool = False,
    ) -> TensorDict:
        """Return transitions `[num_envs, steps]`, going on from the pool's current state.

        Envs that cannot step are first reset, unseeded. Choose at most one of the last three arguments.

        Args:
            steps: the number of steps of each env.
            policy: takes an input. It sets `action` and returns that input or None, and the other keys that
                it sets are kept, detached. Or it returns bare actions, and only those are kept. Autograd
                stays as you have it. Without a policy, the actions are random.
            groups: the policy acts for one of this many fixed groups of envs while the others step.
            min_get: envs advance at their own pace, and the policy sees at least this many at a time.
            in_workers: each worker runs a copy of the policy, as it is now, on its own envs.

        Raises:
            PoolStateError: steps are in flight.
            TypeError: the policy cannot be sent to the workers.
            ValueError: the pool has too few envs or workers for that many groups.
        """
        steps, groups = require_count("steps", steps), require_count("groups", groups)
        _require_policy(policy)
        if groups > 1 and (in_workers or min_get is not None):
            other = "in_workers=True, where the policy is not in this process" if in_workers else "min_get"
            raise ValueError(f"groups cannot go with {other}. Choose one of the two.")
        if in_workers:
            self._require_taking_turns("in_workers=True")
            if min_get is not None:
                raise ValueError(
                    "min_get cannot go with in_workers=True, where no env waits for another worker"
                )
            with self._engine.lock:
                collection = self._front.collect(steps, policy)
                collection.finish()
                return collection.batch()
        if min_get is not None:
            min_get = require_count("min_get", min_get)
        with self._engine.lock:
            return self._front.rollout(steps, policy, min_get, groups)

    def stream(self, steps: int, policy: Policy | None = None) -> Generator[TensorDict, None, None]:
        """Return an endless iterator of `rollout(steps, policy, in_workers=True)`, with no step between them.

        When it hands over a batch it starts the next, with the policy as it is then. From the first `next`
        until it is closed or dropped, calls that step or reset raise PoolStateError.
        """
        from envpool_svc.pool.rollouts import stream

        steps = require_count("steps", steps)
        _require_policy(policy)
        self._require_taking_turns("stream()")
        return stream(
            self._engine, lambda: self._front.collect(steps, policy), lambda: self._front.loaded_batch()
        )

    def evaluate(
        self,
        policy: Policy | None,
        episodes: int,
        tasks: Sequence[ResetOptions] | None = None,
        *,
        seed: Seeds = None,
        in_workers: bool = False,
        recorded: bool | None = None,
    ) -> TensorDict:
        """Play whole episodes, and return one row for each, in order.

        Episode `k` runs on env `k % num_envs`, so short ones are not favoured. A row has `episode_return`,
        `episode_length`, `env_index`, the declared keys of the last `info` and, for a group of agents such as
        `agents`, each one's return in `agents/episode_return`. All envs are reset before and after.

        Args:
            policy: as for `rollout`. It sees only the envs that have episodes left.
            episodes: how many to play, of each task if there are any.
            tasks: reset options. Rows and the policy's input then have `task_index`. An episode costs one
                reset, and the envs need a reset afterwards.
            seed: episode `k` is seeded `seed + k`. With batched envs, or a list of one seed for each env,
                only the first reset is seeded.
            in_workers: as for `rollout`.
            recorded: whether to score by the env's own record, `info["episode"]`, and not by what the
                outermost wrapper gives. By default the record is used where there is one.
        """
        episodes = require_count("episodes", episodes)
        _require_policy(policy)
        if in_workers:
            self._require_taking_turns("in_workers=True")
        if tasks is not None:
            if isinstance(tasks, Mapping | str) or not isinstance(tasks, Sized):
                raise TypeError(f"tasks must be a sequence of reset options, not {type(tasks).__name__}")
            require_count("The number of tasks", len(tasks))
            self._engine.require_single_envs("A list of tasks")
            seed = None if seed is None else require_count("seed", seed, least=0)
        with self._engine.lock:
            listed = [] if tasks is None else list(tasks)
            return self._front.evaluation(policy, in_workers, episodes, listed, seed).run(recorded)

    def episodes(
        self,
        policy: Policy | None,
        tasks: Iterable[ResetOptions],
        *,
        repeats: int = 1,
        seed: int | None = None,
        min_get: int = 1,
        max_steps: int | None = None,
        on_error: Literal["raise", "mark"] = "raise",
    ) -> Iterator[TensorDict]:
        """Play tasks, and yield the episodes as they end, as transitions `[T]`. The envs then need a reset.

        Args:
            policy: as for `rollout`. Its input also has `task_index` and `repeat_index`, as the episodes do.
            tasks: reset options, which are read as envs become free.
            repeats: how often each task is played.
            seed: task `k` is seeded `seed + k`, in all its repeats.
            min_get: the policy sees at least this many rows, while that many envs are playing.
            max_steps: truncates an episode that has not ended by then.
            on_error: with "mark", a task whose env has raised is yielded too. Its last row has
                `next/restarted`, and the error's text under `error`, which is empty in all other rows.

        Raises:
            EnvError, SpecError, WorkerDiedError: an env failed. The message names its task.
        """
        from envpool_svc.pool.rollouts import EpisodeLoop

        if isinstance(tasks, Mapping | str) or not isinstance(tasks, Iterable):
            raise TypeError(f"tasks must be an iterable of reset options, not {type(tasks).__name__}")
        _require_policy(policy)
        require_choice("on_error", on_error, ("raise", "mark"))
        self._engine.require_single_envs("episodes()")
        repeats, min_get = require_count("repeats", repeats), require_count("min_get", min_get)
        seed = None if seed is None else require_count("seed", seed, least=0)
        max_steps = None if max_steps is None else require_count("max_steps", max_steps)
        with self._engine.lock:
            actor, marks = self._front.actor(policy), on_error == "mark"
            return EpisodeLoop(self._engine, actor, tasks, repeats, seed, min_get, max_steps, marks).run(self)

    def lease(self, timeout: float | None = None) -> Lease:
        """Return a context manager that waits for a free env, and gives it back afterwards.

        The env has `reset`, `step` and `call`, with Gymnasium's tuples, and its holder must reset it. They
        are awaitable in `async with`. In a plain `with`, which any thread may use, they are plain.

        Args:
            timeout: the most seconds to wait for a free env. Past that, entering raises PoolTimeoutError.
        """
        require_timeout(timeout)
        self._engine.require_single_envs("lease()")
        return Lease(self._lender, self, timeout)

    def call(self, name: str, /, *args: Any, env_indices: Indices = None, **kwargs: Any) -> list[Any]:
        """Return `env.name(*args, **kwargs)` for each env of `env_indices`, or `env.name` if not callable."""
        return calls.call(self._engine, self._engine.select(env_indices), name, args, kwargs)

    def map(self, function: Callable[..., Any], /, *args: Any, env_indices: Indices = None) -> list[Any]:
        """Return `function(env, *args)` for each env of `env_indices`, run in its worker."""
        if not callable(function):
            raise TypeError(f"map takes a function of an env, not {type(function).__name__}")
        label = f"map({getattr(function, '__name__', type(function).__name__)})"
        return calls.apply(
            self._engine, self._engine.select(env_indices), function, *args, label=label, watch=True
        )

    def get_attr(self, name: str, env_indices: Indices = None) -> list[Any]:
        """Return a copy of the attribute `name` of each env of `env_indices`, through any wrappers."""
        return calls.get_attr(self._engine, self._engine.select(env_indices), name)

    def set_attr(self, name: str, value: Any, env_indices: Indices = None) -> None:
        """Give the envs of `env_indices` a copy of `value`, on the outermost wrapper that has `name`."""
        rows = self._engine.select(env_indices)
        calls.set_attr(self._engine, rows, name, [value] * len(self._engine.listed(rows)))

    def infos(self, env_indices: Indices = None, *, final: bool = False) -> list[dict[str, Any]]:
        """Return the whole info dict of the current input, for each env of `env_indices`.

        With `final`, it is the info of the last episode's end. It is empty where there has been none.
        """
        return calls.infos(self._engine, self._engine.select(env_indices), final)

    def render(self, env_indices: Indices = None) -> list[Any]:
        """Return a frame from each env of `env_indices`. The envs need a `render_mode`."""
        return calls.render(self._engine, self._engine.select(env_indices))

    def state_dict(self) -> dict[str, Any]:
        """Return the state of the pool and its envs, as values that a default `torch.load` accepts.

        Raises:
            PoolStateError: steps from `send` are in flight.
            EnvPoolError: an attribute of an env cannot be captured.
        """
        with self._engine.lock:
            return checkpoints.save(self._engine, lambda: self._made_front and self._made_front.save())

    def load_state_dict(self, state: Mapping[str, Any], *, trusted: bool = False) -> None:
        """Go on from `state`, with no reset. Steps in flight are discarded.

        A value that had not changed since its env was built, such as a log folder, stays this pool's own.

        Args:
            state: what `state_dict` returned.
            trusted: lets the state run any pickled code. Otherwise loading builds only data, and classes
                from the factory or from the packages of the env and its wrappers.

        Raises:
            EnvPoolError: the state is damaged, too new, from other envs, or needs `trusted`. No env has
                changed.
        """
        with self._engine.lock:
            if front := checkpoints.load(self._engine, state, self._num_workers, trusted):
                self._front.load(front)

    def clone(self, source: int, env_indices: Indices) -> None:
        """Make the envs of `env_indices` copies of env `source`. Each keeps its stream of random actions."""
        with self._engine.lock:
            rows = checkpoints.clone(self._engine, source, env_indices)
            if self._made_front:
                self._made_front.clone(int(source), rows)

    def stats(self, reset: bool = False) -> Stats:
        """Return where the time has gone since the first step, or since the last call with `reset`."""
        return self._engine.timeline.stats(reset)

    def trace(self, path: str | os.PathLike[str]) -> AbstractContextManager[None]:
        """Return a context manager that writes a Chrome trace of this process and the workers to `path`."""
        return self._engine.trace(path)

    def as_gymnasium(self, autoreset_mode: AutoresetMode | str | None = None) -> GymnasiumFace[AsyncEnvPool]:
        """Return this pool as a Gymnasium VectorEnv. Closing that closes the pool.

        Args:
            autoreset_mode: "NextStep" (the default), "SameStep" or "Disabled". Batched envs keep their own.
        """
        from envpool_svc.pool.interop.gymnasium import GymnasiumFace

        if autoreset_mode is None:
            autoreset_mode = self._engine.layout.description.autoreset or "NextStep"
        return GymnasiumFace(self, self._engine, autoreset_mode)

    def as_sb3(self) -> SB3Face[AsyncEnvPool]:
        """Return this pool as a Stable-Baselines3 VecEnv. Closing that closes the pool."""
        from envpool_svc.pool.interop.sb3 import SB3Face

        return SB3Face(self, self._engine)

    def as_torchrl(self) -> TorchRLFace[AsyncEnvPool]:
        """Return this pool as a TorchRL EnvBase. Closing that closes the pool."""
        from envpool_svc.pool.interop.torchrl import TorchRLFace

        return TorchRLFace(self, self._engine)

    def close(self) -> None:
        """Close the envs and end every process of the pool, within a bounded time.

        It may be repeated. It also runs at the end of a `with` block, on garbage collection and at exit.
        """
        self._made_front = None
        self._engine.close()

    def __enter__(self) -> AsyncEnvPool:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"AsyncEnvPool(num_envs={self.num_envs}, num_workers={self.num_workers})"

    def __reduce__(self) -> Any:
        raise TypeError("An AsyncEnvPool cannot be pickled or copied. Make one in the process that uses it.")

    def _require_taking_turns(self, what: str) -> None:
        if self._engine.is_concurrent:
            raise ValueError(
                f"{what} steps a worker's envs in lockstep, so it cannot go with concurrent=True. "
                "Use rollout(min_get=...) or episodes()."
            )

    @property
    def _front(self) -> Front:
        # It is made on first use, because making it imports torch.
        if self._made_front is None:
            with self._engine.lock:
                self._engine.require_usable()
                from envpool_svc.pool._front import Front

                self._made_front = self._made_front or Front(self._engine, self._carry)
        return self._made_front


def _require_policy(policy: object) -> None:
    if policy is not None and not callable(policy):
        raise TypeError(f"policy must be callable or None, not {type(policy).__name__}")
