"""Searching."""

from collections.abc import Iterable
from datetime import datetime

from secure_memory._base import inputs
from secure_memory.errors import InvalidInput, Restricted
from secure_memory.memory.calls.base import Calls
from secure_memory.memory.search import meaning, recall, reranking, trace
from secure_memory.memory.search.filters import Filters
from secure_memory.records import EmbeddingStatus, Hit, Importance, Layer, Trace


class RecallCalls(Calls):
    def recall(
        self,
        query: str,
        *,
        limit: int = 10,
        layers: Iterable[Layer] = ("archive", "entries"),
        as_of: datetime | None = None,
        session: str | None = None,
        since: datetime | None = None,
        until: datetime | None = None,
        kind: str | None = None,
        importance: Importance | None = None,
        entity: str | None = None,
        max_chars: int | None = None,
        widen: int = 0,
        explain: bool = False,
        rerank: bool = False,
    ) -> list[Hit]:
        """Search all sessions, best hit first. `as_of` keeps what had been said, and what was valid, at that time.

        `importance` is the least wanted. `max_chars` bounds the text of all hits together. `widen` adds that many
        messages on each side of a hit, `explain` the reasons for its score, and `rerank` a cross-encoder's opinion.
        """
        filters = Filters.checked(layers, as_of, session, since, until, kind, importance, entity)
        inputs.check_count(limit, "limit", most=inputs.MAX_HITS)
        inputs.check_count(widen, "widen", least=0, most=50)
        max_chars = None if max_chars is None else inputs.check_count(max_chars, "max_chars")
        reranker, search = reranking.require_model() if rerank else None, recall.Search.checked(query, filters)
        count, room = (max(limit, reranking.DEPTH), None) if reranker else (limit, max_chars)
        hits = self._access("recall", lambda w: recall.recall(w, search, count, room, widen, explain=explain))
        return reranking.rerank(reranker, query, hits, limit, max_chars) if reranker else hits

    def trace(
        self,
        query: str,
        *,
        message_id: str | None = None,
        entry_id: str | None = None,
        limit: int = 10,
        as_of: datetime | None = None,
    ) -> Trace:
        """Say why `recall` does or does not return one message or entry."""
        if (message_id is None) == (entry_id is None):
            raise InvalidInput("Give either `message_id` or `entry_id`.")
        table, wanted = "entries" if message_id is None else "messages", inputs.check_id(message_id or entry_id, "id")
        inputs.check_count(limit, "limit", most=inputs.MAX_HITS)
        search = recall.Search.checked(
            query, Filters(["archive", "entries"], None if as_of is None else inputs.check_micros(as_of, "as_of"))
        )
        try:
            return self._access("recall.trace", lambda w: trace.trace(w, search, limit, table, wanted))
        except Restricted:
            return Trace("restricted")

    def embedding_status(self) -> EmbeddingStatus:
        """How far the background has come with embeddings."""
        return self._access("recall.status", meaning.status)
