"""A call of the pool that runs on a thread of its own, so that the caller can wait for it with a timeout."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any


class BackgroundCall:
    """Starts `function` at once. With `inline` it runs on the caller's thread, as in-process envs must."""

    def __init__(self, function: Callable[[], Any], inline: bool) -> None:
        self._finished = threading.Event()
        self._result: Any = None
        self._error: BaseException | None = None
        if inline:
            self._run(function, Exception)
        else:
            # A daemon, since the interpreter would otherwise wait for a stuck env before it closes the pool.
            threading.Thread(target=self._run, args=(function, BaseException), daemon=True).start()

    def wait(self, timeout: float | None) -> bool:
        """Wait for the call, and say whether it has finished."""
        return self._finished.wait(None if timeout is None else min(timeout, threading.TIMEOUT_MAX))

    def result(self) -> Any:
        """Return what the finished call returned, or raise what it raised."""
        if self._error is not None:
            raise self._error
        return self._result

    def _run(self, function: Callable[[], Any], caught: type[BaseException]) -> None:
        try:
            self._result = function()
        except caught as error:
            self._error = error
        finally:
            self._finished.set()
