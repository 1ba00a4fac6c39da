"""Opens the crash programs of format 1, which import `Crash` from here and name modules that have moved."""

from __future__ import annotations

import base64
import dataclasses
import io
import pickle
import types
import zlib
from typing import Any

from envpool_svc.envs.snapshots import find_ours
from envpool_svc.process.registry import Registrations
from envpool_svc.protocol.messages import pack
from envpool_svc.runner import crashes, saving


class Crash:
    """What a program of format 1 calls."""

    @staticmethod
    def decode(text: str) -> crashes.Crash:
        """Return the crash in the program's record."""
        fields = vars(_load(zlib.decompress(base64.b64decode(text))))
        layout = _load(fields.pop("layout"))
        fields["specs"] = pack(dataclasses.replace(layout.description, info=layout.info_spec))
        return crashes.Crash(**fields).converted(lambda data: pack(_load(data)))


def _load_env(env: Any, snapshot: bytes, attributes: list[bytes]) -> None:
    saved = {"attributes": dict(enumerate(attributes)), "generators": None}
    saving.load_env(env, snapshot, saved, trusted=True, is_clone=True)


def _do_nothing(*arguments: object) -> None:
    pass


class _Format1Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module == "envpool_workers.saving":
            return _load_env if name == "load_env" else _do_nothing
        if module == __name__ or not module.startswith(("envpool_svc.", "envpool_workers.")):
            return super().find_class(module, name)
        if name in ("Crash", "Layout", "Field"):
            return types.SimpleNamespace
        moved = {"Entry": crashes.Entry, "Registrations": Registrations}.get(name) or find_ours(name)
        return moved or super().find_class(module, name)


def _load(data: bytes) -> Any:
    return _Format1Unpickler(io.BytesIO(data)).load()
