"""How a context shows what is out of date: never without the statement that is in force."""

import json
from collections.abc import Iterable, Iterator

from secure_memory._base import clock
from secure_memory._core.store.work import Work
from secure_memory.language.statements import says_several_things
from secure_memory.memory.changes import Changes, Outdated
from secure_memory.memory.context.quoting import Line, one_line, quoted
from secure_memory.memory.context.summaries import ABOUT, IN_FORCE, WRITTEN
from secure_memory.memory.rows import said_at

CORE = "Core"
_LONGEST, _USE_RECALL = 400, "[use recall for what is in force]"


def marked(work: Work, lines: Iterable[Line]) -> Iterator[Line]:
    """In a section that says what holds, the statement in force takes the old one's place, if it is all of it."""
    changes = Changes.of(work)
    for line in lines:
        label, _, words = line.text.partition(": ")
        found = changes.in_words(work, line.items[-1], words, is_reworded=label == f"> {WRITTEN}")
        if not found:
            yield line
            continue
        if line.section in (ABOUT, IN_FORCE):
            for new in (old.in_force for old in found):
                at, items = said_at(new), [new["id"], *json.loads(new["sources"])[-1:] * new["derived"]]
                text = quoted(new["fields"].get("by", "remembered"), new["text"])
                yield Line(line.worth, text, items, line.section, (at, items[-1], 0), at // clock.DAY_MICROS)
            if not says_several_things(words):
                continue
        # The core is in every context, so no message may get its own words in there.
        notes = dict.fromkeys(_now(old) for old in found if line.section != CORE or not old.in_force["derived"])
        items = [*(old.in_force["id"] for old in found), *line.items]
        yield line._replace(text=" ".join([f"{label}, outdated: {words}", *(notes or [_USE_RECALL])]), items=items)


def notice(old: Outdated) -> str:
    """A line of its own, for a turn, which must stay as it was sent."""
    return f"{quoted('outdated', old.entry['text'][:_LONGEST])} {_now(old)}"


def _now(old: Outdated) -> str:
    since = clock.from_micros(old.in_force["valid_from"]).date()
    return f"[in force since {since}: {one_line(old.in_force['text'][:_LONGEST])}]"
