"""Conversations in the account exports of ChatGPT and Claude.ai, with all their branches."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from secure_memory.formats.chat import Record, count_fields, first, listed, time_of, word
from secure_memory.formats.json_cursor import JsonCursor
from secure_memory.formats.naming import Found, Namer, digest
from secure_memory.formats.notices import Notice, Reading
from secure_memory.formats.text import error_at, located
from secure_memory.formats.times import read_time

_ID_KEYS = ("conversation_id", "uuid", "id")
# A conversation longer than this is put in order piece by piece.
_HELD_CHARS = 8 * 2**20


class _Node(NamedTuple):
    parent: str
    children: list[object]
    message: Record | None
    line: int


def read_claude(outline: Record, cursor: JsonCursor, namer: Namer, reading: Reading) -> Iterator[Found]:
    count_fields(outline, ["chat_messages", *_ID_KEYS], reading)
    session = first(outline, _ID_KEYS)
    for _, raw in listed(cursor, ["chat_messages"]):
        if not word(raw, "sender"):
            raise cursor.error("This is not a message with a `sender`.")
        session = _unnamed(outline, raw, namer.name, cursor.record_line) if session is None else session
        at = time_of(raw, time_of(outline))
        yield namer.found(raw, session=session, id=first(raw, ("uuid", "id")), at=at, line=cursor.record_line)


def read_chatgpt(outline: Record, cursor: JsonCursor, namer: Namer, reading: Reading) -> Iterator[Found]:
    """A node's message is kept without the node, whose `children` change as the conversation grows."""
    count_fields(outline, ["mapping", *_ID_KEYS], reading)
    reading.counts[Notice.DO_NOT_REMEMBER] += outline.get("is_do_not_remember") is True
    session = first(outline, _ID_KEYS)
    for nodes in _held_nodes(cursor, namer.name):
        for name, (_, _, raw, line) in _in_tree_order(nodes):
            if raw is not None:
                session = _unnamed(outline, raw, namer.name, line) if session is None else session
                # Hidden messages have no time, or the time 0.
                at = time_of(raw) or time_of(outline) or None
                yield namer.found(raw, session=session, id=first(raw, ("id",), name), at=at, line=line)


def _unnamed(outline: Record, opening: Record, file_name: str, line: int) -> str:
    """A session for a conversation without an id. Its title and its place in the file change between exports."""
    if not (started := time_of(outline)):
        return digest(opening)
    with located(file_name, line):
        return digest(read_time(started).timestamp(), first(opening, ("uuid", "id"), opening))


def _held_nodes(cursor: JsonCursor, file_name: str) -> Iterator[dict[str, _Node]]:
    for key in cursor.members():
        if key != "mapping":
            cursor.value()
            continue
        nodes: dict[str, _Node] = {}
        start = cursor.offset
        for name in cursor.members():
            line, node = cursor.line, cursor.value()
            if not isinstance(node, dict) or not isinstance(node.get("message"), dict | None):
                raise error_at(file_name, line, "This is not a node of a ChatGPT conversation.")
            if name in nodes or cursor.offset - start > _HELD_CHARS:
                yield nodes
                nodes, start = {}, cursor.offset
            children = node["children"] if isinstance(node.get("children"), list) else []
            nodes[name] = _Node(str(node.get("parent")), children, node.get("message"), line)
        yield nodes


def _in_tree_order(nodes: dict[str, _Node]) -> Iterator[tuple[str, _Node]]:
    """Each branch in one run after its parent, since exports list their nodes in any order. Empties `nodes`."""
    rank = {str(child): number for node in nodes.values() for number, child in enumerate(node.children)}
    below = defaultdict(list)
    for name in sorted(nodes, key=lambda name: rank.get(name, 0)):
        below[nodes[name].parent].append(name)
    roots = [name for name, node in nodes.items() if node.parent not in nodes]
    # Nodes whose parents form a circle have no root, and come last.
    waiting = [*roots, *nodes][::-1]
    while waiting:
        if (name := waiting.pop()) in nodes:
            yield name, nodes.pop(name)
            waiting += reversed(below[name])
