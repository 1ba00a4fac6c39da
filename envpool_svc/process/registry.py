"""Carries the parent's Gymnasium registrations into its workers."""

from __future__ import annotations

import contextlib
import copy
import importlib
import pickle
import sys
import warnings
from collections import UserDict
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any, NamedTuple

from envpool_svc.objects.code import travels_by_value
from envpool_svc.objects.parts import SCALARS, parts_of, walk

_MAX_PLAIN_PARTS = 100
_PLAIN_CONTAINERS = (tuple, list, dict)
_replacers: list[Callable[[str], Any]] = []  # One for each pool that is building envs in this process.


class Registrations(NamedTuple):
    """The script's Gymnasium registry."""

    specs: dict[str, Any]  # By id, a pickle, or what `dump` made of a registration that captures something.
    notes: dict[str, list[str]]  # By id, why a registration could not be pickled.
    imported: frozenset[str]  # The modules whose own registrations are among these, as the script left them.


def own() -> dict[str, Any]:
    """Return this process's registrations, by id."""
    return dict(getattr(sys.modules.get("gymnasium"), "registry", {}))


def export(specs: dict[str, Any], dump: Callable[[str, Any], Any]) -> Registrations:
    """Return registrations for a worker. `dump(what, spec)` pickles one that captures something."""
    pickles, notes = {}, {}
    for env_id, spec in specs.items():
        spec, what = _without_main(spec), f"The registration of {env_id}"
        try:
            pickles[env_id] = pickle.dumps(spec) if _is_plain(spec) else dump(what, spec)
        except TypeError as error:
            notes[env_id] = [str(error)]
    return Registrations(pickles, notes, frozenset(list(sys.modules)))


def entry_modules() -> set[str]:
    """Return the modules behind the registered ids."""
    entries = [spec.entry_point for spec in own().values()]
    return {
        each.partition(":")[0] if type(each) is str else getattr(each, "__module__", "") for each in entries
    }


def install(registrations: Registrations, load: Callable[[Any], Any] = pickle.loads) -> None:
    """Add the parent's registrations. Each is unpickled only when used, since that may import torch.

    `load` returns the running env's own copy of a registration that captures something.
    """
    from gymnasium.envs.registration import EnvSpec, parse_env_id, registry

    captured = {env_id: spec for env_id, spec in registrations.specs.items() if type(spec) is not bytes}
    missing = {
        env_id: notes for env_id, notes in registrations.notes.items() if env_id not in registrations.specs
    }

    class Deferred(EnvSpec):
        def __getattribute__(self, name: str) -> Any:
            state = object.__getattribute__(self, "__dict__")
            if name not in state:
                pickled = state["_pickled"]
                state.update(vars(pickle.loads(pickled) if type(pickled) is bytes else load(pickled)))
                del state["_pickled"]
                object.__setattr__(self, "__class__", EnvSpec)
            return object.__getattribute__(self, name)

    class Registry(dict[str, EnvSpec]):
        def __setitem__(self, env_id: str, spec: EnvSpec) -> None:
            # The script has made this import too, and may have changed the registration since.
            if not (env_id in registrations.specs and _importing() in registrations.imported):
                super().__setitem__(env_id, spec)
                captured.pop(env_id, None)
                missing.pop(env_id, None)

        def get(self, env_id: str, default: Any = None) -> Any:
            if env_id in missing:
                raise TypeError(*missing[env_id])
            return load(captured[env_id]) if env_id in captured else super().get(env_id, default)

    for env_id, pickled in registrations.specs.items():
        namespace, name, version = parse_env_id(env_id)
        registry[env_id] = spec = object.__new__(Deferred)
        state = object.__getattribute__(spec, "__dict__")
        state.update(id=env_id, namespace=namespace, name=name, version=version, _pickled=pickled)
    if registrations.specs:
        kept = Registry(registry)
        for module in ("gymnasium", "gymnasium.envs", "gymnasium.envs.registration"):
            vars(sys.modules[module])["registry"] = kept
        # Gymnasium warns of each registration that an import repeats.
        warnings.filterwarnings("ignore", r".*Overriding environment \S+ already in registry")


@contextlib.contextmanager
def replaced_by(replacer: Callable[[str], Any]) -> Iterator[None]:
    """Have `gymnasium.make(env_id)` use the registration `replacer(env_id)`, unless that is None."""
    from gymnasium.envs import registration, registry

    class Lookups(UserDict[str, Any]):
        def get(self, env_id: str, default: Any = None) -> Any:
            # A factory may have registered the id anew.
            copies = (each(env_id) for each in _replacers[::-1] if registry.get(env_id) is before.get(env_id))
            return next(filter(None, copies), None) or registry.get(env_id, default)

    before, lookups = dict(registry), Lookups()
    lookups.data, vars(registration)["registry"] = registry, lookups
    _replacers.append(replacer)
    try:
        yield
    finally:
        _replacers.remove(replacer)
        if not _replacers:
            registration.registry = registry


def make(env_id: str, /, **kwargs: Any) -> Any:
    """The factory behind a Gymnasium id. Naming it does not import Gymnasium in the parent."""
    import gymnasium

    return gymnasium.make(env_id, **kwargs)


def make_batch(env_id: str, /, num_envs: int, **kwargs: Any) -> Any:
    """The factory behind a Gymnasium id in a batched pool, which is the id's vector entry point."""
    import gymnasium

    module, _, name = env_id.rpartition(":")
    if module:
        importlib.import_module(module)
    if name in gymnasium.registry and gymnasium.registry[name].vector_entry_point is None:
        raise ValueError(
            f"{name} has no vector entry point, so it is not natively batched. Leave out batched=True "
            "(--batched for the command), and the pool steps its single envs."
        )
    return gymnasium.make_vec(name, num_envs, "vector_entry_point", **kwargs)


def _is_plain(spec: Any) -> bool:
    """Whether a registration captures nothing. There may be hundreds, so these are pickled the quick way."""

    def is_plain(part: Any) -> bool:
        if isinstance(part, FunctionType | type):
            return not travels_by_value(part)
        return type(part) in SCALARS or type(part) in _PLAIN_CONTAINERS

    arguments = spec.kwargs.values() if type(spec.kwargs) is dict else [spec.kwargs]
    fields = spec.entry_point, spec.vector_entry_point, *spec.additional_wrappers, *arguments
    others = [("", field) for field in fields if type(field) not in SCALARS]
    found = walk(others, lambda part: parts_of(part).items() if type(part) in _PLAIN_CONTAINERS else ())
    is_stock = type(spec).__module__.startswith("gymnasium.")
    return is_stock and all(at < _MAX_PLAIN_PARTS and is_plain(each.value) for at, each in enumerate(found))


def _without_main(spec: Any) -> Any:
    """Replace an entry point such as "__main__:Env" by the object, since workers do not run the script."""
    for field in ("entry_point", "vector_entry_point"):
        entry = getattr(spec, field)
        if isinstance(entry, str) and entry.startswith("__main__:"):
            spec = copy.copy(spec)
            setattr(spec, field, getattr(sys.modules["__main__"], entry.partition(":")[2], entry))
    return spec


def _importing() -> str | None:
    """Return the innermost module whose import is under way."""
    frame = sys._getframe()
    while frame.f_code.co_name != "<module>" and frame.f_back:
        frame = frame.f_back
    return frame.f_globals.get("__name__") if frame.f_back else None
