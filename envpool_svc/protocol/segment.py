"""The shared segment: who sleeps, each worker's status, the tickets, the orders, and then the table."""

from __future__ import annotations

import ctypes
import io
import mmap
import os
import sys
import tempfile

from envpool_svc.protocol._layout import aligned
from envpool_svc.protocol._tickets import Tickets

# A worker's status is one cache line of float64, on which it shows what it is doing.
PHASE, ENV, SINCE = range(3)
IDLE, IMPORT, FACTORY, RESET, STEP, CALL, CLOSE, EXIT, POLICY = range(9)
PHASE_NAMES = ("idle", "import", "factory", "reset", "step", "call", "close", "exit", "policy")
STATUS_BYTES = 64

_MFD_CLOEXEC = 1
_MAP_FIXED = 0x10  # On Linux and macOS alike.
libc = ctypes.CDLL(None, use_errno=True)
libc.mmap.restype = ctypes.c_ssize_t
libc.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64)


def anonymous_file(label: bytes = b"envpool-svc") -> io.FileIO:
    """Return a file with no name, which goes away with its last holder. Debuggers show `label` for it."""
    if sys.platform != "linux":
        return tempfile.TemporaryFile(buffering=0)
    # Through libc, since conda's builds of Python lack `os.memfd_create`.
    try:
        return io.FileIO(libc.memfd_create(label, _MFD_CLOEXEC), "r+")
    except ValueError:  # The call has returned -1.
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno())) from None


def tickets_offset(workers: int) -> int:
    """Return where the tickets start, which is after each worker's status."""
    return aligned(_sleepers_size(workers) + workers * STATUS_BYTES, mmap.ALLOCATIONGRANULARITY)


def orders_offset(workers: int, envs: range) -> int:
    """Return where the orders of `signals` start, which is after the tickets."""
    return tickets_offset(workers) + Tickets.size(envs)


def table_offset(workers: int, envs: range) -> int:
    """Return where the table starts, which is after an order and a mark for each env."""
    return orders_offset(workers, envs) + aligned(2 * envs.stop, mmap.ALLOCATIONGRANULARITY)


def _sleepers_size(workers: int) -> int:
    # One cache line for the parent, and then one byte for each worker.
    return aligned(1) + aligned(workers)


def map_statuses(fd: int, workers: int) -> list[memoryview[float]]:
    """Map the statuses of the first `workers` workers."""
    memory = map_range(fd, 0, tickets_offset(workers))[_sleepers_size(workers) :]
    return [memory[slot * STATUS_BYTES : (slot + 1) * STATUS_BYTES].cast("d") for slot in range(workers)]


def map_range(fd: int, offset: int, size: int) -> memoryview:
    """Map part of the segment. It is unmapped when the last view of it goes."""
    return memoryview(mmap.mmap(fd, size, offset=offset))


def map_over(memory: mmap.mmap, fd: int, offset: int = 0, flags: int = mmap.MAP_SHARED) -> mmap.mmap:
    """Map part of a file in the place of what `memory` maps, and return `memory`.

    Python keeps a descriptor for each file that it maps itself, but none for an anonymous mapping.
    """
    address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    protection = mmap.PROT_READ | mmap.PROT_WRITE
    if libc.mmap(address, len(memory), protection, flags | _MAP_FIXED, fd, offset) == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return memory


def grow(fd: int, size: int) -> None:
    """Extend the segment to `size` bytes."""
    os.ftruncate(fd, size)
    if hasattr(os, "posix_fallocate"):
        # Take the pages now: a file system that is full gives an OSError here, but a SIGBUS at a later write.
        os.posix_fallocate(fd, 0, size)
