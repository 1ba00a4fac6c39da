"""The spec of values that have no fixed size."""

from __future__ import annotations

import copy
import functools
from typing import TYPE_CHECKING, Any

import numpy as np

from envpool_svc.common import plain, unpickle
from envpool_svc.errors import Problem, SpecError
from envpool_svc.specs._base import Mismatch, Shape, ShapeLike, Spec, as_shape, value_text

if TYPE_CHECKING:
    import gymnasium


class NonTensor(Spec):
    """Any Python object, such as a string or a graph. In a pool it takes the side channel.

    Args:
        space: a Gymnasium space that says which objects belong, and samples them. Without one, all do.
        shape: for an object array of such values.
        example: what `rand` and `zero` give where there is no space.
    """

    def __init__(
        self, space: gymnasium.Space[Any] | None = None, *, shape: ShapeLike = (), example: object = None
    ) -> None:
        if space is not None and not (hasattr(space, "contains") and hasattr(space, "sample")):
            raise SpecError(f"NonTensor takes a Gymnasium space, not {space!r}. Pass a value as `example=`.")
        self._shape, self._dtype = as_shape(shape), np.dtype(object)
        self._kind = "" if space is None else type(space).__name__
        self._content = (space, example)

    @property
    def space(self) -> gymnasium.Space[Any] | None:
        """The Gymnasium space, or None."""
        return self._content[0]

    @property
    def example(self) -> Any:
        """What `rand` and `zero` give where there is no space."""
        return self._content[1]

    # The content travels as bytes and is loaded on first use: a space may hold a lambda, and loading it
    # imports the env's package, which the parent of a pool seldom needs.
    @functools.cached_property
    def _content(self) -> tuple[Any, Any]:
        return unpickle(self._pickled)

    @functools.cached_property
    def _pickled(self) -> bytes:
        import cloudpickle

        return cloudpickle.dumps(self._content)

    @functools.cached_property
    def _sampler(self) -> Any:
        # A copy, because seeding the env's own space would change what the env draws from it.
        return copy.deepcopy(self.space)

    def __getstate__(self) -> dict[str, Any]:
        kept = {name: value for name, value in vars(self).items() if name not in ("_content", "_sampler")}
        return kept | {"_pickled": self._pickled}

    def _check_values(self, array: np.ndarray) -> None:
        for item in array.flat:
            if not self._holds(item):
                raise Mismatch(NonTensor(self.space)._text(), value_text(item))

    def _text(self) -> str:
        if self._shape:
            return super()._text()
        return f"a member of {plain(repr(self.space))}" if self._kind else "an object"

    def _holds(self, item: Any) -> bool:
        try:
            return self.space is None or bool(self.space.contains(item))
        except NotImplementedError:
            return True
        except (TypeError, ValueError, AttributeError, LookupError):
            # Many spaces assume a value of their own type.
            return False

    def _rand(self, lead: Shape, rng: np.random.Generator) -> Any:
        if self.space is not None:
            self._sampler.seed(int(rng.integers(2**31)))
        values = np.empty(lead + self._shape, object)
        for index in np.ndindex(values.shape):
            values[index] = copy.deepcopy(self.example) if self.space is None else self._sampler.sample()
        return values if values.ndim else values[()]

    def _zero(self, lead: Shape) -> Any:
        return NonTensor._rand(self, lead, np.random.default_rng(0))  # A subclass may refuse to draw.

    def _expand(self, lead: Shape) -> NonTensor:
        return NonTensor(self.space, shape=lead + self._shape, example=self.example)

    def _bounds_text(self) -> str:
        return self._kind

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, NonTensor) or (self._shape, self._kind) != (other._shape, other._kind):
            return False
        if not self._kind or vars(self).get("_pickled", self._kind) == vars(other).get("_pickled"):
            return True
        if self.space is other.space:
            return True
        if type(self.space).__eq__ is object.__eq__:
            return self._seeded_state() == other._seeded_state()
        return bool(self.space == other.space)

    def _seeded_state(self) -> bytes:
        """Return what stands for a space that defines no equality: its attributes, generators aside."""
        import cloudpickle

        self._sampler.seed(0)
        # Through a load, so that the bytes do not depend on which equal objects happen to be shared.
        return cloudpickle.dumps(unpickle(cloudpickle.dumps(vars(self._sampler))))

    def __hash__(self) -> int:
        return hash((self._shape, self._kind))

    def __repr__(self) -> str:
        parts = [repr(self.space)] if self._kind else []
        return f"NonTensor({', '.join([*parts, f'shape={self._shape}'] if self._shape else parts)})"


class Undeclared(NonTensor):
    """The spec of an env's `role`, "observation" or "action", for which it declares no space."""

    def __init__(self, role: str) -> None:
        super().__init__()
        self._role = role

    def _rand(self, lead: Shape, rng: np.random.Generator) -> Any:
        role = self._role
        raise SpecError(
            f"The env has no `{role}_space`, so there is nothing to draw random {role}s from. "
            f"Declare one{', or pass a policy' * (role == 'action')}.",
            [Problem(role, f"`{role}_space` or `{role}_spec`", "neither", "sample")],
        )
