"""The lines of a context that answer its query."""

from collections.abc import Iterator

from secure_memory._base import clock
from secure_memory.language.reading import label
from secure_memory.memory import entries
from secure_memory.memory.context.quoting import Line, quoted
from secure_memory.memory.rows import body_of
from secure_memory.memory.search.excerpt import excerpt
from secure_memory.memory.search.recall import Ranking

SECTION = "For this question"
_MOST_LINES, _SHORTEST_EXCERPT = 200, 250
# An assistant's answers are long, and each would take the room of several of the person's statements.
_LONGEST, _LONGEST_OF_MACHINES = 900, 500


def lines(ranking: Ranking, room: int, shown: set[int]) -> Iterator[Line]:
    """Best first, without the items that are `shown`."""
    seen = {" ".join(ranking.text.split())}
    now, most = clock.to_micros(clock.now()), max(_SHORTEST_EXCERPT, room // 3)
    for number, (row, is_machines) in zip(range(_MOST_LINES), ranking.rows_for_a_context(), strict=False):
        if row["id"] in shown:
            continue
        if "raw" in row:
            reading, origin, text = ranking.words_of(row, min(most, _LONGEST_OF_MACHINES if is_machines else _LONGEST))
            whose, at = label(origin, reading.speaker), clock.from_micros(row["at"], row["utc_offset"])
            if origin in ("host", "thinking"):
                continue
        else:
            text = excerpt(body_of(row)["text"], ranking.features.needles, min(most, _LONGEST))
            whose, at = entries.label(row, now), clock.from_micros(row["valid_from"])
        if text and (plain := " ".join(text.split())) not in seen:
            seen.add(plain)
            yield Line(-number, quoted(f"{at.date()} {whose}", plain), [row["id"]], SECTION, (number,))
