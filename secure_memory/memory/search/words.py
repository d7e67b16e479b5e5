"""How well a query's words match, by BM25, and which part of a long text shows that best."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from secure_memory.language.terms import fold
from secure_memory.memory.search.index import Index
from secure_memory.memory.search.query import Query

Scores = NDArray[np.float32]

_SATURATION, _LENGTH_EFFECT = 0.9, 0.4
_SMALL_STORE = 100
WHOLE_UP_TO = 2000
_LONGEST = 900
# As much as one fairly rare word.
_WORTH_OF_MEANING = 3.0


class _Match(NamedTuple):
    """One phrase: the passage of each occurrence, and the rows that have it, with their counts and their gains."""

    weight: float
    rarity: float
    passages: NDArray[Any]
    rows: NDArray[np.intp]
    counts: NDArray[np.intp]
    gains: NDArray[Any]


class Words:
    """Scores are relative to the best. Those of rows end in a zero, where the index points for a missing neighbour."""

    def __init__(self, index: Index, query: Query, hidden: NDArray[np.bool_]) -> None:
        self._index, self._matches = index, list[_Match]()
        size, machines = len(index.items), index.machine_rows
        self.own: Scores = np.zeros(size + 1, np.float32)
        self.needles: dict[str, float] = {}
        for phrase in query.phrases:
            found, positions = index.occurrences(phrase.terms)
            is_shown = ~hidden[found]
            found, positions = found[is_shown], positions[is_shown]
            rows, counts = _runs(found)
            # A derived entry repeats a message, which must not make its words look commoner.
            having, is_machine = np.count_nonzero(index.is_original[rows]), index.is_machine[rows]
            self.needles[phrase.needle] = rarity = phrase.weight * _rarity(having, size)
            # An assistant repeats the user's words at length, so each side is measured against its own kind.
            of_machines = np.count_nonzero(is_machine)
            rarities = np.array([_rarity(having - of_machines, size - machines), _rarity(of_machines, machines)], "f4")
            gains = (
                phrase.weight
                * rarities[is_machine.view(np.uint8)]
                * counts
                / (counts + _damping(index.relative_lengths[rows]))
            )
            self.own[rows] += gains
            if len(rows):
                passages = index.passage_of(found, positions)
                self._matches.append(_Match(phrase.weight, rarity, passages, rows, counts, gains))
        _relative(self.own)
        # In a store of some size, any question shares a word with something. A personal one gets more credit.
        unknown, too_many = len(query.phrases) - len(self._matches), 4 if query.is_personal else 2
        self.is_accidental = size > _SMALL_STORE and unknown >= too_many * len(self._matches) and not query.has_names

    def best_passage(self) -> Scores:
        starts = self._index.passage_starts
        scores = np.zeros(starts[-1] + 1, np.float32)
        for match in self._matches:
            passages, counts = _runs(match.passages)
            scores[passages] += match.rarity * counts / (counts + _SATURATION)
        return _relative(np.maximum.reduceat(scores, starts))

    def nearby(self) -> Scores:
        """A word counts once for a stretch of talk, wherever in it, so that covering the query beats repeating it."""
        scores = np.zeros_like(self.own)
        for match in self._matches:
            best = np.zeros(len(scores), np.float32)
            best[match.rows] = match.gains
            for step, strength in ((self._index.after, 0.8), (self._index.before, 0.6)):
                for reached, share in ((near := step.take(match.rows), strength), (step.take(near), strength * 0.75)):
                    best[reached] = np.maximum(best.take(reached), match.gains * share)
            scores += best
        scores[-1] = 0
        return _relative(scores)

    def by_session(self) -> Scores:
        index, sessions = self._index, len(self._index.session_lengths)
        scores = np.zeros(sessions, np.float32)
        damping = _damping(index.session_lengths / max(1, index.session_lengths.mean()))
        for match in self._matches:
            counts = np.bincount(index.session_of[match.rows], match.counts * index.is_original[match.rows], sessions)
            scores += match.weight * _rarity(np.count_nonzero(counts), sessions) * counts / (counts + damping)
        return _relative(scores)

    def first_told(self) -> Scores:
        """Earlier uses of a word count for more than the repeats that follow."""
        scores = np.zeros_like(self.own)
        for match in self._matches:
            scores[match.rows] += match.rarity / (1 + np.arange(len(match.rows), dtype=np.float32) / 2)
        return _relative(scores)


def _damping(relative_lengths: NDArray[Any]) -> NDArray[Any]:
    return np.asarray(_SATURATION * (1 - _LENGTH_EFFECT + _LENGTH_EFFECT * relative_lengths), np.float32)


def _runs(ascending: NDArray[Any]) -> tuple[NDArray[Any], NDArray[np.intp]]:
    """Each distinct value with its count."""
    is_edge = np.ones(len(ascending) + 1, bool)
    np.not_equal(ascending[1:], ascending[:-1], out=is_edge[1:-1])
    edges = is_edge.nonzero()[0]
    return ascending[edges[:-1]], edges[1:] - edges[:-1]


def _rarity(matching: int | np.intp, size: int) -> float:
    # Arithmetic on NumPy's scalars is several times slower.
    return math.log(1 + (size - int(matching) + 0.5) / (int(matching) + 0.5))


def _relative(scores: Scores) -> Scores:
    scores /= scores.max(initial=0) or 1
    return scores


def matching(text: str, weighted_needles: dict[str, float]) -> float:
    folded = fold(text)
    return sum(value for needle, value in weighted_needles.items() if needle in folded)


def excerpt(text: str, weighted_needles: dict[str, float], room: int, closest: float | None = None) -> str:
    """The whole text if it fits, and otherwise at most `room` characters around its best match.

    `closest` says how far into the text, from 0 to 1, its meaning comes closest to the query.
    """
    if len(text) <= room:
        return text
    size = max(1, min(room, _LONGEST) - 2)
    window = max(1, size * 2 // 3)

    def weight(start: int) -> float:
        is_closest = closest is not None and abs(start + window / 2 - closest * len(text)) <= window / 4 + 1
        return matching(text[start : start + window], weighted_needles) + _WORTH_OF_MEANING * is_closest

    # Windows overlap, so that no match is lost on a boundary, and the margin keeps it off the excerpt's edge.
    best = max(range(0, len(text) if weighted_needles or closest else 1, max(1, window // 2)), key=weight)
    start = max(0, best - (size - window) // 2)
    return (("…" if start else "") + text[start : start + size] + ("…" if start + size < len(text) else ""))[:room]
