"""One linear ranker over messages and entries. Each feature lies between 0 and 1, and `explain` names it."""

import json
import math
from dataclasses import dataclass
from importlib.resources import files
from typing import Any

import numpy as np
from numpy.typing import NDArray

from secure_memory import clock
from secure_memory.memory.search.index import ENTRY, Index, is_among
from secure_memory.memory.search.query import Query

Scores = NDArray[np.float32]

# Fitted by tests/bench/fit_ranker.py.
WEIGHTS: dict[str, dict[str, float]] = json.loads(files(__package__).joinpath("weights.json").read_text())
# Set by hand, since the data that fits the others has neither entries nor a present.
FIXED_WEIGHTS = {"entry": 0.5, "recency": 0.02}
_SATURATION, _LENGTH_EFFECT = 0.9, 0.4
# People tell of things for days afterwards, and seldom announce them.
_DAYS_TOLD_AFTER, _DAYS_TOLD_BEFORE = 7.0, 1.0
_RECENCY_DAYS = 90.0
_SMALL_STORE = 100
_FACTS_USED = ("role", "first_name", "last_name", "at", "tells_when", "length", "score", "derived")


@dataclass(frozen=True, slots=True)
class Features:
    """`values` has a number for each of `rows`, the index's rows that have anything to do with the query."""

    rows: NDArray[np.intp]
    values: dict[str, Scores]
    needles: dict[str, float]


def weights_for(features: Features) -> dict[str, float]:
    return WEIGHTS["with_model" if "meaning" in features.values else "without_model"] | FIXED_WEIGHTS


def score(features: Features) -> Scores:
    weights = weights_for(features)
    return sum(
        (weights.get(name, 0) * value for name, value in features.values.items()), np.zeros(len(features.rows), "f4")
    )


def features_of(
    index: Index, query: Query, hidden: NDArray[np.bool_], similarity: Scores | None, floor: float
) -> Features:
    """`similarity` is each row's cosine to the query, where a model is installed.

    A hidden row matches nothing, or its neighbours' scores would tell what it says.
    """
    words, similarity = _Words(index, query, hidden), None if similarity is None else similarity * ~hidden
    before, after = index.before, index.after
    nearness = _nearness_in_time(index, query)
    is_found = words.own > 0
    if words.is_accidental:
        is_found[:] = False
    if similarity is not None:
        is_found[:-1] |= similarity >= floor
    found = np.flatnonzero(is_found)
    is_found[np.concatenate([before[found], after[found], after[after[found]]])] = True
    is_wanted = is_found[:-1]
    if nearness is not None:
        is_wanted |= nearness > 0.3
    if query.speakers and all(phrase.weight < 1 for phrase in query.phrases):
        is_wanted |= is_among(index.facts["first_name"], query.speakers)
    rows = np.flatnonzero(is_wanted)
    before, after = before[rows], after[rows]
    facts = {name: index.facts[name][rows] for name in _FACTS_USED}
    is_entry = facts["role"] == ENTRY
    by_named_speaker = is_among(facts["first_name"], query.speakers) | is_among(facts["last_name"], query.speakers)
    age_days = (index.newest - facts["at"]).astype(np.float32) / clock.DAY_MICROS

    values = {
        "keywords": words.own[rows],
        "keywords_nearby": words.nearby[rows],
        "answers_a_match": words.own[before] * index.is_question[before],
        "session": words.by_session[index.session_of[rows]],
        "speaker": by_named_speaker,
        "date": np.zeros(len(rows)) if nearness is None else nearness[rows],
        "tells_when": facts["tells_when"] * query.asks_when,
        "length": np.log1p(np.minimum(facts["length"], 100).astype(np.float32)) / math.log1p(100),
        "opens_session": (before < 0) & ~is_entry,
        "importance": facts["score"] / 255,
        # An entry has no neighbours, so its own words stand in for theirs.
        "entry": words.own[rows] * (is_entry & (facts["derived"] == 0)),
        "recency": np.exp(-np.maximum(age_days, 0) / _RECENCY_DAYS),
    }
    if similarity is not None:
        # Relative to the best match, as the words' scores are.
        meaning = np.append(np.maximum(similarity, 0) / max(floor, float(similarity.max()), 1e-6), np.float32(0))
        values["meaning"] = meaning[rows]
        values["meaning_nearby"] = np.maximum(meaning[before], meaning[after])
        values["answers_a_match"] = (values["answers_a_match"] + meaning[before] ** 2 * index.is_question[before]) / 2
    return Features(rows, {name: value.astype(np.float32, copy=False) for name, value in values.items()}, words.needles)


class _Words:
    """BM25 for each item, for each item with its neighbours, and for each session.

    The arrays have a last row of zeros, which is where the index points for a missing neighbour.
    """

    def __init__(self, index: Index, query: Query, hidden: NDArray[np.bool_]) -> None:
        size, sessions = len(index.items), len(index.session_lengths)
        self.own, self.nearby = np.zeros(size + 1, np.float32), np.zeros(size + 1, np.float32)
        self.by_session, self.needles = np.zeros(sessions, np.float32), {}
        session_damping, unknown = _damping(index.session_lengths, index.session_lengths.mean()), 0
        for phrase in query.phrases:
            found = index.occurrences(phrase.terms)
            rows, counts = np.unique(found[~hidden[found]], return_counts=True)
            # A derived entry repeats a message, which must not make its words look commoner.
            is_original = index.is_original[rows]
            unknown += not len(rows)
            self.needles[phrase.needle] = rarity = phrase.weight * _rarity(int(is_original.sum()), size)
            gains = rarity * counts / (counts + _damping(index.facts["length"][rows], index.mean_length))
            self.own[rows] += gains
            # A word counts once for a passage, wherever in it it stands, so that covering the query beats repeating it.
            best = np.zeros(size + 1, np.float32)
            best[rows] = gains
            for step, strength in ((index.after, 0.8), (index.before, 0.6)):
                for reached, share in ((step[rows], strength), (step[step[rows]], strength * 0.75)):
                    best[reached] = np.maximum(best[reached], gains * share)
            self.nearby += best
            in_session = np.bincount(index.session_of[rows], counts * is_original, sessions)
            spread = phrase.weight * _rarity(int(np.count_nonzero(in_session)), sessions)
            self.by_session += spread * in_session / (in_session + session_damping)
        self.nearby[-1] = 0
        for scores in (self.own, self.nearby, self.by_session):
            scores /= scores.max() or 1
        # In a store of some size, any question shares a word with something.
        known = len(query.phrases) - unknown
        self.is_accidental = size > _SMALL_STORE and unknown >= 2 * known and not query.has_names


def _rarity(matching: int, size: int) -> float:
    return float(np.log(1 + (size - matching + 0.5) / (matching + 0.5)))


def _damping(lengths: NDArray[Any], mean: float) -> NDArray[Any]:
    return np.asarray(_SATURATION * (1 - _LENGTH_EFFECT + _LENGTH_EFFECT * lengths / max(1.0, mean)))


def _nearness_in_time(index: Index, query: Query) -> Scores | None:
    if not query.spans:
        return None
    days = index.days
    distances = [
        np.maximum(
            (span.first.toordinal() - days) / _DAYS_TOLD_BEFORE, (days - span.last.toordinal()) / _DAYS_TOLD_AFTER
        )
        for span in query.spans
    ]
    return np.asarray(np.exp(-np.clip(np.min(distances, axis=0), 0, 20)), np.float32)
