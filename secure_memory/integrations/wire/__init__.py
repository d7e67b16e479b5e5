"""What the server and the clients must agree on: failures, the head of an export, and where plain HTTP is safe."""

from contextlib import suppress
from dataclasses import dataclass
from ipaddress import ip_address
from typing import Self

from secure_memory.errors import VaultError

# The header on a 429 or 503 that came before any of the request's work began.
SAFE_TO_REPEAT = "x-safe-to-repeat"


@dataclass(frozen=True, slots=True)
class Failure:
    """The body of every error. `code` is stable; nothing in it repeats the request's body."""

    code: str
    message: str
    hint: str

    @classmethod
    def of(cls, error: VaultError) -> Self:
        return cls(error.code, str(error), error.hint)


@dataclass(frozen=True, slots=True)
class ExportHead:
    """The first line of an export. The events from `first` up to `size` follow, one a line."""

    checkpoint: str
    start: str | None
    first: int
    size: int


def is_loopback(host: str) -> bool:
    """Names are not resolved, since what they resolve to can change."""
    with suppress(ValueError):
        return ip_address(host).is_loopback
    return host == "localhost"
