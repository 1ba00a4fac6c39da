"""The pool's errors, made instances of the classes that code written for a peer library catches."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from envpool_svc.errors import EnvError, EnvPoolError


def also(error: EnvPoolError, kind: type[BaseException], **attributes: Any) -> EnvPoolError:
    """Return a copy of `error` that is a `kind` too, with further attributes."""
    both = _rebuild(type(error), kind, error.args, {**attributes, **vars(error)})
    both.__cause__, both.__suppress_context__ = error.__cause__, True
    return both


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


@contextlib.contextmanager
def translating(translate: Callable[[EnvPoolError], EnvPoolError] = with_own_class) -> Iterator[None]:
    """Raise `translate(error)` in the place of a pool's error. A step is too short to afford this."""
    try:
        yield
    except EnvPoolError as error:
        raise translate(error)  # noqa: B904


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
