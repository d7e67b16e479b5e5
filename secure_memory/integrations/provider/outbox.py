"""Writes that wait for the vault, in order and within a bound, so that the agent does not."""

import threading
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice, takewhile

from secure_memory._base.logs import log
from secure_memory.errors import (
    Busy,
    Damaged,
    InvalidInput,
    MessageConflict,
    RateLimited,
    SpecialCategoryRefused,
    Unavailable,
    VaultError,
)
from secure_memory.records import NewMessage

_BATCH_MESSAGES = 64
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.05, 5.0
# A quota says to wait until midnight, but an operator may raise it before then.
_LONGEST_HOLD_SECONDS = 60.0
ABOUT_ONE_MESSAGE = (InvalidInput, MessageConflict, SpecialCategoryRefused)


@dataclass(frozen=True, slots=True)
class Parcel:
    """One message, or a whole window for `preserve`."""

    messages: list[NewMessage]
    size_bytes: int
    is_window: bool = False


def code_of(error: Exception) -> str:
    return error.code if isinstance(error, VaultError) else VaultError.code


class Outbox:
    """Its thread lives only while something waits. `send` must be safe to repeat."""

    def __init__(
        self,
        send: Callable[[list[NewMessage], bool], None],
        on_error: Callable[[Exception], None],
        most_parcels: int,
        most_bytes: int,
    ) -> None:
        self._send, self._on_error, self._most_parcels, self._most_bytes = send, on_error, most_parcels, most_bytes
        self._changed, self._hurry = threading.Condition(), threading.Event()
        self._waiting: deque[Parcel] = deque()
        self._dropped: Counter[str] = Counter()
        self._bytes = self._failures = self._accepted = self._finished = 0
        self._is_running = self._is_held = False
        self._shut_because: str | None = None

    def counts(self) -> tuple[int, dict[str, int]]:
        """The messages that wait, and those dropped by reason."""
        with self._changed:
            return sum(len(parcel.messages) for parcel in self._waiting), dict(self._dropped)

    def put(self, parcel: Parcel) -> bool:
        with self._changed:
            is_full = len(self._waiting) >= self._most_parcels or self._bytes + parcel.size_bytes > self._most_bytes
            if is_full or self._shut_because:
                self.count_dropped(self._shut_because or "queue_full", len(parcel.messages))
                return False
            if not self._is_running:
                threading.Thread(target=self._run, name="secure-memory-outbox", daemon=True).start()
                self._is_running = True
            self._waiting.append(parcel)
            self._bytes += parcel.size_bytes
            self._accepted += 1
            return True

    def count_dropped(self, reason: str, messages: int) -> None:
        with self._changed:
            # Once for each reason, so that an outage does not flood the log.
            if reason not in self._dropped:
                log.warning("provider.dropped", reason=reason)
            self._dropped[reason] += messages

    def drain(self, seconds: float, *, is_patient: bool = False) -> bool:
        """Try now, and say whether all that waited is out. Unless patient, stop waiting when a try fails."""
        with self._changed:
            goal, failures = self._accepted, self._failures
            self._hurry.set()
            self._changed.wait_for(
                lambda: self._finished >= goal or (not is_patient and (self._is_held or self._failures > failures + 1)),
                seconds,
            )
            return self._finished >= goal

    def shut(self, reason: str) -> None:
        """Drop what waits, and all that comes later."""
        with self._changed:
            self._shut_because = self._shut_because or reason
            self._finish(len(self._waiting), reason)
            self._hurry.set()

    def _finish(self, parcels: int, dropped_because: str | None) -> None:
        with self._changed:
            for _ in range(min(parcels, len(self._waiting))):
                parcel = self._waiting.popleft()
                self._bytes -= parcel.size_bytes
                self._finished += 1
                if dropped_because:
                    self.count_dropped(dropped_because, len(parcel.messages))
            self._changed.notify_all()

    def _next(self, most: int) -> list[Parcel]:
        with self._changed:
            self._is_running = bool(self._waiting)
            singles = list(takewhile(lambda parcel: not parcel.is_window, islice(self._waiting, most)))
            return singles or list(islice(self._waiting, 1))

    def _run(self) -> None:
        pause, suspects = 0.0, 0
        while batch := self._next(1 if suspects else _BATCH_MESSAGES):
            reason = None
            try:
                self._send([message for parcel in batch for message in parcel.messages], batch[0].is_window)
            except Exception as error:
                self._on_error(error)
                asked = (error.retry_after_seconds or 0.0) if isinstance(error, VaultError) else 0.0
                if isinstance(error, RateLimited) or (isinstance(error, Busy) and asked):
                    self._hold(asked or _LONGEST_PAUSE_SECONDS)
                    continue
                if isinstance(error, Unavailable | Damaged):
                    pause = self._wait_after_failure(max(pause, asked / 2))
                    continue
                if isinstance(error, ABOUT_ONE_MESSAGE) and len(batch) > 1:
                    # A batch is refused whole, so its messages go singly to find the one that is meant.
                    suspects = len(batch)
                    continue
                reason = code_of(error)
            pause, suspects = 0.0, max(0, suspects - 1)
            self._finish(len(batch), reason)

    def _hold(self, seconds: float) -> None:
        """A server that asks for less work is not hurried."""
        with self._changed:
            self._is_held = True
            self._changed.notify_all()
            self._changed.wait_for(lambda: self._shut_because, min(seconds, _LONGEST_HOLD_SECONDS))
            self._is_held = False

    def _wait_after_failure(self, last_pause: float) -> float:
        with self._changed:
            self._failures += 1
            self._changed.notify_all()
        pause = min(max(2 * last_pause, _FIRST_PAUSE_SECONDS), _LONGEST_PAUSE_SECONDS)
        is_hurried = self._hurry.wait(pause)
        self._hurry.clear()
        return 0.0 if is_hurried else pause
