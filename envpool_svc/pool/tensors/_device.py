"""Moves batches to the pool's device, and actions back."""

from __future__ import annotations

import contextlib
import logging
import weakref
from collections.abc import Iterable, Mapping, Sequence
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
    cost more than sending it, so the large ones among `columns` are pinned where they are, and sent from
    there. Once a call has returned, its arrays may be changed.
    """

    def __init__(self, device: torch.device, columns: Sequence[np.ndarray] = ()) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        large = [c for c in columns if c.nbytes >= _OWN_TRANSFER_BYTES and not c.dtype.hasobject]
        self._sources = {id(column): torch.from_numpy(column) for column in large}
        self._spans = _spans(large)
        for start, length in self._spans if self._stream is not None else ():
            self._pin(start, length, large)

    def __call__(self, arrays: Sequence[np.ndarray]) -> list[Any]:
        """Return the arrays as tensors on the device. Object arrays stay as they are."""
        # An array that is listed twice, as the observation is while no episode ends, travels once.
        distinct = {id(array): array for array in arrays if not array.dtype.hasobject}
        small = {identity: array for identity, array in distinct.items() if identity not in self._sources}
        places, end = {}, 0
        for identity, array in small.items():
            places[identity] = slice(end, end + array.nbytes)
            end += -(-array.nbytes // _ALIGNMENT) * _ALIGNMENT
        with _selected(self._device):
            is_cuda = self._stream is not None
            host = torch.empty(max(end, _ALIGNMENT), dtype=torch.uint8, device="cpu", pin_memory=is_cuda)
            memory = host.numpy()
            for identity, array in small.items():
                memory[places[identity]].view(array.dtype).reshape(array.shape)[...] = array
            large = [identity for identity in distinct if identity not in small]
            # Workers write to a column again on the next step, so its transfer must be over by then.
            packed, *moved = self._upload([host, *map(self._sources.__getitem__, large)], wait=bool(large))
        arrived = dict(zip(large, moved, strict=True))
        for identity, array in small.items():
            arrived[identity] = (
                packed[places[identity]].view(getattr(torch, array.dtype.name)).view(array.shape)
            )
        return [array if array.dtype.hasobject else arrived[id(array)].clone() for array in arrays]

    def _upload(self, hosts: list[torch.Tensor], wait: bool) -> list[torch.Tensor]:
        """Return `hosts` on the device. `wait` waits once for the side stream, and never for the caller's."""
        if self._stream is None:
            return hosts
        current = torch.cuda.current_stream(self._device)
        with torch.cuda.stream(self._stream):
            moved = [host.to(self._device, non_blocking=True) for host in hosts]
        current.wait_stream(self._stream)
        for tensor in moved:
            # The side stream must not reuse this block while the caller's stream still reads it.
            tensor.record_stream(current)
        if wait:
            self._stream.synchronize()
        return moved

    def _pin(self, start: int, length: int, columns: list[np.ndarray]) -> None:
        with _selected(self._device):
            status = int(torch.cuda.cudart().cudaHostRegister(start, length, _PINNED_FOR_ALL_DEVICES))
        if not status:
            weakref.finalize(self, _unpin, self._device, start, columns).atexit = False
            return
        _log.warning(
            "CUDA error %d on pinning %s of observations: transfers are slower.", status, size(length)
        )
        # CUDA keeps that error for the next kernel launch, which must not be one of the caller's.
        with contextlib.suppress(RuntimeError):
            torch.ones(1, device=self._device)


def upload(host: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Return a tensor on `device`. From the CPU this does not wait, and `host` may be changed at once."""
    if device.type != "cuda" or not host.is_cpu:
        return host.to(device)
    # A plain copy to the device would wait for all that is queued on the caller's stream.
    with _selected(device):
        pinned = torch.empty(host.shape, dtype=host.dtype, device="cpu", pin_memory=True)
        return pinned.copy_(host.detach()).to(device, non_blocking=True)


def download(values: Mapping[Any, Any], keys: Iterable[Any]) -> dict[Any, Any]:
    """Return those of `keys` that `values` has, with CUDA tensors on the CPU. It waits once for them all."""
    found = {key: values[key] for key in keys if key in values}
    devices = set()
    for key, value in found.items():
        if isinstance(value, torch.Tensor) and value.is_cuda:
            found[key] = value.detach().to("cpu", non_blocking=True)
            devices.add(value.device)
    for device in devices:
        torch.cuda.current_stream(device).synchronize()
    return found


def _selected(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """Make `device` the current one for a block.

    Pinning memory, and leaving the block of a stream, each make a context on the current device, which is
    GPU 0 unless the caller has chosen another. Leaving this block makes none.
    """
    return torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()


def _spans(columns: Sequence[np.ndarray]) -> list[tuple[int, int]]:
    """Return the start and length of the memory to pin: one span for the columns of each buffer."""
    by_buffer: dict[int, list[np.ndarray]] = {}
    for column in columns:
        by_buffer.setdefault(id(column if column.base is None else column.base), []).append(column)
    spans = []
    for together in by_buffer.values():
        start = min(column.ctypes.data for column in together)
        spans.append((start, max(column.ctypes.data + column.nbytes for column in together) - start))
    return spans


def _unpin(device: torch.device, start: int, columns: list[np.ndarray]) -> None:
    # Holding `columns` keeps the memory mapped until now.
    with _selected(device):
        torch.cuda.cudart().cudaHostUnregister(start)
