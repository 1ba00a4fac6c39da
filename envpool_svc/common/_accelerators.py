"""Waits for an accelerator without importing torch: a process that lacks torch has no device to wait for."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch


def started_backend(device: torch.device | str | int | None) -> Any:
    """Return torch's module for `device` (None is CUDA) if work can be queued on it, else None."""
    torch = sys.modules.get("torch")
    if torch is None:
        return None
    kind = "cuda" if device is None or isinstance(device, int) else torch.device(device).type
    if kind in ("cpu", "meta"):
        return None
    backend = torch.get_device_module(kind)
    # `is_available` would load the driver, so it is asked only of MPS, which has no lazy start.
    return backend if (backend.is_available() if kind == "mps" else backend.is_initialized()) else None


def wait_for_device(device: torch.device | str | int | None) -> None:
    """Wait for the work queued on `device`; None is the current CUDA device.

    It returns at once for the CPU and for a backend that has not started, and never starts one.
    """
    backend = started_backend(device)
    if backend is None:
        return
    if backend.__name__ == "torch.mps":
        backend.synchronize()
    else:
        backend.synchronize(device)
