"""A stored message as the background reads it."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from secure_memory._core.store import Row
from secure_memory.language import answers, tools
from secure_memory.language.importance import Classification, classify
from secure_memory.language.importance.lasting import Use, UseOf, use_of
from secure_memory.language.reading import Reading, label
from secure_memory.language.sentences import sentences, standalone
from secure_memory.language.statements import Statement, is_outcome, leaning_on, statements_in
from secure_memory.memory.rows import raw_of, reading_of

_CHARS_AT_EACH_END, _PARTS_AT_EACH_END, _MOST_KEPT = 20_000, 500, 60
_LONGEST_SENTENCE, _WORDS_OF_A_WHOLE_ANSWER = 2000, 5
# An assistant explains at length, and reports on its work in a few words, or first and last.
_LONGEST_REPORT, _SENTENCES_AT_EACH_END = 600, 4


class Sentence(NamedTuple):
    text: str
    rating: Classification
    use: Use
    statements: list[Statement]


@dataclass
class Said:
    """`follows_tools` says that a tool has answered since the user last spoke."""

    row: Row
    follows_tools: bool = False
    judge: UseOf = use_of

    @cached_property
    def raw(self) -> dict[str, Any]:
        return raw_of(self.row)

    @cached_property
    def reading(self) -> Reading:
        return reading_of(self.row, self.raw)

    @cached_property
    def own(self) -> str:
        return self.reading.own

    @property
    def is_persons(self) -> bool:
        return self.reading.origin == "person"

    @property
    def by(self) -> str:
        return label(self.reading.origin, self.reading.speaker)

    def is_reply_to(self, before: "Said") -> bool:
        return self.is_persons and before.by != self.by and before.row["place"] + 1 == self.row["place"]

    def resolved(self, before: "Said | None") -> answers.Resolved | None:
        """What a short answer comes to, together with the turn before it."""
        found = answers.resolve(before.own, self.own) if before and self.is_reply_to(before) else None
        is_short = len(self.own.split()) < _WORDS_OF_A_WHOLE_ANSWER
        is_whole_already = found and found.kind == "fact" and not is_short and any(s.statements for s in self.sentences)
        return None if is_whole_already else found

    @cached_property
    def sentences(self) -> list[Sentence]:
        """The own words in parts that can stand alone. Of very many, the best."""
        words, role = self.own, "user" if self.is_persons else "assistant"
        if len(words) > 2 * _CHARS_AT_EACH_END:
            # Without the sentences that the cuts run through.
            head, tail = sentences(words[:_CHARS_AT_EACH_END]), sentences(words[-_CHARS_AT_EACH_END:])
            words = "\n".join(head[:-1]) + "\n\n" + "\n".join(tail[1:])
        parts = [part for part in dict.fromkeys(standalone(words)) if len(part) <= _LONGEST_SENTENCE]
        is_at_work = self.follows_tools or bool(tools.calls_in(self.raw)) or "tool" in self.reading.origins
        is_explaining = not (self.is_persons or is_at_work or len(words) <= _LONGEST_REPORT)
        at_each_end = _SENTENCES_AT_EACH_END if is_explaining else _PARTS_AT_EACH_END
        del parts[at_each_end:-at_each_end]
        found = []
        for before, part in zip(["", *parts], parts, strict=False):
            use = (use_of if is_explaining else self.judge)(part, role)
            if self.is_persons:
                stated = list(statements_in(part, use, self.judge))
                if stated and part.startswith(stated[0].text):
                    stated[0] = leaning_on(before, stated[0])
            else:
                stated = [Statement(part, use)] * (not is_explaining and is_outcome(part, use, is_at_work=is_at_work))
            found.append(Sentence(part, classify(part, role), use, stated))
        best = sorted(found, key=lambda one: (not one.statements, -one.rating.score))[:_MOST_KEPT]
        return [sentence for sentence in found if sentence in best] if len(found) > _MOST_KEPT else found


def in_turn(rows: list[Row], known: dict[int, Said], judge: UseOf) -> list[Said]:
    """A session's messages in their order, each knowing whether it follows a tool's answer."""
    found: list[Said] = []
    for row in rows:
        found.append(known.get(row["id"]) or following(found[-1] if found else None, row, judge))
    return found


def following(before: Said | None, row: Row, judge: UseOf) -> Said:
    return Said(
        row, bool(before and (before.reading.role == "tool" or (before.follows_tools and not before.is_persons))), judge
    )
