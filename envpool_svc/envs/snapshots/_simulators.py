"""Saves and restores the simulators whose state no pickle of an attribute would hold: MuJoCo and Atari.

MuJoCo's model and data are restored in place, since renderers and named views point into them.

An Atari emulator has two values that ALE's `cloneState` leaves out, and that ALE can neither read nor set:

- The last action. On each frame ALE draws a number, and if that is below `repeat_action_probability`, it
  repeats the last action in the place of the new one. Its generator is in the state, so the number of frames
  that are about to repeat is known. The action is set by playing it up to the first frame that does not.
- Whether the last frame was cut short, which happens when a game computes for long, as Tetris does at its
  start. This is set by running a small program that either ends its frames or does not.

Both are read by trying which values give the same next frames. Playing those would disturb the emulator,
so that happens in a forked process.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import os
import pickle
import re
import struct
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from envpool_svc.errors import EnvPoolError

_ALE_SETTINGS = ("repeat_action_probability", "max_num_frames_per_episode", "frame_skip")
_TWISTER = re.compile(rb"(?:\d+ ){624}\d+")
_CARTRIDGE = slice(32, 64)  # Where a serialised state has the ROM's MD5.
_PADDLE_STEP = 23_000  # How far a paddle moves in one frame at full strength.
_NOOP = (0, 1.0)
_LONG_FRAME = 50_000  # A frame is cut short after 25,000 instructions, each of at least two cycles.
_RAM_START = 0x80
_ENDLESS_FRAME = bytes.fromhex("4c8000")  # Jump to the start.
_SHORT_FRAMES = bytes.fromhex("a902 8500 8502 8502 8502 a900 8500 4c8000")  # Send VSYNC, and jump back.


def is_mujoco(value: object) -> bool:
    """Whether `value` is an MjModel or an MjData."""
    return type(value).__name__ in ("MjModel", "MjData") and "mujoco" in type(value).__module__


def is_simulator(value: object) -> bool:
    """Whether `value` is MuJoCo's model or data, or an Atari emulator."""
    return type(value).__name__ == "ALEInterface" or is_mujoco(value)


def mujoco_arrays(struct: Any) -> Iterator[tuple[str, np.ndarray]]:
    """Yield the arrays of a model or of data, with their names."""
    for name in _fields(struct.__class__):
        if isinstance(value := getattr(struct, name), np.ndarray):
            yield name, value


def reduce_mujoco(struct: Any) -> Any:
    """Return the pickle reduction of a model or of data."""
    # MuJoCo 3.2 has a segmentation fault if it pickles data whose constraint arrays are not yet allocated.
    if hasattr(struct, "efc_JT_rownnz") and struct.efc_JT_rownnz.base is None:
        struct, model = copy.copy(struct), copy.copy(struct.model)
        model.opt.disableflags = 0
        sys.modules["mujoco"].mj_makeConstraint(model, struct)
    return struct.__reduce_ex__(4)


def mujoco_fits(own: Any, saved: Any) -> bool:
    """Whether `saved` can be copied into `own`. It cannot if the env has compiled another model since."""
    if type(own) is not type(saved):
        return False
    own, saved = getattr(own, "model", own), getattr(saved, "model", saved)
    values = ((getattr(own, name), getattr(saved, name)) for name in _fields(own.__class__))
    return all(left == right for left, right in values if isinstance(left, int | bytes))


def copy_mujoco(own: Any, saved: Any, with_model: bool) -> None:
    """Overwrite a model, or data and its model, with one that fits."""
    mujoco = sys.modules["mujoco"]
    if with_model:
        _copy_fields(getattr(own, "model", own), getattr(saved, "model", saved))
    if not hasattr(own, "model"):
        return
    if hasattr(mujoco, "mj_copyData"):
        mujoco.mj_copyData(own, own.model, saved)
        return
    # Older releases lack that function. The arrays of contacts get their sizes from the saved positions.
    own.time = saved.time
    for resize in (mujoco.mj_collision, mujoco.mj_makeConstraint, None):
        for name, array in mujoco_arrays(own):
            if array.shape == np.shape(source := getattr(saved, name)):
                array[...] = source
        if resize:
            resize(own.model, own)


def _copy_fields(own: Any, saved: Any) -> None:
    for name in _fields(own.__class__):
        target, source = getattr(own, name), getattr(saved, name)
        if isinstance(target, np.ndarray):
            if target.tobytes() != source.tobytes():
                target[...] = source
        elif not isinstance(target, int | float | bytes | str):
            _copy_fields(target, source)
        elif target != source:
            setattr(own, name, source)


@functools.cache
def _fields(kind: type) -> list[str]:
    names = [name for name, field in vars(kind).items() if isinstance(field, property)]
    # The signature ties a model to the MjSpec that it was compiled from, and is not pickled.
    return [name for name in names if name[0] != "_" and name != "signature"]


def capture_atari(ale: Any) -> dict[str, Any]:
    """Return the emulator's state, as builtin values. The emulator stays as it is."""
    state = _serialised(ale, include_rng=True)
    saved = {"state": state, "repeats": _count_repeats(ale, state), "settings": _atari_settings(ale)}
    hidden: Any = {"sticky": _NOOP, "is_cut_short": False}
    if saved["repeats"] or _was_long(state):
        hidden = _in_a_fork(lambda: _find_hidden(ale, saved))
    if not hidden:
        raise EnvPoolError("its Atari emulator is in a state that this version of ale-py cannot restore")
    return saved | hidden


def prepare_atari(ale: Any, saved: dict[str, Any]) -> Callable[[], None]:
    """Return the function that puts `ale` in the saved state."""
    if saved["settings"] != (own := _atari_settings(ale)):
        raise EnvPoolError(f"its emulator was saved with {saved['settings']}, and here has {own}")
    # Format 1 holds the state as an object, and does not say whether its frame was cut short.
    saved = {"is_cut_short": False, **saved, "state": _as_bytes(saved["state"])}
    return lambda: _restore_atari(ale, **saved)


def restores_atari(ale: Any, saved: dict[str, Any], restore: Callable[[], object]) -> bool:
    """Whether what `prepare_atari` has returned gives the saved state. The emulator stays as it is."""
    return bool(_in_a_fork(lambda: (restore(), _serialised(ale, True))[1] == _as_bytes(saved["state"])))


def _serialised(ale: Any, include_rng: bool = False) -> bytes:
    return _as_bytes(ale.cloneState(include_rng=include_rng))


def _as_bytes(state: Any) -> bytes:
    state = state if isinstance(state, bytes) else state.__getstate__()
    return state[0] if isinstance(state, tuple) else state  # It is a tuple before ale-py 0.12.


def _set_serialised(ale: Any, state: bytes) -> None:
    ale.restoreState(sys.modules["ale_py"].ALEState(state))


def _atari_settings(ale: Any) -> dict[str, Any]:
    rom = _serialised(ale)[_CARTRIDGE].decode("latin-1")
    return {"rom": rom, **{name: ale.getFloat(name) for name in _ALE_SETTINGS}}


def _count_repeats(ale: Any, state: bytes) -> int:
    """Return how many of the next frames will repeat the last action."""
    probability = ale.getFloat("repeat_action_probability")
    if not 0 < probability < 1:
        return 0
    # The console has a generator too, which comes first.
    *key, position = map(int, _TWISTER.findall(state)[-1].split())
    twister = np.random.MT19937(0)
    twister.state = {"bit_generator": "MT19937", "state": {"key": np.array(key, np.uint32), "pos": position}}
    repeats = 0
    # Each frame draws one number for each of the two players.
    while twister.random_raw(2)[0] / 2**32 < probability:
        repeats += 1
    return repeats


def _find_hidden(ale: Any, saved: dict[str, Any]) -> dict[str, Any] | None:
    """Return hidden values with which the emulator plays its next frames as it does now."""

    def play() -> Iterator[bytes]:
        if ale.game_over():
            ale.reset_game()
        for _ in range(max(saved["repeats"], 1)):
            ale.act(*_NOOP)
            yield _serialised(ale)

    # This keeps the hidden values. It rounds the clock of Pitfall2's sound chip, as each trial will.
    _set_serialised(ale, saved["state"])
    frames = list(play())
    # A serialised state starts with the paddle's position.
    before, after = (struct.unpack_from("<i", data)[0] for data in (saved["state"], frames[0]))
    strength = (abs(after - before) + 0.5) / _PADDLE_STEP
    for is_cut_short in (True, False) if _was_long(saved["state"]) else (False,):
        for action in ale.getLegalActionSet() if saved["repeats"] else ale.getLegalActionSet()[:1]:
            hidden: Any = {"sticky": (action.value, strength), "is_cut_short": is_cut_short}
            _restore_atari(ale, **saved, **hidden)
            if list(play()) == frames:
                return hidden
    return None


def _restore_atari(
    ale: Any, state: bytes, repeats: int, sticky: tuple[int, float], is_cut_short: bool, settings: object
) -> None:
    _set_serialised(ale, state)
    if ale.game_over():
        ale.reset_game()  # A game that is over plays no frames.
    for _ in range(repeats + 1):
        ale.act(*sticky)
    if is_cut_short and not sys.modules["ale_py"].ALEState(state).getEpisodeFrameNumber():
        ale.reset_game()  # This also restores the picture, which shows through in the frames that follow.
    elif is_cut_short or _was_long(_serialised(ale)):
        # The program counter follows the name of the CPU and five registers.
        running = bytearray(state)
        struct.pack_into("<i", running, running.index(b"M6502Low") + len(b"M6502Low") + 5 * 4, _RAM_START)
        _set_serialised(ale, bytes(running))
        for at, byte in enumerate(_ENDLESS_FRAME if is_cut_short else _SHORT_FRAMES):
            ale.setRAM(at, byte)
        ale.act(*sticky)
    _set_serialised(ale, state)


def _was_long(state: bytes) -> bool:
    """Whether the last frame took so many cycles that it, or the one before, was cut short."""
    return bool(struct.unpack_from("<I", state, state.index(b"System") + len(b"System"))[0] >= _LONG_FRAME)


def _in_a_fork(function: Callable[[], object]) -> Any:
    """Return `function()` as a copy of this process computes it, or None if that fails."""
    reading, writing = os.pipe()
    with open(reading, "rb") as answer, open(writing, "wb", buffering=0) as question:
        with warnings.catch_warnings():
            # Python warns of other threads' locks, which the emulator does not take.
            warnings.simplefilter("ignore")
            child = os.fork()
        if not child:
            try:
                question.write(pickle.dumps(function()))
            finally:
                os._exit(0)
        question.close()
        with contextlib.suppress(ChildProcessError):
            os.waitpid(child, 0)
        return pickle.loads(data) if (data := answer.read1()) else None
