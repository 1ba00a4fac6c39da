"""Running normalisation, for the learner's side of a pool."""

from __future__ import annotations

import collections.abc as _abc
import math as _math
import typing as _typing

import numpy as _np
import torch as _torch

__all__ = ["RunningNorm"]


class _Moments(_typing.NamedTuple):
    """The statistics of some values, in float64 on the host."""

    size: int
    mean: _np.ndarray
    var: _np.ndarray

    def merged(self, other: _Moments) -> _Moments:
        if not other.size:
            return self
        # Merging variances, not sums of squares, stays exact where the mean dwarfs the spread.
        size = self.size + other.size
        share, shift = other.size / size, other.mean - self.mean
        var = (1 - share) * (self.var + share * shift**2) + share * other.var
        return _Moments(size, self.mean + share * shift, var)


class RunningNorm(_torch.nn.Module):
    """Scales values by the mean and variance of all that `update` has been given.

    Calling it never changes the statistics. They are the float64 buffers `mean`, `var` and the int64
    `count`, so they follow `state_dict`, `load_state_dict` and `to(device)`. A cast such as `half()` leaves
    them as they are. On a device with no float64, `mean` and `var` are float32.

    Args:
        shape: of one value, such as `pool.observation_spec.shape`.
        clip: results are kept within plus and minus this, or None for no limit.
        epsilon: added to the variance, so that a constant input gives 0.
        distributed: `update` adds the values of all ranks of `torch.distributed`, so every rank must call it.

    Raises:
        ValueError: `clip` or `epsilon` is not positive.
    """

    mean: _torch.Tensor
    var: _torch.Tensor
    count: _torch.Tensor

    # Class attributes, so that a module pickled without them has them too.
    _distributed = False
    _unrounded: _Moments | None = None

    def __init__(
        self,
        shape: int | _abc.Sequence[int] = (),
        *,
        clip: float | None = 10.0,
        epsilon: float = 1e-8,
        distributed: bool = False,
    ) -> None:
        super().__init__()
        if not (clip is None or clip > 0) or not 0 < epsilon < _math.inf:
            raise ValueError(f"clip and epsilon must be positive, not {clip!r} and {epsilon!r}")
        if not isinstance(distributed, bool):
            raise TypeError(f"distributed must be True or False, not {distributed!r}")
        self.clip, self.epsilon, self._distributed = clip, epsilon, distributed
        # A tensor made in inference mode could not be updated outside it.
        with _torch.inference_mode(False):
            count = _torch.zeros((), dtype=_torch.int64)
            dtype = _torch.float64 if _has_float64(count.device) else _torch.float32
            self.register_buffer("mean", _torch.zeros(shape, dtype=dtype))
            self.register_buffer("var", _torch.ones(shape, dtype=dtype))
            self.register_buffer("count", count)

    @_torch.no_grad()
    def update(self, values: _torch.Tensor) -> None:
        """Add `values`, shaped `[..., *shape]`, to the statistics.

        Raises:
            ValueError: the shape is wrong, or a value is NaN or infinite. Nothing has changed. With
                `distributed`, every rank raises if one does.
        """
        is_shared = (
            self._distributed and _torch.distributed.is_available() and _torch.distributed.is_initialized()
        )
        total = self._moments()
        for part in self._of_all_ranks(values, total) if is_shared else [self._measure(values)]:
            total = total.merged(part)
        self._store(total)

    def forward(self, values: _torch.Tensor) -> _torch.Tensor:
        """Return `(values - mean) / std` for `values` `[..., *shape]`, clipped, in torch's default dtype."""
        self._require_shape(values)
        scaled = ((values.to(self.mean.dtype) - self.mean) / self._std()).to(_torch.get_default_dtype())
        return scaled if self.clip is None else scaled.clamp(-self.clip, self.clip)

    def inverse(self, scaled: _torch.Tensor) -> _torch.Tensor:
        """Return `scaled * std + mean`, which undoes a call that did not clip."""
        self._require_shape(scaled)
        return (scaled.to(self.mean.dtype) * self._std() + self.mean).to(_torch.get_default_dtype())

    def extra_repr(self) -> str:
        return f"shape={tuple(self.mean.shape)}, clip={self.clip}"

    def _apply(self, fn: _abc.Callable[[_torch.Tensor], _torch.Tensor], recurse: bool = True) -> _typing.Any:
        """Move the buffers for `to` and the like, also when a module that holds this one is moved."""

        def move(tensor: _torch.Tensor) -> _torch.Tensor:
            # In half precision, a variance above 65,504 would be infinite, and epsilon would be 0.
            moved = fn(tensor)
            return moved if moved.dtype == tensor.dtype else tensor.to(moved.device)

        with _torch.inference_mode(False):
            has_float64 = _has_float64(fn(self.count).device)
            if self.mean.dtype == _torch.float64 and not has_float64:
                self._unrounded = self._moments()
                self.mean, self.var = self.mean.float(), self.var.float()
            super()._apply(move, recurse)
            if self.mean.dtype != _torch.float64 and has_float64 and not self.mean.is_meta:
                moments = self._moments()
                self.mean, self.var = self.mean.double(), self.var.double()
                self._store(moments)
        return self

    def _measure(self, values: _torch.Tensor) -> _Moments:
        self._require_shape(values)
        if not values.numel():
            return _Moments(0, _np.zeros(()), _np.zeros(()))
        rows = values.to(self.mean.device, _at_least_float32(self.mean)).reshape(-1, *self.mean.shape)
        var, mean = _on_host(*_torch.var_mean(rows, 0, correction=0))
        if not _np.isfinite(var).all():
            raise ValueError("RunningNorm.update was given NaN or infinity, which would spoil it for good")
        return _Moments(len(rows), mean, var)

    def _of_all_ranks(self, values: _torch.Tensor, held: _Moments) -> list[_Moments]:
        """Return each rank's moments in the order of the ranks, so that all round their sums alike."""
        own: _Moments | Exception
        try:
            own = self._measure(values)
        except (TypeError, ValueError) as error:
            # The other ranks would wait for ever if this one raised now.
            own = error
        answers: list[_typing.Any] = [None] * _torch.distributed.get_world_size()
        with _torch.inference_mode(False):
            _torch.distributed.all_gather_object(answers, (own, held.size, held.mean.shape))
        for rank, (part, size, shape) in enumerate(answers):
            if isinstance(part, Exception):
                raise type(part)(f"On rank {rank}: {part}")
            if (size, shape) != answers[0][1:]:
                raise ValueError(
                    f"RunningNorm has seen {size} values of shape {list(shape)} on rank {rank}, but "
                    f"{answers[0][1]} of shape {list(answers[0][2])} on rank 0. Load the same state on "
                    "every rank, and update in the same order."
                )
        return [part for part, _, _ in answers]

    def _moments(self) -> _Moments:
        held, kept = _Moments(int(self.count), *_on_host(self.mean, self.var)), self._unrounded
        # In float32, a small batch would no longer move the statistics of many values. So updates go on
        # from the unrounded ones, unless something else, such as `load_state_dict`, has set the buffers.
        if kept and kept.size == held.size and _np.array_equal(_np.array(kept[1:], _np.float32), held[1:]):
            return kept
        return held

    def _store(self, moments: _Moments) -> None:
        is_exact = self.mean.dtype == _torch.float64
        for buffer, array in ((self.mean, moments.mean), (self.var, moments.var)):
            buffer.copy_(_torch.from_numpy(_np.array(array, _np.float64 if is_exact else _np.float32)))
        self.count.fill_(moments.size)
        self._unrounded = None if is_exact else moments

    def _std(self) -> _torch.Tensor:
        return (self.var + self.epsilon).sqrt()

    def _require_shape(self, values: _torch.Tensor) -> None:
        if not isinstance(values, _torch.Tensor):
            raise TypeError(f"RunningNorm takes one tensor, not {type(values).__name__}")
        shape = self.mean.shape
        if shape and values.shape[-len(shape) :] != shape:
            raise ValueError(
                f"RunningNorm needs a shape that ends in {list(shape)}, not {list(values.shape)}"
            )


def _has_float64(device: _torch.device) -> bool:
    # torch has no query for this. Some backends refuse the tensor, and others only arithmetic on it.
    try:
        _torch.ones(1, dtype=_torch.float64, device=device).add_(1)
    except (TypeError, RuntimeError):
        return False
    return True


def _at_least_float32(tensor: _torch.Tensor) -> _torch.dtype:
    return _torch.promote_types(tensor.dtype, _torch.float32)


def _on_host(*tensors: _torch.Tensor) -> _np.ndarray:
    """Return tensors of one shape as the rows of a float64 array, in one transfer."""
    stacked = _torch.stack(tensors)
    return stacked.to(_at_least_float32(stacked)).numpy(force=True).astype(_np.float64)
