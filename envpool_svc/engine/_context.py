"""Adds to a fault what only the parent knows: the episode, the step, the seed, and the env's neighbours."""

from __future__ import annotations

from collections.abc import Container, Sequence

from envpool_svc.engine._reports import Fault
from envpool_svc.engine._seeds import Seeds
from envpool_svc.engine.transports import Death
from envpool_svc.protocol import STEP_COUNT
from envpool_svc.protocol.messages import Raised

_ONE_INSTANCE = (
    "The first env of this worker succeeded in {}. If the simulator allows only one instance per process, "
    "try num_workers=num_envs. If it allows one per thread, as Playwright does, try concurrent=True."
)
_CLOSED_FIRST = (
    "Another env of this worker closed first. If `close` shuts down what the whole process uses, try "
    "num_workers=num_envs."
)


class Context:
    """Counts each env's episodes from its latest seed, which is where a replay of a fault would begin."""

    def __init__(self, shares: Sequence[range], seeds: Seeds) -> None:
        self._shares, self._seeds = shares, seeds

    def of_fault(self, worker: int, fault: Fault, failed: Container[int]) -> Fault:
        """Return `fault` with its context. `failed` holds the envs that have failed before it."""
        if not isinstance(fault, Raised):
            # A transform that refuses a value does not say in which phase.
            phase = fault.problems[0].phase or ("step" if fault.in_step and not fault.after_step else "reset")
            return fault._replace(moment=self._moment(fault.env, phase))
        hint = "" if self._shares[worker].start in failed else self._hint(worker, fault.env, fault.doing)
        return fault._replace(moment=self._moment(fault.env, fault.doing), hint=fault.hint or hint)

    def of_death(self, worker: int, death: Death) -> Death:
        """Return `death` with its context."""
        if (env := death.env) is None:
            return death
        lines = self._moment(env, death.phase), death.advice, self._hint(worker, env, death.phase)
        return death._replace(advice="\n".join(filter(None, lines)))

    def _moment(self, env: int, phase: str) -> str:
        if phase not in ("step", "reset") or not self._seeds.table:
            return ""
        seed, episode = self._seeds.origin(env)
        if phase == "step":
            moment = f"in step {self._seeds.table[STEP_COUNT][env, 0] + 1} of episode {episode}"
        else:
            moment = f"at step 0 of episode {episode + 1}"
        origin = "and has had no seed" if seed is None else f"counted from its reset with seed {seed}"
        return f"Env {env} was {moment}, {origin}."

    def _hint(self, worker: int, env: int, phase: str) -> str:
        if env == (first := self._shares[worker].start):
            return ""
        if phase == "factory" and not self._seeds.table:
            return _ONE_INSTANCE.format("the factory")
        # Some envs open their simulator only at the first reset.
        if (
            phase == "reset"
            and self._seeds.table
            and self._seeds.resets(first)
            and not self._seeds.resets(env)
        ):
            return _ONE_INSTANCE.format("its first reset")
        return _CLOSED_FIRST if phase == "close" else ""
