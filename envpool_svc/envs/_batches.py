"""The adapters for envs that step a whole batch in one call. TorchRL's is with its single envs."""

from __future__ import annotations

import abc
import contextlib
import dataclasses
import sys
from collections.abc import Iterator
from typing import Any

import gymnasium
import numpy as np

from envpool_svc.envs._adapters import InnerAttributes
from envpool_svc.envs._describe import describe
from envpool_svc.specs import Spec
from envpool_svc.specs.internal import (
    DISABLED,
    NEXT_STEP,
    SAME_STEP,
    Description,
    Mismatch,
    assemble,
    flatten,
    leaves,
    value_text,
)


class Batch(InnerAttributes, abc.ABC):
    """A batched env of any library, in the convention of Gymnasium's VectorEnv.

    An info is a dict of arrays, or one dict per env.

    Attributes:
        description: the specs of one row, and the autoreset mode.
    """

    description: Description
    _is_batch = True  # By this the workers' `layers` knows a batch, without importing Gymnasium.

    def __init__(self, inner: Any, num_envs: int) -> None:
        self.inner, self.num_envs = inner, num_envs

    @abc.abstractmethod
    def reset(self, seed: int | None = None, options: Any = None, mask: np.ndarray | None = None) -> Any:
        """Reset all rows or, with autoreset disabled, those of `mask`. Return all observations and infos."""

    @abc.abstractmethod
    def step(self, actions: Any) -> Any:
        """Return observations, rewards, terminations, truncations and infos."""

    def episode_ends(self, info: Any, ended: np.ndarray) -> tuple[Any, Any, Any]:
        """Return the last observations of the rows `ended`, the last step's infos, and the reset's infos.

        This is for same-step autoreset, where `step` has returned the next episodes' first observations.
        """
        raise NotImplementedError

    @abc.abstractmethod
    def layers(self) -> Iterator[Any]:
        """Yield the outermost wrapper, and each env inside it."""

    def single_envs(self) -> list[Any]:
        """Return the env of each row if the batch steps those in turn, as SyncVectorEnv does, or none."""
        held = map(getattr(self.unwrapped, "__dict__", {}).get, ("envs", "_envs"))
        return next((envs for envs in held if isinstance(envs, list) and len(envs) == self.num_envs), [])

    def state_holders(self) -> list[Any]:
        """Return the objects whose attributes decide the next steps, with those of whatever they wrap."""
        return [*self.layers(), *self.single_envs()]

    @property
    def unwrapped(self) -> Any:
        return list(self.layers())[-1]

    def close(self) -> None:
        self.inner.close()

    def _describe(self, autoreset: str, prefix: str = "") -> None:
        """Set `description` by the rules for one env. The names of a row's spaces begin with `prefix`."""
        row = gymnasium.Env[Any, Any]()
        for name in ("reward_spec", "info_spec", "render_mode", "metadata"):
            setattr(row, name, next((getattr(e, name) for e in self.layers() if hasattr(e, name)), None))
        for name in ("observation_space", "action_space", "reward_space"):
            setattr(row, name, getattr(self.inner, prefix + name, None))
        self.description = dataclasses.replace(describe(row), autoreset=autoreset)
        innermost = getattr(self.unwrapped, "unwrapped", self.unwrapped)
        batch_size = getattr(innermost, "batch_size", None)
        if any(kind.__name__ == "EnvPoolMixin" for kind in type(innermost).__mro__):
            # The C++ envpool takes its seeds only when it is built.
            config = innermost.config
            if config["max_num_players"] > 1:
                raise ValueError("An envpool env with several players has no rows. Use max_num_players=1.")
            seeds = config.get("env_seed") or range(config["seed"], config["seed"] + self.num_envs)
            batch_size = config["batch_size"]
            self.description = dataclasses.replace(self.description, fixed_seeds=seeds)
        if isinstance(batch_size, int) and 0 < batch_size < self.num_envs:
            raise ValueError(
                f"The batch has {self.num_envs} envs, but returns only the first {batch_size} to finish. "
                "Leave `batch_size` out, and use the pool's send() and recv() to overlap workers."
            )


class VectorBatch(Batch):
    """A Gymnasium VectorEnv."""

    def __init__(self, inner: Any) -> None:
        super().__init__(inner, inner.num_envs)
        self._describe(self._autoreset_mode(), "single_")

    def layers(self) -> Iterator[Any]:
        yield (layer := self.inner)
        while isinstance(layer, gymnasium.vector.VectorWrapper):
            yield (layer := layer.env)

    def reset(self, seed: int | None = None, options: Any = None, mask: np.ndarray | None = None) -> Any:
        if mask is not None:
            options = {**(options or {}), "reset_mask": mask.copy()}
        return self.inner.reset(seed=None if self.description.fixed_seeds else seed, options=options)

    def step(self, actions: Any) -> Any:
        return self.inner.step(actions)

    def episode_ends(self, info: Any, ended: np.ndarray) -> tuple[Any, Any, Any]:
        if not isinstance(info, dict):
            lasts, final = ([each.get(key) for each in info] for key in ("final_obs", "final_info"))
            last = stack_last(self.description, lasts, ended, "final_obs")
            return last, [each or {} for each in final], info
        last = info.get("final_obs")
        # Gymnasium's own classes give an array of objects, and ALE gives one more batch.
        if last is None or isinstance(last, list) or getattr(last, "dtype", None) == np.dtype(object):
            last = stack_last(self.description, last, ended, "final_obs")
        else:
            last = take_rows(last, ended, self.num_envs, ("info", "final_obs"))
        return last, info.get("final_info", {}), info

    def _autoreset_mode(self) -> str:
        # The attribute comes first, because ALE's instances all write to one `metadata`.
        declared = [getattr(layer, "autoreset_mode", None) for layer in self.layers()]
        declared.append(self.inner.metadata.get("autoreset_mode"))
        if type(self.unwrapped).__module__ == "ale_py.vector_env":
            declared.append(NEXT_STEP)  # ale-py 0.11.0 has only this mode, and does not declare it.
        mode = next((getattr(each, "value", each) for each in declared if each is not None), None)
        if mode not in (NEXT_STEP, SAME_STEP, DISABLED):
            raise TypeError(
                f"{type(self.unwrapped).__name__} declares {f'the mode {mode!r}' if mode else 'no mode'} of "
                "autoreset, so its episodes cannot be told apart. Set `autoreset_mode`, or "
                "`metadata['autoreset_mode']`, to the gymnasium.vector.AutoresetMode that it follows."
            )
        return str(mode)


def take_rows(value: Any, rows: np.ndarray, num_envs: int, path: tuple[str, ...]) -> Any:
    """Return a copy of some rows of a batched value, nested or not.

    Raises:
        Mismatch: the value, whose key is `path`, does not have one row per env.
    """
    if isinstance(value, dict):
        return {key: take_rows(part, rows, num_envs, (*path, str(key))) for key, part in value.items()}
    if isinstance(value, tuple):
        return tuple(take_rows(part, rows, num_envs, (*path, str(at))) for at, part in enumerate(value))
    array = np.asarray(value)
    if array.shape[:1] != (num_envs,):
        raise Mismatch(f"{num_envs} rows, one per env", value_text(value), path)
    return array[rows]


def stack_last(description: Description, last: Any, ended: np.ndarray, key: str) -> Any:
    """Return as one batch the last observations of the rows `ended`, which the info key `key` has by row."""
    values = [None if last is None else last[row] for row in ended.tolist()]
    if any(value is None for value in values):
        hint = (
            f"A batch that resets in the same step must keep that observation in its info, as {key!r}. "
            "Add it, or use a VectorEnv with next-step or disabled autoreset."
        )
        raise Mismatch("the episode's last observation", "no such key", ("info", key), hint)
    return stack(description.observation, values)


def stack(spec: Spec, values: list[Any]) -> Any:
    """Turn one value per env into the spec's containers, with a list at each leaf."""
    rows = [flatten(spec, value) for value in values]
    return assemble(spec, {path: [row[path] for row in rows] for path, _ in leaves(spec)})


class AtariSettings:
    """A context manager that has each of ALE's batches that is built inside it keep `life_loss_info`.

    ALE passes that argument to its compiled part, from which nothing can read it. So for the time of the
    block, this object stands for the attribute `ale` of every VectorEnv, which ALE's constructor sets.
    """

    def __enter__(self) -> None:
        gymnasium.vector.VectorEnv.ale = self  # type: ignore[attr-defined]

    def __exit__(self, *exception: object) -> None:
        with contextlib.suppress(AttributeError):
            del gymnasium.vector.VectorEnv.ale  # type: ignore[attr-defined]

    def __set__(self, env: Any, value: Any) -> None:
        arguments = sys._getframe(1).f_locals
        vars(env)["ale"] = value
        if arguments.get("life_loss_info") and not arguments.get("episodic_life"):
            env._signals_lost_lives = True

    @staticmethod
    def signals_lost_lives(env: Any) -> bool:
        """Say whether `env` is terminated at each lost life, and then goes on without a reset."""
        return "_signals_lost_lives" in vars(env)


class AtariBatch(VectorBatch):
    """ALE's batch with `life_loss_info`. A lost life ends an episode, and the next begins at that frame."""

    def __init__(self, inner: Any) -> None:
        super().__init__(inner)
        if self.description.autoreset != SAME_STEP:
            raise ValueError(
                "With life_loss_info=True, ALE does not reset after a lost life, so the pool would take the "
                "next step for a reset. Also pass autoreset_mode='SameStep', with which the game goes on."
            )

    def reset(self, seed: int | None = None, options: Any = None, mask: np.ndarray | None = None) -> Any:
        observations, info = super().reset(seed, options, mask)
        self._frames = self._count_frames(info)
        return observations, info

    def step(self, actions: Any) -> Any:
        observations, *_, info = result = super().step(actions)
        before, self._frames = self._frames, self._count_frames(info)
        in_all, in_game = self._frames - before
        if "final_obs" in info:
            # ALE writes a last observation only where it resets, and leaves the other rows as garbage.
            goes_on = (in_all == in_game) & (in_game > 0)
            info["final_obs"][goes_on] = observations[goes_on]
        return result

    def _count_frames(self, info: Any) -> np.ndarray:
        if not isinstance(info, dict):
            raise Mismatch("ALE's own dict of arrays", value_text(info), ("info",))
        return np.array([info["frame_number"], info["episode_frame_number"]])


_LAST = "terminal_observation"


class VecEnvBatch(Batch):
    """A VecEnv of Stable-Baselines3. It resets in the same step, and has one `done` for both kinds of end."""

    def __init__(self, inner: Any) -> None:
        super().__init__(inner, inner.num_envs)
        self._describe(SAME_STEP)

    def layers(self) -> Iterator[Any]:
        yield (layer := self.inner)
        while "venv" in vars(layer):
            yield (layer := layer.venv)

    def reset(self, seed: int | None = None, options: Any = None, mask: np.ndarray | None = None) -> Any:
        if seed is not None and not self.description.fixed_seeds:
            if isinstance(self.unwrapped, gymnasium.vector.VectorEnv):
                self.unwrapped.reset(seed=seed)  # A wrapper round a foreign batch cannot pass a seed on.
            else:
                self.inner.seed(seed)
        if options:
            self.inner.set_options(options)
        return self.inner.reset(), self._reset_infos()

    def step(self, actions: Any) -> Any:
        observations, rewards, dones, infos = self.inner.step(actions)
        dones, infos = np.asarray(dones), list(infos)
        if dones.shape != (self.num_envs,) or dones.dtype.kind not in "biu":
            raise Mismatch(f"bool [{self.num_envs}]", value_text(dones), ("next", "done"))
        if len(infos) != self.num_envs:
            raise Mismatch(f"{self.num_envs} dicts, one per env", value_text(infos), ("info",))
        ended, truncated = dones.nonzero()[0], np.zeros(self.num_envs, np.bool_)
        truncated[ended] = [infos[row].get("TimeLimit.truncated", False) for row in ended.tolist()]
        return observations, rewards, dones.astype(np.bool_) & ~truncated, truncated, infos

    def episode_ends(self, info: Any, ended: np.ndarray) -> tuple[Any, Any, Any]:
        last = stack_last(self.description, [each.get(_LAST) for each in info], ended, _LAST)
        return last, info, self._reset_infos()

    def _reset_infos(self) -> list[Any]:
        # SB3's wrappers have the attribute too, but only the innermost VecEnv fills it.
        held = [vars(layer)["reset_infos"] for layer in self.layers() if "reset_infos" in vars(layer)]
        is_filled = held and len(held[-1]) == self.num_envs
        return list(held[-1]) if is_filled else [{} for _ in range(self.num_envs)]
