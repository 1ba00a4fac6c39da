"""Opens the crash programs of format 1, which import `Crash` from here and name modules that have moved."""

from __future__ import annotations

import base64
import dataclasses
import re
import types
import zlib
from typing import Any

from envpool_svc.envs.snapshots import load_stored
from envpool_svc.protocol.messages import pack
from envpool_svc.runner import crashes, saving


class Crash:
    """What a program of format 1 calls."""

    @staticmethod
    def decode(text: str) -> crashes.CrashRecord:
        """Return the crash in the program's record."""
        fields = vars(_load(zlib.decompress(base64.b64decode(text))))
        layout = _load(fields.pop("layout"))
        fields["specs"] = pack(dataclasses.replace(layout.description, info=layout.info_spec))
        # Only `sys.path` tells the version of Python, by its entry for the standard library.
        if version := re.search(r"/python(3)(\d+)t?\.zip", " ".join(fields["path"])):
            fields["python"] = ".".join(version.groups())
        return crashes.CrashRecord(**fields).reopened(_load)


def _load_env(env: Any, snapshot: bytes, attributes: list[bytes]) -> None:
    saved = {"attributes": dict(enumerate(attributes)), "generators": None}
    saving.load_env(env, snapshot, saved, trusted=True, is_clone=True)


def _load(data: bytes) -> Any:
    records = dict.fromkeys(("Crash", "Layout", "Field"), types.SimpleNamespace)
    skipped = ("save_env", "check_env", "save_generators", "load_generators")
    saving_calls = dict.fromkeys(skipped, lambda *arguments: None)
    return load_stored(data, records | saving_calls | {"load_env": _load_env})
