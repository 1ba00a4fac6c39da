"""Running normalisation, for the learner's side of a pool."""

from __future__ import annotations

import collections.abc as _abc
import math as _math

import torch as _torch

__all__ = ["RunningNorm"]


class RunningNorm(_torch.nn.Module):
    """Scales values by the mean and variance of all that `update` has been given.

    Calling it never changes the statistics. They are the float64 buffers `mean`, `var` and the int64
    `count`, so they follow `state_dict`, `load_state_dict` and `to(device)`.

    Args:
        shape: of one value, such as `pool.observation_spec.shape`.
        clip: results are kept within plus and minus this, or None for no limit.
        epsilon: added to the variance, so that a constant input gives 0.
    """

    mean: _torch.Tensor
    var: _torch.Tensor
    count: _torch.Tensor

    def __init__(
        self, shape: int | _abc.Sequence[int] = (), *, clip: float | None = 10.0, epsilon: float = 1e-8
    ) -> None:
        super().__init__()
        if not (clip is None or clip > 0) or not 0 < epsilon < _math.inf:
            raise ValueError(f"clip and epsilon must be positive, not {clip!r} and {epsilon!r}")
        self.clip, self.epsilon = clip, epsilon
        self.register_buffer("mean", _torch.zeros(shape, dtype=_torch.float64))
        self.register_buffer("var", _torch.ones(shape, dtype=_torch.float64))
        self.register_buffer("count", _torch.zeros((), dtype=_torch.int64))

    @_torch.no_grad()
    def update(self, values: _torch.Tensor) -> None:
        """Add `values`, shaped `[..., *shape]`, to the statistics.

        Raises:
            ValueError: the shape is wrong, or a value is NaN or infinite. Nothing has changed.
        """
        self._require_shape(values)
        if not values.numel():
            return
        rows = values.to(self.mean).reshape(-1, *self.mean.shape)
        var, mean = _torch.var_mean(rows, 0, correction=0)
        if not var.isfinite().all():
            raise ValueError("RunningNorm.update was given NaN or infinity, which would spoil it for good")
        # Merging variances, not sums of squares, stays exact where the mean dwarfs the spread.
        self.count += len(rows)
        share, shift = len(rows) / self.count.to(mean), mean - self.mean
        self.var.copy_((1 - share) * (self.var + share * shift**2) + share * var)
        self.mean += share * shift

    def forward(self, values: _torch.Tensor) -> _torch.Tensor:
        """Return `(values - mean) / std`, clipped, in torch's default floating-point type."""
        self._require_shape(values)
        scaled = ((values.to(self.mean.dtype) - self.mean) / self._std()).to(_torch.get_default_dtype())
        return scaled if self.clip is None else scaled.clamp(-self.clip, self.clip)

    def inverse(self, scaled: _torch.Tensor) -> _torch.Tensor:
        """Return `scaled * std + mean`, which undoes a call that did not clip."""
        self._require_shape(scaled)
        return (scaled.to(self.mean.dtype) * self._std() + self.mean).to(_torch.get_default_dtype())

    def extra_repr(self) -> str:
        return f"shape={tuple(self.mean.shape)}, clip={self.clip}"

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
