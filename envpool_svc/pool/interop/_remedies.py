"""The engine's errors name the pool's own calls as the remedy. These name a face's calls instead."""

from __future__ import annotations

from envpool_svc.common.remedies import (
    HAS_FAILED,
    IS_FINISHED,
    IS_IN_FLIGHT,
    RECV_AGAIN,
    RECV_THEN_RESUME,
    RESET_AGAIN,
    RESUME,
)

VECTOR = {
    RESUME: "That step's results are dropped. reset() resumes.",
    RECV_THEN_RESUME: "Only the automatic reset failed. reset() resumes, and drops that step's results.",
    RESET_AGAIN: "reset() tries again.",
    RECV_AGAIN: "Nothing is lost: call step_wait() again.",
    IS_IN_FLIGHT: "the last step's results were not taken, as after an error. Call reset() first.",
    HAS_FAILED: "failed earlier. Call reset() first.",
    IS_FINISHED: 'the episode has ended. Call reset(), or reset(options={"reset_mask": done}).',
}
TORCHRL = {
    **VECTOR,
    IS_FINISHED: "the episode has ended. Call reset() with a `_reset` mask, or step_and_maybe_reset().",
}
_ASYNC_RESET = "async_reset_send(env_index=error.env_indices)"
TORCHRL_ASYNC = {
    **VECTOR,
    RECV_AGAIN: "Nothing is lost: call again.",
    RESUME: f"{_ASYNC_RESET} resumes the failed envs, and the other envs' results can still be received.",
    RECV_THEN_RESUME: f"The last step can still be received. Then {_ASYNC_RESET} resumes the failed envs.",
    RESET_AGAIN: f"{_ASYNC_RESET} tries them again, and async_reset_recv() has any other envs' results.",
    HAS_FAILED: f"failed earlier. Call {_ASYNC_RESET} first.",
    IS_FINISHED: f"the episode has ended. Call {_ASYNC_RESET} first.",
}
