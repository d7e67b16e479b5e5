"""From a query to hits: rank, filter, put exact identifiers first, and keep near-duplicates from crowding."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from hashlib import sha256
from itertools import islice
from typing import NamedTuple

import numpy as np

from secure_memory._base import clock, inputs
from secure_memory._core.store import Row, Work
from secure_memory.language import names, terms
from secure_memory.language.models import Embedder
from secure_memory.language.reading import Reading
from secure_memory.memory import archive, changes, entries, progress
from secure_memory.memory.rows import body_of, metadata_of, searchable, shown_reading, source_of
from secure_memory.memory.screening import shown_metadata
from secure_memory.memory.search import meaning, ranker
from secure_memory.memory.search import query as queries
from secure_memory.memory.search.filters import Filters
from secure_memory.memory.search.index import ENTRY, SET_ASIDE, Index
from secure_memory.memory.search.vectors import Vectors
from secure_memory.memory.search.words import WHOLE_UP_TO, Scores, excerpt, matching
from secure_memory.records import Hit, Origin, Passage

_NEAR_DUPLICATE = 0.9
_MOST_VERIFIED, _MOST_DUPLICATES = 200, 500
_SHORTEST_EXCERPT, _ONE_THOUGHT = 80, 300
# What may have outdated a hit takes a place too, which only the best hits are worth.
_MOST_DOUBTED, _ALSO_RELEVANT = 3, 10


@dataclass(frozen=True, slots=True)
class Search:
    text: str
    filters: Filters
    model: Embedder | None = None

    @classmethod
    def checked(cls, query: str, filters: Filters) -> "Search":
        inputs.check_text(query, "query", most=inputs.MAX_QUERY_CHARS, blank=True)
        return cls(query, filters, meaning.usable_model())


class Found(NamedTuple):
    """`strength` is that of `Ranking`, where it was asked for."""

    hits: list[Hit]
    strength: float = 0


class Ranking:
    """The store's items in order, best first."""

    def __init__(self, work: Work, search: Search) -> None:
        self._work, self._filters, self.index = work, search.filters, Index.of(work)
        self.text, self._changes = search.text, changes.Changes.of(work)
        self._query = queries.parse(search.text, self.index, clock.now().date())
        similarity, floor, self._vectors = None, 0.0, None
        vectors = Vectors.of(work, model) if (model := search.model) else None
        work.is_behind |= bool(model and not vectors) or progress.is_by_earlier_version(work)
        if model and vectors and self._query.phrases:
            with meaning.words_alone_if_broken():
                vector = model.embed([self._query.topic], is_query=True)[0]
                # On one scale for every model, from the cosine of unrelated texts.
                similarity = vectors.similarity(vector, self.index.items) - np.float32(model.baseline)
                floor, self._vectors = model.floor - model.baseline, vectors
        hidden = None if search.filters.as_of is None else self.index.facts["at"] > search.filters.as_of
        self.features = ranker.features_of(self.index, self._query, hidden, similarity, floor)
        self._similarity = similarity
        self._scores, self._exact = self.features.scores(), np.zeros(len(self.features.rows), np.float32)
        self._passes = self._filters.allow(work, self.index)
        self._allowed = self._passes.take(self.features.rows)
        # For a message that comes as a successor, the words that its excerpt must show.
        self._sought: dict[int, str] = {}
        self._marks: dict[tuple[int, str], list[changes.Outdated]] = {}
        self._leave_out_quotes()
        self._lift_identifiers()

    @classmethod
    def of(cls, work: Work, search: Search | None) -> "Ranking | None":
        return cls(work, search) if search and len(Index.of(work).items) else None

    def strength(self) -> float:
        """How well the store answers the query at best, on a scale that all stores share."""
        rows, covered = self.features.rows[self._allowed], np.zeros(len(self.index.items), np.float32)

        def best(values: Scores) -> float:
            """The index also has the entries that are no longer valid."""
            return next((max(0, values.item(at)) for at in rows[np.argsort(-values.take(rows))] if self._stored(at)), 0)

        for phrase in self._query.phrases:
            covered[self.index.occurrences(phrase.terms)[0]] += phrase.weight
        share = best(covered) / (sum(phrase.weight for phrase in self._query.phrases) or 1)
        return share + (0 if self._similarity is None else best(self._similarity)) + bool(self._exact.any())

    def places(self) -> Iterator[int]:
        """Positions in `features`, sorted only as far as they are read."""
        waiting, count = self._allowed.nonzero()[0], 96
        costs = -(self._scores + self._exact)
        while len(waiting):
            split = costs.take(waiting).argpartition(min(count, len(waiting) - 1))
            best = waiting.take(split[:count])
            yield from best[np.lexsort((-best, costs[best]))].tolist()
            waiting, count = waiting.take(split[count:]), count * 8

    def item(self, place: int) -> int:
        return int(self.index.items.item(self.features.rows.item(place)))

    def row(self, place: int) -> Row | None:
        """None for what an agent may not see, or what is not valid at the moment asked about."""
        return self._stored(self.features.rows[place])

    def _stored(self, at: int) -> Row | None:
        work, item, moment = self._work, int(self.index.items[at]), self._filters.as_of
        with work.unshown():
            if self.index.facts["role"][at] == ENTRY:
                rows = entries.shown(work, f"id = :item AND {entries.VALID}", "id", item=item, moment=moment)
            else:
                rows = work.select("SELECT * FROM messages WHERE id = ?", (item,))
        return next(iter(rows), None)

    def ranked(self) -> Iterator[tuple[int, Row]]:
        """The rows that recall returns. A statement in force has the place of the one that it outdates."""
        return self._in_force_first(self._distinct())

    def _distinct(self) -> Iterator[tuple[int, Row]]:
        """Near-duplicates of a better hit come after everything else. An entry that only quotes one is left out."""
        seen: list[set[int]] = []
        shown: set[int] = set()
        duplicates: list[int] = []
        for place in self.places():
            words = self.index.terms_of(self.features.rows.item(place))
            is_exact, is_repeat = (
                self._exact.item(place) and words not in seen,
                _is_near_duplicate(words, seen[:-51:-1]),
            )
            if is_repeat and not is_exact and len(duplicates) < _MOST_DUPLICATES:
                duplicates.append(place)
            elif words and (row := self.row(place)) and not _only_quotes(row, shown):
                seen.append(words)
                shown.add(row["id"])
                yield place, row
        yield from ((place, row) for place in duplicates if (row := self.row(place)) and not _only_quotes(row, shown))

    def rows_for_a_context(self) -> Iterator[tuple[Row, bool]]:
        """Each with whether a machine wrote it. What was set aside has no place in a context."""
        roles = self.index.facts["role"][self.features.rows]
        found = ((place, row) for place in self.places() if roles[place] not in SET_ASIDE and (row := self.row(place)))
        for place, row in self._in_force_first(found):
            yield row, row["id"] == self.item(place) and bool(self.index.is_machine[self.features.rows[place]])

    def _in_force_first(self, found: Iterator[tuple[int, Row]]) -> Iterator[tuple[int, Row]]:
        shown: set[int] = set()
        for place, row in found:
            later = [*self._successors(row)] or (
                self._doubting(row) if len(shown) < _MOST_DOUBTED and not self._exact[place] else []
            )
            # Whoever asks for an identifier wants what has it. The hit still says what is in force.
            for one in (row, *later) if self._exact[place] and names.identifiers(self.text) else (*later, row):
                if one["id"] not in shown and not (one is not row and _only_quotes(one, shown)):
                    shown.add(one["id"])
                    yield place, one

    def _successors(self, row: Row) -> Iterator[Row]:
        """What is in force instead of a row's words, as its message if the caller wants that, and else as its entry."""
        if not self._changes.may_concern(row["id"]):
            return
        text = self.words_of(row, WHOLE_UP_TO)[2] if "raw" in row else ""
        for old in self._outdated(row, text):
            # A long message may have been found for something else that it says.
            if len(text) > _ONE_THOUGHT and 2 * self._relevance(old) < matching(text, self.features.needles):
                continue
            # Any link of a judge's chain may be wrong, so the next statement is shown as well as the last.
            for new in (old.in_force, old.following) if old.edge.certainty < 1 else (old.in_force,):
                for successor in self._first_allowed([*json.loads(new["sources"])[-1:] * new["derived"], new["id"]]):
                    self._sought[successor["id"]] = terms.fold(new["text"][:_SHORTEST_EXCERPT])
                    yield successor

    def _doubting(self, row: Row) -> list[Row]:
        """What may have outdated a hit. That matters for a question, and not where words are looked up."""
        if not (self._query.is_personal or "?" in self.text) or not (
            later := changes.doubted_by(self._work, row["id"])
        ):
            return []
        text = searchable(row)
        if len(text) > _ONE_THOUGHT:
            # It may have been found for something else that it says, unless the later one answers the question too.
            later = [item for item in map(self.item, islice(self.places(), _ALSO_RELEVANT)) if item in later]
        return [] if self.text in text else [*self._first_allowed(later)]

    def _first_allowed(self, items: list[int]) -> Iterator[Row]:
        if items:
            rows = np.searchsorted(self.index.items, items).clip(max=len(self.index.items) - 1)
            allowed = rows[(self.index.items[rows] == items) & self._passes[rows]]
            yield from islice(filter(None, map(self._stored, allowed)), 1)

    def _outdated(self, row: Row, text: str) -> list[changes.Outdated]:
        """What is out of date in a row's text, the most relevant first."""
        if (key := (row["id"], text)) not in self._marks:
            found = self._changes.in_words(self._work, *key, self._filters.as_of)
            self._marks[key] = sorted(found, key=self._relevance, reverse=True) if found[1:] else found
        return self._marks[key]

    def _relevance(self, old: changes.Outdated) -> float:
        return matching(old.entry["text"], self.features.needles)

    def words_of(self, row: Row, room: int) -> tuple[Reading, Origin, str]:
        """A message's reading, whose words in it match best, and those words within the room."""
        reading, needles = shown_reading(self._work, row), self.features.needles
        needles = needles | {self._sought[row["id"]]: 1000.0} if row["id"] in self._sought else needles
        origin, *others = reading.origins
        origin = max((origin, *others), key=lambda one: matching(reading.of(one), needles)) if others else origin
        closest = self._vectors and len(reading.text) > room and self._vectors.closest_place(row["id"])
        return reading, origin, excerpt(reading.shown(origin), needles, room, closest or None)

    def hit(self, place: int, row: Row, room: int, *, explain: bool) -> Hit:
        work, features = self._work, self.features
        origin: Origin | None
        if "raw" in row:
            reading, origin, text = self.words_of(row, room)
            role, speaker, message_ids, source = reading.role, reading.speaker, [row["message_id"]], row
            at, metadata = clock.from_micros(row["at"], row["utc_offset"]), shown_metadata(work, metadata_of(row))
        else:
            [entry] = entries.released(work, [row], self._filters.as_of)
            source = next(iter(_first_source(work, row)), {})
            text, origin = excerpt(entry.text, features.needles, room), body_of(row).get("origin")
            role, speaker, message_ids, at = "", entry.by, entry.message_ids, entry.valid_from
            metadata = entry.metadata
        work.release([row["id"]])
        shares = (
            {name: features.weights[name] * float(value[place]) for name, value in features.values.items()}
            if explain
            else {}
        )
        score = float(self._scores[place] + self._exact[place])
        shares["identifier"] = float(self._exact[place])
        shares = shares if row["id"] == self.item(place) else {"in_force": score}
        return Hit(
            id=row.get("message_id") or row["entry_id"],
            layer="archive" if "raw" in row else "entries",
            text=text,
            score=score,
            message_ids=message_ids,
            session=source.get("session"),
            at=at,
            age_seconds=(clock.now() - at).total_seconds(),
            source=source_of(source) if source else None,
            hash=sha256(row.get("raw") or row["body"]).hexdigest(),
            role=role or None,
            speaker=speaker,
            importance=row["importance"],
            kind=row["kind"],
            is_unconfirmed=row.get("status") == "unconfirmed",
            reasons={name: round(share, 4) for name, share in shares.items() if share} if explain else None,
            surrounding=[],
            origin=origin,
            outdated_by=changes.released(work, next(iter(self._outdated(row, text)), None)),
            metadata=metadata,
        )

    def _leave_out_quotes(self) -> None:
        """An entry that only quotes a message gives way to it."""
        rows, sources = self.features.rows, self.index.quoted.take(self.features.rows)
        quotes = np.flatnonzero((sources >= 0) & self._allowed)
        places = np.searchsorted(rows, sources[quotes]).clip(max=max(0, len(rows) - 1))
        is_there = (rows[places] == sources[quotes]) & self._allowed[places]
        self._allowed[quotes[is_there]] = False

    def _lift_identifiers(self) -> None:
        """The index knows an identifier's words; only the text knows its punctuation and endings."""
        for phrase in self._query.identifiers:
            if not len(found := self.index.occurrences(phrase.terms)[0]):
                continue
            lift = float(self._scores.max(initial=0) - self._scores.min(initial=0)) + 1
            self.features.needles[phrase.needle] = 100.0
            exact = re.compile(rf"(?<![a-z0-9]){re.escape(phrase.needle)}(?![a-z0-9])")
            places = np.flatnonzero(np.isin(self.features.rows, found) & self._allowed)
            for place in places[np.argsort(-self._scores[places])][:_MOST_VERIFIED]:
                if (row := self.row(place)) and exact.search(terms.fold(searchable(row))):
                    self._exact[place] += lift


def recall(
    work: Work, search: Search, limit: int, max_chars: int | None, widen: int, *, explain: bool, is_merged: bool
) -> Found:
    if search.filters.importance or search.filters.kind:
        archive.rate_the_rest(work)
    if not (ranking := Ranking.of(work, search)):
        return Found([])
    room = max_chars or 2**62
    hits: list[Hit] = []
    for place, row in ranking.ranked():
        hit = ranking.hit(place, row, min(room, WHOLE_UP_TO), explain=explain)
        room -= len(hit.text)
        if widen and "raw" in row:
            hit = replace(hit, surrounding=_surrounding(work, row, widen, room, search.filters.as_of))
            room -= sum(len(passage.text) for passage in hit.surrounding)
        hits.append(hit)
        if len(hits) == limit or room < _SHORTEST_EXCERPT:
            break
    return Found(hits, ranking.strength() if is_merged else 0)


def _is_near_duplicate(one: set[int], others: list[set[int]]) -> bool:
    fewest, most = _NEAR_DUPLICATE * len(one), len(one) / _NEAR_DUPLICATE
    for other in others:
        if fewest <= len(other) <= most and (shared := len(one & other)) >= _NEAR_DUPLICATE * (
            len(one) + len(other) - shared
        ):
            return True
    return False


def _only_quotes(row: Row, shown: set[int]) -> bool:
    return bool(row.get("derived")) and not shown.isdisjoint(json.loads(row["sources"]))


def _first_source(work: Work, row: Row) -> list[Row]:
    return work.select("SELECT * FROM messages WHERE id = json_extract(?, '$[0]')", (row["sources"],))


def _surrounding(work: Work, row: Row, reach: int, room: int, as_of: int | None) -> list[Passage]:
    """The nearest messages that fit, in their order."""
    query = """SELECT * FROM messages WHERE session = :session AND place BETWEEN :place - :reach AND :place + :reach
        AND place <> :place AND at <= coalesce(:as_of, at)  ORDER BY abs(place - :place)"""
    passages = []
    with work.unshown():
        nearest = work.select(query, {"session": row["session"], "place": row["place"], "reach": reach, "as_of": as_of})
    for near in nearest:
        reading = shown_reading(work, near)
        origin = reading.origins[0]
        if (room := room - len(shown := excerpt(reading.shown(origin), {}, WHOLE_UP_TO))) < 0:
            break
        work.release([near["id"]])
        offset = near["place"] - row["place"]
        change = changes.released(
            work, next(iter(changes.Changes.of(work).in_words(work, near["id"], shown, as_of)), None)
        )
        passages.append(Passage(near["message_id"], offset, reading.role, reading.speaker, shown, origin, change))
    return sorted(passages, key=lambda passage: passage.offset)
