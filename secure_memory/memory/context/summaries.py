"""Summaries: for each block of a session, the sentences worth keeping, each tied to its messages."""

import json
from dataclasses import dataclass
from typing import NamedTuple, TypedDict

from secure_memory import clock, inputs
from secure_memory.memory import archive, names
from secure_memory.memory.derive.said import Said
from secure_memory.records import Summary
from secure_memory.store.work import Row, Work

BLOCK = 20
_LEAST_SCORE = 0.15


class Sentence(TypedDict):
    text: str
    by: str
    items: list[int]
    place: int
    at: int
    score: float
    names: list[str]
    special: bool


@dataclass(frozen=True, slots=True)
class Block:
    """The messages of a session whose places lie in one stretch of BLOCK, as far as `upto`."""

    session: str
    number: int
    upto: int

    def rows(self, work: Work) -> list[Row]:
        query = "SELECT * FROM messages WHERE session = ? AND place > ? AND place <= ? ORDER BY place"
        return work.select(query, (self.session, self.number * BLOCK, self.upto))


class Written(NamedTuple):
    block: Block
    sources: list[int]
    sentences: list[Sentence]
    is_degraded: bool


def missing(work: Work, *, retry_degraded: bool) -> list[Block]:
    """Blocks that have grown, or whose summary went with a deleted message."""
    query = f"""SELECT session, (place - 1) / {BLOCK}, max(place) FROM messages GROUP BY 1, 2
        EXCEPT SELECT session, block, upto FROM summaries WHERE NOT (degraded AND ?)"""
    return [Block(*found) for found in work.execute(query, (retry_degraded,))]


def grown(work: Work, among: list[tuple[str, int]]) -> list[Block]:
    """The same among some blocks, given by session and number."""
    query = f"""SELECT max(place) FROM messages WHERE session = ?1
        AND place > ?2 * {BLOCK} AND place <= (?2 + 1) * {BLOCK}
        EXCEPT SELECT upto FROM summaries WHERE session = ?1 AND block = ?2"""
    return [Block(*block, upto) for block in among for (upto,) in work.execute(query, block) if upto]


def sentence(said: list[Said], words: str, score: float, *, is_special: bool = False) -> Sentence:
    row = said[-1].row
    return Sentence(
        text=words,
        by=said[-1].by,
        items=[source.row["id"] for source in said],
        place=row["place"],
        at=row["at"],
        score=round(score, 3),
        names=names.names(words),
        special=is_special or any(source.row["special"] for source in said),
    )


def extract(block: list[Said]) -> list[Sentence]:
    """Where a message's own label is higher than any of its sentences' ratings, the best of them takes it on."""
    kept = []
    for said in block:
        best = max((rating.score for _, rating in said.sentences), default=0)
        for words, rating in said.sentences:
            score = (
                max(rating.score, said.row["score"]) if rating.score == best or said.row["score"] == 1 else rating.score
            )
            found = sentence([said], words, score * bool(said.row["score"]), is_special=rating.special_category)
            if found["names"] or found["score"] >= _LEAST_SCORE:
                kept.append(found)
    return kept


def save(work: Work, summaries: list[Written]) -> None:
    query = "SELECT s.value FROM entries e, json_each(e.sources) s WHERE e.status = 'corrected'"
    corrected = {item for (item,) in work.execute(query)}
    for written in summaries:
        _save(work, *written, corrected)


def _save(
    work: Work, block: Block, sources: list[int], sentences: list[Sentence], is_degraded: bool, corrected: set[int]
) -> None:
    """Nothing is saved unless the block still holds exactly the messages that were read."""
    query = "SELECT id FROM messages WHERE session = ? AND place > ? AND place <= ? ORDER BY place"
    now = [item for (item,) in work.execute(query, (block.session, block.number * BLOCK, block.upto))]
    if now != sources:
        return
    body = {"sentences": [found for found in sentences if corrected.isdisjoint(found["items"])]}
    older = work.execute("SELECT id FROM summaries WHERE session = ? AND block = ?", (block.session, block.number))
    work.delete({"summaries": [item for (item,) in older]})
    row = {"session": block.session, "block": block.number, "upto": block.upto, "degraded": int(is_degraded)}
    row |= {"stored_at": clock.to_micros(clock.now()), "sources": json.dumps(sources)}
    work.insert("summaries", [row | {"body": inputs.encode_object(body, "summary")}])


def everything(work: Work) -> list[Summary]:
    rows = work.select("SELECT * FROM summaries ORDER BY session, block")
    work.release(row["id"] for row in rows)
    return [
        Summary(
            row["session"],
            "\n".join(found["text"] for found in inputs.decode_object(row["body"])["sentences"]),
            archive.ids_of(work, row["sources"]),
            clock.from_micros(row["stored_at"]),
        )
        for row in rows
    ]
