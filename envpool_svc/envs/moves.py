"""Notices whether some code resets, steps or closes an env.

An ExternalEnv's child gets this file's text too. So it must run on Python 3.7, and import nothing of ours.
"""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterator
from types import FrameType, FunctionType
from typing import Any

_MOVES = frozenset({"reset", "step", "close"})
_has_moved: dict[int, bool] = {}  # By id, each layer that is being watched.
_replaced: dict[tuple[type, str], Any] = {}  # By class and name, each method that `_replace_moves` took away.
_lock = threading.RLock()


@contextlib.contextmanager
def watching(layers: list[Any], on_move: Callable[[], object]) -> Iterator[None]:
    """Call `on_move` at the end of the block, if any thread has reset, stepped or closed one of `layers`.

    A profiler's hook sees those calls however they are reached, but only on this thread. So if there is
    another thread, the methods of the layers' classes are replaced too. Neither way leaves anything in the
    env that would slow its steps, or that a copy of the env would take along.
    """

    def look(frame: FrameType, event: str, argument: object) -> None:
        code = frame.f_code
        if event == "call" and code.co_name in _MOVES and code.co_argcount:
            note_move(frame.f_locals.get(code.co_varnames[0]))
        elif event == "call" and code is threading.Thread.start.__code__:
            _replace_moves(layers)

    profiler: Any = sys.getprofile()
    try:
        with _lock:
            _has_moved.update(dict.fromkeys(map(id, layers), False))
        if threading.active_count() > 1:
            _replace_moves(layers)
        sys.setprofile(look)
        yield
    finally:
        # What cProfile has installed is no function, and only cProfile can put it back.
        getattr(profiler, "enable", lambda: sys.setprofile(profiler))()
        with _lock:
            moved = [_has_moved.pop(id(layer), False) for layer in layers]
            while _replaced and not _has_moved:
                (kind, name), method = _replaced.popitem()
                setattr(kind, name, method)
        if any(moved):
            on_move()


def note_move(layer: object) -> None:
    """Tell whoever watches `layer` that it has moved."""
    if id(layer) in _has_moved:
        _has_moved[id(layer)] = True


def _replace_moves(layers: list[Any]) -> None:
    with _lock:
        for kind in {kind for layer in layers for kind in type(layer).__mro__}:
            for name in _MOVES:
                method = vars(kind).get(name)
                if type(method) is FunctionType and (kind, name) not in _replaced:
                    _replaced[kind, name] = method
                    setattr(kind, name, _noting(method))


def _noting(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def noted(*args: Any, **kwargs: Any) -> Any:
        note_move(args[0] if args else None)
        return method(*args, **kwargs)

    return noted
