"""Gives each env in a worker its own state of the global generators of `random`, NumPy and torch.

In a worker, the functions of `random` and `numpy.random` are replaced by ones that pass each call on to the
generator of the env that is running. An env that never calls them pays nothing. Torch's generator is native,
so once torch is loaded, `Turns` has it stand for each env's own before that env runs.
"""

from __future__ import annotations

import contextlib
import contextvars
import ctypes
import dataclasses
import functools
import os
import random
import struct
import sys
import zlib
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np

from envpool_svc.objects.parts import never_freed
from envpool_svc.process.imports import after_import
from envpool_svc.protocol.segment import CALL, CLOSE, ENV, FACTORY, PHASE, RESET, STEP

_PYTHON, _NUMPY, _TORCH = range(3)
_ENV_PHASES = frozenset(map(float, (FACTORY, RESET, STEP, CALL, CLOSE)))


class Generators:
    """The three global generators of one env, or of the worker itself. Each is made when it is first used.

    Args:
        env: the index of that env.

    Attributes:
        name: numbers that tell these generators from all others that follow from the script's seeds.
        of_worker: the generators of imports, `worker_init` and policies. It is None in the caller's process.
        of_torch: torch's global generator, once torch has been imported.
        script_seeds: one number for each library, which follows from the state of the script's generator.
        is_concurrent: whether this worker's envs run at the same time.
    """

    of_worker: ClassVar[Generators | None] = None
    of_torch: ClassVar[TorchDefault | None] = None
    script_seeds: ClassVar[list[int]] = []
    is_concurrent: ClassVar[bool] = False

    def __init__(self, env: int | None = None) -> None:
        self.env = env
        self.name: tuple[int, ...] = () if env is None else (env,)
        self._unused_torch: bytes | None = None  # The state that the seed gives torch's generator.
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

    @functools.cached_property
    def torch(self) -> Any:
        """The generator behind the functions of torch, which must have been imported."""
        return self._start_torch(never_freed(sys.modules["torch"].Generator()))

    def save(self) -> dict[str, Any]:
        """Return the state, as plain data. It is small unless a generator has been used."""
        states: dict[str, Any] = {}
        if "python" in vars(self):
            states["random"] = self.python.getstate()
        if "numpy" in vars(self):
            states["numpy"] = _plain(self.numpy.get_state(legacy=False))
        torch_state = self._loaded_torch
        if self.of_torch and "torch" in vars(self):
            torch_state = self.of_torch.holder_of(self.torch).get_state().numpy().tobytes()
        if torch_state != self._unused_torch:
            states["torch"] = torch_state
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
        self._loaded_torch: bytes | None = states.get("torch")
        if self.of_torch and "torch" in vars(self):
            self._start_torch(self.of_torch.holder_of(self.torch))

    def _start_torch(self, generator: Any) -> Any:
        # Torch uses only 32 bits of a seed, and `np.random.seed(torch.initial_seed())` refuses more.
        generator.manual_seed(self._seed_of(_TORCH) % 2**32)
        self._unused_torch = generator.get_state().numpy().tobytes()
        if self._loaded_torch:
            generator.set_state(sys.modules["torch"].from_numpy(np.array(bytearray(self._loaded_torch))))
        return generator

    def _seed_of(self, library: int) -> int:
        return int(np.random.SeedSequence(self._entropy[library]).generate_state(3, np.uint64)[library])


@dataclasses.dataclass(slots=True)
class Switch:
    """After `native[0] = python[0] = addresses[row]`, torch uses the generator of that row."""

    addresses: list[float]
    native: Any
    python: Any


def _address_of(generator: Any) -> float:
    """Return the bits of a generator's address as a float, which a memoryview stores quickest."""
    return struct.unpack("d", struct.pack("P", generator._cdata))[0]


class TorchDefault:
    """Makes torch's global generator stand for one `torch.Generator` after another.

    Nothing announces a draw, so this is done before each step of each env. To copy the states in and out
    would slow a cheap env by a fifth. So the two pointers by which torch finds its generator are changed
    instead, unless this release of torch keeps them elsewhere. The pointers hold no reference, so each
    generator that is used must be `never_freed`.
    """

    def __init__(self, torch: Any) -> None:
        self._default = never_freed(torch.default_generator)
        self._copied = torch.Generator()  # Without the pointers, the global generator has this one's state.
        self._pointers: list[Any] = []
        with contextlib.suppress(AttributeError, OSError):
            find_native = ctypes.CDLL(torch._C.__file__)._ZN2at6detail22getDefaultCPUGeneratorEv
            find_native.restype = ctypes.c_void_p
            places = find_native(), id(self._default) + object.__basicsize__
            pointers = [ctypes.c_void_p.from_address(each) for each in places]
            if all(pointer.value == self._default._cdata for pointer in pointers):
                self._pointers = [memoryview(pointer).cast("B").cast("d") for pointer in pointers]

    def use(self, generator: Any) -> None:
        """Have torch's functions seed and draw from `generator`."""
        if self._pointers:
            self._pointers[0][0] = self._pointers[1][0] = _address_of(generator)
        else:
            self._copied.set_state(self._default.get_state())
            self._default.set_state(generator.get_state())
            self._copied = generator

    def switch_among(self, generators: list[Any]) -> Switch | None:
        """Return what the step loop needs to `use` these generators without a call, if that can be done."""
        return Switch([*map(_address_of, generators)], *self._pointers) if self._pointers else None

    def holder_of(self, generator: Any) -> Any:
        """Return the generator in which the state of `generator` is at present."""
        return self._default if generator is self._copied else generator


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
    Generators.of_worker = Generators()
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
    Generators.of_torch = TorchDefault(torch)
    own: Any = Generators.of_worker if Generators.is_concurrent else current()
    Generators.of_torch.use(own.torch)


def _plain(state: Any) -> Any:
    if isinstance(state, dict):
        return {key: _plain(value) for key, value in state.items()}
    return state.tolist() if isinstance(state, np.ndarray) else state
