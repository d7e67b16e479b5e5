"""The entries that a context may show, as lines."""

from secure_memory._base import clock
from secure_memory._core.store.reader import Row
from secure_memory._core.store.schema import IN_CONTEXT
from secure_memory._core.store.work import Work
from secure_memory.memory import entries
from secure_memory.memory.context.quoting import Line, quoted
from secure_memory.memory.rows import body_of

_MOST_ENTRIES = 1000
# Someone asked for an entry to be remembered, which counts for more than having said it.
_WORTH_OF_ASKING = 0.6
_WORTH_OF_TIER = {"core": 1.0, "normal": 0.0, "demoted": -0.7}
_NEXT_CHANGE = " UNION ALL ".join(
    f"SELECT min({column}) FROM entry_outlines WHERE {column} > :now AND {among}"
    for column, among in (("valid_from", "key IS NOT NULL"), *((name, IN_CONTEXT) for name in entries.TIMES))
)


class Remembered:
    """It stays in memory with the open store, until an entry changes, begins, ends or grows a day older."""

    def __init__(self, work: Work, now: int) -> None:
        order = f"tier = 'core' DESC, score DESC, id DESC LIMIT {_MOST_ENTRIES}"
        with work.unshown():
            rows = entries.shown(work, condition := f"{IN_CONTEXT} AND {entries.VALID}", order)
            self.count = len(rows) if len(rows) < _MOST_ENTRIES else len(entries.shown(work, condition))
        self.core = [_line(row, now) for row in rows if row["tier"] == "core"]
        self.others = [_line(row, now) for row in rows if row["tier"] != "core"]
        self.items = {row["id"] for row in rows}
        self.nbytes = sum(500 + len(line.text) for line in self.core + self.others)
        changes = [moment for (moment,) in work.values(_NEXT_CHANGE, {"now": now}) if moment]
        changes += [now + (row["valid_from"] - now - 1) % clock.DAY_MICROS + 1 for row in rows]
        self._holds = range(now, min(changes, default=now + clock.DAY_MICROS))
        self._version = work.revisions

    @classmethod
    def of(cls, work: Work) -> "Remembered":
        now = clock.to_micros(clock.now())
        kept: Remembered | None = work.cache.get("remembered")
        if not kept or kept._version != work.revisions or now not in kept._holds:
            kept = work.cache["remembered"] = cls(work, now)
        return kept


def _line(row: Row, now: int) -> Line:
    body = body_of(row)
    notes = [f" {name.capitalize()}: {body[name]}" for name in ("rationale", "evidence") if name in body]
    worth = row["score"] + _WORTH_OF_ASKING * (not row["derived"]) + _WORTH_OF_TIER[row["tier"]]
    text = quoted(entries.label(row, now), "".join([body["text"], *notes]))
    return Line(worth, text, [row["id"]], "Remembered", (row["valid_from"], row["id"]))
