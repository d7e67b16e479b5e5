"""Everything before the latest turns, as lines in the order in which a budget should take them."""

from dataclasses import dataclass

from secure_memory import clock, inputs
from secure_memory.memory.context.quoting import quoted
from secure_memory.memory.context.summaries import Sentence
from secure_memory.store.work import Work

# A name is what an agent cannot guess, and a sentence's rating says little about it.
_WORTH_OF_A_NEW_NAME = 0.5
_SESSIONS_CACHED = 4
_SHARE_OF_OTHER_SESSIONS = 0.8
_WORTH_OF_RECENCY, _COST_OF_A_CHARACTER = 0.1, 0.0004


@dataclass(frozen=True, slots=True)
class Line:
    text: str
    items: list[int]
    session: str
    place: int
    order: tuple[int, int, int]
    sentence: Sentence


class Earlier:
    """A store's summaries, which stay in memory with it. A change in the table replaces the ranking whole."""

    def __init__(self) -> None:
        self._lines: dict[int, list[Line]] = {}
        self._version: tuple[object, ...] = ()
        self._ranked: dict[str, list[tuple[float, Line]]] = {}
        self.nbytes = 0

    @classmethod
    def of(cls, work: Work) -> "Earlier":
        earlier: Earlier = work.cache.setdefault("earlier", cls())
        return earlier

    def ranked(self, work: Work, session: str) -> list[tuple[float, Line]]:
        [table] = work.execute("SELECT count(*), max(id) FROM summaries INDEXED BY summaries_by_block")
        if self._version != (table, work.rules.hides_special):
            self._load(work)
            self._ranked, self._version = {}, (table, work.rules.hides_special)
        if session not in self._ranked:
            self._ranked = dict(list(self._ranked.items())[1 - _SESSIONS_CACHED :])
            self._ranked[session] = self._rank(session, work.rules.hides_special)
        return self._ranked[session]

    def _load(self, work: Work) -> None:
        ids = [item for (item,) in work.execute("SELECT id FROM summaries INDEXED BY summaries_by_block")]
        self._lines = {item: self._lines[item] if item in self._lines else _lines_of(work, item) for item in ids}
        self.nbytes = 1200 * sum(map(len, self._lines.values()))

    def _rank(self, session: str, hides_special: bool) -> list[tuple[float, Line]]:
        every = (line for lines in self._lines.values() for line in lines)
        lines = sorted(
            (line for line in every if not (hides_special and line.sentence["special"])), key=lambda line: line.order
        )
        # The line that gives each name most cheaply, from this session if it has one. Repeats count once.
        bearers: dict[str, Line] = {}
        for line in sorted(
            lines, key=lambda line: (line.session == session, line.sentence["score"] - len(line.text) / 200)
        ):
            bearers |= dict.fromkeys(line.sentence["names"], line)
        named = {id(line) for line in bearers.values()}
        ranked: dict[str, tuple[float, Line]] = {}
        for position, line in enumerate(lines):
            worth = line.sentence["score"] + _WORTH_OF_A_NEW_NAME * (id(line) in named)
            worth += _WORTH_OF_RECENCY * position / len(lines) - _COST_OF_A_CHARACTER * len(line.text)
            worth *= 1 if line.session == session else _SHARE_OF_OTHER_SESSIONS
            if worth > ranked.get(line.sentence["text"], (0,))[0]:
                ranked[line.sentence["text"]] = worth, line
        return sorted(ranked.values(), key=lambda found: -found[0])


def day_of(micros: int) -> str:
    return f"{clock.from_micros(micros):%Y-%m-%d}"


def _lines_of(work: Work, item: int) -> list[Line]:
    [[session, body]] = work.execute("SELECT session, body FROM summaries WHERE id = ?", (item,))
    return [
        Line(
            quoted(found["by"], found["text"]),
            found["items"],
            session,
            found["place"],
            (found["at"], found["items"][-1], number),
            found,
        )
        for number, found in enumerate(inputs.decode_object(body)["sentences"])
    ]
