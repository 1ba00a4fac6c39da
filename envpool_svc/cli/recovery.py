"""What a run's files say about its env, and how a Minari dataset gets that env back.

Such files get published, so they hold no secret and no absolute path. Datasets name `make` as their entry
point, so its module, name and arguments must stay as they are. Nothing here is public.
"""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import json
import os
import sys
import uuid
from pathlib import Path
from typing import Any

from envpool_svc.cli._sources import Source, build
from envpool_svc.objects.summaries import is_public


def split_kwargs(env_kwargs: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """Return the arguments that may be stored, and the names of the others."""
    withheld = [name for name, value in env_kwargs.items() if not is_public(value, name)]
    return {name: value for name, value in env_kwargs.items() if name not in withheld}, withheld


def without_folder(text: str | None) -> str | None:
    """Return ENV or `--policy` without the folders of a file."""
    file, _, name = (text or "").rpartition(":")
    return f"{os.path.basename(file)}:{name}" if file else text


def env_spec_json(options: argparse.Namespace, spec: str | None) -> str:
    """Return the EnvSpec, as JSON, from which `gymnasium.make` builds the run's env 0, which has `spec`."""
    from gymnasium.envs.registration import EnvSpec

    source = Source.of_env(options.env, python=options.python)
    stored, withheld = split_kwargs(options.env_kwargs)
    # The spec of what a factory made is not used, since it misses whatever else the factory did to the env.
    if spec is not None and not (source.module or source.python or withheld):
        fields = json.loads(spec)
        if options.video and "render_mode" not in stored:
            fields["kwargs"].pop("render_mode", None)
        if is_public([part["kwargs"] for part in (fields, *fields["additional_wrappers"])]):
            return json.dumps(fields)
    name = uuid.uuid4().hex
    with contextlib.suppress(OSError):
        _note(name).parent.mkdir(parents=True, exist_ok=True)
        _note(name).write_text(json.dumps(vars(source) | {"folder": source.folder or os.getcwd()}))
    about: dict[str, Any] = {"note": name, "withheld": withheld, "module": os.path.basename(source.module)}
    about |= {"name": without_folder(source.name), "is_external": bool(source.python)}
    return EnvSpec(
        "envpool-run/Recorded-v0",
        entry_point=f"{__name__}:{make.__name__}",
        kwargs={"envpool_source": about, **stored},
        order_enforce=False,
        disable_env_checker=True,
    ).to_json()


def make(envpool_source: dict[str, Any], envpool_python: str = "", **kwargs: Any) -> Any:
    """Build a recorded env. Its code is looked for where it was when recorded, or else in this directory.

    Raises:
        TypeError: an argument that was withheld from the dataset is not given, or else `envpool_python`,
            which stands for `--python` on another machine.
        FileNotFoundError: the env's file is in neither place.
    """
    from envpool_svc.envs.internal import adapt

    # Release 0.1.0 stored the folder and the file's whole path in the dataset, and had no note.
    source = Source(envpool_source["name"], envpool_source["module"], envpool_source.get("folder", ""))
    with contextlib.suppress(OSError, KeyError):
        source = Source(**json.loads(_note(envpool_source["note"]).read_text()))
    source = dataclasses.replace(source, python=envpool_python or source.python)
    missing = [name for name in envpool_source.get("withheld", ()) if name not in kwargs]
    if envpool_source.get("is_external") and not source.python:
        missing.append("envpool_python")
    if missing:
        raise TypeError(
            f"The dataset does not hold {', '.join(missing)}, which might be a secret or a local path. "
            f"Call recover_environment({', '.join(f'{name}=...' for name in missing)})."
        )
    file = os.path.basename(source.module) if source.module.lower().endswith(".py") else ""
    if not (source.folder and os.path.exists(os.path.join(source.folder, file))):
        if file and not os.path.isfile(file):
            raise FileNotFoundError(
                f"This dataset's env is in {file!r}. Change to the folder that has that file."
            )
        module = os.path.abspath(file) if file else source.module
        source = dataclasses.replace(source, module=module, folder=os.getcwd())
    before = list(sys.path)
    try:
        sys.path.append(source.folder)
        return adapt(build(source.load(), 0, kwargs))
    finally:
        # The caller's own imports keep their order, and the env's later ones still find its siblings.
        sys.path[:] = [*before, *(entry for entry in sys.path if entry not in before)]


def _note(name: str) -> Path:
    """Return the user's own file that says where a dataset's env was."""
    state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    return Path(state, "envpool-svc", "sources", os.path.basename(name))
