"""Embeddings inside the store, as int8 rows that go with their items."""

from hashlib import blake2b

import numpy as np
from numpy.typing import NDArray

from secure_memory.models import Embedder
from secure_memory.store.work import Row, Work

_CHUNK_ROWS = 2048


def model_number(embedder: Embedder) -> int:
    return int.from_bytes(blake2b(f"{embedder.id} {embedder.dimensions}".encode(), digest_size=7).digest())


def rows_for(items: list[int], vectors: NDArray[np.float32], embedder: Embedder) -> list[Row]:
    scales = np.maximum(np.abs(vectors).max(axis=1), 1e-9) / 127
    quantised, model = np.rint(vectors / scales[:, None]).astype(np.int8), model_number(embedder)
    return [
        {"id": item, "model": model, "scale": float(scale), "vector": vector.tobytes()}
        for item, scale, vector in zip(items, scales, quantised, strict=True)
    ]


def made_by(work: Work) -> int | None:
    """The model of the store's vectors. They are all dropped before another model's are added."""
    found = work.execute("SELECT model FROM vectors LIMIT 1").fetchone()
    return found[0] if found else None


def last_embedded(work: Work, embedder: Embedder) -> int:
    """Items are embedded in the order of their ids."""
    if made_by(work) != model_number(embedder):
        return 0
    return int(work.execute("SELECT max(id) FROM vectors").fetchone()[0])


class Vectors:
    """A store's vectors in memory, in chunks small enough to widen to floats inside the processor's cache."""

    def __init__(self, version: tuple[int, int]) -> None:
        self._version = version
        self._items: NDArray[np.int64] = np.empty(0, np.int64)
        self._scales: NDArray[np.float32] = np.empty(0, np.float32)
        self._chunks: list[NDArray[np.int8]] = []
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
        """The cosine for each of the items, or zero for one that still waits for its vector."""
        cosines = np.concatenate(
            [np.einsum("ij,j->i", chunk, query, dtype="f4", casting="unsafe") for chunk in self._chunks]
        )
        found = np.zeros(len(items), np.float32)
        found[np.searchsorted(items, self._items)] = cosines * self._scales
        return found

    def _load_new(self, work: Work, dimensions: int) -> None:
        last = int(self._items[-1]) if len(self._items) else 0
        cursor = work.execute("SELECT id, scale, vector FROM vectors WHERE id > ? ORDER BY id", (last,))
        while rows := cursor.fetchmany(_CHUNK_ROWS):
            items, scales, vectors = zip(*rows, strict=True)
            chunk = np.frombuffer(b"".join(vectors), np.int8).reshape(len(rows), dimensions)
            self.nbytes += chunk.nbytes
            if self._chunks and len(self._chunks[-1]) + len(chunk) <= _CHUNK_ROWS:
                chunk = np.concatenate([self._chunks.pop(), chunk])
            self._chunks.append(chunk)
            self._items, self._scales = np.append(self._items, items), np.append(self._scales, np.array(scales, "f4"))
