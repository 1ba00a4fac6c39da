"""Pickles arrays and tensors as views of memory, so that those which share memory go on sharing it.

Each view gives the pickler its *span*, the bytes over which it is spread, as a buffer. Spans that overlap are
then merged into *regions*, and only the regions travel. This module imports torch only to load a tensor.
"""

from __future__ import annotations

import mmap
import pickle
import sys
import types
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from envpool_svc.objects.code import package

Place = tuple[int, slice]
"""The number of a region, and the part of it that is one span."""

_MAX_CLONED_BYTES = 1 << 20


class CopyOnWrite(mmap.mmap):
    """A mapping whose writes nobody else sees."""


class SharedFile(NamedTuple):
    """The part of a file that this process has mapped for shared writing, and the address of that mapping."""

    path: str
    inode: int
    offset: int
    size: int
    address: int


def is_tensor(value: object) -> bool:
    """Whether `value` is a plain tensor or parameter."""
    return type(value).__name__ in ("Tensor", "Parameter") and package(type(value)) == "torch"


def is_dense(tensor: Any) -> bool:
    """Whether a tensor is no more than a strided view of its memory."""
    is_special = tensor.is_quantized or tensor.is_nested or tensor.is_meta
    is_lazy = tensor.is_conj() or tensor.is_neg()
    return tensor.layout is sys.modules["torch"].strided and not (is_special or is_lazy)


def is_shared(value: Any, private_modes: tuple[str, ...] = ("r", "c")) -> bool:
    """Whether an array or tensor lies in memory that other processes, or a file, see writes to.

    Args:
        private_modes: the modes of `np.memmap` that do not count.
    """
    while isinstance(value, (np.ndarray, memoryview)):
        if isinstance(value, np.memmap) and value.mode in private_modes:
            return False
        value = value.base if isinstance(value, np.ndarray) else value.obj
    if is_tensor(value) and value.is_cpu and is_dense(value):
        storage = value.untyped_storage()
        # Memory that torch cannot resize may be a memmap or a SharedMemory, as after `from_numpy`.
        is_foreign = sys.platform == "linux" and not storage.resizable()
        return storage.is_shared() or (is_foreign and shared_file_at(storage.data_ptr()) is not None)
    if hasattr(type(value), "_b_base_"):  # It is from ctypes.
        return hasattr(value, "_wrapper")  # The objects of `multiprocessing.sharedctypes` have this.
    return isinstance(value, mmap.mmap) and type(value) is not CopyOnWrite


def shared_file_at(address: int) -> SharedFile | None:
    """Return the writable shared mapping in which an address lies, if there is one."""
    with open("/proc/self/maps") as maps:
        for line in maps:
            span, access, offset, _, inode, *name = line.split(maxsplit=5)
            start, stop = (int(each, 16) for each in span.split("-"))
            if start <= address < stop:
                # What a pool has returned is the caller's own, although it may lie in a file of the pool.
                if access[1::2] != "ws" or "memfd:envpool-svc" in line:
                    break
                return SharedFile("".join(name).strip(), int(inode), int(offset, 16), stop - start, start)
    return None


def reduce_view(value: Any, memory_of: Callable[[Any], Any] = pickle.PickleBuffer) -> Any:
    """Return the reduction of an array or tensor, or NotImplemented if it is more than a view of memory.

    A tensor on another device becomes one on the CPU.

    Args:
        memory_of: returns what stands for a span in the pickle. That must load as a buffer.
    """
    if isinstance(value, np.ndarray):
        if not value.nbytes or value.dtype.hasobject:
            return NotImplemented
        span, offset = _span(value.ctypes.data, value.shape, value.strides, value.itemsize, value)
        layout = value.shape, value.dtype, offset, value.strides
        return _array, (memory_of(span), *layout, value.flags.writeable)
    if not is_dense(value):
        return NotImplemented
    data, memory = value.detach().cpu(), None
    if data.numel():
        # The tensor's own `numpy` would forbid resizing it.
        strides = [stride * data.itemsize for stride in data.stride()]
        memory = memory_of(_span(data.data_ptr(), data.shape, strides, data.itemsize, data)[0])
    arguments = memory, data.dtype, tuple(data.shape), data.stride(), type(value), value.requires_grad
    return _tensor, arguments, vars(value) or None, None, None, _set_attributes


def merge(spans: list[pickle.PickleBuffer]) -> tuple[list[pickle.PickleBuffer], list[Place]]:
    """Return the regions that cover `spans`, with no copy, and the place of each span."""
    arrays = [np.frombuffer(span.raw(), np.uint8) for span in spans]
    regions: list[list[int]] = []
    places = {}
    for start, at in sorted((array.ctypes.data, at) for at, array in enumerate(arrays)):
        stop = start + len(arrays[at])
        if not regions or start >= regions[-1][1]:
            regions.append([start, stop])
        first, regions[-1][1] = regions[-1][0], max(regions[-1][1], stop)
        places[at] = len(regions) - 1, slice(start - first, stop - first)
    buffers = [pickle.PickleBuffer(_bytes_between(start, stop, arrays).data) for start, stop in regions]
    return buffers, [places[at] for at in sorted(places)]


def split(region_at: Callable[[int], Any], places: list[Place]) -> list[np.ndarray]:
    """Return the spans for one pickle's `buffers`. Those that share a region have it as their `base`."""
    users = Counter(region for region, _ in places)
    regions = {region: np.frombuffer(memoryview(region_at(region)), np.uint8) for region in users}
    spans = [regions[region][part] for region, part in places]
    return [
        np.asarray(span.data) if users[at] == 1 else span for span, (at, _) in zip(spans, places, strict=True)
    ]


def _span(address: int, shape: Any, strides: Any, itemsize: int, owner: Any) -> tuple[np.ndarray, int]:
    """Return the bytes over which a view is spread, and the offset of its first item in them."""
    reaches = [(size - 1) * stride for size, stride in zip(shape, strides, strict=True)]
    before = -sum(reach for reach in reaches if reach < 0)
    return _bytes_between(address - before, address + before + sum(reaches) + itemsize, owner), before


def _bytes_between(start: int, stop: int, owner: Any) -> np.ndarray:
    """Return the bytes between two addresses, with no copy. The result keeps their `owner` alive."""
    interface = {"version": 3, "typestr": "|u1", "shape": (stop - start,), "data": (start, False)}
    return np.asarray(types.SimpleNamespace(__array_interface__=interface, owner=owner))


def _array(memory: Any, shape: Any, dtype: Any, offset: int, strides: Any, is_writeable: bool) -> np.ndarray:
    array = np.ndarray(shape, dtype, memory, offset, strides)
    array.flags.writeable = is_writeable
    return array


def _tensor(memory: Any, dtype: Any, shape: Any, strides: Any, kind: type, requires_grad: bool) -> Any:
    import torch

    if memory is None:
        tensor = torch.empty(shape, dtype=dtype, device="cpu")
    else:
        # Tensors in one region get all of it as their storage, by which a snapshot sees that they are tied.
        span = np.asarray(memory)
        region = span.base if type(span.base) is np.ndarray else span
        offset, skipped = divmod(span.ctypes.data - region.ctypes.data, dtype.itemsize)
        count = (len(region) - skipped) // dtype.itemsize
        storage = torch.frombuffer(region, dtype=dtype, count=count, offset=skipped)
        tensor = storage.as_strided(shape, strides, offset)
        # A scratch tensor may be resized, which needs memory of torch's own. Shared memory is a memoryview.
        is_alone = region is span and type(memory) is not memoryview
        if is_alone and kind is torch.Tensor and len(span) < _MAX_CLONED_BYTES and tensor.is_contiguous():
            tensor = tensor.clone()
    if kind is torch.nn.Parameter:
        return torch.nn.Parameter(tensor, requires_grad)
    return tensor.detach().requires_grad_() if requires_grad else tensor


def _set_attributes(tensor: Any, attributes: dict[str, Any]) -> None:
    vars(tensor).update(attributes)
