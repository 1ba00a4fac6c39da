"""What the library's other packages use of specs, beyond the public names. Nothing here is public."""

from envpool_svc.specs._arrays import Array, Choices, Ranged
from envpool_svc.specs._base import Shape
from envpool_svc.specs._composite import as_spec
from envpool_svc.specs._conform import (
    check_values,
    conform,
    conform_flag,
    conform_reward,
    finite_bounds,
    key_mismatches,
    spec_text,
    split,
)
from envpool_svc.specs._description import DISABLED, NEXT_STEP, SAME_STEP, SCALAR_REWARD, Description
from envpool_svc.specs._non_tensor import Undeclared
from envpool_svc.specs._tree import children, is_tuple, leaves
from envpool_svc.specs._values import Mismatch, as_numbers, limits, rounds_integers, value_text

__all__ = [
    "DISABLED",
    "NEXT_STEP",
    "SAME_STEP",
    "SCALAR_REWARD",
    "Array",
    "Choices",
    "Description",
    "Mismatch",
    "Ranged",
    "Shape",
    "Undeclared",
    "as_numbers",
    "as_spec",
    "check_values",
    "children",
    "conform",
    "conform_flag",
    "conform_reward",
    "finite_bounds",
    "is_tuple",
    "key_mismatches",
    "leaves",
    "limits",
    "rounds_integers",
    "spec_text",
    "split",
    "value_text",
]
