"""Who is signed in. Sessions live in this process's memory alone, and a credential never goes back to the browser."""

import secrets
import threading
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from hashlib import sha256

from secure_memory import clock

COOKIE = "secure_memory_console"
IDLE = timedelta(minutes=15)
MOST_SESSIONS, MOST_FOR_A_CREDENTIAL = 1000, 8


@dataclass(slots=True, repr=False)
class Session:
    """`notice` is shown once, on the next page. `progress` is that of the long step under way."""

    key: bytes
    token: str
    tenant: str
    active_at: datetime
    csrf_token: str = field(default_factory=secrets.token_urlsafe)
    notice: str | None = None
    progress: tuple[int, int] | None = None

    @property
    def seconds_left(self) -> float:
        return (self.active_at + IDLE - clock.now()).total_seconds()

    def note_activity(self, seconds_ago: int = 0) -> None:
        self.active_at = max(self.active_at, clock.now() - timedelta(seconds=seconds_ago))

    def note_progress(self, done: int, total: int) -> None:
        self.progress = (done, total) if done < total else None


class Sessions:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._by_key: dict[bytes, Session] = {}

    def begin(self, token: str, tenant: str) -> str:
        """Return the cookie's value. At a bound the idlest session ends, the credential's own before anyone else's."""
        cookie = secrets.token_urlsafe()
        with self._lock:
            live = sorted(self._by_key.values(), key=lambda session: session.active_at)
            own = [session for session in live if session.token == token]
            if len(own) >= MOST_FOR_A_CREDENTIAL or len(live) >= MOST_SESSIONS:
                del self._by_key[(own or live)[0].key]
            self._by_key[_key(cookie)] = Session(_key(cookie), token, tenant, clock.now())
        return cookie

    def find(self, cookie: str) -> Session | None:
        with self._lock:
            self._by_key = {key: session for key, session in self._by_key.items() if session.seconds_left > 0}
            return self._by_key.get(_key(cookie))

    def end(self, session: Session) -> None:
        with self._lock:
            self._by_key.pop(session.key, None)


def _key(cookie: str) -> bytes:
    """Looking up a digest leaks nothing of the cookie through timing."""
    return sha256(cookie.encode()).digest()
