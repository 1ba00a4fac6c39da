"""The program that runs an ExternalEnv's real env, and the format of the messages between the two.

This file's text is sent to the other interpreter. So it must run on Python 3.7 and any NumPy, and it may
import nothing else of this package. This side imports it as well, for the functions that both need.

A message is its size and then builtin values, in the format 4 of `marshal`, which Python has had since 3.4.
"""

from __future__ import annotations

import atexit
import collections
import contextlib
import faulthandler
import functools
import importlib.util
import inspect
import marshal
import os
import pathlib
import random
import re
import select
import signal
import sys
import time
import traceback
from collections.abc import Mapping
from typing import Any

import numpy as np

MESSAGE_BYTES = 1 << 30
_SECONDS_TO_CLOSE = 2  # An env that has lost its ExternalEnv is killed after this long.
_PLAIN = frozenset({type(None), bool, int, float, complex, str, bytes})
_CONTAINERS = {"tuple": tuple, "list": list, "set": set}
# The attributes from which each kind of space is built again. Older releases lack some of them.
_SPACES = {
    "Box": ("low", "high", "bounded_below", "bounded_above"),
    "Discrete": ("n", "start"),
    "MultiDiscrete": ("nvec", "start"),
    "MultiBinary": ("n",),
    "Text": ("max_length", "min_length", "characters"),
    "Dict": ("spaces",),
    "Tuple": ("spaces",),
    "Space": (),
}
_METADATA_KEYS = {"render.modes": "render_modes", "video.frames_per_second": "render_fps"}
# The attributes of Gym's wrappers that describe the env, and are no part of its state.
_DESCRIPTION = re.compile(r"env|spec|_cached_spec|_saved_kwargs|_?metadata|.*_space")


class CannotCross(TypeError):
    """A value is of a kind that no message can hold."""


class TooLarge(ValueError):
    """A message is past the size limit."""


def encode(kind: str, value: Any, name: str) -> bytes:
    """Return the message that holds `kind` and `value`. An error calls the value `name`."""
    data = marshal.dumps((kind, _to_builtins(value, (name,))), 4)
    _require_size(len(data), name)
    return len(data).to_bytes(8, "little") + data


def receive(stream: Any) -> tuple[str, Any]:
    """Return the kind and the value of the next message. Raise EOFError if the other side has gone."""
    size = int.from_bytes(stream.read(8), "little")
    _require_size(size, "A message")
    kind, value = marshal.loads(stream.read(size))
    return kind, _from_builtins(value)


def _to_builtins(value: Any, path: tuple[Any, ...]) -> Any:
    """Return a plain value as it is, and any other as a tuple that begins with its kind."""
    kind = type(value)
    if kind in _PLAIN:
        return value
    if kind is tuple or kind is list or kind is set:
        # Most items are plain, and a call for each would take most of the time.
        items = [v if type(v) in _PLAIN else _to_builtins(v, (*path, at)) for at, v in enumerate(value)]
        return kind.__name__, items
    if isinstance(value, (np.ndarray, np.generic)):
        if isinstance(value, str):
            return str(value)
        if hasattr(kind, "mask") or (value.dtype.names and value.dtype.hasobject):
            raise _cannot_cross(path, "an array with a mask, or with fields that hold objects")
        if value.dtype.hasobject:
            return "objects", value.shape, _to_builtins(list(value.flat), path)
        _require_size(value.nbytes, path[0])
        dtype = value.dtype.descr if value.dtype.names else value.dtype.str
        return "array" if isinstance(value, np.ndarray) else "scalar", value.shape, dtype, value.tobytes()
    if isinstance(value, dict):
        return "dict", [(_to_builtins(k, path), _to_builtins(v, (*path, k))) for k, v in value.items()]
    for base in kind.__mro__:
        name = base.__name__
        if base is _CONTAINERS.get(name):
            return _to_builtins(base(value), path)
        if base in _PLAIN:
            return str.__str__(value) if base is str else base(value)  # `str` gives an enum member's name.
        if name in _SPACES and base.__module__.startswith(("gym.", "gymnasium.")):
            parts = {part: getattr(value, part) for part in _SPACES[name] if hasattr(value, part)}
            return "space", name, _to_builtins(parts, path)
    if isinstance(value, Mapping):  # This comes late, since a Dict space is a Mapping too.
        return _to_builtins(dict(value), path)
    if isinstance(value, pathlib.PurePath):
        return "path", str(value)
    if hasattr(kind, "__array__"):
        return _to_builtins(np.asarray(value), path)
    raise _cannot_cross(path, f"a {kind.__module__}.{kind.__qualname__}")


def _cannot_cross(path: tuple[Any, ...], found: str) -> CannotCross:
    return CannotCross(
        f"{path[0]}{''.join(f'[{key!r}]' for key in path[1:])} is {found}, which cannot pass between two "
        "Pythons. Use numbers, strings, bytes, arrays or spaces, or a list, tuple, set or dict of those."
    )


def _from_builtins(value: Any) -> Any:
    if type(value) is not tuple:
        return value
    kind, content = value[0], value[-1]
    if kind in _CONTAINERS:
        return _CONTAINERS[kind]([_from_builtins(item) if type(item) is tuple else item for item in content])
    if kind in ("array", "scalar"):
        # `np.dtype` would make a field of the padding between two fields.
        dtype = value[2] if type(value[2]) is str else np.lib.format.descr_to_dtype(value[2])
        array: Any = np.ndarray(value[1], dtype, bytearray(content))
        return array if kind == "array" else array[()]
    if kind == "dict":
        return {_from_builtins(key): _from_builtins(item) for key, item in content}
    if kind == "objects":
        array = np.empty(value[1], object)
        for index, item in zip(np.ndindex(value[1]), _from_builtins(content)):  # noqa: B905
            array[index] = item
        return array
    if kind == "space":
        return _build_space(value[1], _from_builtins(content))
    return pathlib.Path(content)


def _build_space(kind: str, parts: dict[str, Any]) -> Any:
    """Return a space of this side's library, from the attributes that a message has of it."""
    spaces = (sys.modules.get("gymnasium") or importlib.import_module("gym")).spaces
    if kind == "Space":
        return spaces.Space()  # It stands for a class that only the other side has.
    if kind == "Box":
        box = spaces.Box(parts["low"], parts["high"], parts["low"].shape, parts["low"].dtype)
        vars(box).update(parts)  # Only the flags say that an integer Box has no bound.
        return box
    if kind == "Dict":
        return spaces.Dict(collections.OrderedDict(parts["spaces"]))  # The keys of a plain dict get sorted.
    first, *others = _SPACES[kind]
    options = {name.replace("characters", "charset"): parts[name] for name in others if name in parts}
    # Older releases take no dtype, so the default is left out.
    if kind.endswith("Discrete") and getattr(parts[first], "dtype", np.int64) != np.int64:
        options["dtype"] = parts[first].dtype
    if not np.any(options.get("start")):
        options.pop("start", None)
    return getattr(spaces, kind)(parts[first], **options)


def _require_size(size: int, name: str) -> None:
    if size > MESSAGE_BYTES:
        raise TooLarge(f"{name} has {size:,} bytes, but a message may have at most {MESSAGE_BYTES:,}.")


def _make_env(name: str, kwargs: dict[str, Any], optional: dict[str, Any]) -> Any:
    """Build the env that `name` stands for. The factory gets those `optional` arguments that it takes."""
    module_name, _, attribute = name.rpartition(":")
    if module_name.endswith(".py"):
        path = pathlib.Path(module_name).expanduser().resolve(strict=True)
        sys.path.insert(0, str(path.parent))
        module_name = path.stem
    factory: Any = importlib.import_module(module_name) if module_name else None
    for part in attribute.split("."):
        factory = getattr(factory, part, None)
    if factory is not None:
        takes_mode = takes_keyword([factory], "render_mode") is not False
    else:
        gym = _gym_with(attribute, f"{module_name} has no {attribute!r}, and no" if module_name else "No")
        factory, takes_mode = functools.partial(gym.make, attribute), hasattr(gym.Env, "render_mode")
    given = {key: value for key, value in optional.items() if takes_keyword([factory], key)}
    given.update(kwargs)
    if not takes_mode:
        given.pop("render_mode", None)  # The old Gym takes the mode in `render`.
    env = factory(**given)
    if not (hasattr(env, "reset") and hasattr(env, "step")):
        raise TypeError(f"Expected an env with `reset` and `step`, but {name} returned {env!r}.")
    if hasattr(env, "num_envs") and (hasattr(env, "single_action_space") or hasattr(env, "step_wait")):
        raise TypeError(f"Expected one env, but {name} returned {type(env).__name__}, which is vectorised.")
    return env


def _gym_with(env_id: str, subject: str) -> Any:
    """Return Gymnasium or the old Gym, whichever has registered the id."""
    for name in filter(importlib.util.find_spec, ("gymnasium", "gym")):
        gym = importlib.import_module(name)
        known = getattr(gym.envs.registry, "env_specs", gym.envs.registry)
        if any(env_id in (each, each.rpartition("-v")[0]) for each in known):
            return gym
    raise LookupError(f"{subject} env {env_id!r} is registered in gymnasium or gym, if either is installed.")


def takes_keyword(functions: list[Any], name: str) -> bool | None:
    """Say whether a chain of calls takes a keyword. None means that all of them pass unknown keywords on."""
    for function in functions:
        try:
            parameters = inspect.signature(function).parameters
        except ValueError:
            break  # A function that is written in C may have no signature.
        if name in parameters:
            return True
        if not any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
            return False
    return None


class _RealEnv:
    """Gives an env of any Gym API, or of none, Gymnasium's. Each public method answers one request."""

    def __init__(self, watching: Any) -> None:
        self._watching, self._has_moved = watching, False

    def build(self, name: str, kwargs: dict[str, Any], optional: dict[str, Any]) -> dict[str, Any]:
        self._env = env = _make_env(name, kwargs, optional)
        self._layers = layers = [env]
        while hasattr(getattr(layers[-1], "__dict__", {}).get("env"), "step"):
            layers.append(layers[-1].env)
        resets = [layer.reset for layer in layers]
        self._reset_takes = {key: takes_keyword(resets, key) for key in ("seed", "options", "return_info")}
        metadata = {}
        for key, value in (getattr(env, "metadata", None) or {}).items():
            with contextlib.suppress(CannotCross):
                _to_builtins(value, (key,))
                metadata[_METADATA_KEYS.get(key, key)] = value
        mode, self._render_arguments = getattr(env, "render_mode", None), {}
        renders = [layer.render for layer in layers if hasattr(layer, "render")]
        if not mode and takes_keyword(renders[-1:], "mode"):
            mode = self._render_arguments["mode"] = kwargs.get("render_mode") or "rgb_array"
        spaces = {role: getattr(env, f"{role}_space", None) for role in ("observation", "action", "reward")}
        return {"metadata": metadata, "render_mode": mode, **spaces}

    def reset(self, seed: int | None, options: dict[str, Any] | None) -> Any:
        takes = self._reset_takes
        arguments: dict[str, Any] = {}
        if options is not None:
            arguments.update({"options": options} if takes["options"] is not False else options)
        if takes["return_info"]:
            arguments["return_info"] = True
        if seed is not None:
            seed_method = getattr(self._owner("seed"), "seed", None)
            if takes["seed"] or (takes["seed"] is None and not callable(seed_method)):
                arguments["seed"] = seed
            elif callable(seed_method):
                seed_method(seed)
            else:
                # An env that takes no seed can only be repeated through the global generators.
                random.seed(seed)
                np.random.seed(seed % 2**32)
        result = self._env.reset(**arguments)
        if isinstance(result, (tuple, list)) and len(result) == 2 and isinstance(result[1], dict):
            # The old Gym returns the observation alone, and that may itself be such a pair.
            space = getattr(self._env, "observation_space", None)
            if not (type(space).__name__ == "Tuple" and result in space):  # type: ignore[operator]
                return result
        return result, {}

    def step(self, action: Any) -> Any:
        result = self._env.step(action)
        if isinstance(result, (tuple, list)) and len(result) == 4 and isinstance(result[3], dict):
            observation, reward, done, info = result
            info = dict(info)
            truncated = bool(info.pop("TimeLimit.truncated", False) and done)
            return observation, reward, bool(done) and not truncated, truncated, info
        return result

    def render(self) -> Any:
        return self._env.render(**self._render_arguments)

    def close(self) -> None:
        if hasattr(getattr(self, "_env", None), "close"):
            self._env.close()

    def has_attr(self, name: str) -> bool:
        return any(hasattr(layer, name) for layer in self._layers)

    def get_attr(self, name: str) -> tuple[bool, Any]:
        """Return whether the attribute is a method, and otherwise its value."""
        value = getattr(self._owner(name), name)
        return (True, None) if callable(value) else (False, value)

    def call(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return getattr(self._owner(name), name)(*args, **kwargs)

    def set_attr(self, name: str, value: Any) -> None:
        setattr(self._owner(name), name, value)

    def watched(self, method: str, *arguments: Any) -> Any:
        """Answer another request, and find out whether it resets, steps or closes the env."""
        self._has_moved = False
        with self._watching(self._layers, lambda: setattr(self, "_has_moved", True)):
            return getattr(self, method)(*arguments)

    def has_moved(self) -> bool:
        return self._has_moved

    def state_dict(self) -> dict[str, Any] | None:
        """Return the env's own state, its generators and its wrappers' attributes, or None if it has none."""
        owner = self._owner("state_dict")
        if not (hasattr(owner, "state_dict") and hasattr(owner, "load_state_dict")):
            return None
        generator = self._generator()
        drawn = generator.get_state() if hasattr(generator, "get_state") else generator and generator.state
        return {
            "env": owner.state_dict(),
            "wrappers": [
                {key: value for key, value in vars(layer).items() if not _DESCRIPTION.fullmatch(key)}
                for layer in self._layers[: self._layers.index(owner)]
            ],
            "np_random": drawn,
            "globals": (random.getstate(), np.random.get_state()),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for index, attributes in enumerate(state["wrappers"]):
            vars(self._layers[index]).update(attributes)
        self._owner("state_dict").load_state_dict(state["env"])
        generator = self._generator()
        if isinstance(state["np_random"], tuple):
            if not hasattr(generator, "set_state"):  # The env makes it only in `seed`.
                generator = self._layers[-1].np_random = np.random.RandomState()
            generator.set_state(state["np_random"])
        elif state["np_random"] is not None:
            generator.state = state["np_random"]
        random.setstate(state["globals"][0])
        np.random.set_state(state["globals"][1])

    def _owner(self, name: str) -> Any:
        """Return the outermost layer that holds the attribute. Wrappers pass on reads, but not writes."""
        return next((each for each in self._layers if name in object.__dir__(each)), self._layers[-1])

    def _generator(self) -> Any:
        """Return the env's `np_random` if it is a RandomState, or else its bit generator, or None."""
        generator = getattr(self._layers[-1], "np_random", None)
        return getattr(generator, "bit_generator", generator)


def _failure(error: BaseException) -> tuple[list[str], str, str]:
    """Return the names of the classes of the exception being handled, its message and its traceback."""
    message = str(error.args[0] if isinstance(error, KeyError) and error.args else error)
    return [kind.__name__ for kind in type(error).__mro__], message, traceback.format_exc()


def _start_guard(requests: int, replies: int) -> None:
    """Fork a process that kills this one, and all that it has started, once `requests` has no writer.

    A thread could not do that while the env hangs in C code. The ExternalEnv cannot do it either if it has
    been killed, or if this process is in a container or on another machine.
    """
    if os.getpgrp() != os.getpid():
        os.setpgid(0, 0)
    env_process, guard = os.getpid(), os.fork()
    if guard:
        atexit.register(_end_guard, env_process, guard)
        return
    try:
        for descriptor in (1, 2, replies):
            os.close(descriptor)
        poller = select.poll()
        poller.register(requests, getattr(select, "POLLRDHUP", select.POLLHUP))
        poller.poll()
        deadline = time.monotonic() + _SECONDS_TO_CLOSE
        while os.getppid() == env_process and time.monotonic() < deadline:
            time.sleep(0.02)
        os.killpg(0, signal.SIGKILL)
    finally:
        os._exit(0)


def _end_guard(env_process: int, guard: int) -> None:
    if os.getpid() == env_process:
        os.kill(guard, signal.SIGKILL)
        os.waitpid(guard, 0)


def serve(marker: bytes, watching: Any) -> None:
    """Answer the requests on standard input until `close`, after `marker`. `watching` is from moves.py."""
    sys.stdout.flush()
    # The env gets an empty standard input, and whatever it prints goes to standard error.
    requests, replies = open(os.dup(0), "rb"), open(os.dup(1), "wb")  # noqa: SIM115
    nothing = os.open(os.devnull, os.O_RDWR)
    os.dup2(nothing, 0)
    os.dup2(2, 1)
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    sys.stderr.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    _start_guard(requests.fileno(), replies.fileno())
    # If the env's own forks kept the pipe of the replies open, its death would go unseen.
    os.register_at_fork(after_in_child=functools.partial(os.dup2, nothing, replies.fileno()))
    faulthandler.enable()
    env, method, reply = _RealEnv(watching), "", marker
    try:
        while True:
            replies.write(reply)
            replies.flush()
            if method == "close":
                return
            method, arguments = receive(requests)
            try:
                if method == "echo":
                    reply = arguments[0]
                else:
                    name = arguments[1] if method == "watched" else method
                    reply = encode("result", getattr(env, method)(*arguments), f"{name}()")
            except (Exception, SystemExit) as error:
                reply = encode("error", _failure(error), "An exception")
    except (EOFError, ConnectionError):
        env.close()
