"""Tensors that are made while the workers step, and filled from the table once they have finished."""

from __future__ import annotations

from collections.abc import Callable, Container, Mapping, Sequence

import numpy as np
import torch

from envpool_svc.pool.tensors._tensordicts import FlatKey, Leaves

_address, _is_contiguous = torch.Tensor.data_ptr, torch.Tensor.is_contiguous


class Blanks:
    """One CPU tensor for each key, with a row for every env. Its array is `given`, or comes from its maker.

    Attributes:
        leaves: the tensors, in a dict that a TensorDict may take over.
        arrays: the arrays behind them.
    """

    __slots__ = ("_addresses", "_columns", "_keys", "_tensors", "arrays", "leaves")

    def __init__(
        self,
        keys: Sequence[FlatKey],
        makers: Sequence[Callable[[], np.ndarray]],
        columns: Sequence[np.ndarray],
        given: Mapping[FlatKey, np.ndarray],
    ) -> None:
        self._keys, self._columns = keys, columns
        self.arrays = [given[key] if key in given else make() for key, make in zip(keys, makers)]  # noqa: B905
        self._tensors = list(map(torch.from_numpy, self.arrays))
        self._addresses = list(map(_address, self._tensors))
        self.leaves: Leaves = dict(zip(keys, self._tensors))  # noqa: B905

    def fill(self, written: Container[FlatKey] = ()) -> None:
        """Copy the columns into the tensors, but for those that are `written` already."""
        for key, array, column in zip(self._keys, self.arrays, self._columns):  # noqa: B905
            if key not in written:
                array[...] = column

    def arrays_in(self, leaves: Leaves) -> Leaves:
        """Return, by key, the array behind each of these tensors that the caller has passed back in `leaves`.

        Such an array shows whatever the caller has written, and is far cheaper to copy than a tensor.
        """
        found = {}
        for key, tensor, array, address in zip(self._keys, self._tensors, self.arrays, self._addresses):  # noqa: B905
            # A call such as `unsqueeze_` or `share_memory_` parts a tensor from its array.
            if (
                leaves.get(key) is tensor
                and _address(tensor) == address
                and tensor.shape == array.shape
                and _is_contiguous(tensor)
            ):
                found[key] = array
        return found
