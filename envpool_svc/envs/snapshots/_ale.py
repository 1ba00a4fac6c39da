"""The state of an Atari emulator, with the sticky action that ALE's own `cloneState` leaves out.

On each frame ALE draws a number, and if that is below `repeat_action_probability`, it repeats the last action
in the place of the new one. It offers no way to read or set that last action. But its generator is in the
state, so the number of frames that are about to repeat is known. The action is read by trying which one gives
those same frames, and set by playing it up to the first frame that does not repeat.
"""

from __future__ import annotations

import re
import struct
from collections.abc import Callable
from typing import Any

import numpy as np

from envpool_svc.errors import EnvPoolError

_SETTINGS = ("repeat_action_probability", "max_num_frames_per_episode", "frame_skip")
_TWISTER = re.compile(rb"(?:\d+ ){624}\d+")
_CARTRIDGE = slice(32, 64)  # Where a serialised state has the ROM's MD5.
_PADDLE_STEP = 23_000  # How far a paddle moves in one frame at full strength.
_NOOP = (0, 1.0)

Action = tuple[int, float]
"""A joystick action, and the strength with which it moves a paddle."""


def capture(ale: Any) -> dict[str, Any]:
    """Return the emulator's state. Its screen may afterwards be a few frames ahead, until the next step."""
    state = ale.cloneState(include_rng=True)
    repeats = _count_repeats(ale, state)
    try:
        sticky = _find_sticky(ale, state, repeats) if repeats else _NOOP
    finally:
        if repeats:
            ale.restoreState(state)
    return {"state": state, "sticky": sticky, "repeats": repeats, "settings": _settings(ale)}


def prepare_restore(ale: Any, saved: dict[str, Any]) -> Callable[[], None]:
    """Return the function that puts `ale` in the saved state."""
    if saved["settings"] != (own := _settings(ale)):
        raise EnvPoolError(f"its emulator was saved with {saved['settings']}, and here has {own}")
    return lambda: _restore(ale, saved["state"], saved["sticky"], saved["repeats"])


def _settings(ale: Any) -> dict[str, Any]:
    rom = ale.cloneState().__getstate__()[_CARTRIDGE].decode("latin-1")
    return {"rom": rom, **{name: ale.getFloat(name) for name in _SETTINGS}}


def _count_repeats(ale: Any, state: Any) -> int:
    """Return how many of the next frames will repeat the last action."""
    probability = ale.getFloat("repeat_action_probability")
    if not 0 < probability < 1:
        return 0
    # The console has a generator too, which comes first.
    *key, position = map(int, _TWISTER.findall(state.__getstate__())[-1].split())
    twister = np.random.MT19937(0)
    twister.state = {"bit_generator": "MT19937", "state": {"key": np.array(key, np.uint32), "pos": position}}
    repeats = 0
    # Each frame draws one number for each of the two players.
    while twister.random_raw(2)[0] / 2**32 < probability:
        repeats += 1
    return repeats


def _find_sticky(ale: Any, state: Any, repeats: int) -> Action:
    """Return an action that acts as the last one does, and leave it as the last one."""
    frames = _play(ale, repeats)
    # A serialised state starts with the paddle's position.
    before, after = (struct.unpack_from("<i", data)[0] for data in (state.__getstate__(), frames[0]))
    strength = (abs(after - before) + 0.5) / _PADDLE_STEP
    for action in ale.getLegalActionSet():
        _restore(ale, state, sticky := (action.value, strength), repeats)
        if _play(ale, repeats) == frames:
            _restore(ale, state, sticky, repeats)
            return sticky
    raise EnvPoolError("the emulator's sticky action cannot be read in this version of ale-py")


def _play(ale: Any, frames: int) -> list[bytes]:
    states = []
    for _ in range(frames):
        ale.act(*_NOOP)
        states.append(ale.cloneState().__getstate__())
    return states


def _restore(ale: Any, state: Any, sticky: Action, repeats: int) -> None:
    ale.restoreState(state)
    for _ in range(repeats + 1):
        ale.act(*sticky)
    ale.restoreState(state)
