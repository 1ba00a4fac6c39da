"""What a worker's steps send to the parent outside the segment: objects and whole infos."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from envpool_svc.protocol import LAST_OBSERVATION, WHOLE_INFO, Key
from envpool_svc.protocol.infos import pack_numbers
from envpool_svc.protocol.messages import InfoKeys, Objects, pack
from envpool_svc.specs.internal import Mismatch, value_text

_MAX_INFO_KEYS = 256


class Outbox:
    """Pickles each value at once, before the env can change it, and sends them all at `flush`.

    Attributes:
        emit: sends any message at once.
        writes: the values that wait, each with its column and env.
        sends_whole_infos: whether the parent wants whole infos of any row.
        holding: the rows for which the parent may hold a whole info that is not empty.
        info_keys: the info keys that the parent has been told of.
    """

    def __init__(self, emit: Callable[[Any], None], envs: range) -> None:
        self.emit, self._envs = emit, envs
        self.writes: list[tuple[Key | None, int, bytes]] = []
        self.sends_whole_infos = self._sends_for_all = False
        self._leased: set[int] = set()
        self.holding: set[int] = set()
        self._holding_final: set[int] = set()  # The same, for the info of an episode's end.
        self.info_keys: set[object] = set()

    def put(self, key: Key, row: int, value: object, label: Key | None = None) -> None:
        """Send a value for a column of objects. Raise Mismatch, at `label`, if it cannot be pickled."""
        try:
            self.writes.append((key, self._envs[row], b"" if value is None else pack(value)))
        except Exception as error:
            found = f"{value_text(value)}: {error}"
            raise Mismatch("a value that the side channel can carry", found, label or key) from None

    def send_whole_infos(self, wanted: bool) -> None:
        """Choose whether to send whole infos of the rows that are not leased."""
        self._sends_for_all, self.sends_whole_infos = wanted, wanted or bool(self._leased)
        if wanted:
            for row in range(len(self._envs)):
                self.resend_info(row)

    def set_leased(self, row: int, is_leased: bool) -> None:
        """Say whether a lease has the row. Its holder wants whole infos, even if nobody else does."""
        if is_leased:
            self._leased.add(row)
        elif row in self._leased:
            self._leased.remove(row)
            if not self._sends_for_all:
                self.holding.discard(row)
        self.sends_whole_infos = self._sends_for_all or bool(self._leased)

    def whole_info(self, row: int, info: dict[str, Any]) -> None:
        """Send an info dict if whole infos are wanted, but nothing while it stays empty."""
        if info and (self._sends_for_all or row in self._leased):
            if numbers := pack_numbers(info):
                self.writes.append((WHOLE_INFO, self._envs[row], numbers))
            else:
                self.put(WHOLE_INFO, row, info, ("info",))
            self.holding.add(row)
        elif row in self.holding:
            self.put(WHOLE_INFO, row, None)
            self.holding.remove(row)

    def resend_info(self, row: int) -> None:
        """Send the row's next info even if it is empty, because what the parent holds is not known."""
        if self._sends_for_all or row in self._leased:
            self.holding.add(row)
            self._holding_final.add(row)

    def keep_finals(self, row: int, has_objects: bool) -> None:
        """Have the parent copy the row's objects and whole info to their final columns."""
        has_info = row in self.holding
        if has_info or has_objects or row in self._holding_final:
            self.writes.append((None, self._envs[row], b""))
            (self._holding_final.add if has_info else self._holding_final.discard)(row)

    def last_observation(self, row: int, observation: object) -> None:
        """Send the faces an episode's last observation as the object that it is. None is a lost one."""
        if self._sends_for_all:
            self.put(LAST_OBSERVATION, row, observation, ("observation",))

    def note_info_keys(self, info: dict[str, Any]) -> None:
        """Tell the parent of keys that it has not heard of, for the schema's list of undeclared ones."""
        if new := [key for key in info if key not in self.info_keys][: _MAX_INFO_KEYS - len(self.info_keys)]:
            self.info_keys.update(new)
            self.emit(InfoKeys([str(key) for key in new]))

    def drop(self, row: int) -> None:
        """Forget what a row that has failed was going to send."""
        self.writes[:] = [write for write in self.writes if write[1] != self._envs[row]]

    def flush(self) -> None:
        """Send what waits."""
        self.emit(Objects(self.writes.copy()))
        self.writes.clear()
