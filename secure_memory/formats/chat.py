"""Plain chat messages in the shapes of OpenAI's and Anthropic's APIs, and what the other readers share with them."""

from collections.abc import Collection, Iterator
from typing import Any

from secure_memory.formats.json_cursor import JsonCursor
from secure_memory.formats.naming import Found, Namer
from secure_memory.formats.notices import Notice, Reading

Record = dict[str, Any]

LIST_KEYS = ("messages", "input", "output")
SESSION_KEYS = ("session", "session_id", "sessionId", "conversation_id", "conversationId")
_TIME_KEYS = ("at", "timestamp", "created_at", "createdAt", "create_time", "created", "sent_at", "datetime", "ts")
_PROMPT_KEYS = ("system", "instructions", "input")
_ITEM_TYPES = ("reasoning", "item_reference", "compaction")
_ITEM_TYPE_ENDINGS = ("_call", "_call_output", "_approval_request", "_approval_response", "_list_tools")


def is_message(value: object) -> bool:
    if word(value, "role"):
        return True
    item_type = word(value, "type")
    return item_type in _ITEM_TYPES or item_type.endswith(_ITEM_TYPE_ENDINGS)


def read_message(raw: Record, namer: Namer, line: int, outer_session: object = None) -> Found:
    session = first(raw, SESSION_KEYS, outer_session)
    return namer.found(raw, session=session, id=first(raw, ("id",)), at=time_of(raw), line=line)


def read_conversation(outline: Record, cursor: JsonCursor, namer: Namer, reading: Reading) -> Iterator[Found]:
    """An object with lists of messages, such as a request's body."""
    lists = [key for key in LIST_KEYS if isinstance(outline.get(key), list)]
    if outline.get("messages") is not None and "messages" not in lists:
        raise cursor.error("`messages` must be a list.")
    prompts = [key for key in _PROMPT_KEYS if outline.get(key) and key not in lists]
    reading.counts[Notice.PROMPTS] += len(prompts)
    count_fields(outline, [*lists, *prompts, *SESSION_KEYS], reading)
    for key, item in listed(cursor, lists):
        # The Responses API keeps gaining types of item, so any type will do in its own lists.
        if not (is_message(item) or (key != "messages" and word(item, "type"))):
            raise cursor.error("This is not a message with a `role`.")
        yield read_message(item, namer, cursor.record_line, first(outline, SESSION_KEYS))


def listed(cursor: JsonCursor, keys: Collection[str]) -> Iterator[tuple[str, Any]]:
    """Consume an object, and yield the items of the lists under these keys."""
    for key in cursor.members():
        if key in keys:
            for _ in cursor.items():
                yield key, cursor.value()
        else:
            cursor.value()


def count_fields(outline: Record, used: Collection[str], reading: Reading) -> None:
    reading.counts[Notice.FIELDS] += sum(key not in used and value is not None for key, value in outline.items())


def word(value: object, key: str) -> str:
    found = value.get(key) if isinstance(value, dict) else None
    return found.strip().lower() if isinstance(found, str) else ""


def first(record: Record, keys: tuple[str, ...], default: object = None) -> object:
    for key in keys:
        if (value := record.get(key)) is not None and value != "":
            return value
    return default


def time_of(raw: Record, default: object = None) -> object:
    if (value := first(raw, _TIME_KEYS)) is not None:
        return value
    date, time = first(raw, ("date",)), first(raw, ("time",))
    return f"{date} {time}" if date and time else first(raw, ("date", "time"), default)
