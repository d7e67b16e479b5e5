"""Where recall meets the installed embedding model."""

from secure_memory import inputs, models
from secure_memory.errors import ModelUnavailable
from secure_memory.logs import log
from secure_memory.memory.search import vectors
from secure_memory.memory.search.filters import Filters
from secure_memory.memory.search.recall import Search
from secure_memory.records import IndexStatus
from secure_memory.store.work import Work


def usable_model() -> models.Embedder | None:
    """A broken model must not take keyword recall down with it."""
    try:
        return models.embedder()
    except ModelUnavailable as error:
        log.warning("model unusable", code=error.code)
        return None


def search_for(query: str, filters: Filters) -> Search:
    inputs.check_text(query, "query", most=inputs.MAX_QUERY_CHARS, blank=True)
    model = usable_model()
    return Search(query, filters, (model, model.embed([query], is_query=True)[0]) if model else None)


def status(work: Work) -> IndexStatus:
    model, made_by = models.embedder(), vectors.made_by(work)
    items, embedded = (work.execute(f"SELECT count(*) FROM {table}").fetchone()[0] for table in ("search", "vectors"))
    is_current = model is not None and made_by == vectors.model_number(model)
    return IndexStatus(
        model.id if model else None, items, embedded * is_current, bool(model and made_by) and not is_current
    )
