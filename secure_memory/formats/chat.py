"""Plain chat messages as OpenAI, Anthropic and LangChain shape them, and what the other readers share with them."""

import re
from collections import defaultdict
from collections.abc import Collection, Container, Iterator, Mapping
from typing import Any

from secure_memory.formats.json_cursor import JsonCursor
from secure_memory.formats.naming import Found, Namer, Notice, Reading
from secure_memory.formats.text import error_at
from secure_memory.formats.times import seconds_of

Record = dict[str, Any]

LIST_KEYS = ("messages", "input", "output")
SESSION_KEYS = ("session", "session_id", "sessionId", "conversation_id", "conversationId")
_TIME_KEYS = ("at", "timestamp", "created_at", "createdAt", "create_time", "created", "sent_at", "datetime", "ts")
_PROMPT_KEYS = ("system", "instructions", "input")
_ITEM_TYPES = ("reasoning", "item_reference", "compaction")
_ITEM_TYPE_ENDINGS = ("_call", "_call_output", "_approval_request", "_approval_response", "_list_tools")
_LANGCHAIN_TYPE = re.compile("(human|ai|system|tool|function|chat|generic)(message(chunk)?)?")


def is_message(value: object) -> bool:
    if word(value, "role"):
        return True
    item_type = word(value, "type")
    return item_type in _ITEM_TYPES or item_type.endswith(_ITEM_TYPE_ENDINGS) or bool(_langchain_fields(value))


def _langchain_fields(value: object) -> Record | None:
    """Of a message as `model_dump`, `messages_to_dict` or `dumpd` writes it."""
    # Claude Code has lines of the type `system` too.
    if not isinstance(value, dict) or "type" not in value or not value.keys().isdisjoint(("subtype", "uuid")):
        return None
    kind, fields = word(value, "type"), value if "content" in value else value.get("data")
    if kind == "constructor" and isinstance(path := value.get("id"), list) and path:
        kind, fields = str(path[-1]).lower(), value.get("kwargs")
    return fields if isinstance(fields, dict) and "content" in fields and _LANGCHAIN_TYPE.fullmatch(kind) else None


def read_message(raw: Record, namer: Namer, line: int, outer_session: object = None, outer_at: object = None) -> Found:
    session, own_id = first(raw, SESSION_KEYS, outer_session), first(_langchain_fields(raw) or raw, ("id",))
    return namer.found(raw, session=session, id=own_id, at=time_of(raw, outer_at), line=line)


def is_completion(value: object) -> bool:
    choices = value.get("choices") if isinstance(value, dict) else None
    return isinstance(choices, list) and any(
        isinstance(each, dict) and is_message(each.get("message")) for each in choices
    )


def read_completion(record: Record, namer: Namer, reading: Reading, line: int) -> Iterator[Found]:
    count_fields(record, ["choices", "id", *_TIME_KEYS, *SESSION_KEYS], reading)
    session, name = first(record, SESSION_KEYS), first(record, ("id",))
    for number, choice in enumerate(record["choices"]):
        if not isinstance(choice, dict) or not is_message(choice.get("message")):
            raise error_at(namer.name, line, "One of the `choices` has no `message` with a `role`.")
        own_id = f"{name}/{number}" if name and number else name
        yield namer.found(choice["message"], session=session, id=own_id, at=time_of(record), line=line)


def read_conversation(outline: Record, cursor: JsonCursor, namer: Namer, reading: Reading) -> Iterator[Found]:
    """An object with lists of messages, such as a request's body."""
    lists = [key for key in LIST_KEYS if isinstance(outline.get(key), list)]
    if outline.get("messages") is not None and "messages" not in lists:
        raise cursor.error("`messages` must be a list.")
    prompts = [key for key in _PROMPT_KEYS if outline.get(key) and key not in lists]
    reading.counts[Notice.PROMPTS] += len(prompts)
    count_fields(outline, [*lists, *prompts, *SESSION_KEYS], reading)
    at = time_of(outline) if seconds_of(time_of(outline)) else None
    for key, item in listed(cursor, lists):
        # The Responses API keeps gaining types of item, so any type will do in its own lists.
        if not (is_message(item) or (key != "messages" and word(item, "type"))):
            raise cursor.error("This is not a message with a `role`.")
        yield read_message(item, namer, cursor.record_line, first(outline, SESSION_KEYS), at)


def listed(cursor: JsonCursor, keys: Collection[str]) -> Iterator[tuple[str, Any]]:
    """Consume an object, and yield the items of the lists under these keys."""
    return ((key, cursor.value()) for key in cursor.under(keys) for _ in cursor.items())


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


def top_down(parents: Mapping[str, str | None]) -> list[str]:
    """Each name after its parent. Those whose parents form a circle are left out."""
    below = defaultdict(list)
    for name, parent in parents.items():
        below[parent].append(name)
    order = [name for name, parent in parents.items() if parent not in parents]
    for name in order:
        order.extend(below.get(name, ()))
    return order


def abandoned(parents: Mapping[str, str | None], ranks: Mapping[str, float], rivals: Container[str]) -> set[str]:
    """The messages of a tree that were edited away or regenerated.

    Of rivals with one parent, that with the highest rank at or below it stays, and among equals the last.
    """
    order, best = top_down(parents), dict(ranks)
    for name in reversed(order):
        if name in best and (parent := parents[name]) is not None:
            best[parent] = max(best[name], best.get(parent, 0))
    forks = defaultdict(list)
    for name in order:
        if name in rivals and parents[name] is not None:
            forks[parents[name]].append(name)
    gone: set[str] = set()
    for names in forks.values():
        gone.update(names)
        gone.remove(max(reversed(names), key=lambda name: best.get(name, 0)))
    for name in order:
        if parents[name] in gone:
            gone.add(name)
    return gone
