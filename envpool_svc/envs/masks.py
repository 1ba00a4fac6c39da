"""Finds the action masks in an env's specs, and has random actions obey them. Nothing here is public."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from envpool_svc.specs import Composite, Spec
from envpool_svc.specs.internal import Array, Choices, Description, Path, Shape, leaves

_NAME = "action_mask"


@dataclass(frozen=True)
class ActionMask:
    """One leaf of the observation or the info, which says what one leaf of the action may be.

    Attributes:
        role: "observation" or "info".
        path: where the mask is in that value.
        action_path: where the action's leaf is.
        blocks: for each part of that leaf, its index, and the slice of the mask that has its choices.
        start: the first choice, or None for an action that is one-hot.
    """

    role: str
    path: Path
    action_path: Path
    blocks: list[tuple[Any, slice]]
    start: np.ndarray | None

    def apply(self, actions: np.ndarray, masks: np.ndarray, uniform: Callable[[np.ndarray], Any]) -> None:
        """Replace in place each action that its mask rules out by one that it allows.

        Actions that were uniform stay uniform over those allowed. A mask that allows nothing, as that of
        an absent agent, changes nothing. Both arrays have one row per env, and `uniform(rows)` returns a
        number in `[0, 1)` for each of those rows.
        """
        for index, block in self.blocks:
            part, allowed = actions[index], masks[..., block] > 0
            start = 0 if self.start is None else self.start[index]
            choices = part.argmax(-1) if self.start is None else (part - start).astype(np.intp)
            # One mask may serve a whole chunk of actions.
            allowed = allowed.reshape(
                len(allowed), *[1] * (choices.ndim + 1 - allowed.ndim), *allowed.shape[1:]
            )
            allowed = np.broadcast_to(allowed, (*choices.shape, allowed.shape[-1]))
            is_bad = ~np.take_along_axis(allowed, choices[..., None], -1)[..., 0] & allowed.any(-1)
            counts = allowed[is_bad].cumsum(-1)
            choices[is_bad] = (counts > counts[:, -1:] * uniform(is_bad.nonzero()[0])[:, None]).argmax(-1)
            one_hot = np.arange(allowed.shape[-1])
            part[...] = choices[..., None] == one_hot if self.start is None else choices + start


def action_masks(description: Description, info: Composite) -> list[ActionMask]:
    """Return the masks named `action_mask` whose shapes fit an action, in the observation or in `info`.

    A mask that is a dict or a tuple has the keys of the action, or one item per part of a MultiCategorical.
    """
    found = []
    for role, spec in (("observation", description.observation), ("info", info)):
        for path, mask in leaves(spec):
            if _NAME not in path or not isinstance(mask, Array):
                continue
            above, below = path[: path.index(_NAME)], path[path.index(_NAME) + 1 :]
            # An agent's mask is for the actions of its own group.
            group = above[:1] if description.rooted and above[:1] != ("observation",) else ()
            fits = [
                ActionMask(role, path, key, blocks, action.low if isinstance(action, Choices) else None)
                for key, action in leaves(description.action)
                if key[: len(group)] == group and (blocks := _blocks(key, action, below, mask.shape))
            ]
            found += fits if len(fits) == 1 else []
    return found


def _blocks(key: Path, action: Spec, below: Path, shape: Shape) -> list[tuple[Any, slice]]:
    """Return the `blocks` of a mask with this shape and the keys `below` its name, if it fits the action."""
    is_choice = isinstance(action, Choices)
    if isinstance(action, Choices) and action.low.size:
        counts = np.asarray(action.high.astype(np.int64) - action.low + 1)
        sizes = counts.reshape(-1, counts.shape[-1] if counts.ndim else 1)[0].astype(int).tolist()
    elif not (sizes := list(getattr(action, "sizes", ()))):
        return []
    for at, size in enumerate(sizes):
        is_named = below and (*key, str(at))[-len(below) :] == below
        if is_choice and action.shape and is_named and shape == (*action.shape[:-1], size):
            return [(np.s_[..., at], slice(None))]
    if key[len(key) - len(below) :] != below:
        return []
    if is_choice and len(set(sizes)) == 1 and shape in ((*action.shape, sizes[0]), (sizes[0],)):
        return [(np.s_[...], slice(None))]
    if shape != (*action.shape[:-1], sum(sizes)):
        return []
    ends = np.cumsum(sizes).tolist()
    slices = [slice(end - size, end) for end, size in zip(ends, sizes, strict=True)]
    return [(np.s_[..., at if is_choice else block], block) for at, block in enumerate(slices)]
