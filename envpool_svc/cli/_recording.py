"""`--out`, `--trace` and `--video`: the files that a run writes."""

from __future__ import annotations

import argparse
import contextlib
import importlib.metadata
import io
import json
import math
import platform
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from envpool_svc.cli._outcome import Failure, WrongCall, refusing
from envpool_svc.cli.recovery import split_kwargs, without_folder
from envpool_svc.common import counted
from envpool_svc.pool import AsyncEnvPool
from envpool_svc.specs.internal import value_text

if TYPE_CHECKING:
    from tensordict import TensorDict

_PROVENANCE_FILE = "envpool-run.json"
_OPTIONS = ("seed", "steps", "min_get", "info_keys", "max_restarts", "device")
_NEEDS = {".mp4": ("imageio", "imageio_ffmpeg"), ".gif": ("imageio",)}
_DEFAULT_FPS = 30
# A GIF counts in hundredths of a second, and viewers slow down anything shorter than two.
_SHORTEST_GIF_MILLISECONDS = 20
_GAP, _GAP_GREY = 4, 128

Sink = Callable[["TensorDict"], None]


def provenance(options: argparse.Namespace, pool: AsyncEnvPool) -> dict[str, Any]:
    """Return the options that decide a run's data, and the versions of Python and its packages, as JSON."""
    # All packages, because those that an env imports are seen only in its worker.
    found = [each.metadata for each in importlib.metadata.distributions()]
    # Reversed, since of two installed copies Python imports the first.
    versions = {each["Name"].lower(): each["Version"] for each in reversed(found) if "Name" in each}
    stored, withheld = split_kwargs(options.env_kwargs)
    return {name: getattr(options, name) for name in _OPTIONS} | {
        "env": without_folder(options.env),
        "policy": without_folder(options.policy),
        "env_kwargs": stored,
        "withheld_env_kwargs": withheld,
        "num_envs": pool.num_envs,
        "num_workers": pool.num_workers,
        "versions": {"python": platform.python_version(), **dict(sorted(versions.items()))},
    }


@contextlib.contextmanager
def saving(path: Path, provenance: dict[str, Any], kept: list[str]) -> Iterator[Sink]:
    """Yield the function that saves transitions. At the end, say in `kept` what was saved."""
    from envpool_svc.replay.saved import RunWriter, remove

    with refusing("--out"):
        is_new = not path.exists()
        writer = RunWriter(path)

    def save(transitions: TensorDict) -> None:
        try:
            writer.append(transitions)
        except TypeError as error:
            raise Failure(f"--out: {error}") from error

    try:
        with writer:
            (writer.path / _PROVENANCE_FILE).write_text(json.dumps(provenance, indent=1) + "\n")
            yield save
    finally:
        if writer.rows:
            kept.append(f"{counted(writer.rows, 'transition')} in {path}")
        else:
            # An empty run would refuse the next attempt.
            remove(writer.path)
            (writer.path / _PROVENANCE_FILE).unlink(missing_ok=True)
            if is_new and not any(writer.path.iterdir()):
                writer.path.rmdir()


@contextlib.contextmanager
def tracing(pool: AsyncEnvPool, path: Path, kept: list[str]) -> Iterator[None]:
    """Trace the block. Say so in `kept` only once the file has been written."""
    trace = contextlib.ExitStack()
    trace.enter_context(pool.trace(path))
    try:
        yield
    finally:
        trace.close()
        kept.append(f"Trace in {path}")


def require_writable(path: Path) -> None:
    """Raise unless the format is known, and its packages are installed."""
    if path.suffix.lower() not in _NEEDS:
        raise WrongCall(f"--video takes a name that ends in .mp4 or .gif, not {path.name!r}.")
    for package in _NEEDS[path.suffix.lower()]:
        importlib.import_module(package)


@contextlib.contextmanager
def filming(pool: AsyncEnvPool, options: argparse.Namespace, kept: list[str]) -> Iterator[Sink]:
    """Yield the function that adds a frame after a step. At the end, say in `kept` what was written."""
    import imageio.v2 as imageio

    path, envs, frames = options.video, range(options.video_envs), 0
    if any(mode != "rgb_array" for mode in pool.get_attr("render_mode", envs)):
        raise WrongCall(
            "--video needs an env whose render_mode is 'rgb_array'. Let the factory take a "
            "`render_mode` argument, and pass it on to the env."
        )
    height, width = np.max([_as_rgb(tile).shape[:2] for tile in pool.render(envs)], axis=0).tolist()
    fps = (pool.get_attr("metadata", 0)[0] or {}).get("render_fps") or _DEFAULT_FPS
    # A GIF is made in memory, because imageio repeats a failed write whenever its writer is collected.
    gif = io.BytesIO() if path.suffix.lower() == ".gif" else None
    settings: dict[str, Any] = {"fps": fps, "macro_block_size": 2}
    if gif:
        settings = {"format": ".gif", "duration": max(1000 / fps, _SHORTEST_GIF_MILLISECONDS), "loop": 0}

    def add_frame(transitions: TensorDict | None = None) -> None:
        nonlocal frames
        if frames < options.video_frames:
            writer.append_data(_tiled(pool.render(envs), height, width, is_even=not gif))
            frames += 1

    writer = imageio.get_writer(gif or path.absolute(), mode="I", **settings)
    try:
        add_frame()
        yield add_frame
    finally:
        writer.close()
        try:
            if gif:
                path.write_bytes(gif.getvalue())
            else:
                # ffmpeg's own failure, as on a full disk, shows only when the file is read.
                imageio.get_reader(path.absolute()).close()
        except (OSError, ValueError) as error:
            raise Failure(f"--video: {path} cannot be written: {error}") from error
        limit = " (the limit of --video-frames)" if frames == options.video_frames else ""
        kept.append(f"{counted(frames, 'frame')} in {path}{limit}")


def _tiled(tiles: list[Any], height: int, width: int, is_even: bool) -> np.ndarray:
    """Return one frame with a cell of `height` by `width` for each of `tiles`."""
    columns = math.ceil(math.sqrt(len(tiles)))
    rows = math.ceil(len(tiles) / columns)
    size = [count * (side + _GAP) - _GAP for count, side in ((rows, height), (columns, width))]
    if is_even:
        # H.264 takes only even sizes, and ffmpeg would stretch the picture to get one.
        size = [side + side % 2 for side in size]
    frame = np.full((*size, 3), _GAP_GREY, np.uint8)
    for index, whole in enumerate(tiles):
        top, left = index // columns * (height + _GAP), index % columns * (width + _GAP)
        tile = _as_rgb(whole)[:height, :width]
        frame[top : top + tile.shape[0], left : left + tile.shape[1]] = tile
    return frame


def _as_rgb(frame: Any) -> np.ndarray:
    image = np.atleast_3d(frame) if isinstance(frame, np.ndarray) and frame.ndim in (2, 3) else None
    if image is None or image.dtype != np.uint8 or image.shape[2] not in (1, 3, 4) or not image.size:
        raise Failure(f"--video needs uint8 [height, width, 3] from render(), but got {value_text(frame)}.")
    return image[..., :3]
