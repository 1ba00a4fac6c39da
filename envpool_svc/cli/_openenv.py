"""OpenEnv's WebSocket protocol: reads a client's messages, and writes the answers and the schemas."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from envpool_svc.specs import Composite, NonTensor, Spec
from envpool_svc.specs.internal import Ranged, children, is_tuple, value_text

MAX_MESSAGE_BYTES = 16 << 20
MAX_DEPTH = 64
_MAX_SEED = 2**64 - 1
_TYPES = ("reset", "step", "state", "close")
_SCALARS = frozenset({str, int, float, bool, type(None)})


class ProtocolError(Exception):
    """An error for the client. `code` is one of OpenEnv's, and `details` are further fields of the answer."""

    def __init__(self, code: str, message: str, **details: int) -> None:
        super().__init__(message)
        self.code, self.details = code, details

    def answer(self) -> str:
        """Return the message that tells the client."""
        return write_message("error", {"message": str(self), "code": self.code} | self.details)


def invalid(message: str) -> ProtocolError:
    """Return the error for JSON that is not a message which the env can take."""
    return ProtocolError("VALIDATION_ERROR", message)


def read_message(raw: bytes) -> tuple[str, dict[str, Any]]:
    """Return the type and the data of a client's message, or raise ProtocolError."""
    if len(raw) > MAX_MESSAGE_BYTES:
        raise invalid(f"The message has {len(raw):,} bytes, and the limit is {MAX_MESSAGE_BYTES:,}.")
    try:
        message = json.loads(raw.decode())
        is_too_deep = raw.count(b"[") + raw.count(b"{") > MAX_DEPTH and _is_too_deep(message)
    except ValueError as error:
        raise ProtocolError("INVALID_JSON", f"The message is not JSON: {error}") from None
    except RecursionError:
        is_too_deep = True
    if is_too_deep:
        raise invalid(f"The message is nested more than {MAX_DEPTH} levels deep.")
    if not isinstance(message, dict):
        raise invalid(f"A message must be an object with a 'type', not {value_text(message)}.")
    kind = message.pop("type", None)
    if kind not in _TYPES:
        raise ProtocolError("UNKNOWN_TYPE", f"The type must be one of {_TYPES}, not {value_text(kind)}.")
    data = message.pop("data", None if kind == "step" else {})
    if not isinstance(data, dict):
        raise invalid(f"The 'data' of a {kind} must be an object, not {value_text(data)}.")
    if message:
        raise invalid(f"A message has only a 'type' and 'data', not {value_text(next(iter(message)))}.")
    seed = data.get("seed") if kind == "reset" else None
    if seed is not None and not (type(seed) is int and 0 <= seed <= _MAX_SEED):
        raise invalid(f"The seed must be an integer from 0 to {_MAX_SEED}, not {value_text(seed)}.")
    return kind, data


def write_message(kind: str, data: dict[str, Any]) -> str:
    """Return a message for a client."""
    return json.dumps({"type": kind, "data": data}, separators=(",", ":"))


def _is_too_deep(message: Any) -> bool:
    level = [message]
    for _ in range(MAX_DEPTH):
        containers = (each.values() if type(each) is dict else each for each in level)
        level = [item for items in containers for item in items if type(item) not in _SCALARS]
    return bool(level)


def read_action(spec: Spec, data: dict[str, Any]) -> Any:
    """Return the action in the data of a step. The lease then checks its numbers."""
    # OpenEnv's typed clients add an empty `metadata` to every action.
    is_extra = (
        "metadata" not in spec if isinstance(spec, Composite) else data.keys() == {"action", "metadata"}
    )
    if is_extra and data.get("metadata") == {}:
        del data["metadata"]
    return _from_json(spec, data["action"] if data.keys() == {"action"} else data)


def _from_json(spec: Spec, value: Any) -> Any:
    if _is_text(spec) and not isinstance(value, str):
        if type(value) not in (int, float):
            raise invalid(f"The action must be a string, not {value_text(value)}.")
        return str(value)  # verifiers reads a model's reply as JSON, so the text 42 arrives as a number.
    if not isinstance(spec, Composite):
        return value
    if is_tuple(spec):
        if not isinstance(value, list) or len(value) != len(spec):
            raise invalid(f"The action must be a list of {len(spec)}, not {value_text(value)}.")
        return tuple(map(_from_json, spec.values(), value))
    if not isinstance(value, dict) or value.keys() != set(spec):
        raise invalid(f"The action must be an object with the keys {list(spec)}, not {value_text(value)}.")
    return {key: _from_json(child, value[name]) for name, key, child in children(spec)}


def observation_answer(observation: Any, reward: Any, done: bool, truncated: bool, info: Any) -> str:
    """Return the answer to a reset or a step."""
    whole = _to_json(observation, is_info=False)
    data = {
        "observation": whole if isinstance(whole, dict) else {"observation": whole},
        "reward": _to_json(reward, is_info=False),
        "done": done,
        "metadata": _to_json(info, is_info=True) | {"truncated": truncated},
    }
    return write_message("observation", data)


def _to_json(value: Any, is_info: bool) -> Any:
    if type(value) in _SCALARS:
        return value
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
        return (value.astype(float) if value.dtype == np.longdouble else value).tolist()
    if isinstance(value, Mapping):
        return {str(key): _to_json(item, is_info) for key, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return [_to_json(item, is_info) for item in value]
    if not isinstance(value, type):
        if dataclasses.is_dataclass(value):
            return _to_json(
                {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}, is_info
            )
        # These are the methods of NumPy and torch, and of pydantic.
        if convert := getattr(value, "tolist", None) or getattr(value, "model_dump", None):
            return _to_json(convert(), is_info)
    if isinstance(value, str | int | float):
        return value
    if is_info:
        return repr(value)
    text = f"The env's observation holds a {type(value).__name__}, which JSON cannot carry."
    raise ProtocolError("EXECUTION_ERROR", text)


def schemas(observation_spec: Spec, action_spec: Spec) -> dict[str, Any]:
    """Return the JSON schemas of a step's data, an answer's observation and the state."""
    action, observation = _schema(action_spec), _schema(observation_spec)
    if action.get("required", ["action"]) == ["action"]:
        action = _object({"action": action})
    if not observation:
        observation = {"type": "object"}  # Without a space, the env may give a dict or anything else.
    elif "properties" not in observation:
        observation = _object({"observation": observation})
    state = _object({"episode_id": {"type": ["string", "null"]}, "step_count": {"type": "integer"}})
    # verifiers takes the title "Action" for a server of MCP tools.
    return {
        "action": {"title": "EnvAction"} | action,
        "observation": {"title": "EnvObservation"} | observation,
        "state": {"title": "State"} | state,
    }


def _schema(spec: Spec) -> dict[str, Any]:
    if isinstance(spec, Composite):
        parts = {name: _schema(child) for name, child in spec.items()}
        return _array(len(parts), prefixItems=list(parts.values())) if is_tuple(spec) else _object(parts)
    if isinstance(spec, NonTensor):
        return {"type": "string"} if _is_text(spec) else {}
    schema: dict[str, Any] = {"type": {"f": "number", "b": "boolean"}.get(spec.dtype.kind, "integer")}
    if isinstance(spec, Ranged) and spec.low.size and spec.dtype.kind != "b":
        bounds = {"minimum": spec.low.min().item(), "maximum": spec.high.max().item()}
        schema |= {name: bound for name, bound in bounds.items() if np.isfinite(bound)}
    for length in reversed(spec.shape):
        schema = _array(length, items=schema)
    return schema


def _object(properties: dict[str, Any]) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "required": list(properties)}


def _array(length: int, **content: Any) -> dict[str, Any]:
    return {"type": "array", "minItems": length, "maxItems": length} | content


def _is_text(spec: Spec) -> bool:
    # Reading `spec.space` would import the env's package into the server.
    return isinstance(spec, NonTensor) and spec._bounds_text() == "Text" and not spec.shape
