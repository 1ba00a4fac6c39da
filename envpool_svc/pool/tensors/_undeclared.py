"""Keeps actions as Python's own values for an env that declares no action space."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from tensordict import is_tensor_collection

from envpool_svc.pool.tensors._tensordicts import flatten, non_tensor


def with_plain_actions(given: Any, device: torch.device) -> Any:
    """Return an input whose actions no later step converts.

    A TensorDict has made tensors of any numbers, and lists of numbers, that were put in it. Those are
    turned back, so that a list of token ids reaches the env as a list.
    """
    if isinstance(given, list):
        return _column(given)
    if is_tensor_collection(given):
        actions = flatten(given)[0].get("action")
        if actions is None or not any(isinstance(each, torch.Tensor) for each in _rows(actions)):
            return given
        plain = [each.tolist() if isinstance(each, torch.Tensor) else each for each in _rows(actions)]
        return given.exclude("action").set("action", non_tensor(_column(plain), 1, device))
    if isinstance(given, Mapping) and isinstance(given.get("action"), list):
        return {**given, "action": non_tensor(_column(given["action"]), 1, device)}
    return given


def _rows(actions: Any) -> Any:
    return actions if actions.ndim else ()


def _column(values: list[Any]) -> np.ndarray:
    return np.fromiter(values, object, len(values))
