"""The sentences that end an error's message, and say how to carry on with the pool's own calls.

An error remembers its remedy, so that the interfaces for Gymnasium, SB3 and TorchRL can name their own calls
in its place, and the command can leave it out.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import TypeVar

from envpool_svc.errors import EnvPoolError

_Error = TypeVar("_Error", bound=EnvPoolError)

RESUME = (
    "reset(env_indices=error.env_indices) resumes the failed envs, and recv() has any other envs' results."
)
RECV_THEN_RESUME = (
    "Only the automatic reset failed, so recv() has the episode's last step, and any other envs' results. "
    "After that, reset(env_indices=error.env_indices) resumes the failed envs."
)
RESET_AGAIN = (
    "reset(env_indices=error.env_indices) tries them again, and observe() has any other envs' inputs."
)
RECV_AGAIN = "Nothing is lost: call recv() again."
NOTHING_SENT = "Nothing was sent, and the pool is still usable."
STILL_USABLE = "The pool is still usable."
RESTARTED = "The worker was restarted, and the pool is still usable."
NEW_POOL = "Close this pool and make a new one."
ALLOW_RESTARTS = f"{NEW_POOL} With max_restarts, a pool carries on after this."

# Why an env cannot step.
IS_IN_FLIGHT = "a step is in flight, or its result is waiting. Call recv() first."
IS_FINISHED = "the episode has ended. Call reset(env_indices=...), or use step_and_maybe_reset()."
IS_UNSET = "not reset yet. Call reset() first."
HAS_FAILED = "failed earlier. Call reset(env_indices=error.env_indices) first."
WAS_CALLED = (
    "a remote call has reset, stepped or closed the env, so its observation is stale. Call reset() first."
)
IS_LEASED = "leased. Until its `with` block ends, only the lease may reset or step it."
WAS_INTERRUPTED = "a call was interrupted. Call reset() first."


def advised(error: _Error, remedy: str, joint: str = "\n") -> _Error:
    """End the message of `error` with `remedy`, and return it."""
    error.args, error._remedy = (f"{error}{joint}{remedy}",), remedy
    return error


def reword(error: EnvPoolError, remedies: Mapping[str, str]) -> None:
    """Replace the remedy of `error`, if `remedies` has another for it."""
    if other := remedies.get(error._remedy):
        error.args, error._remedy = (str(error).removesuffix(error._remedy) + other,), other


def without_remedy(error: BaseException) -> str:
    """Return the message of any error, up to its remedy."""
    return str(error).removesuffix(error._remedy if isinstance(error, EnvPoolError) else "").rstrip()
