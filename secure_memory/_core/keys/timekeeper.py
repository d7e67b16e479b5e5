"""Doubting the wall clock. The keyring keeps the last time that was believed, which no restore puts back."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime, timedelta

from secure_memory._base import clock
from secure_memory._core.keys.decisions import Decided
from secure_memory._core.keys.storage import TIME, KeyringStorage
from secure_memory.errors import ClockDoubted, VaultError

_NOTED_EVERY = timedelta(minutes=10)
# A jump that passes for a pause may cost a tenth of the shortest retention period. A weekly job must always pass,
# and under the usual periods a monthly one.
_SHARE_OF_A_PERIOD, _LEAST_PAUSE_DAYS, MOST_PAUSE_DAYS = 0.1, 8, 35


@dataclass(frozen=True, slots=True)
class Time:
    """`now` is for starting a period, and `reached` for ending one. They differ only while the clock is doubted."""

    now: datetime
    reached: datetime

    @property
    def is_doubted(self) -> bool:
        return self.now != self.reached

    def require_believed(self) -> None:
        if self.is_doubted:
            days = (self.now - self.reached).days
            jump = f"The clock says {clock.now():%Y-%m-%d}, after a jump or a pause of {days} days."
            raise ClockDoubted(f"{jump} Until the time is confirmed, nothing expires and no key is retired.")


class Timekeeper:
    def __init__(
        self, storage: KeyringStorage, decided: Decided, last_sign_of_life: datetime, *, may_write: bool
    ) -> None:
        self._storage, self._decided, self._may_write = storage, decided, may_write
        self._believed = last_sign_of_life
        self._is_kept = False

    def read(self) -> Time:
        now = clock.now()
        if not (self._is_kept and abs(now - self._believed) < _NOTED_EVERY):
            self._load()
            if abs(now - self._believed) > self._longest_pause():
                return Time(max(now, self._believed), min(now, self._believed))
            if abs(now - self._believed) >= _NOTED_EVERY:
                # A full disk must not keep an erasure from starting. The next note makes up for this one.
                with suppress(VaultError):
                    self._keep(now)
        return Time(now, now)

    def confirm(self) -> datetime:
        self._keep(now := clock.now())
        return now

    def begin(self, last_sign_of_life: Callable[[], datetime]) -> None:
        """A keyring that has no time yet starts from when the vault was last seen at work."""
        if not self._load():
            self._keep(max(self._believed, last_sign_of_life()))

    def _load(self) -> bool:
        with suppress(ValueError):
            if self._may_write or not self._is_kept:
                self._believed, self._is_kept = clock.from_micros(int(self._storage.read(TIME) or b"")), True
            return True
        return False

    def _keep(self, moment: datetime) -> None:
        self._believed, self._is_kept = moment, True
        if self._may_write:
            self._storage.write(TIME, str(clock.to_micros(moment)).encode())

    def _longest_pause(self) -> timedelta:
        days = [
            rule.at_most.mean_days * _SHARE_OF_A_PERIOD
            for tenant in self._decided.living
            for purpose in tenant.purposes_ever.values()
            for rule in purpose.retention.values()
            if rule.at_most
        ]
        return timedelta(days=max(_LEAST_PAUSE_DAYS, min([MOST_PAUSE_DAYS, *days])))
