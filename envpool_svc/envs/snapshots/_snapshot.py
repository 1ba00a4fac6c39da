"""A snapshot holds each layer's attributes, with the states of simulators in the place of those objects."""

from __future__ import annotations

import contextlib
import functools
import pickle
import sys
import textwrap
from collections.abc import Callable, Iterator
from typing import Any

from envpool_svc.envs.layers import layers_with_state
from envpool_svc.envs.snapshots import _ale, _mujoco
from envpool_svc.envs.snapshots._attributes import is_native, package, saves_itself, set_state, state_of
from envpool_svc.envs.snapshots._pickling import Loader, Saver
from envpool_svc.errors import EnvPoolError

Snapshot = dict[str, Any]
"""Builtin values only, since it is part of a stored format."""

_MAX_CHARACTERS = 400  # A batch may have thousands of layers.
_OWN_STATE = "state_dict()"
_PYTHON = "{}.{}".format(*sys.version_info)
_REMEDY = "Give that class its own `state_dict()` and `load_state_dict(state)`."


def capture(env: Any, *, partial: bool = False) -> Snapshot:
    """Return all that decides the next steps of `env`, without changing them.

    Args:
        partial: leaves out the attributes that cannot be captured, and lists them under "left_out".

    Raises:
        EnvPoolError: an attribute cannot be captured. The message names it.
    """
    layers = layers_with_state(env)
    states = [state_of(layer) for layer in layers]
    simulators = _simulators(states)
    anchors = layers + [states[at][name] for at, name in simulators]
    for layer, state in zip(layers, states, strict=True):
        if saves_itself(layer):
            state[_OWN_STATE] = layer.state_dict()
        elif is_native(layer) and not partial:
            raise EnvPoolError(f"{type(layer).__name__} is compiled, so its state is hidden. {_REMEDY}")
    left_out = []
    try:
        data = (saver := Saver(anchors)).dumps(states)
    except Exception as whole:
        for at, name, error in list(_failures(states, anchors)):
            if not partial:
                attribute, kind = f"{type(layers[at]).__name__}.{name}", type(states[at][name]).__name__
                raise EnvPoolError(f"{attribute}, a {kind}, cannot be captured: {error}. {_REMEDY}") from None
            left_out.append((at, name))
            del states[at][name]
        if not left_out:
            raise EnvPoolError(
                f"{type(layers[-1]).__name__} cannot be captured: {whole}. {_REMEDY}"
            ) from None
        data = (saver := Saver(anchors)).dumps(states)
    return {
        **_identity(layers),
        "versions": _versions(anchors),
        "python": _PYTHON if saver.has_bytecode else None,
        "simulators": simulators,
        "simulator_states": _capture_simulators(anchors[len(layers) :]),
        "attributes": data,
        "left_out": left_out,
    }


def prepare_restore(env: Any, snapshot: Snapshot, *, any_arguments: bool = False) -> Callable[[], None]:
    """Check and unpickle a snapshot, and return the function that puts it into `env`. Nothing changes before.

    Args:
        any_arguments: accepts a snapshot of an env that `gymnasium.make` gave other arguments.

    Raises:
        EnvPoolError: the snapshot is of another env.
    """
    layers = layers_with_state(env)
    for key, own in _identity(layers).items():
        if snapshot[key] != own and not (key == "arguments" and any_arguments):
            there, here = (textwrap.shorten(str(each), _MAX_CHARACTERS) for each in (snapshot[key], own))
            raise EnvPoolError(f"it was saved with the {key} {there}, and here has {here}")
    if snapshot["python"] not in (None, _PYTHON):
        raise EnvPoolError(f"it holds a function that only Python {snapshot['python']} can run")
    anchors, changes = list(layers), []
    for (at, name), saved in zip(snapshot["simulators"], _load_simulators(snapshot), strict=True):
        simulator = state_of(layers[at]).get(name)
        if isinstance(saved, dict):
            changes.append(_ale.prepare_restore(simulator, saved))
        elif _mujoco.fits(simulator, saved):
            changes.append(functools.partial(_mujoco.copy_into, simulator, saved))
        else:
            simulator = saved
        anchors.append(simulator)
    states = Loader(snapshot["attributes"], anchors, functools.cache(lambda: _classes(layers))).load()

    def restore() -> None:
        for change in changes:
            change()
        for at, layer in reversed(list(enumerate(layers))):
            state = {name: value for name, value in states[at].items() if name != _OWN_STATE}
            set_state(layer, state, [name for where, name in snapshot["left_out"] if where == at])
            if _OWN_STATE in states[at]:
                layer.load_state_dict(states[at][_OWN_STATE])

    return restore


def changed_versions(snapshot: Snapshot) -> list[str]:
    """Return a phrase for each package behind the env that had another version when it was saved."""
    versions = ((name, saved, _version(name)) for name, saved in snapshot["versions"].items())
    return [f"{name} {saved} (here {own})" for name, saved, own in versions if own not in (saved, "")]


def _identity(layers: list[Any]) -> dict[str, Any]:
    specs = (getattr(layer, "__dict__", {}).get("spec") for layer in reversed(layers))
    spec: Any = next((spec for spec in specs if package(type(spec)) == "gymnasium"), None)
    arguments = {
        name: value
        for name, value in (spec.kwargs.items() if spec else ())
        if type(value) in (bool, int, float, str) and value == value and name != "render_mode"
    }
    names = [type(layer).__name__ for layer in layers]
    return {"id": spec and spec.id, "layers": names, "arguments": arguments}


def _versions(anchors: list[Any]) -> dict[str, str]:
    names = {package(kind) for anchor in anchors for kind in type(anchor).__mro__} - {"envpool_svc"}
    return {name: _version(name) for name in sorted(names) if _version(name)}


def _version(name: str) -> str:
    return str(getattr(sys.modules.get(name), "__dict__", {}).get("__version__", ""))


def _simulators(states: list[dict[str, Any]]) -> list[tuple[int, str]]:
    """Return the layer and attribute of each distinct simulator."""
    found: dict[int, tuple[int, str]] = {}
    for at, state in reversed(list(enumerate(states))):
        for name, value in state.items():
            if type(value).__name__ == "ALEInterface" or _mujoco.is_struct(value):
                found.setdefault(id(value), (at, name))
    return list(found.values())


def _capture_simulators(simulators: list[Any]) -> bytes:
    # An MjData pickles with its model, which is most of its size. That model is saved as the data's position.
    owners = {id(each.model): at for at, each in enumerate(simulators) if hasattr(each, "model")}
    return pickle.dumps(
        [owners.get(id(each), each) if _mujoco.is_struct(each) else _ale.capture(each) for each in simulators]
    )


def _load_simulators(snapshot: Snapshot) -> list[Any]:
    saved = pickle.loads(snapshot["simulator_states"])
    return [saved[each].model if isinstance(each, int) else each for each in saved]


def _failures(states: list[dict[str, Any]], anchors: list[Any]) -> Iterator[tuple[int, str, Exception]]:
    for at, state in enumerate(states):
        for name, value in state.items():
            try:
                Saver(anchors).dumps(value)
            except Exception as error:
                yield at, name, error


def _classes(layers: list[Any]) -> list[type]:
    states = [state_of(layer) for layer in layers]
    anchors = layers + [states[at][name] for at, name in _simulators(states)]
    classes = [type(layer) for layer in layers]
    for value in (value for state in states for value in state.values()):
        saver = Saver(anchors)
        with contextlib.suppress(Exception):
            saver.dump(value)
        classes += saver.classes
    return classes
