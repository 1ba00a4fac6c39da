"""The checker's run for a batched env, whose values have one row per env and which has its own autoreset."""

from __future__ import annotations

import contextlib
import copy
import functools
from typing import Any

import numpy as np

from envpool_svc.envs._batch import Batch, take_rows
from envpool_svc.envs._batch_convention import (
    batch_flags,
    batch_rewards,
    ended_twice,
    ignored_mask,
    require_one_per_env,
)
from envpool_svc.envs._check_run import OnPhase, Outcome, Policy, Run, differ
from envpool_svc.envs._convention import bad_reset, bad_step, is_reset, is_step
from envpool_svc.envs._findings import Findings
from envpool_svc.envs._generators import borrowed_generators
from envpool_svc.specs import Composite, NonTensor, Spec
from envpool_svc.specs.internal import DISABLED, NEXT_STEP, SAME_STEP, Mismatch, children


def inspect_batch(
    batch: Batch, *, steps: int, seed: int, policy: Policy | None, on_phase: OnPhase, findings: Findings
) -> None:
    """Fill `findings` as `run_check` does for a single env. `policy` takes the whole batch's observation."""
    with borrowed_generators(seed):
        _BatchRun(batch, findings, on_phase).check(steps, seed, policy)


class _BatchRun(Run):
    def __init__(self, batch: Batch, findings: Findings, on_phase: OnPhase) -> None:
        super().__init__(batch, batch.description, findings, on_phase)
        self._count, self.lead = batch.num_envs, (batch.num_envs,)
        self._done = np.zeros(self.lead, np.bool_)

    def judge_reset(self, result: Any) -> Outcome | None:
        self._done = np.zeros(self.lead, np.bool_)
        if not is_reset(result, batched=True):
            self.findings.problem("reset", bad_reset(result), "result")
            return None
        self._rows("observation", self.described.observation, result[0], self._count)
        self._info(result[1])
        return result[0], 0

    def judge_step(self, result: Any) -> Outcome | None:
        findings, mode = self.findings, self.described.autoreset
        if not is_step(result, batched=True):
            findings.problem("step", bad_step(result), "result")
            if not (isinstance(result, tuple | list) and len(result) in (4, 5)):
                return None
            result = (*result[:3], np.zeros_like(self._done) if len(result) == 4 else result[3], {})
        observation, reward, terminated, truncated, info = result
        self._rows("observation", self.described.observation, observation, self._count)
        self._rewards("reward", self.described.reward, reward)
        done = self._flags("terminated", terminated) | self._flags("truncated", truncated)
        self._info(info)
        if mode == NEXT_STEP and (done & self._done).any():
            findings.problem("", ended_twice(), "autoreset")
        self._done, ended = done, done.nonzero()[0]
        if mode == SAME_STEP and len(ended):
            with findings.judging("", "autoreset"):
                last, last_info, _ = self.env.episode_ends(info, ended)
                self._rows("final observation", self.described.observation, last, len(ended))
                self._info(last_info)
        elif mode == DISABLED and len(ended):
            outcome = self._reset_ended(done, copy.deepcopy(observation))
            return outcome and (outcome[0], len(ended))
        return observation, len(ended)

    def _reset_ended(self, done: np.ndarray, before: Any) -> Outcome | None:
        if outcome := self.reset(None, mask=done):
            others = (~done).nonzero()[0]
            # A wrong number of rows has been listed already.
            with contextlib.suppress(Mismatch, ValueError):
                if differ(*(take_rows(each, others, self._count, ()) for each in (before, outcome[0]))):
                    self.findings.problem("", ignored_mask(), "autoreset")
        return outcome

    def _rows(self, key: str, spec: Spec, value: Any, count: int) -> None:
        if isinstance(spec, Composite):
            self.findings.parts(key, spec, value, functools.partial(self._rows, count=count))
        elif isinstance(spec, NonTensor):
            with self.findings.judging(key, "rows"):
                require_one_per_env(value, count)
                for each in value:
                    self.findings.value(key, spec, each)
        else:
            self.findings.value(key, spec.expand(count), value)

    def _rewards(self, key: str, spec: Spec, value: Any) -> None:
        if isinstance(spec, Composite):
            self.findings.parts(key, spec, value, self._rewards)
        elif spec.dtype.kind != "f":
            self._rows(key, spec, value, self._count)
        else:
            with self.findings.judging(key, "rows"):
                rewards = batch_rewards(spec, value, self._count).astype(np.float64)
                self.findings.bounds(key, spec.expand(self._count), rewards)

    def _flags(self, key: str, value: Any) -> np.ndarray:
        with self.findings.judging(key, "flag"):
            return batch_flags(value, self._count).copy()
        # What the env has meant, where that is plain, so that its episodes' ends are checked too.
        return np.asarray(value, np.bool_) if np.shape(value) == self.lead else np.zeros_like(self._done)

    def _info(self, info: Any) -> None:
        if isinstance(info, list):
            with self.findings.judging("info", "rows"):
                require_one_per_env(info, self._count)
            for each in info:
                self.findings.info(self.described, each)
            return
        for name, own_key, spec in children(self.described.info):
            if info.get(own_key) is not None:
                self.findings.info_seen.add(name)
                rows = np.broadcast_to(info.get(f"_{own_key}", True), self.lead).nonzero()[0]
                with self.findings.judging(f"info/{name}", "rows"):
                    self._rows(
                        f"info/{name}", spec, take_rows(info[own_key], rows, self._count, ()), len(rows)
                    )
