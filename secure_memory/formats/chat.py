"""Plain chat messages in the shapes of OpenAI's and Anthropic's APIs, as JSON or JSON Lines.

A file is a series of JSON values. Each is a record or an array of records, and a record is a message or a
conversation: an object with a list of messages.
"""

from collections.abc import Iterator
from datetime import datetime
from typing import Any

from secure_memory.errors import InvalidInput
from secure_memory.formats.json_cursor import JsonCursor
from secure_memory.formats.naming import Found, Namer
from secure_memory.formats.text import TextFile
from secure_memory.formats.times import read_time

_LIST_KEYS = ("messages", "input", "output")
_SESSION_KEYS = ("session", "session_id", "sessionId", "conversation_id", "conversationId")
_TIME_KEYS = ("at", "timestamp", "created_at", "createdAt", "create_time", "created", "sent_at", "datetime", "ts")
_ITEM_TYPES = ("reasoning", "item_reference", "compaction")
_ITEM_TYPE_ENDINGS = ("_call", "_call_output", "_approval_request", "_approval_response", "_list_tools")


def read_chat(file: TextFile, namer: Namer) -> Iterator[Found]:
    # A conversation may name its session after its messages. So one cursor reads each record's outline,
    # and a second follows it into the conversations.
    leader, follower = JsonCursor(file), JsonCursor(file)

    def found(cursor: JsonCursor, raw: dict[str, Any], outer_session: object = None) -> Found:
        file.report(cursor.bytes_read)
        session = _first(raw, _SESSION_KEYS, outer_session)
        try:
            return namer.found(raw, session=session, id=_first(raw, ("id",)), at=_time(raw), line=cursor.record_line)
        except InvalidInput as error:
            raise cursor.error(error) from None

    for _ in _records(leader):
        offset = leader.offset
        record = leader.outline(_LIST_KEYS)
        has_lists = isinstance(record, dict) and list in map(type, map(record.get, _LIST_KEYS))
        if has_lists:
            follower.skip_to(offset)
        if _is_message(record):
            yield found(leader, follower.value() if has_lists else record)
        elif has_lists:
            for raw in _listed_messages(follower):
                yield found(follower, raw, _first(record, _SESSION_KEYS))
        else:
            raise leader.error("This is neither a message with a `role` nor an object with a list of `messages`.")


def _records(cursor: JsonCursor) -> Iterator[None]:
    for _ in cursor.documents():
        if cursor.peek() == "[":
            yield from cursor.items()
        else:
            yield


def _listed_messages(cursor: JsonCursor) -> Iterator[dict[str, Any]]:
    for key in cursor.members():
        if key in _LIST_KEYS and cursor.peek() == "[":
            for _ in cursor.items():
                item = cursor.value()
                # The Responses API keeps gaining types of item, so any type will do in its own lists.
                if not (_is_message(item) or (key != "messages" and _word(item, "type"))):
                    raise cursor.error("This is not a message with a `role`.")
                yield item
        elif cursor.value() is not None and key == "messages":
            raise cursor.error("`messages` must be a list.")


def _is_message(value: object) -> bool:
    if _word(value, "role"):
        return True
    item_type = _word(value, "type")
    return item_type in _ITEM_TYPES or item_type.endswith(_ITEM_TYPE_ENDINGS)


def _word(value: object, key: str) -> str:
    word = value.get(key) if isinstance(value, dict) else None
    return word.strip().lower() if isinstance(word, str) else ""


def _first(record: dict[str, Any], keys: tuple[str, ...], default: object = None) -> object:
    for key in keys:
        if (value := record.get(key)) is not None and value != "":
            return value
    return default


def _time(raw: dict[str, Any]) -> datetime | None:
    value = _first(raw, _TIME_KEYS)
    if value is None:
        date, time = _first(raw, ("date",)), _first(raw, ("time",))
        value = f"{date} {time}" if date and time else _first(raw, ("date", "time"))
    return None if value is None else read_time(value)
