"""Moves a batch's tensors between the host and a device without waiting for the device at every key."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, TypeVar

import torch

Name = TypeVar("Name")

# Packing takes a second copy on the device, where memory is scarce, so a larger tensor travels alone.
_MAX_PACKED_BYTES = 16 * 2**20


def to_device(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Return a tensor in pageable memory on `device`."""
    # CUDA has read pageable memory by the time the call returns. Other backends may read it later.
    return tensor.to(device, non_blocking=device.type == "cuda")


def to_host(values: Mapping[Name, Any]) -> dict[Name, Any]:
    """Return `values` with every tensor on the host."""
    moved = dict(values)
    groups: dict[torch.device, dict[Name, torch.Tensor]] = {}
    for name, value in values.items():
        if isinstance(value, torch.Tensor) and not value.is_cpu:
            if 0 < value.nbytes <= _MAX_PACKED_BYTES:
                groups.setdefault(value.device, {})[name] = value
            else:
                moved[name] = value.detach().cpu()
    for group in groups.values():
        moved.update(in_one_transfer(group))
    return moved


def in_one_transfer(tensors: Mapping[Name, torch.Tensor]) -> dict[Name, torch.Tensor]:
    """Return host copies of one device's tensors, none of which is empty."""
    # With the widest types first, every tensor begins at a multiple of its own width.
    ordered = sorted(tensors.items(), key=lambda item: -item[1].itemsize)
    packed = torch.cat([_as_bytes(tensor) for _, tensor in ordered]).cpu()
    pieces = packed.split([tensor.nbytes for _, tensor in ordered])
    return {
        name: piece.view(tensor.dtype).view(tensor.shape)
        for (name, tensor), piece in zip(ordered, pieces, strict=True)
    }


def _as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    flat = tensor.detach().resolve_conj().resolve_neg().flatten()
    # A view as bytes needs a stride of 1, which even a contiguous tensor of one element may lack.
    if flat.stride(0) != 1:
        flat = flat.clone(memory_format=torch.contiguous_format)
    return flat.view(torch.uint8)
