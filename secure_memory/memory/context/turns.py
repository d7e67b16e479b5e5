"""A session's latest turns. A tool call and its results are kept or dropped together."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from secure_memory.memory import masking, rating, text, tools
from secure_memory.memory.context.quoting import quoted
from secure_memory.store.work import Row, Work

_STALE_TOOL_CHARS, _FRESH_GROUPS, _MOST_CACHED, _NEWEST = 200, 2, 4000, 200
# An API checks these against each other, or against the call.
_WHOLE_KEYS = ("signature", "thinking", "encrypted_content", "data", "id", "call_id", "tool_call_id", "tool_use_id")


@dataclass(frozen=True, slots=True)
class Turn:
    """`cost` is the larger of its sizes as a line and as a message. `longest` is the longest text before any cut."""

    item: int
    place: int
    score: float
    line: str
    message: str
    cost: int
    longest: int
    is_tool: bool
    calls: frozenset[str]
    answers: frozenset[str]


class Turns:
    """Turns already prepared, which stay in memory with the open store."""

    def __init__(self, removals: int) -> None:
        self._removals = removals
        self._prepared: dict[tuple[int, int | None], Turn | None] = {}
        self._counted: dict[str, tuple[int, int]] = {}
        # For the session last asked about: which messages have been read, and those that are not low.
        self._newest: tuple[tuple[str, str], range, list[tuple[float, int, int, int]]] = (("", ""), range(0), [])

    @classmethod
    def of(cls, work: Work) -> "Turns":
        turns: Turns | None = work.cache.get("turns")
        if (
            turns is None
            or turns._removals != work.removals
            or len(turns._prepared) + len(turns._counted) > _MOST_CACHED
        ):
            turns = work.cache["turns"] = cls(work.removals)
        return turns

    @property
    def nbytes(self) -> int:
        return 2000 * len(self._prepared)

    def count(self, work: Work, session: str) -> int:
        count, last = self._counted.get(session, (0, 0))
        query = "SELECT count(*), max(place) FROM messages WHERE session = ? AND place > ?"
        [[more, place]] = work.execute(query, (session, last))
        self._counted[session] = count + more, place or last
        return int(count + more)

    def best_of_newest(self, work: Work, session: str, before: int) -> list[tuple[float, int, int, int]]:
        """The score, place, id and time of the messages shortly before a place, best first."""
        wanted, key = range(before - _NEWEST + 1, before), (session, rating.visible(work))
        known_key, known, rows = self._newest
        if known_key != key or wanted.start not in known:
            known, rows = range(wanted.start, wanted.start), []
        query = f"""SELECT score, place, id, at FROM messages WHERE session = ? AND place >= ? AND place < ?
            AND importance IS NOT 'low' AND {key[1]}"""
        rows = [row for row in rows if row[1] in wanted]
        rows.extend(work.execute(query, (session, known.stop, before)))
        rows.sort(reverse=True)
        self._newest = key, wanted, rows
        return rows

    def get(self, work: Work, item: int, most_chars: int) -> Turn | None:
        """None for a message that only repeats memory."""
        if (whole := self._prepared.get((item, None))) and whole.longest <= most_chars:
            return whole
        if (item, most_chars) not in self._prepared:
            [row] = work.select("SELECT * FROM messages WHERE id = ?", (item,))
            if (turn := _prepare(row, most_chars)) and turn.longest <= most_chars:
                self._prepared[item, None] = turn
                return turn
            self._prepared[item, most_chars] = turn
        return self._prepared[item, most_chars]

    def latest(self, work: Work, session: str, room: int, most_chars: int) -> list[Turn]:
        """The newest whole groups that fit, oldest first. The very newest may take `most_chars` instead of `room`."""
        kept: list[Turn] = []
        for number, group in enumerate(self._groups(work, session, max(_STALE_TOOL_CHARS, most_chars // 2))):
            allowed = room if kept else max(room, most_chars)
            if number >= _FRESH_GROUPS or sum(turn.cost for turn in group) > allowed:
                group = [self._shortened(work, turn) for turn in group]
            if (cost := sum(turn.cost for turn in group)) > allowed:
                if kept or number >= _FRESH_GROUPS:
                    break
                continue
            kept, room = group + kept, room - cost
        return kept

    def _shortened(self, work: Work, turn: Turn) -> Turn:
        short = self.get(work, turn.item, _STALE_TOOL_CHARS) if turn.is_tool or turn.calls else None
        return replace(short, message=turn.message and short.message) if short else turn

    def _groups(self, work: Work, session: str, most_chars: int) -> Iterator[list[Turn]]:
        """Newest first. A call without all its results is left out."""
        group: list[Turn] = []
        query = f"SELECT id FROM messages WHERE session = ? AND {rating.visible(work)} ORDER BY place DESC"
        for (item,) in work.execute(query, (session,)):
            if not (turn := self.get(work, item, most_chars)):
                continue
            if turn.answers:
                # A result after a call that is still unmatched begins an earlier group.
                group = [turn] if group and group[0].calls else [turn, *group]
            elif not turn.calls:
                yield from _as_text_alone(group)
                group = []
                yield [turn]
            else:
                group = [turn, *group]
                calls, answers = (
                    frozenset().union(*(getattr(t, name) for t in group)) for name in ("calls", "answers")
                )
                if calls == answers:
                    yield group
                if not calls < answers:
                    group = []
        yield from _as_text_alone(group)


def _as_text_alone(group: list[Turn]) -> Iterator[list[Turn]]:
    """Results whose calls were never stored can be quoted, but no API would take them as messages."""
    if not any(turn.calls for turn in group):
        yield from ([replace(turn, message="")] for turn in reversed(group))


def _prepare(row: Row, most_chars: int) -> Turn | None:
    raw = text.decoded(row)
    reading, calls, answers = text.read(raw), tools.calls_in(raw), tools.answered_in(raw)
    if not (reading.text or calls or answers):
        return None

    lengths = []

    def cut(words: str) -> str:
        lengths.append(len(words))
        if len(words) <= most_chars:
            return words
        pointer = f"… [{len(words)} characters in all: use recall, or read message {row['message_id']}]"
        return words if len(words) <= len(pointer) else words[: max(0, most_chars - len(pointer))] + pointer

    def shown(key: str, words: str) -> str:
        if key == "arguments" and cut(words) != words:
            return json.dumps({"shortened": cut(words)}, ensure_ascii=False)
        return words if key in _WHOLE_KEYS else cut(text.without_own_blocks(words))

    # Masked before it is cut, since half a secret is not recognised.
    masked = masking.mask_value(_without_media(tools.unwrapped(raw)))
    message = json.dumps(masking.map_strings(masked, shown), ensure_ascii=False)
    line = quoted(reading.role if reading.role == "tool" or not reading.speaker else reading.speaker, cut(reading.text))
    cost, is_tool = max(len(line) + 1, len(message) + 2), reading.role == "tool"
    return Turn(
        row["id"],
        row["place"],
        row["score"],
        line,
        message,
        cost,
        max(lengths),
        is_tool,
        frozenset(c.id for c in calls),
        frozenset(answers),
    )


def _without_media(message: dict[str, Any]) -> dict[str, Any]:
    """Images and sound stay in the archive: their bytes would use up any budget."""
    if not isinstance(parts := message.get("content"), list):
        return message
    media = ("image", "image_url", "input_audio", "file", "document")
    note = {"type": "text", "text": "[attachment in the archive]"}
    kept = (_without_media(part) if isinstance(part, dict) else part for part in parts)
    return message | {"content": [note if isinstance(p, dict) and p.get("type") in media else p for p in kept]}
