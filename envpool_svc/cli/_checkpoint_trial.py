"""The part of `envpool-run check` that says whether `state_dict` is exact for an env."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from envpool_svc.envs.checking import differ
from envpool_svc.envs.internal import Batch, batch_flags, describe, global_generators, set_global_generators
from envpool_svc.envs.snapshots import Snapshot, capture, prepare_restore, trust_for
from envpool_svc.errors import EnvPoolError
from envpool_svc.specs.internal import DISABLED

_MAX_STEPS = 100
_STEPS_PER_SAVE = 20


class _Checkpoint(NamedTuple):
    """A saved state, and the steps that followed it, each as its action and its results."""

    snapshot: Snapshot
    generators: dict[str, Any]
    steps: list[tuple[Any, Any]]


class CheckpointTrial:
    """Saves one env a few times as it runs, and then compares a new env that has loaded those states.

    The two halves are apart so that the first env can be closed between them: some simulators allow only one.
    Both envs must come from one Builder. `on_call` is called before each call into an env.
    """

    def __init__(self, on_call: Callable[[], None]) -> None:
        self._on_call = on_call
        self._checkpoints: list[_Checkpoint] = []
        self._verdict = ""

    def run(self, env: Any, steps: int, seed: int, policy: Callable[[Any], Any] | None) -> None:
        """Step and save an env that has passed the checker."""
        try:
            self._on_call()
            is_batch, rng = isinstance(env, Batch), np.random.default_rng(seed)
            spec = env.description.action.expand(env.num_envs) if is_batch else describe(env).action
            observation = env.reset(seed=seed)[0]
            for step in range(min(steps, _MAX_STEPS) + 1):
                # Some state exists only just after a reset, and some only after a step.
                if step == 0 or step % _STEPS_PER_SAVE == 1:
                    self._checkpoints.append(_Checkpoint(capture(env), global_generators(), []))
                generators = global_generators()
                action = spec.rand(rng=rng) if policy is None else policy(observation)
                set_global_generators(generators)  # The new env's run will have no policy to draw from them.
                results, observation = self._step(env, action)
                self._checkpoints[-1].steps.append((action, results))
        except (Exception, SystemExit) as error:
            self._verdict = _stopped_by(error)

    def verdict(self, make: Callable[[], Any]) -> str:
        """Return "exact", or "refused", "inexact" or "not tested" with the reason."""
        if self._verdict:
            return self._verdict
        try:
            env = make()
            try:
                return self._compare(env)
            finally:
                self._on_call()
                env.close()
        except (Exception, SystemExit) as error:
            return _stopped_by(error)

    def _compare(self, env: Any) -> str:
        verdict = "exact"
        # The last comes first, so that state that is not saved cannot be right by having had the same steps.
        for saved in reversed(self._checkpoints):
            try:
                prepare_restore(env, saved.snapshot, trust_for(env, is_total=False))()
            except EnvPoolError as error:
                prepare_restore(env, saved.snapshot, trust_for(env, is_total=True))()
                verdict = f"exact, but loading needs trusted=True: {str(error).partition('. If')[0]}"
            set_global_generators(saved.generators)
            for step, (action, results) in enumerate(saved.steps, 1):
                if differ(self._step(env, action)[0], results):
                    return (
                        f"inexact: a new env differs on step {step} after loading. Some state lies outside "
                        "the env's attributes. Give it its own `state_dict()` and `load_state_dict(state)`."
                    )
        return verdict

    def _step(self, env: Any, action: Any) -> tuple[list[Any], Any]:
        """Return copies of the results but for the infos, and the next observation."""
        self._on_call()
        observation, reward, terminated, truncated, _ = env.step(copy.deepcopy(action))
        results = copy.deepcopy([observation, reward, terminated, truncated])
        if isinstance(env, Batch):
            done = batch_flags(terminated, env.num_envs) | batch_flags(truncated, env.num_envs)
            if env.description.autoreset == DISABLED and done.any():
                results.append(copy.deepcopy(observation := env.reset(mask=done)[0]))
        elif terminated or truncated:
            results.append(copy.deepcopy(observation := env.reset()[0]))
        return results, observation


def _stopped_by(error: BaseException) -> str:
    if type(error) is EnvPoolError:
        return f"refused: {error}"
    return f"not tested: the trial raised {type(error).__name__}: {error}"
