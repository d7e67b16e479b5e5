"""Ranking a store's items for a query, and turning the best into hits."""

from collections.abc import Collection

import numpy as np

from secure_memory.memory import archive, entries, text
from secure_memory.memory.search import query as queries
from secure_memory.memory.search.excerpt import excerpt
from secure_memory.memory.search.index import ENTRY, Index
from secure_memory.records import Hit, Layer
from secure_memory.store.work import Work

_SATURATION, _LENGTH_EFFECT = 1.2, 0.75


def recall(work: Work, query: str, limit: int, layers: Collection[Layer], as_of: int | None, now: int) -> list[Hit]:
    index = Index.of(work)
    if not len(index.items):
        return []
    lengths = index.facts["length"].astype(np.float32)
    damping = _SATURATION * (1 - _LENGTH_EFFECT + _LENGTH_EFFECT * lengths / max(1.0, lengths.mean()))
    scores, needles = np.zeros(len(lengths)), {}
    for phrase in queries.parse(query, index.languages):
        rows, counts = np.unique(index.occurrences(phrase.terms), return_counts=True)
        needles[phrase.stem] = rarity = float(np.log(1 + (len(lengths) - len(rows) + 0.5) / (len(rows) + 0.5)))
        scores[rows] += rarity * counts / (counts + damping[rows])

    is_entry = index.facts["role"] == ENTRY
    allowed = np.where(is_entry, "entries" in layers, "archive" in layers)
    if as_of is not None:
        allowed &= index.facts["at"] <= as_of
    candidates = np.flatnonzero(allowed & (scores > 0))[::-1]
    hits: list[Hit] = []
    for row in candidates[np.argsort(-scores[candidates], kind="stable")]:
        item, score = int(index.items[row]), float(scores[row])
        if not is_entry[row]:
            stored = archive.row_of(work, item)
            if stored["special"] and work.rules.hides_special:
                continue
            message = archive.released(work, stored)
            shown = excerpt(text.read(message.raw).text, needles)
            hits.append(
                Hit(message.id, "archive", shown, score, [message.id], message.session, message.at, message.source)
            )
        elif rows_found := entries.shown(
            work, f"id = :item AND {entries.VALID}", item=item, moment=now if as_of is None else as_of
        ):
            [entry] = entries.released(work, rows_found)
            shown = excerpt(entry.text, needles)
            hits.append(Hit(entry.id, "entries", shown, score, entry.message_ids, None, entry.valid_from, None))
        if len(hits) == limit:
            break
    return hits
