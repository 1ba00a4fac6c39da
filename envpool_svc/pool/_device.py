"""Moves batches to the pool's device, and actions back."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

_ALIGNMENT = 16


def resolve(device: torch.device | str | int) -> torch.device:
    """Return `device` with its index filled in.

    Raises:
        ValueError: it is neither the CPU nor a CUDA device that this machine has.
    """
    try:
        resolved = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    except RuntimeError as error:
        raise ValueError(f"device={device!r} is not a device: {error}") from None
    if resolved.type == "cpu":
        return torch.device("cpu")
    if resolved.type != "cuda":
        raise ValueError(f"device must be the CPU or a CUDA device, not {device!r}")
    if not torch.cuda.is_available():
        reason = "no GPU or driver was found" if torch.version.cuda else "this is a CPU-only build of torch"
        raise ValueError(f"device={device!r} needs CUDA, but {reason}. Pass device='cpu'.")
    if resolved.index is not None and resolved.index >= torch.cuda.device_count():
        raise ValueError(
            f"device={device!r} does not exist: there are {torch.cuda.device_count()} CUDA devices"
        )
    return torch.device("cuda", torch.cuda.current_device() if resolved.index is None else resolved.index)


def to_numpy(value: Any) -> Any:
    """Return a tensor as an array. From a GPU, this waits for the current stream, and so for its kernel."""
    if not isinstance(value, torch.Tensor):
        if isinstance(value, list) and value and isinstance(value[0], torch.Tensor):
            return [to_numpy(item) for item in value]
        return value
    return (value.float() if value.dtype is torch.bfloat16 else value).numpy(force=True)


class Staging:
    """Sends many arrays to a device in one transfer, and gives each its own storage there.

    Each transfer has a pinned buffer of its own. torch's host allocator hands a pinned block out again
    only after the copies from it have finished, so none is overwritten in flight.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def __call__(self, arrays: Sequence[np.ndarray]) -> list[Any]:
        """Return the arrays as tensors on the device. Object arrays stay as they are."""
        # An array that is listed twice, as the observation is while no episode ends, travels once.
        distinct = {id(array): array for array in arrays if not array.dtype.hasobject}
        places, size = {}, 0
        for identity, array in distinct.items():
            places[identity] = slice(size, size + array.nbytes)
            size += -(-array.nbytes // _ALIGNMENT) * _ALIGNMENT
        host = torch.empty(size, dtype=torch.uint8, pin_memory=self._stream is not None)
        memory = host.numpy()
        for identity, array in distinct.items():
            memory[places[identity]].view(array.dtype).reshape(array.shape)[...] = array
        packed = self._upload(host)

        def unpack(array: np.ndarray) -> torch.Tensor:
            return packed[places[id(array)]].view(getattr(torch, array.dtype.name)).view(array.shape).clone()

        return [array if array.dtype.hasobject else unpack(array) for array in arrays]

    def _upload(self, host: torch.Tensor) -> torch.Tensor:
        if self._stream is None:
            return host
        current = torch.cuda.current_stream(self._device)
        with torch.cuda.stream(self._stream):
            packed = host.to(self._device, non_blocking=True)
        current.wait_stream(self._stream)
        # The side stream must not reuse this block while the caller's stream still reads it.
        packed.record_stream(current)
        return packed
