"""The base of envs that carry specs, and the inference of specs from a short run."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from envpool_svc.envs._convention import require_result
from envpool_svc.envs._describe import DeclaringEnv, declared_spec, reward_spec, unusable
from envpool_svc.envs._generators import borrowed_generators
from envpool_svc.errors import Problem, SpecError
from envpool_svc.specs import Composite, NonTensor, Spec, Unbounded
from envpool_svc.specs.internal import as_numbers, is_tuple, spec_text

if TYPE_CHECKING:
    from envpool_svc.envs.checking import Report

_Self = TypeVar("_Self", bound="EnvBase")


class EnvBase(DeclaringEnv):
    """A Gymnasium env that carries specs. Write `reset` and `step` as for any Gymnasium env.

    Set the specs on the class or the instance. The spaces follow them, and the other way round.

    Attributes:
        observation_spec: the spec of an observation, or None.
        action_spec: the spec of an action, or None.
        reward_spec: `Unbounded((k,))` for a vector reward. None means any one number.
        info_spec: a Composite of the info keys that belong in a pool's batches.
    """

    def check_env_specs(
        self, *, steps: int = 1000, seed: int = 0, policy: Callable[[Any], Any] | None = None
    ) -> Report:
        """Return `check_env_specs(self, steps=steps, seed=seed, policy=policy)`."""
        # Imported here, since every worker loads this module and few need the checker.
        from envpool_svc.envs.checking import check_env_specs

        return check_env_specs(self, steps=steps, seed=seed, policy=policy)

    def auto_specs_(self: _Self, policy: Callable[[Any], Any] | None = None, *, steps: int = 32) -> _Self:
        """Infer the specs that are missing from a run of `steps` steps, and return this env.

        Declared specs stay. Numbers become Unbounded, since a run does not show bounds, and strings and
        other objects NonTensor. Of the infos, numeric values of a fixed shape are declared.

        Args:
            policy: takes an observation and gives an action. Not needed where the action is declared.

        Raises:
            SpecError: a key's shape or kind varied, or there is neither a policy nor an action spec.
                No spec has been set.
        """
        if steps < 1:
            raise ValueError(f"`steps` must be 1 or more, not {steps}.")
        action_spec = declared_spec(self, "action_spec")
        if policy is None:
            if action_spec is None:
                raise unusable("action", "There is none, so auto_specs_ needs a policy to give the actions.")
            policy = lambda _: action_spec.rand()  # noqa: E731
        roles = ["observation", "action"] + ([] if hasattr(self, "reward_space") else ["reward"])
        missing = [role for role in roles if getattr(self, f"{role}_spec") is None]
        found: dict[str, Spec] = {}
        infos: dict[str, Spec] = {}

        def see(step: int | None, info: dict[Any, Any], **values: Any) -> None:
            """Widen the specs so that they hold the values of one step, or of a reset."""
            for role, value in values.items():
                if role in missing:
                    spec = reward_spec(_spec_of(np.asarray(value))) if role == "reward" else _spec_of(value)
                    found[role] = _merge(found.get(role, spec), spec, role, step)
            for name, value in info.items():
                if isinstance(name, str) and value is not None:
                    spec = _spec_of(value)
                    try:
                        infos[name] = _merge(infos.get(name, spec), spec, name, step)
                    except SpecError:
                        # Infos are free to vary. Such a key stays out of the schema.
                        infos[name] = NonTensor()

        with borrowed_generators():
            ends = [True]
            for step in range(1, steps + 1):
                if any(ends):
                    # With no seed: one would leave every env of a pool with the same generator.
                    observation, info = require_result("The env", "reset", self.reset())
                    see(None, info, observation=observation)
                see(step, {}, action=(action := policy(observation)))
                observation, reward, *ends, info = require_result("The env", "step", self.step(action))
                see(step, info, observation=observation, reward=reward)
        for role, spec in found.items():
            setattr(self, f"{role}_spec", spec)
        if not self.info_spec:
            self.info_spec = Composite(
                {name: spec for name, spec in infos.items() if type(spec) is Unbounded}
            )
        return self


def _spec_of(value: Any) -> Spec:
    if isinstance(value, Mapping):
        composite = Composite()
        for key, item in value.items():
            composite._put(key, _spec_of(item))
        return composite
    # A named tuple, such as a graph, is an object of its own type.
    if type(value) is tuple:
        return Composite([_spec_of(item) for item in value])
    array = None if isinstance(value, tuple) else as_numbers(value)
    return NonTensor(example=copy.deepcopy(value)) if array is None else Unbounded(array.shape, array.dtype)


def _merge(known: Spec | None, seen: Spec | None, key: str, step: int | None) -> Spec:
    """Return the spec that holds the values of both. None stands for a key that one of them lacks."""
    if isinstance(known, NonTensor) and isinstance(seen, NonTensor):
        return known
    if isinstance(known, Unbounded) and isinstance(seen, Unbounded) and known.shape == seen.shape:
        return Unbounded(known.shape, np.promote_types(known.dtype, seen.dtype))
    if isinstance(known, Composite) and isinstance(seen, Composite) and is_tuple(known) == is_tuple(seen):
        merged = known.copy()
        for name in dict.fromkeys([*known, *seen]):
            merged[name] = _merge(known.get(name), seen.get(name), f"{key}/{name}", step)
        return merged
    before, now = ("no such key" if spec is None else spec_text(spec) for spec in (known, seen))
    raise SpecError(
        f"auto_specs_ cannot infer {key!r}, because it varies\n  at first  {before}\n"
        f"  {f'on step {step}' if step else 'on a reset'}  {now}\n"
        "Give it one shape, or declare the spec yourself, with NonTensor for data whose size varies.",
        [Problem(key, before, now, "step" if step else "reset", step)],
    )
