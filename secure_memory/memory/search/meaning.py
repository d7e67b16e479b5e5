"""Where recall meets the installed embedding model."""

from collections.abc import Iterator
from contextlib import contextmanager

from secure_memory import models
from secure_memory.errors import ModelUnavailable
from secure_memory.logs import log
from secure_memory.memory.search import vectors
from secure_memory.records import EmbeddingStatus
from secure_memory.store.work import Work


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


def status(work: Work) -> EmbeddingStatus:
    model, made_by = models.embedder(), vectors.made_by(work)
    items, embedded = (work.execute(f"SELECT count(*) FROM {table}").fetchone()[0] for table in ("search", "vectors"))
    is_current = model is not None and made_by == vectors.model_number(model)
    return EmbeddingStatus(
        model.id if model else None, items, embedded * is_current, bool(model and made_by) and not is_current
    )
