"""The faces' errors: the classes that code written for a peer library catches, and their remedies."""

from __future__ import annotations

import contextlib
import functools
import multiprocessing
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

from gymnasium.error import AlreadyPendingCallError, ClosedEnvironmentError, NoAsyncCallError

from envpool_svc.common import remedies
from envpool_svc.errors import EnvError, EnvPoolError, PoolStateError, PoolTimeoutError

_Method = TypeVar("_Method", bound=Callable[..., Any])

# The engine's errors name the pool's own calls as the remedy. These name a face's calls instead.
VECTOR = {
    remedies.RESUME: "That step's results are dropped. reset() resumes.",
    remedies.RECV_THEN_RESUME: "Only the automatic reset failed. reset() resumes, and drops that step.",
    remedies.RESET_AGAIN: "reset() tries again.",
    remedies.RECV_AGAIN: "Nothing is lost: call step_wait() again.",
    remedies.IS_IN_FLIGHT: "the last step's results were not taken, as after an error. Call reset() first.",
    remedies.HAS_FAILED: "failed earlier. Call reset() first.",
    remedies.IS_FINISHED: 'the episode has ended. Call reset(), or reset(options={"reset_mask": done}).',
}
TORCHRL = VECTOR | {
    remedies.IS_FINISHED: "the episode has ended. Use step_and_maybe_reset(), or reset() with `_reset`.",
}
_RESET = "async_reset_send(env_index=error.env_indices)"
TORCHRL_ASYNC = {
    remedies.RESUME: f"{_RESET} resumes the failed envs, and the other envs' results can still be received.",
    remedies.RECV_THEN_RESUME: f"The last step can still be received. Then {_RESET} resumes the failed envs.",
    remedies.RESET_AGAIN: f"{_RESET} tries them again, and async_reset_recv() has any other envs' results.",
    remedies.RECV_AGAIN: "Nothing is lost: call again.",
    remedies.IS_IN_FLIGHT: f"the last step's results were dropped after an error. Call {_RESET} first.",
    remedies.HAS_FAILED: f"failed earlier. Call {_RESET} first.",
    remedies.IS_FINISHED: f"the episode has ended. Call {_RESET} first.",
}


def also(error: EnvPoolError, kind: type[BaseException], **attributes: Any) -> EnvPoolError:
    """Return a copy of `error` that is a `kind` too, with further attributes."""
    both = _rebuild(type(error), kind, error.args, {**attributes, **vars(error)})
    both.__cause__, both.__suppress_context__ = error.__cause__, True
    return both


def already_pending(call: str, envs: Sequence[int] = ()) -> EnvPoolError:
    """Return the error for any call that comes between `call`'s two halves."""
    error = PoolStateError(f"A {call} is pending. Call {call}_wait() first.", envs)
    return also(error, AlreadyPendingCallError, name=call)


def nothing_pending(call: str) -> EnvPoolError:
    """Return the error for the second half of `call` without its first."""
    error = PoolStateError(f"{call}_wait() has no {call} to wait for. Call {call}_async() first.")
    return also(error, NoAsyncCallError, name=call)


def with_own_class(error: EnvPoolError) -> EnvPoolError:
    """Return an EnvError as an instance of the env's own exception class too. Other errors stay."""
    cause = error.__cause__
    if isinstance(cause, StopIteration | StopAsyncIteration):
        return error  # It would end the caller's loop in silence.
    if isinstance(error, EnvError) and isinstance(cause, Exception) and not isinstance(error, type(cause)):
        # Some classes cannot be subclassed, or need arguments to be made.
        with contextlib.suppress(Exception):
            return also(error, type(cause), **vars(cause))
    return error


def with_peer_errors(method: _Method) -> _Method:
    """Make a face's method raise errors that are also what AsyncVectorEnv raises for the same fault."""

    @functools.wraps(method)
    def call(face: Any, /, *args: Any, **kwargs: Any) -> Any:
        try:
            return method(face, *args, **kwargs)
        except EnvPoolError as error:
            if type(error) is PoolStateError and isinstance(face._engine.unusable, PoolStateError):
                raise also(error, ClosedEnvironmentError)  # noqa: B904
            if isinstance(error, PoolTimeoutError):
                raise also(error, multiprocessing.TimeoutError)  # noqa: B904
            raise with_own_class(error)  # noqa: B904

    return cast(_Method, call)


def _rebuild(ours: Any, theirs: Any, args: tuple[Any, ...], attributes: dict[str, Any]) -> EnvPoolError:
    kind = _subclass(ours, theirs)
    # Neither `__init__` runs, since each class takes its own arguments.
    error = kind.__new__(kind)
    error.args = args
    vars(error).update(attributes)
    if isinstance(error, SyntaxError):
        error.msg = str(error)  # A traceback shows this in the place of the message.
    return error


@functools.lru_cache(256)
def _subclass(ours: type, theirs: type) -> type[EnvPoolError]:
    members = {
        "__module__": ours.__module__,
        "__str__": BaseException.__str__,
        "__reduce__": lambda error: (_rebuild, (ours, theirs, error.args, vars(error))),
    }
    return type(ours.__name__, (ours, theirs), members)
