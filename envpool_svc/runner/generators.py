"""Gives each env in a worker its own state of the global generators of `random`, NumPy and torch.

In a worker, the functions of `random` and `numpy.random` are replaced by ones that pass each call on to the
generator of the env that is running. An env that never calls them pays nothing. Torch's generator is native
and cannot be replaced, so `Turns` swaps its state between envs.
"""

from __future__ import annotations

import contextvars
import functools
import os
import random
import sys
import zlib
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np

from envpool_svc.process.imports import after_import
from envpool_svc.protocol.segment import CALL, CLOSE, ENV, FACTORY, PHASE, RESET, STEP

_PYTHON, _NUMPY, _TORCH = range(3)
_ENV_PHASES = frozenset(map(float, (FACTORY, RESET, STEP, CALL, CLOSE)))


class Generators:
    """The three global generators of one env, or of the worker itself. Each is made when it is first used.

    Args:
        name: numbers that tell these generators from all others that follow from the script's seeds.

    Attributes:
        of_worker: the generators of imports, `worker_init` and policies. It is None in the caller's process.
        in_torch: the generators whose state torch holds at present.
        script_seeds: one number for each library, which follows from the state of the script's generator.
        is_concurrent: whether this worker's envs run at the same time.
    """

    of_worker: ClassVar[Generators | None] = None
    in_torch: ClassVar[Generators]
    script_seeds: ClassVar[list[int]] = []
    is_concurrent: ClassVar[bool] = False

    def __init__(self, *name: int) -> None:
        self.name = name
        self._torch: bytes | None = None
        self.seed(None)

    def seed(self, entropy: Sequence[int] | None) -> None:
        """Start again from `entropy`, or else from the script's seeds."""
        self._entropy = [list(entropy or (seed, *self.name)) for seed in self.script_seeds]
        self._start({})

    @functools.cached_property
    def python(self) -> random.Random:
        """The generator behind the functions of `random`."""
        return random.Random(self._seed_of(_PYTHON))

    @functools.cached_property
    def numpy(self) -> np.random.RandomState:
        """The generator behind the functions of `numpy.random`."""
        return np.random.RandomState(np.random.MT19937(self._seed_of(_NUMPY)))

    def take_torch(self) -> bool:
        """Put this state in torch's generator. Say whether the previous holder had seeded or drawn."""
        previous, Generators.in_torch = Generators.in_torch, self
        was_used = previous._read_torch()
        self.write_torch()
        return was_used

    def write_torch(self) -> None:
        """Set torch's generator to this state, if torch has been imported."""
        if generator := _torch_generator():
            if self._torch is None:
                self._torch = generator.manual_seed(self._seed_of(_TORCH)).get_state().numpy().tobytes()
            else:
                torch = sys.modules["torch"]
                generator.set_state(torch.frombuffer(bytearray(self._torch), dtype=torch.uint8))

    def save(self) -> dict[str, Any]:
        """Return the state, as plain data. It is small unless a generator has been used."""
        if self is Generators.in_torch:
            self._read_torch()
        states: dict[str, Any] = {"torch": self._torch} if self.has_used_torch else {}
        if "python" in vars(self):
            states["random"] = self.python.getstate()
        if "numpy" in vars(self):
            states["numpy"] = _plain(self.numpy.get_state(legacy=False))
        return {"entropy": self._entropy, "states": states}

    def load(self, saved: dict[str, Any]) -> None:
        """Go on from what `save` returned."""
        self._entropy = saved["entropy"]
        self._start(saved["states"])

    def _start(self, states: dict[str, Any]) -> None:
        vars(self).pop("python", None)
        vars(self).pop("numpy", None)
        if "random" in states:
            self.python.setstate(states["random"])
        if "numpy" in states:
            self.numpy = np.random.RandomState(getattr(np.random, states["numpy"]["bit_generator"])())
            self.numpy.set_state(states["numpy"])
        self._torch = states.get("torch")
        self.has_used_torch = "torch" in states
        if self is getattr(Generators, "in_torch", None):
            self.write_torch()

    def _read_torch(self) -> bool:
        if generator := _torch_generator():
            before, self._torch = self._torch, generator.get_state().numpy().tobytes()
            self.has_used_torch |= before != self._torch
        return self.has_used_torch

    def _seed_of(self, library: int) -> int:
        return int(np.random.SeedSequence(self._entropy[library]).generate_state(3, np.uint64)[library])


class Running(NamedTuple):
    """A Runner's status, which shows the row of the env that is running, and the generators of each row."""

    status: Any
    by_row: dict[float, Generators]


# With `concurrent=True`, each env's thread and task have their own value. Otherwise the worker has one
# Runner, which also holds for any threads that an env starts.
_running: contextvars.ContextVar[Running] = contextvars.ContextVar("running")
_only_runner = Running([0.0] * 4, {})
_concurrent_envs: set[int] = set()


def follow(running: Running, envs: range) -> None:
    """Have the global generators follow a Runner's envs. Call this on that Runner's thread."""
    global _only_runner
    if Generators.is_concurrent:
        _running.set(running)
        _concurrent_envs.update(envs)
    else:
        _only_runner = running


def current() -> Any:
    """Return the Generators of the env that is running, or else the worker's, or None outside a worker."""
    status, by_row = _running.get(_only_runner)
    return by_row[status[ENV]] if status[PHASE] in _ENV_PHASES and by_row else Generators.of_worker


def save_generators(env: Any, of_worker: bool = False) -> dict[str, Any] | None:
    """A remote call that returns the state of the env's global generators, or None without workers.

    With `of_worker` it returns the state of those that a policy in the env's worker draws from.
    """
    generators = Generators.of_worker if of_worker else current()
    return generators.save() if generators else None


def load_generators(env: Any, saved: dict[str, Any] | None, of_worker: bool = False) -> None:
    """A remote call that goes on from what `save_generators` returned, in any worker."""
    if saved and (generators := Generators.of_worker if of_worker else current()):
        generators.load(saved)


def install(script_seeds: Sequence[int], is_concurrent: bool) -> None:
    """Replace this process's global generators. Call it before any of the user's code is imported."""
    Generators.script_seeds, Generators.is_concurrent = list(script_seeds), is_concurrent
    Generators.of_worker = Generators.in_torch = Generators()
    # SciPy, scikit-learn and others reach the generator objects by these two names.
    random._inst = _replace(_PYTHON, _PythonStandIn(), random)  # type: ignore[attr-defined]
    np.random.mtrand._rand = _replace(_NUMPY, _NumpyStandIn(0), np.random, np.random.mtrand)
    vars(np.random)["set_bit_generator"] = _set_bit_generator
    # Python does the same for its own generator, so that the forks of an env draw different values.
    os.register_at_fork(after_in_child=lambda: current().python.seed())
    after_import("torch", _set_up_torch)


class _Forward:
    """Stands in for one method of a global generator. Like that method, it does not bind to a class."""

    def __init__(self, library: int, stand_in: Any, name: str) -> None:
        functools.update_wrapper(self, getattr(stand_in, name), updated=())
        self.__self__, self._library, self._name = stand_in, library, name

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        own = current()
        if self._name == "seed" and own is Generators.of_worker and (args or kwargs):
            _seed_later_envs(self._library, (args, kwargs))
        return getattr(own.numpy if self._library else own.python, self._name)(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self.__self__, self._name)

    def __deepcopy__(self, memo: object) -> _Forward:
        return self


class _PythonStandIn(random.Random):
    def __reduce__(self) -> Any:
        return current().python.__reduce__()


class _NumpyStandIn(np.random.RandomState):
    @property
    def _bit_generator(self) -> Any:  # type: ignore[override]
        return current().numpy._bit_generator

    def __reduce__(self) -> Any:
        return current().numpy.__reduce__()


def _replace(library: int, stand_in: Any, *modules: Any) -> Any:
    for name in dir(stand_in):
        if not name.startswith("_") and callable(getattr(stand_in, name)):
            forward = _Forward(library, stand_in, name)
            for holder in (stand_in, *(module for module in modules if hasattr(module, name))):
                setattr(holder, name, forward)
    return stand_in


def _set_bit_generator(bitgen: np.random.BitGenerator) -> None:
    current().numpy = np.random.RandomState(bitgen)


def _seed_later_envs(library: int, seed: object) -> None:
    """Have a seed that an import or `worker_init` sets decide the envs' generators, as the script's does."""
    Generators.script_seeds[library] = zlib.crc32(repr(seed).encode())


def _set_up_torch(torch: Any) -> None:
    manual_seed: Callable[[int], Any] = torch.manual_seed

    @functools.wraps(manual_seed)
    def checked(seed: int) -> Any:
        if current() is Generators.of_worker:
            _seed_later_envs(_TORCH, seed)
        elif Generators.is_concurrent and len(_concurrent_envs) > 1:
            raise RuntimeError(
                "With concurrent=True the envs of a worker share torch's global generator, so one of them "
                "cannot seed it. Give the env a torch.Generator, or use num_workers=num_envs."
            )
        return manual_seed(seed)

    torch.manual_seed = torch.random.manual_seed = checked
    if not Generators.is_concurrent:
        Generators.in_torch = current()
    Generators.in_torch.write_torch()


def _torch_generator() -> Any:
    return getattr(sys.modules.get("torch"), "default_generator", None)


def _plain(state: Any) -> Any:
    if isinstance(state, dict):
        return {key: _plain(value) for key, value in state.items()}
    return state.tolist() if isinstance(state, np.ndarray) else state
