"""Which attributes of a layer are its state, and how they are read and set."""

from __future__ import annotations

import contextlib
import types
from typing import Any

_SETTINGS = frozenset(
    {"spec", "_cached_spec", "_saved_kwargs", "_ezpickle_args", "_ezpickle_kwargs", "render_mode"}
    # Gymnasium's, TorchRL's and SB3's batches keep their factories, or the members of their own class.
    | {"env_fns", "create_env_fn", "class_attributes"}
)
# These draw or log, and decide no step. Each is the name of a package, and that of a class in it.
_OUTPUTS = frozenset(
    {
        ("gymnasium", "MujocoRenderer"),
        ("mujoco", "Renderer"),
        ("pygame", "Clock"),
        ("pygame", "Font"),
        ("stable_baselines3", "ResultsWriter"),
    }
)
# The envs of these packages draw each picture anew. Another env may keep its state in one.
_REDRAWING = frozenset({"gymnasium", "minigrid", "mpe2", "pettingzoo"})


def package(defined: Any) -> str:
    """Return the top-level package of a class or function."""
    return str(getattr(defined, "__module__", "")).partition(".")[0]


def saves_itself(layer: Any) -> bool:
    """Whether a layer has its own `state_dict` and `load_state_dict`. Those of torch hold only weights."""
    methods = [getattr(type(layer), name, None) for name in ("state_dict", "load_state_dict")]
    return all(callable(method) and package(method) not in ("torch", "torchrl") for method in methods)


def is_native(layer: Any) -> bool:
    """Whether a layer's class is compiled, so that its attributes do not show all of its state."""
    makers = (vars(kind).get("__new__") for kind in type(layer).__mro__[:-1])
    return any(isinstance(maker, types.BuiltinFunctionType) for maker in makers)


def state_of(layer: Any) -> dict[str, Any]:
    """Return the attributes of a layer that are its state."""
    attributes = dict(getattr(layer, "__dict__", {}))
    for name, slot in _slots(layer).items():
        with contextlib.suppress(AttributeError):
            attributes[name] = slot.__get__(layer)
    if saves_itself(layer):
        return {name: value for name, value in attributes.items() if name == "_np_random"}
    redraws = package(getattr(type(layer), "step", type(layer))) in _REDRAWING
    return {
        name: value
        for name, value in attributes.items()
        if name not in _SETTINGS and not _is_left_alone(value, redraws)
    }


def set_state(layer: Any, state: dict[str, Any], left_out: list[str]) -> None:
    """Make `state` the state of a layer, without running its properties. Those `left_out` stay."""
    slots = _slots(layer)
    for name in state_of(layer).keys() - state.keys() - set(left_out):
        if name in slots:
            slots[name].__delete__(layer)
        else:
            del vars(layer)[name]
    for name, value in state.items():
        if name in slots:
            slots[name].__set__(layer, value)
        else:
            vars(layer)[name] = value


def _slots(layer: Any) -> dict[str, Any]:
    found = (item for kind in type(layer).__mro__ if "__slots__" in vars(kind) for item in vars(kind).items())
    return {name: slot for name, slot in found if isinstance(slot, types.MemberDescriptorType)}


def _is_left_alone(value: Any, redraws: bool) -> bool:
    if type(value) in (list, tuple) and value:
        return redraws and package(type(value[0])) == "pygame" and type(value[0]).__name__ == "Surface"
    if isinstance(value, types.MethodType):
        return value.__module__.startswith("envpool_svc.runner.")  # It keeps the record for `record_crashes`.
    origin, name = package(type(value)), type(value).__name__
    if origin == "mujoco" and name.endswith("Views"):
        return True  # It points into a model or data, which is restored in place.
    return (origin, name) in _OUTPUTS or (redraws and (origin, name) == ("pygame", "Surface"))
