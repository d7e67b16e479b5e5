"""Where recall meets the installed embedding model."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from secure_memory._base.logs import log
from secure_memory._core.store import Work
from secure_memory.errors import ModelUnavailable
from secure_memory.language import models
from secure_memory.memory.search import vectors
from secure_memory.records import EmbeddingStatus

_MOST_REMEMBERED = 8192


@contextmanager
def words_alone_if_broken() -> Iterator[None]:
    try:
        yield
    except ModelUnavailable as error:
        log.warning("model.unusable", code=error.code)


def usable_model() -> models.Embedder | None:
    with words_alone_if_broken():
        return models.embedder()
    return None


def remembering(model: models.Embedder | None) -> models.Embedder | None:
    """For one run of the background, which wants the same sentence's vector up to three times."""
    return model and _Remembering(model)


class _Remembering:
    def __init__(self, model: models.Embedder) -> None:
        self.id, self.dimensions, self.passage_chars = model.id, model.dimensions, model.passage_chars
        self.floor, self.baseline = model.floor, model.baseline
        self._vector = lru_cache(_MOST_REMEMBERED)(lambda text, is_query: model.embed([text], is_query=is_query)[0])

    def embed(self, texts: list[str], *, is_query: bool = False) -> NDArray[np.float32]:
        return np.array([self._vector(text, is_query) for text in texts])


def status(work: Work) -> EmbeddingStatus:
    model, made_by = models.embedder(), vectors.made_by(work)
    items, embedded = (work.values(f"SELECT count(*) FROM {table}").fetchone()[0] for table in ("search", "vectors"))
    is_current = model is not None and made_by == vectors.model_number(model)
    return EmbeddingStatus(
        model.id if model else None, items, embedded * is_current, bool(model and made_by) and not is_current
    )
