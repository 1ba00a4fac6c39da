"""Checks that all envs of a pool fit one schema."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from envpool_svc.common import numbered, plain
from envpool_svc.errors import Problem, SpecError
from envpool_svc.specs import Composite, Spec
from envpool_svc.specs.internal import Choices, Description, is_tuple, spec_text

_MAX_SHOWN = 10


def require_agreement(
    reference: Description, others: Mapping[int, Description], whose: str = "env 0"
) -> None:
    """Raise SpecError unless `others` have the keys, shapes and dtypes of `reference`. Bounds may differ."""
    by_identity: dict[int, list[int]] = {}
    for env, description in others.items():
        by_identity.setdefault(id(description), []).append(env)
    found: dict[Problem, list[int]] = {}
    for envs in by_identity.values():
        for role in ("observation", "action", "reward", "info"):
            for problem in _differences(role, getattr(reference, role), getattr(others[envs[0]], role)):
                found.setdefault(problem, []).extend(envs)
    if not found:
        return
    lines = []
    for problem, envs in list(found.items())[:_MAX_SHOWN]:
        lines += [
            f"{numbered('env', envs)} and {whose} differ in {problem.key!r}",
            f"  expected  {problem.expected}, as in {whose}",
            f"  found     {problem.found}",
        ]
    lines.append("The envs of a pool may differ in bounds only. Wrap them to match, or use separate pools.")
    raise SpecError(plain("\n".join(lines)), found, {env for envs in found.values() for env in envs})


def _differences(key: str, expected: Spec | None, found: Spec | None) -> Iterator[Problem]:
    if (
        isinstance(expected, Composite)
        and isinstance(found, Composite)
        and is_tuple(expected) == is_tuple(found)
    ):
        for name in dict.fromkeys([*expected, *found]):
            yield from _differences(f"{key}/{name}", expected.get(name), found.get(name))
    elif _form(expected) != _form(found):
        yield Problem(key, _form(expected), _form(found), "spec")


def _form(spec: Spec | None) -> str:
    if spec is None:
        return "no such key"
    if not isinstance(spec, Composite) and spec.dtype == object:
        return "an object"
    return f"{spec_text(spec)}{' of discrete choices' if isinstance(spec, Choices) else ''}"
