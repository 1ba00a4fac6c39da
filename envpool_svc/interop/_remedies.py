"""The engine's errors name the pool's own calls as the remedy. These name a face's calls instead."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from envpool_svc.engine._engine import _RESET_AGAIN, _RESUME, _WHY_NOT, FAILED, FINISHED, IN_FLIGHT
from envpool_svc.errors import EnvPoolError

Remedies = dict[str, str]

VECTOR: Remedies = {
    _RESUME: "That step's results are dropped. reset() resumes.",
    _RESET_AGAIN: "reset() tries again.",
    _WHY_NOT[IN_FLIGHT]: "the last step's results were not taken, as after an error. Call reset() first",
    _WHY_NOT[FAILED]: "failed earlier. Call reset() first",
    _WHY_NOT[FINISHED]: 'the episode has ended. Call reset(), or reset(options={"reset_mask": done})',
    "call recv() again": "call step_wait() again",
}
TORCHRL: Remedies = {
    **VECTOR,
    _WHY_NOT[FINISHED]: "the episode has ended. Call reset() with a `_reset` mask, or step_and_maybe_reset()",
}
_ASYNC_RESET = "async_reset_send(env_index=error.env_indices)"
TORCHRL_ASYNC: Remedies = {
    **VECTOR,
    _RESUME: f"{_ASYNC_RESET} resumes the failed envs, and the other envs' results can still be received.",
    _RESET_AGAIN: f"{_ASYNC_RESET} tries them again, and async_reset_recv() has any other envs' results.",
    _WHY_NOT[FAILED]: f"failed earlier. Call {_ASYNC_RESET} first",
    _WHY_NOT[FINISHED]: f"the episode has ended. Call {_ASYNC_RESET} first",
}


def reword(error: EnvPoolError, remedies: Remedies) -> None:
    """Replace the remedy that ends the message of `error`. An env's own text, before it, is left alone."""
    text = str(error).removesuffix(".")
    for theirs, ours in remedies.items():
        if text.endswith(theirs := theirs.removesuffix(".")):
            error.args = (f"{text.removesuffix(theirs)}{ours.removesuffix('.')}.",)


@contextlib.contextmanager
def reworded(remedies: Remedies) -> Iterator[None]:
    """`reword` whatever is raised."""
    try:
        yield
    except EnvPoolError as error:
        reword(error, remedies)
        raise
