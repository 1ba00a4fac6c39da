"""Moves batches to the pool's device, and actions back."""

from __future__ import annotations

import contextlib
import logging
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from envpool_svc.common import size

_log = logging.getLogger("envpool_svc")

_ALIGNMENT = 16
# A smaller column is copied into the packed transfer in about the time that its own would take to start.
_OWN_TRANSFER_BYTES = 1 << 18
_PINNED_FOR_ALL_DEVICES = 1  # cudaHostRegisterPortable


def parse_device(device: torch.device | str | int) -> torch.device:
    """Return the device that the caller has named. A number is a CUDA device."""
    try:
        return torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    except (RuntimeError, TypeError):
        raise ValueError(f"device={device!r} is not a device. Pass 'cpu', 'cuda' or 'cuda:N'.") from None


def resolve_device(device: torch.device | str | int) -> torch.device:
    """Return `device` with its index filled in.

    Raises:
        ValueError: it is neither the CPU nor a CUDA device that this machine has.
    """
    resolved = parse_device(device)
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


class Staging:
    """Sends many arrays to a device, on a side stream, and gives each its own storage there.

    The arrays are packed into one pinned buffer, and travel in one transfer. torch's host allocator
    hands that buffer out again only after the copy from it has finished. Packing a large array would
    cost more than sending it, so the large ones among `columns`, which must lie in one block of memory,
    are pinned where they are and sent from there. Once a call has returned, its arrays may be changed.
    """

    def __init__(self, device: torch.device, columns: Sequence[np.ndarray] = ()) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        large = [c for c in columns if c.nbytes >= _OWN_TRANSFER_BYTES and not c.dtype.hasobject]
        self._sources = {id(column): torch.from_numpy(column) for column in large}
        if large and self._stream is not None:
            self._pin(large)

    def __call__(self, arrays: Sequence[np.ndarray]) -> list[Any]:
        """Return the arrays as tensors on the device. Object arrays stay as they are."""
        # An array that is listed twice, as the observation is while no episode ends, travels once.
        distinct = {id(array): array for array in arrays if not array.dtype.hasobject}
        small = {identity: array for identity, array in distinct.items() if identity not in self._sources}
        places, end = {}, 0
        for identity, array in small.items():
            places[identity] = slice(end, end + array.nbytes)
            end += -(-array.nbytes // _ALIGNMENT) * _ALIGNMENT
        is_cuda = self._stream is not None
        host = torch.empty(max(end, _ALIGNMENT), dtype=torch.uint8, device="cpu", pin_memory=is_cuda)
        memory = host.numpy()
        for identity, array in small.items():
            memory[places[identity]].view(array.dtype).reshape(array.shape)[...] = array
        packed = self._upload(host, wait=False)
        # Workers write to a column again on the next step, so its transfer must be over by then.
        arrived = {key: self._upload(self._sources[key], wait=True) for key in distinct.keys() - small.keys()}
        for identity, array in small.items():
            arrived[identity] = (
                packed[places[identity]].view(getattr(torch, array.dtype.name)).view(array.shape)
            )
        return [array if array.dtype.hasobject else arrived[id(array)].clone() for array in arrays]

    def _upload(self, host: torch.Tensor, wait: bool) -> torch.Tensor:
        """Return `host` on the device. `wait` waits for the side stream, and never for the caller's."""
        if self._stream is None:
            return host
        current = torch.cuda.current_stream(self._device)
        with torch.cuda.stream(self._stream):
            moved = host.to(self._device, non_blocking=not wait)
        current.wait_stream(self._stream)
        # The side stream must not reuse this block while the caller's stream still reads it.
        moved.record_stream(current)
        return moved

    def _pin(self, columns: list[np.ndarray]) -> None:
        start = min(column.ctypes.data for column in columns)
        length = max(column.ctypes.data + column.nbytes for column in columns) - start
        with torch.cuda.device(self._device):
            status = int(torch.cuda.cudart().cudaHostRegister(start, length, _PINNED_FOR_ALL_DEVICES))
        if not status:
            weakref.finalize(self, _unpin, start, columns).atexit = False
            return
        _log.warning(
            "CUDA error %d on pinning %s of observations: transfers are slower.", status, size(length)
        )
        # CUDA keeps that error for the next kernel launch, which must not be one of the caller's.
        with contextlib.suppress(RuntimeError):
            torch.ones(1, device=self._device)


def _unpin(start: int, columns: list[np.ndarray]) -> None:
    # Holding `columns` keeps the memory mapped until now.
    torch.cuda.cudart().cudaHostUnregister(start)
