"""The text index: one row of terms for each item, scanned in memory.

An inverted index such as FTS5 keeps traces of deleted words. Here they go with the item's row, and since terms keep
their order, a phrase or an identifier is found by the same scan as a word.
"""

import struct
from hashlib import blake2b
from typing import Any

import numpy as np
from numpy.typing import NDArray

from secure_memory.inputs import decode_object
from secure_memory.memory import text
from secure_memory.memory.search import terms
from secure_memory.store.schema import SEARCHED_TABLES
from secure_memory.store.work import AMONG, Row, Work

ROLES = ("user", "assistant", "system", "tool", "entry")
ENTRY = ROLES.index("entry")
IMPORTANCES = ("low", "medium", "high")
KINDS = ("none", "rule", "fact", "decision", "commitment", "preference", "lesson", "person", "project")
_FACTS = np.dtype(
    [
        ("analyser", "<u2"),
        ("role", "u1"),
        ("language", "u1"),
        ("score", "u1"),
        ("importance", "u1"),
        ("kind", "u1"),
        ("is_question", "u1"),
        ("length", "<u4"),
        ("session", "<u8"),
        ("at", "<i8"),
        ("utc_offset", "<i4"),
        ("first_name", "<u4"),
        ("last_name", "<u4"),
    ]
)
_pack_facts = struct.Struct("<HBBBBBBIQqiII").pack


def session_hash(session: str) -> int:
    return int.from_bytes(blake2b(session.encode(), digest_size=8).digest())


def _row(row: Row, reading: text.Reading, session: int, at: int, utc_offset: int) -> Row:
    language, found = terms.analyse(reading.text)
    names = [terms.term(name) for name in terms.words_of(terms.fold(reading.speaker or ""))] or [0]
    rating = (round(row["score"] * 255), IMPORTANCES.index(row["importance"]), _kind_number(row["kind"]))
    is_question = reading.text.rstrip().endswith(("?", "？"))
    facts = (terms.ANALYSER, ROLES.index(reading.role), language, *rating, is_question, len(found), session, at)
    # The closing zero keeps a phrase from running on into the next item.
    return {
        "facts": _pack_facts(*facts, utc_offset, names[0], names[-1]),
        "terms": struct.pack(f"<{len(found) + 1}I", *found, 0),
    }


def _kind_number(kind: str) -> int:
    return KINDS.index(kind) if kind in KINDS else 0


def row_for_message(row: Row, reading: text.Reading) -> Row:
    return _row(row, reading, session_hash(row["session"]), row["at"], row["utc_offset"])


def row_for_entry(row: Row, body: dict[str, Any]) -> Row:
    parts = [body["text"], row["key"], body.get("rationale"), body.get("evidence"), *body["entities"]]
    words = "\n".join(part for part in parts if part and (part is body["text"] or part not in body["text"]))
    return _row(row, text.Reading(words, "entry", body.get("by")), 0, row["valid_from"], 0)


def save(work: Work, items: list[int], rows: list[Row]) -> None:
    work.put("search", [{"id": item} | row for item, row in zip(items, rows, strict=True)])


class Index:
    """A store's search rows as arrays, in the order of storage."""

    def __init__(self, removals: int) -> None:
        self._removals = removals
        self.items: NDArray[np.int64] = np.empty(0, np.int64)
        self.facts: NDArray[Any] = np.empty(0, _FACTS)
        self._terms: NDArray[np.uint32] = np.empty(0, "<u4")
        self._ends: NDArray[np.int64] = np.empty(0, np.int64)
        self.languages: list[int] = []

    @classmethod
    def of(cls, work: Work) -> "Index":
        """The cached index, brought up to date with whatever any process has written."""
        index = work.cache.get("index")
        if index is None or index._removals != work.removals:
            index = cls(work.removals)
        index._load_new(work)
        if len(outdated := index.items[index.facts["analyser"] != terms.ANALYSER]):
            _analyse_again(work, outdated.tolist())
            # Not cached, since the transaction may yet be rolled back.
            work.cache.pop("index", None)
            index = cls(work.removals)
            index._load_new(work)
        else:
            work.cache["index"] = index
        return index

    def occurrences(self, phrase: list[list[int]]) -> NDArray[np.intp]:
        """The item's row for each occurrence of a phrase, whose every word is given as its possible terms."""
        first, *others = phrase[0]
        is_match = self._terms == first
        for other in others:
            is_match |= self._terms == other
        positions = np.flatnonzero(is_match)
        for offset, choices in enumerate(phrase[1:], 1):
            positions = positions[np.isin(self._terms.take(positions + offset, mode="clip"), choices)]
        return np.searchsorted(self._ends, positions, side="right")

    def _load_new(self, work: Work) -> None:
        last = int(self.items[-1]) if len(self.items) else 0
        cursor = work.execute("SELECT id, facts, terms FROM search WHERE id > ? ORDER BY id", (last,))
        items, facts, found = [self.items], [self.facts], [self._terms]
        while rows := cursor.fetchmany(4096):
            items.append(np.array([row[0] for row in rows], np.int64))
            facts.append(np.frombuffer(b"".join([row[1] for row in rows]), _FACTS))
            found.append(np.frombuffer(b"".join([row[2] for row in rows]), "<u4"))
        if len(items) > 1:
            self.items, self.facts, self._terms = np.concatenate(items), np.concatenate(facts), np.concatenate(found)
            self._ends = np.cumsum(self.facts["length"].astype(np.int64) + 1)
            self.languages = np.flatnonzero(np.bincount(self.facts["language"])).tolist()


def _analyse_again(work: Work, items: list[int]) -> None:
    def search_row(row: Row) -> Row:
        if "raw" in row:
            return row_for_message(row, text.read(decode_object(row["raw"])))
        return row_for_entry(row, decode_object(row["body"]))

    for table in SEARCHED_TABLES:
        for start in range(0, len(items), 1000):
            rows = work.select(f"SELECT * FROM {table} WHERE id {AMONG}", (str(items[start : start + 1000]),))
            save(work, [row["id"] for row in rows], [search_row(row) for row in rows])
