"""Turns ENV and `--policy` into callables. An env's module is imported only where the env is built."""

from __future__ import annotations

import contextlib
import difflib
import functools
import glob
import importlib
import importlib.machinery
import importlib.util
import inspect
import os
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from types import ModuleType
from typing import Any

from envpool_svc.cli._arguments import expand_home
from envpool_svc.cli._outcome import WrongCall, install_advice, user_code
from envpool_svc.common import suggestion
from envpool_svc.process.registry import make_batch
from envpool_svc.runner.factories import wants_index

_ATTRIBUTE = re.compile(r"[^\W\d]\w*(\.[^\W\d]\w*)*")
# Ids that exist only once their package has been imported.
_REGISTERED_BY = {r"ALE/|\w+NoFrameskip-v": "ale_py", "MiniGrid-|BabyAI-": "minigrid"}

Wrapper = Callable[[Any], Any]


@dataclass(frozen=True)
class Source:
    """A name in a module or a file, or a Gymnasium id.

    Attributes:
        module: the module or the file's absolute path. It is empty for an id.
        folder: where that module's own imports are looked for first.
        batched: whether an id means its vector entry point.
        python: the interpreter in which the env runs, if it is not this one. `name` is then all of ENV.
    """

    name: str
    module: str = ""
    folder: str = ""
    batched: bool = False
    python: str = ""

    @classmethod
    def of_env(cls, text: str, batched: bool = False, python: str | None = None) -> Source:
        """Parse ENV."""
        if python is not None:
            if batched or not python.strip():
                raise WrongCall("--python takes an interpreter, and runs single envs without --batched.")
            # Only that side can tell which modules and files exist.
            return cls(text if ":" in text or _is_file(text) else cls.of_env(text).name, python=python)
        if batched:
            return replace(cls.of_env(text), batched=True)
        module, _, name = text.rpartition(":")
        is_path = text.startswith("~") or _is_file(text) or _is_file(module)
        if is_path or (module and _ATTRIBUTE.fullmatch(name)):
            return cls.of_callable(text)
        if module:
            _look_in(os.getcwd())
            return cls(text)
        package = next((package for start, package in _REGISTERED_BY.items() if re.match(start, text)), None)
        return cls(f"{package}:{text}" if package else text)

    @classmethod
    def of_callable(cls, text: str) -> Source:
        """Parse `package.module:name` or `file.py:name`."""
        module, _, name = text.rpartition(":")
        expanded = expand_home(module or text)
        if not module or not _ATTRIBUTE.fullmatch(name):
            raise WrongCall(f"{text!r} names no function. Write it as `{module or text}:NAME`.")
        folder = os.getcwd()
        if _is_file(module) or os.sep in module:
            # Not pathlib's calls, which raise for a loop of links or a name that is too long.
            path = Path(os.path.realpath(expanded))
            if not os.path.isfile(path):
                near = suggestion(path.name, glob.glob("*.py", root_dir=path.parent))
                raise WrongCall(f"There is no file {module!r}.{near}")
            module, folder = str(path), str(path.parent)
        _look_in(folder)
        return cls(name, module, folder)

    def load(self, **make_options: Any) -> Callable[..., Any]:
        """Import the callable in this process. `make_options` go to `gymnasium.make`, if this is an id."""
        if self.python:
            from envpool_svc.envs import ExternalEnv

            return functools.partial(ExternalEnv._with_index, self.python, self.name)
        from_id = functools.partial(_make, self.name, self.batched, **make_options)
        if not self.module:
            return from_id
        sys.path[:] = [self.folder, *(entry for entry in sys.path if entry != self.folder)]
        found: Any = _import_file(self.module) if os.sep in self.module else _import(self.module)
        for part in self.name.split("."):
            if not hasattr(found, part):
                # An id needs no version, and then it looks like an attribute.
                if _is_registered(self.name):
                    return from_id
                near = suggestion(part, (name for name in dir(found) if not name.startswith("__")))
                raise WrongCall(f"{self.module} has no {self.name!r}.{near}")
            found = getattr(found, part)
        if not callable(found):
            raise WrongCall(f"{self.module}:{self.name} must be a function, not a {type(found).__name__}.")
        return found

    def load_policy(self) -> Callable[..., Any]:
        """Import the callable as a policy."""
        with user_code(f"The policy {self.name} cannot be imported."):
            policy = self.load()
        if inspect.isclass(policy):
            raise WrongCall(f"The policy {self.name} is a class. Make an instance there, and name that.")
        return policy


class Factory:
    """Stands for the env's factory in the parent, and becomes that factory when it is unpickled.

    The fork server unpickles factories, so the env's module is imported once, and workers share it.
    """

    def __init__(self, source: Source, renders: bool = False, wrapper: Wrapper | None = None) -> None:
        self._arguments = (source, renders, wrapper)

    def __call__(self, env_index: int, **kwargs: Any) -> Any:
        """Build the env here, for `num_workers=0`."""
        return build(_load_factory(*self._arguments), env_index, kwargs)

    def __reduce__(self) -> Any:
        return _load_factory, self._arguments


def build(factory: Callable[..., Any], env_index: int, kwargs: dict[str, Any]) -> Any:
    """Call a factory as a worker does."""
    return factory(**({"env_index": env_index} | kwargs if wants_index(factory) else kwargs))


def _load_factory(source: Source, renders: bool, wrapper: Wrapper | None = None) -> Callable[..., Any]:
    # The programs that `--record-crashes` has written name this function and Source.
    factory = source.load()
    if renders and _takes_render_mode(factory):
        factory = functools.partial(factory, render_mode="rgb_array")
    if wrapper:
        return lambda env_index, **kwargs: wrapper(build(factory, env_index, kwargs))
    return factory


def _takes_render_mode(factory: Callable[..., Any]) -> bool:
    # Classes written in C may have no signature.
    with contextlib.suppress(TypeError, ValueError):
        return bool(inspect.signature(factory).bind_partial(render_mode=None))
    return False


def _is_file(text: str) -> bool:
    return text.lower().endswith(".py")


def _look_in(folder: str) -> None:
    # Last, so that nothing is shadowed. The parent needs it for a space whose class is the user's own.
    if folder not in sys.path:
        sys.path.append(folder)


def _import(module: str) -> ModuleType:
    if not _ATTRIBUTE.fullmatch(module.replace("-", "_")):
        raise WrongCall(f"{module!r} is neither a module's name nor a .py file.")
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):
            raise
        missing = f"There is no module {error.name!r}, installed or in this directory."
        raise WrongCall(install_advice(error) or missing) from None


def _import_file(path: str) -> ModuleType:
    # Under its own name where that is free, so that a sibling that imports it gets the same module.
    name = Path(path).stem.replace(".", "_")
    while name in sys.modules:
        if getattr(sys.modules[name], "__file__", None) == path:
            return sys.modules[name]
        name += "_"
    loader = importlib.machinery.SourceFileLoader(name, path)
    spec = importlib.util.spec_from_loader(name, loader)
    assert spec is not None
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    try:
        loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module


def _make(env_id: str, batched: bool, /, **kwargs: Any) -> Any:
    import gymnasium

    module, _, name = env_id.rpartition(":")
    if module:
        _import(module)
    if not _is_registered(name):
        for package in _REGISTERED_BY.values():
            with contextlib.suppress(ImportError):
                importlib.import_module(package)
    if not _is_registered(name):
        raise WrongCall(
            f"There is no env {name!r}.{_suggest_id(name)}\n"
            "ENV is a Gymnasium id, package:ID, package.module:factory or file.py:factory."
        )
    try:
        return make_batch(name, **kwargs) if batched else gymnasium.make(name, **kwargs)
    except (gymnasium.error.DependencyNotInstalled, ModuleNotFoundError) as error:
        raise WrongCall(f"{name} cannot be built. {install_advice(error) or error}") from None


def _is_registered(env_id: str) -> bool:
    """Say whether Gymnasium knows this id. It takes one without a version for the latest."""
    known = getattr(sys.modules.get("gymnasium"), "registry", ())
    return bool(env_id) and any(env_id in (each, each.rpartition("-v")[0]) for each in known)


def _suggest_id(env_id: str) -> str:
    """Return ` Did you mean 'ID'?`, or nothing if no registered id is near."""
    import gymnasium

    def bare(text: str) -> str:
        return re.sub(r".*/|[-_]?v\d+$", "", text.lower())

    # Only names are compared, since a shared version makes short names look alike: Pong-v5 and Ant-v5.
    nearest = difflib.get_close_matches(bare(env_id), set(map(bare, gymnasium.registry)), n=1)
    alike = [each for each in gymnasium.registry if bare(each) in nearest]
    best = max(alike, key=lambda each: (each.endswith(env_id[-2:]), "/" not in each, each), default="")
    return best and f" Did you mean {best!r}?"
