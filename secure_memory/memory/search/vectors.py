"""Embeddings inside the store, as int8 rows that go with their items."""

from hashlib import blake2b

import numpy as np
from numpy.typing import NDArray

from secure_memory._core.store import Row, Work
from secure_memory.language.models import Embedder
from secure_memory.language.sentences import passages

MOST_PASSAGES = 500
_CHUNK_ROWS, _ROWS_READ = 256, 2048


def model_number(embedder: Embedder) -> int:
    return int.from_bytes(blake2b(f"{embedder.id} {embedder.dimensions} passages".encode(), digest_size=7).digest())


def row_for(item: int, text: str, embedder: Embedder) -> Row:
    """A vector for each passage. Of a huge text, passages at even steps."""
    found = passages(text, embedder.passage_chars) or [""]
    vectors = embedder.embed(found[:: -(-len(found) // MOST_PASSAGES)])
    scale = max(float(np.abs(vectors).max()), 1e-9) / 127
    quantised = np.rint(vectors / scale).astype(np.int8)
    return {"id": item, "model": model_number(embedder), "scale": scale, "vector": quantised.tobytes()}


def made_by(work: Work) -> int | None:
    """The model of the store's vectors. They are all dropped before another model's are added."""
    found = work.values("SELECT model FROM vectors LIMIT 1").fetchone()
    return found[0] if found else None


def last_embedded(work: Work, embedder: Embedder) -> int:
    """Items are embedded in the order of their ids."""
    if made_by(work) != model_number(embedder):
        return 0
    return int(work.values("SELECT max(id) FROM vectors").fetchone()[0])


class Vectors:
    """A store's vectors in memory, in chunks small enough to widen to floats inside the processor's cache."""

    def __init__(self, version: tuple[int, int]) -> None:
        self._version = version
        self._items: NDArray[np.int64] = np.empty(0, np.int64)
        self._scales: NDArray[np.float32] = np.empty(0, np.float32)
        self._chunks: list[NDArray[np.int8]] = []
        self._starts: NDArray[np.int64] = np.zeros(1, np.int64)
        self.nbytes = 0

    @classmethod
    def of(cls, work: Work, embedder: Embedder) -> "Vectors | None":
        """None while the store has no vectors of this model."""
        version = (model_number(embedder), work.removals)
        if made_by(work) != version[0]:
            return None
        cached: Vectors | None = work.cache.get("vectors")
        vectors = work.cache["vectors"] = cached if cached and cached._version == version else cls(version)
        vectors._load_new(work, embedder.dimensions)
        return vectors

    def similarity(self, query: NDArray[np.float32], items: NDArray[np.int64]) -> NDArray[np.float32]:
        """The cosine of each item's closest passage, or zero for an item that still waits for its vectors."""
        self._cosines = np.concatenate([chunk.astype(np.float32) @ query for chunk in self._chunks])
        found = np.zeros(len(items), np.float32)
        best = np.maximum.reduceat(self._cosines, self._starts[:-1]) * self._scales
        found[slice(None) if len(items) == len(self._items) else np.searchsorted(items, self._items)] = best
        return found

    def closest_place(self, item: int) -> float | None:
        """How far into an item's text, from 0 to 1, lies the passage that was closest to the last query."""
        place = int(np.searchsorted(self._items, item))
        if place == len(self._items) or self._items[place] != item:
            return None
        cosines = self._cosines[self._starts[place] : self._starts[place + 1]]
        return (int(cosines.argmax()) + 0.5) / len(cosines)

    def _load_new(self, work: Work, dimensions: int) -> None:
        last = int(self._items[-1]) if len(self._items) else 0
        cursor = work.values("SELECT id, scale, vector FROM vectors WHERE id > ? ORDER BY id", (last,))
        while rows := cursor.fetchmany(_ROWS_READ):
            items, scales, vectors = zip(*rows, strict=True)
            fresh = np.frombuffer(b"".join(vectors), np.int8).reshape(-1, dimensions)
            self.nbytes += fresh.nbytes
            fresh = np.concatenate([*self._chunks[-1:], fresh])
            self._chunks[-1:] = [fresh[start : start + _CHUNK_ROWS] for start in range(0, len(fresh), _CHUNK_ROWS)]
            self._items, self._scales = np.append(self._items, items), np.append(self._scales, np.array(scales, "f4"))
            ends = self._starts[-1] + np.cumsum(list(map(len, vectors))) // dimensions
            self._starts = np.append(self._starts, ends)
