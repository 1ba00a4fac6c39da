"""A snapshot holds each layer's attributes, with the states of simulators in the place of those objects."""

from __future__ import annotations

import collections
import contextlib
import functools
import pickle
import sys
import textwrap
from collections.abc import Callable
from types import FunctionType
from typing import Any

import numpy as np

from envpool_svc.envs.layers import layers, layers_with_state, own_attribute
from envpool_svc.envs.snapshots import _simulators
from envpool_svc.envs.snapshots._attributes import Path, is_native, outline, saves_itself, state_of
from envpool_svc.envs.snapshots._origin import origin_of
from envpool_svc.envs.snapshots._pickling import PYTHON, Loader, Saver, Trust, dumps, loads
from envpool_svc.envs.snapshots._variables import Name, capture_settings, is_mutable, setter
from envpool_svc.errors import EnvPoolError
from envpool_svc.objects.code import package
from envpool_svc.objects.parts import MISSING, get_part, set_attribute, set_part, slots_of
from envpool_svc.objects.summaries import SHARED, as_array, is_public

Snapshot = dict[str, Any]
"""Builtin values only, since it is part of a stored format."""

_MAX_CHARACTERS = 400  # A batch may have thousands of layers.
_OWN_STATE = "state_dict()"
_SAME_VERSION = "Install the version that it was saved with"
_REMEDY = "Give that class its own `state_dict()` and `load_state_dict(state)`."


class _Parts:
    """An env as it is now.

    Attributes:
        states: the attributes of each layer that are its state.
        simulators: the layer and attribute of each distinct simulator.
        outline: by path, each value and its summary.
        links: by their keys in a pickle, the objects that a state refers to and does not copy.
    """

    def __init__(self, env: Any) -> None:
        self.layers, self.origin = layers_with_state(env), origin_of(env)
        self.states = [state_of(layer) for layer in self.layers]
        found: dict[int, tuple[int, str]] = {}
        for at, state in reversed(list(enumerate(self.states))):
            for name in (name for name, value in state.items() if _simulators.is_simulator(value)):
                found.setdefault(id(state[name]), (at, name))
        self.simulators = list(found.values())
        self.outline = {path: (value, summary) for path, value, summary in outline(self.layers)}
        self.variables = self.origin.namespaces.variables()
        anchors = self.layers + [self.states[at][name] for at, name in self.simulators]
        self.links: dict[Any, Any] = {("anchor", at): anchor for at, anchor in enumerate(anchors)}
        for name, value in self.variables.items():
            if is_mutable(value):
                self.links[("variable", *name)] = value
        for path, (value, summary) in self.outline.items():
            if summary == SHARED == self.origin.summaries.get(path):
                self.links[("path", *path)] = value


def capture(env: Any, *, partial: bool = False) -> Snapshot:
    """Return all that decides the next steps of `env`, without changing them.

    Args:
        partial: leaves out the attributes that cannot be captured, and lists them under "left_out".

    Raises:
        EnvPoolError: an attribute cannot be captured. The message names it.
    """
    parts = _Parts(env)
    own, states = parts.layers, parts.states
    for layer, state in zip(own, states, strict=True):
        if saves_itself(layer):
            state[_OWN_STATE] = layer.state_dict()
        elif is_native(layer) and not partial:
            raise EnvPoolError(f"{type(layer).__name__} is compiled, so its state is hidden. {_REMEDY}")
    left_out = []
    try:
        data = Saver(parts.links).dumps(states)
    except Exception as whole:
        for at, name in [(at, name) for at, state in enumerate(states) for name in state]:
            try:
                Saver(parts.links).dumps(states[at][name])
            except Exception as error:
                what = f"{type(own[at]).__name__}.{name}, a {type(states[at].pop(name)).__name__},"
                if not partial:
                    raise EnvPoolError(f"{what} cannot be captured: {error}. {_REMEDY}") from None
                left_out.append((at, name))
        if not left_out:
            raise EnvPoolError(f"{type(own[-1]).__name__} cannot be captured: {whole}. {_REMEDY}") from None
        data = Saver(parts.links).dumps(states)
    simulators = [states[at][name] for at, name in parts.simulators]
    return {
        **_identity(own),
        "versions": _versions([*own, *simulators]),
        "python": PYTHON,
        "origin": parts.origin.save(parts.outline),
        "variables": (variables := _capture_variables(parts, partial)),
        "chance_variables": parts.origin.chance_variables(variables),
        "simulators": parts.simulators,
        "simulator_states": _capture_simulators(simulators),
        "attributes": data,
        "left_out": left_out,
        # Besides those left out, these are windows, pictures and the like. An env that loads keeps its own.
        "not_saved": [
            (at, name)
            for at, layer in enumerate(own)
            for name in [*getattr(layer, "__dict__", ()), *slots_of(layer)]
            if name not in states[at]
        ],
    }


def prepare_restore(
    env: Any, snapshot: Snapshot, trust: Trust, *, is_clone: bool = False
) -> Callable[[], None]:
    """Check and unpickle a snapshot, and return the function that puts it into `env`. Nothing changes before.

    Args:
        is_clone: `env` also takes the values that came from the other env's arguments, but for its paths.

    Raises:
        EnvPoolError: the snapshot is of another env, or holds something that `trust` does not cover.
    """
    parts = _Parts(env)
    own = parts.layers
    knows_arguments = is_clone or (snapshot["origin"]["summaries"] and parts.origin.summaries)
    for key, value in _identity(own).items():
        if snapshot[key] != value and not (key == "arguments" and knows_arguments):
            there, here = (textwrap.shorten(str(each), _MAX_CHARACTERS) for each in (snapshot[key], value))
            raise EnvPoolError(f"it was saved with the {key} {there}, and here has {here}")
    kept = parts.origin.kept_paths(parts.outline, snapshot["origin"], is_clone)
    if spaces := [path[1] for path in kept if path[1].lstrip("_") in ("observation_space", "action_space")]:
        raise EnvPoolError(
            f"it was saved with other arguments, which gave it another {spaces[0].lstrip('_')}"
        )
    try:
        changes = _prepare_simulators(parts, snapshot, trust, kept)
        changes += _prepare_variables(parts, snapshot, trust, is_clone)
        loader = Loader(snapshot["attributes"], trust, parts.links, snapshot["python"])
        states = loader.load()
        for *path, key in kept:
            holder = functools.reduce(get_part, path, states)
            value = parts.outline.get((*path, key), [MISSING])[0]
            if holder is not MISSING and get_part(holder, key) is not value:
                set_part(holder, key, value)
        loader.require_whole(states)
        _require_same_attributes(parts, snapshot, states)
    except (pickle.UnpicklingError, ImportError, AttributeError, ValueError, TypeError) as error:
        said = textwrap.shorten(str(error), _MAX_CHARACTERS)
        other = _other_version(snapshot, *snapshot["versions"])
        raise EnvPoolError(f"{said}. Also, {other}" if other else said) from error

    def restore() -> None:
        for change in changes:
            change()
        for at in reversed(range(len(own))):
            _set_layer(own[at], states[at], [name for where, name in snapshot["not_saved"] if where == at])

    return restore


def trust_for(env: Any, is_total: bool) -> Trust:
    """Return the trust that covers the classes of the env's factory, and of the packages of its layers."""
    own = layers_with_state(env)
    kinds = {kind for layer in own for kind in type(layer).__mro__}

    def definitions() -> list[Any]:
        parts = _Parts(env)
        found = [*map(type, own), *parts.origin.definitions]
        for value in (value for state in parts.states for value in state.values()):
            saver = Saver(parts.links)
            with contextlib.suppress(Exception):
                saver.dump(value)
            found += saver.definitions
        # A layer's method may put in an attribute a function that it defines or names.
        methods = [each for kind in kinds for each in vars(kind).values() if type(each) is FunctionType]
        named = (each.__globals__.get(name) for each in methods for name in each.__code__.co_names)
        return [*found, *methods, *(each for each in named if type(each) is FunctionType)]

    return Trust(is_total, {package(kind) for kind in kinds} - sys.stdlib_module_names, definitions)


def settings_of(env: Any) -> dict[Any, bytes]:
    """Return the values in modules that the env and its factory read, for `apply_settings`."""
    origin = origin_of(env)
    return capture_settings([*map(type, layers_with_state(env)), *origin.definitions])


def may_learn(env: Any) -> bool:
    """Whether an env has a wrapper besides those that `gymnasium.make` adds."""
    return any(map(_is_wrapper, layers_with_state(env)))


def capture_learned(env: Any) -> dict[int, bytes]:
    """Return, by position, the state of each wrapper that has gathered statistics since it was built.

    A wrapper that has only counted or set flags is left out, since those tell of the env that it wrapped.
    So is one whose statistics are no longer finite, and one that cannot be captured.
    """
    parts = _Parts(env)
    changed: dict[int, dict[Path, Any]] = collections.defaultdict(dict)
    for path, (value, summary) in parts.outline.items():
        if parts.origin.summaries.get(path) != summary:
            changed[path[0]][path] = as_array(value.cpu() if type(value).__name__ == "Tensor" else value)
    learned = {}
    for at, layer in enumerate(parts.layers):
        numbers = list(filter(_is_floating, changed[at].values()))
        has_table = any(isinstance(each, dict) or len(path) > 2 for path, each in changed[at].items())
        is_finite = all(np.isfinite(each).all() for each in numbers)
        if (numbers or has_table or saves_itself(layer)) and is_finite and _is_wrapper(layer):
            # What the wrapper was given or made when it was built, such as a new folder, is not taken along.
            names = {path[1] for path in changed[at]}
            state = {name: value for name, value in parts.states[at].items() if name in names}
            with contextlib.suppress(Exception):
                state |= {_OWN_STATE: layer.state_dict()} if saves_itself(layer) else {}
                learned[at] = Saver(parts.links).dumps(state)
    return learned


def restore_learned(env: Any, learned: dict[int, bytes]) -> None:
    """Give the wrappers of an env that has been rebuilt what `capture_learned` returned."""
    parts, trust = _Parts(env), trust_for(env, is_total=True)
    for at, data in learned.items():
        _set_layer(parts.layers[at], loads(data, trust, parts.links), list(parts.states[at]))


def _is_floating(value: object) -> bool:
    return isinstance(value, float | np.ndarray | np.floating) and np.asarray(value).dtype.kind == "f"


def _is_wrapper(layer: Any) -> bool:
    is_adapter = package(type(layer)) == "envpool_svc" and type(layer).__name__ != "TransformedEnv"
    is_stock = type(layer).__name__ in ("TimeLimit", "OrderEnforcing", "PassiveEnvChecker")
    return not (is_adapter or is_stock) and (
        len(layers(layer)) > 1 or own_attribute(layer, "venv") is not None
    )


def _set_layer(layer: Any, state: dict[str, Any], left_out: list[str]) -> None:
    """Make `state` the state of a layer, without running its properties. Those `left_out` stay."""
    deleted = dict.fromkeys(state_of(layer).keys() - state.keys() - set(left_out), MISSING)
    for name, value in (deleted | state).items():
        if name != _OWN_STATE:
            set_attribute(layer, name, value)
    if _OWN_STATE in state:
        layer.load_state_dict(state[_OWN_STATE])


def _identity(own: list[Any]) -> dict[str, Any]:
    specs = (getattr(layer, "__dict__", {}).get("spec") for layer in reversed(own))
    spec: Any = next(
        (spec for spec in specs if package(type(spec)) == "gymnasium" and hasattr(spec, "id")), None
    )
    arguments = {
        name: value
        for name, value in (spec.kwargs.items() if spec else ())
        if type(value) in (bool, int, float, str) and value == value and name != "render_mode"
    }
    return {"id": spec and spec.id, "layers": [type(layer).__name__ for layer in own], "arguments": arguments}


def _versions(objects: list[Any]) -> dict[str, str]:
    names = {package(kind) for each in objects for kind in type(each).__mro__} - {"envpool_svc"}
    return {name: _version(name) for name in sorted(names) if _version(name)}


def _version(name: str) -> str:
    return str(getattr(sys.modules.get(name), "__dict__", {}).get("__version__", ""))


def _other_version(snapshot: Snapshot, *packages: str) -> str:
    """Return a phrase about the first package that has another version than in the snapshot, if any has."""
    for name in packages:
        if (saved := snapshot["versions"].get(name)) and _version(name) not in (saved, ""):
            return f"it was saved with {name} {saved}, and here is {_version(name)}"
    return ""


def _require_same_attributes(parts: _Parts, snapshot: Snapshot, states: list[dict[str, Any]]) -> None:
    """Raise if another version of a layer's package gives the layer an attribute that the state lacks."""
    for at, layer in enumerate(parts.layers):
        other = _other_version(snapshot, *map(package, type(layer).__mro__))
        # By now `states` holds the kept values too. In format 1 there are none, and no summaries.
        known = {path[1] for path in snapshot["origin"]["summaries"] if path[0] == at} or states[at].keys()
        built = [name for name in parts.states[at] if (at, name) in parts.origin.summaries]
        if other and (new := [n for n in built if n not in known and (at, n) not in snapshot["not_saved"]]):
            raise EnvPoolError(f"{other}, whose {type(layer).__name__} also has {new[0]}. {_SAME_VERSION}")


def _capture_simulators(simulators: list[Any]) -> bytes:
    # An MjData pickles with its model, which is most of its size. That model is saved as the data's position.
    owners = {id(each.model): at for at, each in enumerate(simulators) if hasattr(each, "model")}
    is_mujoco, capture_atari = _simulators.is_mujoco, _simulators.capture_atari
    return dumps(
        [owners.get(id(each), each) if is_mujoco(each) else capture_atari(each) for each in simulators]
    )


def _prepare_simulators(parts: _Parts, snapshot: Snapshot, trust: Trust, kept: list[Path]) -> list[Any]:
    """Return the functions that restore the simulators, and make the links lead to those."""
    # Each version of MuJoCo has its own layout of the data, and computes other steps.
    if other := _other_version(snapshot, "mujoco"):
        raise EnvPoolError(f"{other}. {_SAME_VERSION}")
    states, changes = loads(snapshot["simulator_states"], trust), []
    models = [parts.outline[path][0] for path in kept if tuple(path) in snapshot["simulators"]]
    for position, ((at, name), saved) in enumerate(zip(snapshot["simulators"], states, strict=True)):
        own, saved = parts.states[at].get(name), states[saved].model if isinstance(saved, int) else saved
        with_model = not any(getattr(own, "model", own) is model for model in models)
        if isinstance(saved, dict):
            changes.append(restore := _simulators.prepare_atari(own, saved))
            other = _other_version(snapshot, "ale_py")
            if other and not _simulators.restores_atari(own, saved, restore):
                raise EnvPoolError(f"{other}, which does not restore the emulator exactly. {_SAME_VERSION}")
        elif _simulators.mujoco_fits(own, saved):
            changes.append(functools.partial(_simulators.copy_mujoco, own, saved, with_model))
        elif with_model:
            own = saved
        else:
            raise EnvPoolError("it was saved with other arguments, which gave it another MuJoCo model")
        parts.links["anchor", len(parts.layers) + position] = own
    return changes


def _capture_variables(parts: _Parts, partial: bool) -> dict[Name, tuple[bytes, list[int]]]:
    """Return the pickle of each module or class variable that has changed, and the envs that share it."""
    saved: dict[Name, tuple[bytes, list[int]]] = {}
    for name in parts.origin.namespaces.changed():
        value = parts.variables[name]
        # An object with several names is saved under the first, and the others link to that.
        links = {key: link for key, link in parts.links.items() if link is not value or key[1:] in saved}
        try:
            # A crash program is passed on, and the variable may hold a token that the env has fetched.
            if not partial or is_public(value, name[1]):
                saved[name] = Saver(links).dumps(value), parts.origin.sharers(name)
        except Exception as error:
            if not partial:
                raise EnvPoolError(
                    f"the env has changed the variable {'.'.join(name)}, which cannot be captured: {error}. "
                    "Give the env its own `state_dict()` and `load_state_dict(state)`."
                ) from None
    return saved


def _prepare_variables(parts: _Parts, snapshot: Snapshot, trust: Trust, is_clone: bool) -> list[Any]:
    """Return the functions that restore the module and class variables, and make the links lead to those."""
    namespaces, changes = parts.origin.namespaces, []
    changed = namespaces.changed()
    theirs = {} if is_clone else snapshot["chance_variables"]
    for path, summary in parts.origin.chance_variables(changed).items():
        if theirs.get(path, summary) != summary:
            raise EnvPoolError(
                f"its factory draws random numbers or reads the clock, and the variable {path[1]} has "
                "another value here. Give it the value that it had, or keep it in an attribute of the env"
            )
    # A variable that has changed only here gets back its first value, or is deleted if it had none.
    first = {name: original.data for name, original in namespaces.originals.items()}
    reverted = {name: (first.get(name), None) for name in changed if name not in snapshot["variables"]}
    for name, (data, sharers) in (reverted | snapshot["variables"]).items():
        if name[0] not in namespaces.holders:
            raise EnvPoolError(f"it holds the variable {'.'.join(name)}, which this env does not use")
        own_sharers = parts.origin.sharers(name)
        if is_clone and len(own_sharers) + len(sharers or [0]) > 2:
            continue  # It is not this env's alone.
        if not is_clone and sharers not in (None, own_sharers):
            raise EnvPoolError(
                f"the envs {sharers} of one worker shared the variable {'.'.join(name)}, and here the envs "
                f"{own_sharers} do. Make the pool with as many workers as it had"
            )
        if data is None and name in first:
            raise EnvPoolError(f"the env has since changed the variable {'.'.join(name)}. Make a new pool")
        value = MISSING if data is None else loads(data, trust, parts.links, snapshot["python"])
        change, parts.links[("variable", *name)] = setter(namespaces.holders[name[0]], name[1], value)
        changes.append(change)
    return changes
