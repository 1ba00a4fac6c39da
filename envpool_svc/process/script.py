"""Captures the state of the caller's process, and sets a worker up with it."""

from __future__ import annotations

import contextlib
import functools
import io
import itertools
import locale
import operator
import os
import pickle
import random
import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from envpool_svc.process import captures, logs, modules, variables
from envpool_svc.process.copies import Copies
from envpool_svc.process.imports import after_import
from envpool_svc.protocol.messages import Logged

_NO_TERMINAL = "Pass num_workers=0 to run the envs in the script's own process."
# The script's generators are only read. So without a count, two pools in a row would get the same seeds.
_pools = itertools.count()


class Script(NamedTuple):
    """The state of the caller's process that envs may read."""

    store: captures.Store
    modules: modules.Captured
    settings: dict[str, bytes | None]
    logging: tuple[int, dict[str, logs.LoggerSettings]]
    seeds: list[int]
    mpi_variables: dict[str, str]
    has_own_debugger: bool
    after_init: captures.Captures


def capture(packer: captures.Packer) -> Script:
    """Return this process's state. `packer` has pickled the factories."""
    kept = variables.without_mpi(os.environ)
    return Script(
        packer.store(),
        modules.capture(packer.modules),
        _capture_settings(),
        logs.capture(),
        _derive_seeds(),
        {name: value for name, value in os.environ.items() if name not in kept},
        bool(os.getenv("PYTHONBREAKPOINT")),
        packer.after_init,
    )


class World:
    """Sets this process up from what `capture` returned. Make it before any user code runs.

    Args:
        warn: sends a warning to the script.
        log: sends a record to the script, and says whether it could.

    Attributes:
        seeds: one number each from the script's generators of `random`, NumPy and torch.
    """

    def __init__(self, script: Script, warn: Callable[[str], None], log: Callable[[Logged], bool]) -> None:
        self.seeds, self._after_init = script.seeds, script.after_init
        self.unpacker = captures.Unpacker(script.store)
        variables.show_to_python(script.mpi_variables)
        self.carrier = modules.Carrier(
            script.modules, script.after_init.num_envs, script.after_init.can_choose
        )
        for name, data in script.settings.items():
            after_import(_SETTINGS[name].module, functools.partial(_apply_setting, name, data, warn))
        logs.restore(*script.logging, log)
        _explain_terminal(warn, script.has_own_debugger)
        after_import("multiprocessing.shared_memory", _track_only_created)

    def initialize(self, worker_init: Any) -> None:
        """Finish the set-up in the worker itself, and run `worker_init`. This comes before any factory."""
        self.carrier.reseed()
        if worker_init:
            self._worker_init = self.unpacker.load_init(worker_init)
            with logs.unconfigured():
                self._worker_init()
        if self._after_init.values or self._after_init.specs:
            self._copy_what_init_has_left(self._after_init)

    def _copy_what_init_has_left(self, sealed: captures.Captures) -> None:
        """Have envs get copies of these values as they are now, with what `worker_init` has done to them."""
        load = functools.partial(self.unpacker.load, scope=self.unpacker.own)
        values = [each._replace(value=load(each.value)) for each in sealed.values]
        specs = {env_id: load(each) for env_id, each in sealed.specs.items()}
        self._files = contextlib.ExitStack()  # An env may be built again at any time.
        copies = Copies(sealed._replace(values=values, specs=specs), self._files)
        pairs = [(sealed.specs[env_id], new) for env_id, new in copies.specs.items()]
        for old, new in [*pairs, *zip((each.value for each in sealed.values), copies.pickles, strict=True)]:
            self.unpacker.instead[id(old)] = functools.partial(copies.load, new)


def _derive_seeds() -> list[int]:
    """Return seeds that follow from the script's generators, so that a seeded script builds the same envs."""
    states: list[object] = [random.getstate()[1], None, None]
    # Python reseeds `random` in a fork, but forks of an unseeded script share the state of these two.
    if (source := np.random.get_bit_generator()).seed_seq is None:  # type: ignore[attr-defined]
        states[1] = (*source.state["state"]["key"].tolist(), source.state["state"]["pos"])
    if (torch := sys.modules.get("torch")) and torch.initial_seed() < 2**32:
        states[2] = (torch.initial_seed(),)
    count = next(_pools)
    return [
        hash((state, count)) % 2**64 if state else random.SystemRandom().getrandbits(64) for state in states
    ]


def _explain_terminal(warn: Callable[[str], None], has_own_debugger: bool) -> None:
    """Have `breakpoint()` raise, and a read of standard input warn, which covers `input` and `pdb`."""

    class Empty(io.FileIO):
        def readinto(self, buffer: Any) -> int:
            return len(self.readall())

        def readall(self) -> bytes:
            warn(f"An env read standard input, which is empty in a worker. {_NO_TERMINAL}")
            return b""

    def refuse(*args: object, **kwargs: object) -> None:
        raise RuntimeError(f"breakpoint() needs the terminal, which a worker does not have. {_NO_TERMINAL}")

    sys.stdin = io.TextIOWrapper(io.BufferedReader(Empty(0, closefd=False)))
    if not has_own_debugger:
        sys.breakpointhook = refuse


def _track_only_created(shared_memory: Any) -> None:
    """Keep a worker's end from removing a `SharedMemory` that it only attached to.

    Python registers each attachment with a tracker process, which unlinks the memory when its program ends.
    A worker has a tracker of its own, and ends before the script does.
    """
    tracker, created = shared_memory.resource_tracker, set()

    def register(name: str, kind: str) -> None:
        # The caller is `SharedMemory.__init__`.
        if sys._getframe(1).f_locals["create"]:
            created.add(name)
            tracker.register(name, kind)

    def unregister(name: str, kind: str) -> None:
        if name in created:
            created.remove(name)
            tracker.unregister(name, kind)

    shared_memory.resource_tracker = SimpleNamespace(register=register, unregister=unregister)


class _Setting(NamedTuple):
    """`get` and `set` take the module. A setting is carried only if both processes import that."""

    module: str
    get: Callable[[Any], Any]
    set: Callable[[Any, Any], object]


def _pair(module: str, getter: str, setter: str) -> _Setting:
    return _Setting(module, operator.methodcaller(getter), lambda m, value: getattr(m, setter)(value))


def _attribute(module: str, name: str) -> _Setting:
    return _Setting(module, operator.attrgetter(name), lambda m, value: setattr(m, name, value))


def _prefer_start_method(multiprocessing: Any, method: str | None) -> None:
    # Not `set_start_method`, which would make the same call fail in an env's module.
    if method:
        multiprocessing.context._default_context._default_context = multiprocessing.get_context(method)


def _prefer_temporary_folder(tempfile: Any, folder: str | None) -> None:
    # Python fills this in on first use, with a folder that another node may lack.
    if folder and os.path.isdir(folder):
        tempfile.tempdir = folder


def _plot_style(matplotlib: Any) -> dict[str, Any]:
    # The script's backend may need its display or its notebook, and reading it may choose one.
    return {name: value for name, value in dict.items(matplotlib.rcParams) if name != "backend"}


def _jax_option(name: str) -> _Setting:
    return _Setting("jax", lambda m: m.config.values[name], lambda m, value: m.config.update(name, value))


_SETTINGS = {
    **{
        name: _jax_option(name)
        for name in ("jax_enable_x64", "jax_default_prng_impl", "jax_threefry_partitionable")
    },
    "sys.argv": _attribute("sys", "argv"),
    "the recursion limit": _pair("sys", "getrecursionlimit", "setrecursionlimit"),
    "the limit on an int's digits": _pair("sys", "get_int_max_str_digits", "set_int_max_str_digits"),
    "the locale": _Setting(
        "locale", lambda m: m.setlocale(locale.LC_ALL), lambda m, v: m.setlocale(locale.LC_ALL, v)
    ),
    "the default socket timeout": _pair("socket", "getdefaulttimeout", "setdefaulttimeout"),
    "the decimal context": _pair("decimal", "getcontext", "setcontext"),
    "tempfile.tempdir": _Setting("tempfile", lambda m: m.tempdir, _prefer_temporary_folder),
    "multiprocessing's start method": _Setting(
        "multiprocessing", lambda m: m.get_start_method(allow_none=True), _prefer_start_method
    ),
    # A Manager's proxies need this to reach it.
    "multiprocessing's authkey": _Setting(
        "multiprocessing",
        lambda m: bytes(m.current_process().authkey),
        lambda m, key: setattr(m.current_process(), "authkey", key),
    ),
    "numpy.seterrcall": _pair("numpy", "geterrcall", "seterrcall"),
    "numpy.seterr": _Setting("numpy", lambda m: m.geterr(), lambda m, v: m.seterr(**v)),
    "NumPy's print options": _Setting(
        "numpy", lambda m: m.get_printoptions(), lambda m, v: m.set_printoptions(**v)
    ),
    "Hydra's config": _Setting(
        "hydra",
        lambda m: m.utils.HydraConfig.instance().cfg,
        lambda m, config: setattr(m.utils.HydraConfig.instance(), "cfg", config),
    ),
    "Matplotlib's rcParams": _Setting("matplotlib", _plot_style, lambda m, style: m.rcParams.update(style)),
    "gymnasium.logger.min_level": _attribute("gymnasium.logger", "min_level"),
    "torch's default dtype": _pair("torch", "get_default_dtype", "set_default_dtype"),
    "torch's deterministic mode": _pair(
        "torch", "get_deterministic_debug_mode", "set_deterministic_debug_mode"
    ),
    "torch's matmul precision": _pair(
        "torch", "get_float32_matmul_precision", "set_float32_matmul_precision"
    ),
}


def _capture_settings() -> dict[str, bytes | None]:
    """Return each setting of a module that is loaded, pickled, or None if it cannot be."""
    captured: dict[str, bytes | None] = {}
    for name, setting in _SETTINGS.items():
        # Older releases lack some of these calls.
        with contextlib.suppress(Exception):
            value = setting.get(sys.modules[setting.module])
            captured[name] = None
            captured[name] = captures.CapturePickler().dumps(value)
    return captured


def _apply_setting(name: str, data: bytes | None, warn: Callable[[str], None], module: Any) -> None:
    try:
        if data is None:
            raise pickle.PicklingError("it cannot be pickled")
        if (value := pickle.loads(data)) != _SETTINGS[name].get(module):
            _SETTINGS[name].set(module, value)
    except Exception as error:
        warn(f"Workers lack the script's setting of {name}: {error}. If envs need it, use worker_init.")
