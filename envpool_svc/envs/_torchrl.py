"""The adapters for TorchRL's envs, single and batched. Their keys keep their places in a batch."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from tensordict import NonTensorData, is_non_tensor
from torchrl import data
from torchrl.envs import SerialEnv, TensorDictPrimer

from envpool_svc import specs
from envpool_svc.envs._adapters import Adapter
from envpool_svc.envs._batches import Batch
from envpool_svc.envs._convention import spec_error
from envpool_svc.envs._describe import FLAGS, PRIMED, RENAMED, OneHot, Total, describe, unusable
from envpool_svc.specs import Composite
from envpool_svc.specs.internal import DISABLED, Mismatch, Path, leaves, spec_text


class TorchRLEnv(Adapter):
    """The env's state keys stay in the worker, and go from each step to the next.

    For an env with a batch size, the specs are those of one row, and the values have all rows.
    """

    _rooted = True

    def __init__(self, inner: Any) -> None:
        if inner.batch_size:
            # SerialEnv and ParallelEnv pass unknown attributes on to envs that they may not have started.
            self._inner, self.render_mode, self.metadata = inner, vars(inner).get("render_mode"), {}
        else:
            super().__init__(inner)
        self._observation = _spec("observation", inner.full_observation_spec_unbatched)
        if primed := _primed_keys(inner, [path for path, _ in leaves(self._observation)]):
            self.metadata = {**self.metadata, PRIMED: {path: self._observation[path] for path in primed}}
        # The pool carries a recurrent state for the policy. The env's own copy of it stays zero.
        self._observation = self._observation.exclude(*filter(primed.get, primed))
        self.action_spec = _spec("action", inner.full_action_spec_unbatched)
        self._actions = [path for path, _ in leaves(self.action_spec)]
        rewards = _spec("reward", inner.full_reward_spec_unbatched)
        self._rewards = [path for path, _ in leaves(rewards)]
        # The root's flags are the step's own. Those of groups travel beside the rewards.
        self._outcome = rewards.copy()
        dones = _spec("done", inner.full_done_spec_unbatched)
        for key, flags in dones.items(True):
            if key not in FLAGS and key not in self._outcome:
                self._outcome[key] = flags
        # The flags that end an episode lie at the root or, if none do, in every group.
        groups = sorted({path[:-1] for path, _ in leaves(dones)})
        self._ends = [()] if () in groups else groups
        self._is_plain = list(self._outcome) == ["reward"]
        self.next_input: Any = None
        self._lead = tuple(inner.batch_size)

        self.observation_spec = {RENAMED.get(key, key): spec for key, spec in self._observation.items()}
        self.reward_spec = rewards["reward"] if self._is_plain else {"reward": Total(), **self._outcome}

    def reseed(self, seed: int) -> None:
        self._inner.set_seed(seed)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        if seed is not None:
            self.reseed(seed)
        self.next_input = self._inner.reset(**options or {})
        return self._observe(self.next_input, "reset"), {}

    def step(self, action: Any) -> Any:
        given = self.next_input
        for path in self._actions:
            value = action
            for name in path:
                value = value[name]
            is_numeric = isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf"
            given.set(path, torch.tensor(value) if is_numeric else NonTensorData(value))
        transition = self._inner.step(given)
        self.next_input = self._inner.step_mdp(transition)
        after = transition.get("next")

        outcome = _read(self._outcome, after, (), "step")
        if "reward" not in outcome:
            outcome["reward"] = sum(self._by_row(after.get(path).double()).sum(-1) for path in self._rewards)
        done = self._ended(after, "done")
        terminated = done & self._ended(after, "terminated")
        truncated = done & (~terminated | self._ended(after, "truncated"))
        if not self._lead:
            terminated, truncated = bool(terminated), bool(truncated)
        reward = outcome["reward"] if self._is_plain else outcome
        return self._observe(after, "step"), reward, terminated, truncated, {}

    def _observe(self, batch: Any, phase: str) -> dict[str, Any]:
        values = _read(self._observation, batch, (), phase)
        return {RENAMED.get(key, key): value for key, value in values.items()}

    def _ended(self, after: Any, flag: str) -> Any:
        ended = np.ones(self._lead, np.bool_)
        for values in (after.get((*group, flag), None) for group in self._ends):
            ended &= values is not None and self._by_row(values).all(-1)
        return ended

    def _by_row(self, values: Any) -> np.ndarray:
        return values.numpy(force=True).reshape(*self._lead, -1)


def _primed_keys(env: Any, observed: list[Path]) -> dict[Path, bool]:
    """Return the keys that a TensorDictPrimer declares, and whether each is a recurrent module's state."""
    states = {path for path, _ in leaves(_spec("state", env.full_state_spec_unbatched))}
    # The primers inside a SerialEnv cannot be seen, but TorchRL's modules have this name by default.
    found = {path: True for path in observed if path in states and path[-1].startswith("recurrent_state")}
    for primer in env.modules():
        if isinstance(primer, TensorDictPrimer):
            for path in filter(primer.primers.keys(True, True).__contains__, observed):
                default = primer.default_value
                default = default.get(path if path[1:] else path[0]) if isinstance(default, dict) else None
                # `make_tensordict_primer` sets `expand_specs`.
                is_zero = not primer.random and isinstance(default, int | float) and default == 0
                found[path] = is_zero and (path in found or bool(primer.expand_specs))
    return found


def _read(spec: Composite, batch: Any, path: Path, phase: str) -> dict[str, Any]:
    values = {}
    for name, child in spec.items():
        value = batch.get(name, None)
        if value is None:
            mismatch = Mismatch(spec_text(child), "no such key")
            raise spec_error("The TorchRL env returned", "/".join((*path, name)), mismatch, phase)
        if isinstance(child, Composite):
            values[name] = _read(child, value, (*path, name), phase)
        elif is_non_tensor(value):
            values[name] = value.tolist()
        else:
            values[name] = (value.float() if value.dtype is torch.bfloat16 else value).numpy(force=True)
    return values


def _spec(key: str, spec: Any) -> Any:
    """Return our spec for one of TorchRL's. A Composite gives a Composite."""
    if isinstance(spec, data.StackedComposite | data.Stacked):
        remedy = "Put the agents that are alike in groups of their own, as `group_map` does."
        raise unusable(key, f"Its spec is a lazy stack, whose members may differ. {remedy}")
    shape = tuple(spec.shape)
    if isinstance(spec, data.Composite):
        parts = {name: _spec(f"{key}/{name}", part) for name, part in spec.items() if part is not None}
        is_dense = all(part.shape[: len(shape)] == shape for part in parts.values())
        return Composite(parts, shape if is_dense else ())
    if isinstance(spec, data.NonTensor):
        return specs.NonTensor(example=spec.example_data)
    if -1 in shape or spec.dtype is None:
        return specs.NonTensor()
    dtype = torch.float32 if spec.dtype is torch.bfloat16 else spec.dtype
    # Subclasses first.
    match spec:
        case data.MultiOneHot():
            return OneHot([int(size) for size in spec.nvec], shape, dtype)
        case data.OneHot():
            return OneHot([spec.n], shape, dtype)
        case data.MultiCategorical() if dtype is not torch.bool:
            return specs.MultiCategorical(spec.nvec.numpy(force=True), dtype=dtype)
        case data.Categorical() if dtype.is_floating_point and spec.n > 0:
            return specs.Bounded(0, 1 if isinstance(spec, data.Binary) else spec.n - 1, shape, dtype)
        case data.Categorical() if dtype is torch.bool or isinstance(spec, data.Binary):
            return specs.Binary(shape, dtype)
        case data.Categorical() if spec.n > 0:
            return specs.Categorical(int(spec.n), shape=shape, dtype=dtype)
        case data.Bounded():
            low, high = (bound.to(dtype).numpy(force=True) for bound in (spec.low, spec.high))
            return specs.Bounded(low, high, shape, dtype)
    return specs.Unbounded(shape, dtype)


class TorchRLBatch(Batch):
    """A TorchRL env resets only when asked to, and `_reset` says which rows."""

    def __init__(self, inner: Any) -> None:
        if len(inner.batch_size) != 1:
            raise ValueError(
                f"A batch has one dimension, but the env's batch_size is {list(inner.batch_size)}."
            )
        if vars(inner).get("_torchrl_native_autoreset"):
            raise ValueError(
                "With native_autoreset=True a TorchRL env drops each episode's last observation. "
                "Build it with native_autoreset=False."
            )
        super().__init__(inner, inner.batch_size[0])
        if isinstance(self.unwrapped, SerialEnv) and self.unwrapped.is_closed:
            self.unwrapped.start()  # It makes its envs only now, and a state can be loaded before any reset.
        self._env = TorchRLEnv(inner)
        self.description = dataclasses.replace(describe(self._env), autoreset=DISABLED)

    def layers(self) -> Iterator[Any]:
        yield (layer := self.inner)
        while hasattr(type(layer), "base_env"):
            yield (layer := layer.base_env)

    def state_holders(self) -> list[Any]:
        return [self._env, *super().state_holders()]

    def reset(self, seed: int | None = None, options: Any = None, mask: np.ndarray | None = None) -> Any:
        if mask is None:
            return self._env.reset(seed=seed, options=options)
        given = self._env.next_input
        for key, (done, *_) in zip(self.inner.reset_keys, self.inner.done_keys_groups, strict=True):
            spec = self.inner.full_done_spec[done]
            rows = torch.tensor(mask, device=spec.device).reshape(-1, *[1] * (len(spec.shape) - 1))
            given.set(key, rows.expand(spec.shape).clone())
        # As in TorchRL's own autoreset, the last episode's state is kept from the env's `_reset`.
        partial = {"tensordict": given, "select_reset_only": True}
        return self._env.reset(seed=seed, options={**(options or {}), **partial})

    def step(self, actions: Any) -> Any:
        return self._env.step(actions)

    def close(self) -> None:
        if not self.inner.is_closed:
            self.inner.close()
