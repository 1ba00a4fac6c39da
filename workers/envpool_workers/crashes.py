"""Opens the crash programs of format 1, which import `Crash` from here and name modules that have moved."""

from __future__ import annotations

import base64
import io
import pickle
import types
import zlib
from typing import Any

import cloudpickle

from envpool_svc.process import registry
from envpool_svc.runner import crashes, face_calls, remote, saving

_FUNCTIONS = {
    "envpool_svc.interop._remote": face_calls,
    "envpool_workers.registry": registry,
    "envpool_workers.remote": remote,
    "envpool_workers.saving": saving,
}


class Crash:
    """What a program of format 1 calls."""

    @staticmethod
    def decode(text: str) -> crashes.Crash:
        """Return the crash in the program's record."""
        old = vars(_load(zlib.decompress(base64.b64decode(text))))
        for name in ("factory", "kwargs", "worker_init", "layout"):
            old[name] = _renewed(old[name])
        old["entries"] = [
            crashes.Entry(kind, pickle.dumps([*map(_renewed, _load(data))]) if kind == 4 else data, outcome)
            for kind, data, outcome in old["entries"]
        ]
        return crashes.Crash(**old)


class _Format1Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module in _FUNCTIONS:
            return getattr(_FUNCTIONS[module], name)
        if name == "Entry" and module.startswith("envpool_workers."):
            return crashes.Entry
        if module.startswith(("envpool_workers.crashes", "envpool_svc.exchange")):
            return types.SimpleNamespace
        return super().find_class(module.replace("envpool_workers.", "envpool_svc.runner."), name)


def _load(data: bytes) -> Any:
    return _Format1Unpickler(io.BytesIO(data)).load()


def _renewed(data: bytes) -> bytes:
    return cloudpickle.dumps(_load(data))
