"""Conversations in the account exports of ChatGPT and Claude.ai, with all their branches."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from secure_memory.formats.chat import Record, abandoned, count_fields, first, listed, time_of, top_down, word
from secure_memory.formats.json_cursor import JsonCursor
from secure_memory.formats.naming import Found, Namer, Notice, Reading, digest
from secure_memory.formats.text import error_at, located
from secure_memory.formats.times import read_time, seconds_of

_ID_KEYS = ("conversation_id", "uuid", "id")
# What Claude.ai names as the parent of a first message.
_NO_PARENT = "00000000-0000-4000-8000-000000000000"
# A conversation longer than this is put in order piece by piece.
_HELD_CHARS = 8 * 2**20


class _Node(NamedTuple):
    parent: str | None
    children: list[object]
    message: Record | None
    line: int


class _Tree:
    """The links and times of a whole conversation, which may be too long to hold with its messages."""

    def __init__(self, outline: Record, parents: dict[str, str | None], times: dict[str, object]) -> None:
        seconds = {name: found for name, at in times.items() if (found := seconds_of(at))}
        current = str(first(outline, ("current_node", "current_leaf_message_uuid")))
        self.abandoned = abandoned(parents, seconds | {current: math.inf}, parents)
        earliest = times[min(seconds, key=seconds.__getitem__)] if seconds else None
        self._start = time_of(outline) or earliest or first(outline, ("update_time", "updated_at")) or None
        # Hidden messages have no time, or the time 0.
        self._times = times
        for name in top_down(parents):
            times[name] = times[name] or times.get(str(parents[name]))

    def time_of(self, name: str) -> object:
        return self._times.get(name) or self._start


def read_claude(outline: Record, cursor: JsonCursor, namer: Namer, reading: Reading) -> Iterator[Found]:
    count_fields(outline, ["chat_messages", "current_leaf_message_uuid", *_ID_KEYS], reading)
    session = first(outline, _ID_KEYS)
    tree = _claude_tree(
        outline, outline["chat_messages"] or (raw for _, raw in listed(cursor.scout(), ["chat_messages"]))
    )
    for _, raw in listed(cursor, ["chat_messages"]):
        if not word(raw, "sender"):
            raise cursor.error("This is not a message with a `sender`.")
        line, name = cursor.record_line, first(raw, ("uuid", "id"))
        session = _unnamed(outline, raw, namer.name, line) if session is None else session
        at = time_of(raw, tree.time_of(str(name)))
        yield namer.found(raw, session=session, id=name, at=at, line=line, is_abandoned=str(name) in tree.abandoned)


def _claude_tree(outline: Record, messages: Iterable[object]) -> _Tree:
    parents: dict[str, str | None] = {}
    times, is_linked = {}, True
    for raw in messages:
        if isinstance(raw, dict) and (name := first(raw, ("uuid", "id"))) is not None:
            parents[str(name)] = parent = str(first(raw, ("parent_message_uuid",), _NO_PARENT))
            times[str(name)] = time_of(raw)
            # Where a reply has no parent, having none does not make a prompt an edit of the first.
            is_linked &= parent != _NO_PARENT or word(raw, "sender") == "human"
    if not is_linked or set(parents.values()) == {_NO_PARENT}:
        parents = {name: None if parent == _NO_PARENT else parent for name, parent in parents.items()}
    return _Tree(outline, parents, times)


def read_chatgpt(outline: Record, cursor: JsonCursor, namer: Namer, reading: Reading) -> Iterator[Found]:
    """A node's message is kept without the node, whose `children` change as the conversation grows."""
    count_fields(outline, ["mapping", "current_node", *_ID_KEYS], reading)
    reading.counts[Notice.DO_NOT_REMEMBER] += outline.get("is_do_not_remember") is True
    session = first(outline, _ID_KEYS)
    # The outline of a short conversation has all its nodes.
    short = {name: _node(node, 0) for name, node in outline["mapping"].items() if _is_node(node)}
    tree = _chatgpt_tree(outline, [short] if short else _held_nodes(cursor.scout(), namer.name))
    for nodes in _held_nodes(cursor, namer.name):
        for name, (_, _, raw, line) in _in_tree_order(nodes):
            if raw is not None:
                session = _unnamed(outline, raw, namer.name, line) if session is None else session
                own_id, at = first(raw, ("id",), name), time_of(raw) or tree.time_of(name)
                yield namer.found(
                    raw, session=session, id=own_id, at=at, line=line, is_abandoned=name in tree.abandoned
                )


def _chatgpt_tree(outline: Record, pieces: Iterable[dict[str, _Node]]) -> _Tree:
    links, times = {}, {}
    for nodes in pieces:
        for name, node in nodes.items():
            links[name], times[name] = node._replace(message=None), time_of(node.message or {})
    parents = {name: node.parent for name, node in _in_tree_order(links)}
    return _Tree(outline, parents, times)


def _unnamed(outline: Record, opening: Record, file_name: str, line: int) -> str:
    """A session for a conversation without an id. Its title and its place in the file change between exports."""
    if not (started := time_of(outline)):
        return digest(opening)
    with located(file_name, line):
        return digest(read_time(started).timestamp(), first(opening, ("uuid", "id"), opening))


def _held_nodes(cursor: JsonCursor, file_name: str) -> Iterator[dict[str, _Node]]:
    for _ in cursor.under(["mapping"]):
        nodes: dict[str, _Node] = {}
        start = cursor.offset
        for name in cursor.members():
            line, node = cursor.line, cursor.value()
            if not _is_node(node):
                raise error_at(file_name, line, "This is not a node of a ChatGPT conversation.")
            if name in nodes or cursor.offset - start > _HELD_CHARS:
                yield nodes
                nodes, start = {}, cursor.offset
            nodes[name] = _node(node, line)
        yield nodes


def _is_node(node: object) -> bool:
    return isinstance(node, dict) and isinstance(node.get("message"), dict | None)


def _node(node: Record, line: int) -> _Node:
    parent, children = first(node, ("parent",)), node["children"] if isinstance(node.get("children"), list) else []
    return _Node(None if parent is None else str(parent), children, node.get("message"), line)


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
