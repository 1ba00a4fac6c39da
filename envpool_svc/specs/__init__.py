"""Specs: the shape, dtype and bounds of what an env takes and gives. NumPy only."""

from envpool_svc.specs._arrays import Binary, Bounded, Categorical, MultiCategorical, Unbounded
from envpool_svc.specs._base import Spec
from envpool_svc.specs._composite import Composite, from_gymnasium, to_gymnasium
from envpool_svc.specs._non_tensor import NonTensor

__all__ = [
    "Binary",
    "Bounded",
    "Categorical",
    "Composite",
    "MultiCategorical",
    "NonTensor",
    "Spec",
    "Unbounded",
    "from_gymnasium",
    "to_gymnasium",
]
