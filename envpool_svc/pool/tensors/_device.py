"""Moves batches to the pool's device, and actions back."""

from __future__ import annotations

import contextlib
import functools
import itertools
import logging
import os
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from envpool_svc.common import size
from envpool_svc.engine import Engine
from envpool_svc.protocol import Rows, aligned

_log = logging.getLogger("envpool_svc")

_ALIGNMENT = 16
# Fewer bytes are copied into the packed transfer in about the time that their own would take to start.
_OWN_TRANSFER_BYTES = 1 << 16
_LARGE_COLUMN_BYTES = 1 << 18
_PINNED_FOR_ALL_DEVICES = 1  # cudaHostRegisterPortable
_INDEXED_AS = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}
_INDEXED_AS |= {dtype: torch.uint8 for name, dtype in vars(torch).items() if name.startswith("float8_")}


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


def is_accelerator(device: torch.device) -> bool:
    """Whether data reaches `device` through transfers. Tests make this true of the CPU, to count them."""
    return device.type != "cpu"


@dataclass(slots=True)
class Selection:
    """Some rows of a column, which have yet to be read. Those at the positions `ended` are `last` instead."""

    column: np.ndarray
    rows: Rows = None
    ended: np.ndarray | None = None
    last: np.ndarray | None = None

    def __setitem__(self, ended: np.ndarray, last: np.ndarray) -> None:
        self.ended, self.last = ended, last


class DeviceLink:
    """Moves arrays to a device and actions back, in few transfers and with few waits.

    Arrays are packed into one pinned buffer, and cross in one transfer. torch's host allocator hands that
    buffer out again only after the copy from it has finished. Packing a Selection of a large column would
    cost more than sending it, so that crosses from where it lies.

    Args:
        columns: arrays in one shared mapping. The large ones are pinned, which makes their transfers faster.
        timed: wraps the function that starts the transfers to the device, to time it.

    Attributes:
        pinned: the addresses that are pinned.
    """

    def __init__(
        self,
        device: torch.device,
        columns: Sequence[np.ndarray] = (),
        timed: Callable[[Any], Any] | None = None,
    ) -> None:
        self.device = device
        self._send = timed(self._send_all) if timed else self._send_all
        self._side = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._reading: set[Any] = set()  # The streams that may still be reading large columns.
        large = [c for c in columns if c.nbytes >= _LARGE_COLUMN_BYTES and not c.dtype.hasobject]
        ends = [column.ctypes.data + offset for column in large for offset in (0, column.nbytes)]
        self.pinned = range(min(ends, default=0), max(ends, default=0))
        if self.pinned and self._side is not None:
            self._pin(large)

    def upload(self, items: Sequence[np.ndarray | Selection]) -> list[Any]:
        """Return `items` as tensors that each have their own storage. Object arrays stay as they are.

        The transfers take a side stream, so this never waits for work that the caller has queued. Once it
        has returned, the arrays may be changed.
        """
        with _selected(self.device):
            current = _current_stream(self.device)
            with torch.cuda.stream(self._side) if self._side is not None else contextlib.nullcontext():
                tensors = self._send(items, True)
            if self._side is not None:
                current.wait_stream(self._side)
                for tensor in filter(torch.is_tensor, tensors):
                    # The side stream must not reuse this block while the caller's stream still reads it.
                    tensor.record_stream(current)
        self.settle()
        return tensors

    def upload_input(self, items: Sequence[np.ndarray | Selection]) -> list[Any]:
        """The same on the caller's stream. Small tensors share a storage. Call `settle` before a step."""
        with _selected(self.device):
            return self._send(items, False)

    def download(self, values: Mapping[Any, Any], keys: Iterable[Any]) -> dict[Any, Any]:
        """Return those of `keys` that `values` has, with the device's tensors on the CPU, in one transfer."""
        found = {key: values[key] for key in keys if key in values}
        there = [
            key for key, value in found.items() if torch.is_tensor(value) and value.device == self.device
        ]
        if not there:
            return found
        # With the widest numbers first, each tensor starts at a multiple of its own width.
        there.sort(key=lambda key: -found[key].element_size())
        parts = [_bytes(found[key]) for key in there]
        with _selected(self.device):
            packed = parts[0] if len(parts) == 1 else torch.cat(parts)
            host = _host_buffer(len(packed), self.device)
            _transfer(host, packed)
            _wait(stream := _current_stream(self.device))
        self._reading.discard(stream)
        for key, part in zip(there, host.split(list(map(len, parts))), strict=True):
            found[key] = part.view(found[key].dtype).view(found[key].shape)
        return found

    def settle(self) -> None:
        """Wait until no transfer reads the table, which is so already once `download` has followed it."""
        while self._reading:
            _wait(self._reading.pop())

    def _send_all(self, items: Sequence[np.ndarray | Selection], own: bool) -> list[Any]:
        selections = [item if isinstance(item, Selection) else Selection(item) for item in items]
        # A column that is listed twice, as the observation is in a step's result, crosses once.
        arrived: dict[int, Any] = {}
        small: dict[int, np.ndarray] = {}
        for item, selection in zip(items, selections, strict=True):
            column, rows = selection.column, selection.rows
            if id(column) not in arrived and id(column) not in small and not column.dtype.hasobject:
                if item is selection and (runs := _runs(column, rows)):
                    arrived[id(column)] = self._send_runs(torch.from_numpy(column), runs)
                else:
                    small[id(column)] = column if rows is None else column.take(rows, 0)
            if selection.ended is not None and selection.last is not None:
                small[id(selection.ended)], small[id(selection.last)] = selection.ended, selection.last
        arrived.update(zip(small, self._send_packed(list(small.values())), strict=True))
        final_use = {id(selection.column): selection for selection in selections}
        tensors = []
        for selection in selections:
            tensor = arrived.get(key := id(selection.column), selection.column)
            if key in arrived and (final_use[key] is not selection or (own and key in small)):
                tensor = tensor.clone()
            if selection.ended is not None:
                indexable(tensor)[arrived[id(selection.ended)]] = indexable(arrived[id(selection.last)])
            tensors.append(tensor)
        return tensors

    def _send_runs(self, column: torch.Tensor, runs: list[tuple[int, int]]) -> torch.Tensor:
        lengths = [length for _, length in runs]
        tensor = torch.empty((sum(lengths), *column.shape[1:]), dtype=column.dtype, device=self.device)
        self._reading.add(_current_stream(self.device))
        for part, (start, length) in zip(tensor.split(lengths), runs, strict=True):
            _transfer(part, column[start : start + length])
        return tensor

    def _send_packed(self, arrays: list[np.ndarray]) -> list[torch.Tensor]:
        if not arrays:
            return []
        *starts, end = itertools.accumulate((aligned(each.nbytes, _ALIGNMENT) for each in arrays), initial=0)
        host = _host_buffer(max(end, _ALIGNMENT), self.device)
        memory = host.numpy()
        for array, start in zip(arrays, starts, strict=True):
            np.ndarray(array.shape, array.dtype, memory, start)[...] = array
        packed = torch.empty(len(host), dtype=torch.uint8, device=self.device)
        _transfer(packed, host)
        return [
            packed[start : start + array.nbytes].view(getattr(torch, array.dtype.name)).view(array.shape)
            for array, start in zip(arrays, starts, strict=True)
        ]

    def _pin(self, columns: list[np.ndarray]) -> None:
        start, length = self.pinned.start, len(self.pinned)
        with _selected(self.device):
            status = int(torch.cuda.cudart().cudaHostRegister(start, length, _PINNED_FOR_ALL_DEVICES))
        if not status:
            weakref.finalize(self, _unpin, os.getpid(), self.device, start, columns).atexit = False
            return
        _log.warning(
            "CUDA error %d on pinning %s of observations: transfers are slower.", status, size(length)
        )
        # CUDA keeps that error for the next kernel launch, which must not be one of the caller's.
        with contextlib.suppress(RuntimeError):
            torch.ones(1, device=self.device)


def pool_link(engine: Engine) -> DeviceLink | None:
    """Return the link to a pool's device. Get it through `engine.part`, so that memory is pinned once."""
    if not is_accelerator(device := torch.device(engine.device)):
        return None
    # Without local workers the table is private memory, which a fork makes copy-on-write. Before Linux 5.9,
    # a device would then go on reading the pages that were pinned, and miss every later observation.
    is_shared = not engine.is_remote and engine.pid(0) != os.getpid()
    fields = engine.layout.states + engine.layout.counters if is_shared else []
    return DeviceLink(device, [engine.table[field.key] for field in fields], engine.timeline.timed_transfer)


def upload(host: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Return a tensor on `device`. From the CPU this does not wait, and `host` may be changed at once."""
    if not (host.is_cpu and is_accelerator(device)):
        return host.to(device)
    # A copy from memory that is not pinned would wait for all that is queued on the caller's stream.
    with _selected(device):
        pinned = torch.empty(host.shape, dtype=host.dtype, device="cpu", pin_memory=device.type == "cuda")
        _transfer(tensor := torch.empty_like(pinned, device=device), pinned.copy_(host.detach()))
    return tensor


def index_on(device: torch.device, index: np.ndarray) -> torch.Tensor:
    """Return indices on `device`. The rows of a group cross only once, so the result must not be changed."""
    # Each stream has its own copy. Another stream could read one before it arrives, or after it is freed.
    stream = _current_stream(device)
    return _uploaded_index(device, stream, index.astype(np.int64, copy=False).tobytes())


@functools.lru_cache(64)
def _uploaded_index(device: torch.device, stream: Any, data: bytes) -> torch.Tensor:
    with torch.inference_mode(False):
        return upload(torch.from_numpy(np.frombuffer(data, np.int64).copy()), device)


def indexable(value: Any) -> Any:
    """Return an array or tensor, or a view of the tensor if some releases of torch cannot index its dtype."""
    if type(value) is np.ndarray or value.dtype not in _INDEXED_AS:
        return value
    return value.view(_INDEXED_AS[value.dtype])


def _runs(column: np.ndarray, rows: Rows) -> list[tuple[int, int]]:
    """Return the start and length of each run of consecutive rows, if each is worth a transfer of its own."""
    if column.nbytes < _LARGE_COLUMN_BYTES or (rows is not None and not len(rows)):
        return []
    if rows is None:
        return [(0, len(column))]
    cuts = [0, *((np.diff(rows) != 1).nonzero()[0] + 1).tolist(), len(rows)]
    if len(rows) * column[:1].nbytes < (len(cuts) - 1) * _OWN_TRANSFER_BYTES:
        return []
    return [(int(rows[first]), end - first) for first, end in itertools.pairwise(cuts)]


def _transfer(target: torch.Tensor, source: torch.Tensor) -> None:
    """Start a copy to or from a device. Every transfer of a pool passes here, and every wait `_wait`."""
    target.copy_(source, non_blocking=True)


def _current_stream(device: torch.device) -> Any:
    return torch.cuda.current_stream(device) if device.type == "cuda" else None


def _wait(stream: Any) -> None:
    if stream is not None:
        stream.synchronize()


def _host_buffer(length: int, device: torch.device) -> torch.Tensor:
    return torch.empty(length, dtype=torch.uint8, device="cpu", pin_memory=device.type == "cuda")


def _bytes(tensor: torch.Tensor) -> torch.Tensor:
    flat = tensor.detach().reshape(-1)
    # `contiguous` would pass a slice of one number as it is, and only a stride of 1 can be viewed as bytes.
    return (flat if flat.stride(0) == 1 else flat.new_empty(len(flat)).copy_(flat)).view(torch.uint8)


def _selected(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """Make `device` the current one for a block.

    Pinning memory, and leaving the block of a stream, each make a context on the current device, which is
    GPU 0 unless the caller has chosen another. Leaving this block makes none.
    """
    return torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()


def _unpin(pid: int, device: torch.device, start: int, columns: list[np.ndarray]) -> None:
    # Holding `columns` keeps the memory mapped until now. A fork of the process `pid` cannot call CUDA.
    if os.getpid() == pid:
        with _selected(device):
            torch.cuda.cudart().cudaHostUnregister(start)
