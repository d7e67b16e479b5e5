"""The session and id of an imported message, which must come out the same each time its file is read."""

import hashlib
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

from secure_memory import inputs
from secure_memory.errors import InvalidInput
from secure_memory.records import NewMessage, Source


@dataclass(frozen=True, slots=True)
class Found:
    """A message read from a file. Its `id` and `source` are always set."""

    session: str
    message: NewMessage


class Namer:
    """Checks and names the messages of one file, whatever its format."""

    def __init__(self, path: Path) -> None:
        self.positions: dict[str, int] = {}
        self._name, self._stem = path.name, path.stem

    def found(self, raw: dict[str, Any], *, session: object, id: object, at: datetime | None, line: int) -> Found:
        """Raises InvalidInput for anything that the vault would refuse."""
        if not _is_short_text(raw):
            inputs.encode_object(raw, "message")
        session_id = self._stem if session is None else _as_text(session, "session")
        position = self.positions[session_id] = self.positions.get(session_id, 0) + 1
        if position == 1:
            inputs.check_id(
                session_id, "file's name, which stands in for the session," if session is None else "session"
            )
        own_id = f"#{position}" if id is None else _as_text(id, "message id")
        message_id = _fit(f"{session_id}/{own_id}")
        return Found(session_id, NewMessage(raw, message_id, at, Source(self._name, line)))


def _is_short_text(raw: dict[str, Any]) -> bool:
    """Most messages are a few strings far below every limit, and checking those in full takes a third of the time."""
    chars = 0
    for key, value in raw.items():
        if not isinstance(value, str):
            return False
        chars += len(key) + len(value) + 1
    # Neither a character nor the punctuation of a member takes more than six bytes.
    return 6 * chars < min(inputs.MAX_MESSAGE_BYTES, inputs.MAX_VALUES)


def _as_text(value: object, what: str) -> str:
    if isinstance(value, str):
        return value
    # Tools that pass through a table write 7 as 7.0.
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise InvalidInput(f"The {what} must be a string or a number.")
    return str(value)


def _fit(message_id: str) -> str:
    most = inputs.MAX_ID_CHARS
    if len(message_id) <= most:
        return inputs.check_id(message_id, "message id")
    for start in range(0, len(message_id), most):
        inputs.check_id(message_id[start : start + most], "message id")
    suffix = "~" + hashlib.sha256(message_id.encode()).hexdigest()
    return message_id[: most - len(suffix)] + suffix
