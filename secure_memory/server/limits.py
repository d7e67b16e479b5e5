"""What a tenant's agents may use: a rate and a number of requests on this node, and bytes a day on all nodes."""

import threading
import time

from secure_memory._base import clock
from secure_memory.errors import QuotaExceeded, RateLimited, Refused
from secure_memory.server.settings.model import Allowance
from secure_memory.vault import Vault

SETTLE_SECONDS = 2.0
_REFUSALS_CHECKED, _REFUSAL_SECONDS, _MOST_REFUSED = 10, 10.0, 50_000
_DAY_SECONDS = 86_400


def _refusal(error: RateLimited, seconds: float) -> RateLimited:
    error.retry_after_seconds = seconds
    return error


class Refusals:
    """A refused credential costs a commit and a lasting event, so one that keeps coming is answered from memory."""

    def __init__(self) -> None:
        self._by_key: dict[int, tuple[int, type[Refused], str]] = {}
        self._since = time.monotonic()

    def note(self, key: int, refusal: Refused) -> None:
        if len(self._by_key) < _MOST_REFUSED:
            self._by_key[key] = self._by_key.get(key, (0,))[0] + 1, type(refusal), str(refusal)

    def repeat(self, key: int) -> None:
        if (now := time.monotonic()) > self._since + _REFUSAL_SECONDS:
            self._by_key, self._since = {}, now
        if (earlier := self._by_key.get(key)) and earlier[0] >= _REFUSALS_CHECKED:
            raise earlier[1](earlier[2])


class Account:
    """One tenant's use of this node."""

    def __init__(self, tenant_id: str, name: str, allowance: Allowance) -> None:
        self.name, self._allowance = name, allowance
        self._burst = allowance.burst or max(1.0, allowance.requests_per_second)
        self._tokens, self._filled_at = self._burst, time.monotonic()
        self.quota = Quota(tenant_id, allowance.bytes_per_day) if allowance.bytes_per_day else None

    def charge_request(self, under_way: int) -> None:
        """Called on the event loop. A refusal costs nothing."""
        if 0 < self._allowance.concurrent_requests <= under_way:
            raise _refusal(RateLimited("The tenant has as many requests under way as its limit allows."), 1)
        if rate := self._allowance.requests_per_second:
            now = time.monotonic()
            self._tokens, self._filled_at = min(self._burst, self._tokens + (now - self._filled_at) * rate), now
            if self._tokens < 1:
                raise _refusal(RateLimited(), (1 - self._tokens) / rate)
            self._tokens -= 1


class Quota:
    """Each node counts for itself, and every few seconds adds its count to one row that all nodes share."""

    def __init__(self, tenant_id: str, bytes_per_day: int) -> None:
        self._tenant_id, self._most = tenant_id, bytes_per_day
        self._lock, self._settling = threading.Lock(), threading.Lock()
        self._day = 0
        # The row as last seen, what this node has stored since, and what it is storing now.
        self._shared = self.unsettled = self._reserved = 0
        self._settled_at: float | None = None

    def reserve(self, vault: Vault, size: int) -> None:
        """Raise unless the day has room. `release` must follow."""
        if self._settled_at is None or time.monotonic() - self._settled_at > 2 * SETTLE_SECONDS:
            self.settle(vault, wait=self._settled_at is None)
        with self._lock:
            seconds_left = self._turn_day()
            if self._shared + self.unsettled + self._reserved + size > self._most:
                cause = f"This would take the tenant beyond its quota of {self._most} bytes a day."
                raise _refusal(QuotaExceeded(cause), seconds_left)
            self._reserved += size

    def release(self, size: int, *, is_spent: bool) -> None:
        with self._lock:
            self._reserved -= size
            self.unsettled += size * is_spent

    def settle(self, vault: Vault, *, wait: bool = True) -> None:
        if not self._settling.acquire(wait):
            return
        try:
            with self._lock:
                self._turn_day()
                day, added = self._day, self.unsettled
            total = vault.count_usage(self._tenant_id, day, added)
            with self._lock:
                if day == self._day:
                    self._shared = self._shared + added if total is None else total
                    self.unsettled -= added
            self._settled_at = time.monotonic()
        finally:
            self._settling.release()

    def _turn_day(self) -> float:
        """Returns the seconds until midnight in UTC."""
        day, seconds = divmod(clock.now().timestamp(), _DAY_SECONDS)
        if day != self._day:
            self._day, self._shared, self.unsettled = int(day), 0, 0
        return _DAY_SECONDS - seconds
