"""A session's latest turns. A tool call and its results are kept or dropped together."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from secure_memory.memory import masking, rating, text, tools
from secure_memory.memory.context.quoting import quoted
from secure_memory.store.work import Row, Work

_STALE_TOOL_CHARS, _FRESH_GROUPS, _MOST_CACHED = 200, 2, 4000
_CUT_KEYS = ("content", "text", "output")


@dataclass(frozen=True, slots=True)
class Turn:
    """`cost` is the larger of its sizes as a line and as a message."""

    item: int
    place: int
    score: float
    line: str
    message: str
    cost: int
    is_tool: bool
    calls: frozenset[str]
    answers: frozenset[str]


class Turns:
    """Turns already prepared, which stay in memory with the open store."""

    def __init__(self, removals: int) -> None:
        self._removals = removals
        self._prepared: dict[tuple[int, int], Turn | None] = {}

    @classmethod
    def of(cls, work: Work) -> "Turns":
        turns: Turns | None = work.cache.get("turns")
        if turns is None or turns._removals != work.removals or len(turns._prepared) > _MOST_CACHED:
            turns = work.cache["turns"] = cls(work.removals)
        return turns

    @property
    def nbytes(self) -> int:
        return 2000 * len(self._prepared)

    def get(self, work: Work, item: int, most_chars: int) -> Turn | None:
        """None for a message that only repeats memory."""
        if (item, most_chars) not in self._prepared:
            [row] = work.select("SELECT * FROM messages WHERE id = ?", (item,))
            self._prepared[item, most_chars] = _prepare(row, most_chars)
        return self._prepared[item, most_chars]

    def latest(self, work: Work, session: str, room: int, most_chars: int) -> list[Turn]:
        """The newest whole groups that fit, oldest first. The very newest may take `most_chars` instead of `room`."""
        kept: list[Turn] = []
        for number, group in enumerate(self._groups(work, session, max(_STALE_TOOL_CHARS, most_chars // 2))):
            allowed = room if kept else max(room, most_chars)
            if number >= _FRESH_GROUPS or sum(turn.cost for turn in group) > allowed:
                group = [
                    (self.get(work, turn.item, _STALE_TOOL_CHARS) if turn.is_tool else None) or turn for turn in group
                ]
            if (cost := sum(turn.cost for turn in group)) > allowed:
                break
            kept, room = group + kept, room - cost
        return kept

    def _groups(self, work: Work, session: str, most_chars: int) -> Iterator[list[Turn]]:
        """Newest first. A call without all its results, and a result without its call, are left out."""
        group: list[Turn] = []
        query = f"SELECT id FROM messages WHERE session = ? AND {rating.visible(work)} ORDER BY place DESC"
        for (item,) in work.execute(query, (session,)):
            if not (turn := self.get(work, item, most_chars)):
                continue
            if turn.answers:
                # A result after a call that is still unmatched begins an earlier group.
                group = [turn] if group and group[0].calls else [turn, *group]
            elif not turn.calls:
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


def _prepare(row: Row, most_chars: int) -> Turn | None:
    raw = text.decoded(row)
    reading, calls, answers = text.read(raw), tools.calls_in(raw), tools.answered_in(raw)
    if not (reading.text or calls or answers):
        return None

    def cut(words: str) -> str:
        pointer = f"… [{len(words)} characters in all: recall message {row['message_id']}]"
        return (
            words
            if len(words) <= max(most_chars, len(pointer))
            else words[: max(0, most_chars - len(pointer))] + pointer
        )

    def shown(key: str, words: str) -> str:
        return cut(text.without_own_blocks(words)) if key in _CUT_KEYS else words

    message = json.dumps(
        masking.mask_value(masking.map_strings(_without_media(tools.unwrapped(raw)), shown)), ensure_ascii=False
    )
    line = quoted(reading.role if reading.role == "tool" or not reading.speaker else reading.speaker, cut(reading.text))
    cost, is_tool = max(len(line) + 1, len(message) + 2), reading.role == "tool"
    return Turn(
        row["id"],
        row["place"],
        row["score"],
        line,
        message,
        cost,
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
    return message | {
        "content": [note if isinstance(part, dict) and part.get("type") in media else part for part in parts]
    }
