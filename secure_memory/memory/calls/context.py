"""Anchors, contexts, and wrapping a host's compaction."""

from collections.abc import Callable, Iterable
from typing import Any

from secure_memory._base import inputs
from secure_memory.errors import InvalidInput
from secure_memory.language.judge import judging
from secure_memory.memory import anchors, archive
from secure_memory.memory.calls.base import Calls
from secure_memory.memory.compaction import preserving, recovering
from secure_memory.memory.context import assembly
from secure_memory.memory.context.quoting import estimate_tokens
from secure_memory.memory.search.filters import Filters
from secure_memory.memory.search.recall import Ranking, Search
from secure_memory.records import Anchor, AnchorKind, Context, NewMessage


class ContextCalls(Calls):
    def pin(
        self,
        session: str | None,
        text: str,
        *,
        kind: AnchorKind = "rule",
        evidence: str | None = None,
        verify: str | None = None,
        supersedes: str | None = None,
    ) -> Anchor:
        """Pin text to a session, or with None to all. `verify` says how to check progress; `supersedes` is an id.

        Pinning the same text again changes nothing, so it cannot reopen what has been finished or superseded.
        Only a finished rule comes into force again.
        """
        prepared = anchors.prepare(session, text, kind, evidence, verify)
        supersedes = None if supersedes is None else inputs.check_id(supersedes, "anchor id")
        return self._access("anchor.add", lambda work: anchors.pin(work, prepared, supersedes))

    def finish(self, anchor_id: str) -> Anchor:
        """Mark an anchor as done, which takes it out of the context."""
        inputs.check_id(anchor_id, "anchor id")
        return self._access("anchor.finish", lambda work: anchors.finish(work, anchor_id))

    def anchors(self, session: str | None = None, *, history: bool = False) -> list[Anchor]:
        """The open anchors pinned to this session or to all, in the order pinned. `history` adds closed ones."""
        session = None if session is None else inputs.check_id(session, "session id")
        return self._access("anchor.list", lambda w: anchors.listed(w, session, history=history))

    def context(
        self,
        session: str,
        *,
        query: str | None = None,
        max_chars: int | None = None,
        max_tokens: int | None = None,
        tokenizer: Callable[[str], int] | None = None,
    ) -> Context:
        """What an agent needs to go on with a session, within a budget: 8,000 characters unless one is given.

        What answers the `query`, from any session, has the first claim on the room.
        `tokenizer` counts a text's tokens; without it the estimate is on the safe side. Raises BudgetTooSmall if the
        pinned rules alone do not fit.
        """
        inputs.check_id(session, "session id")
        chars = inputs.check_count(max_chars, "max_chars") if max_chars is not None else 2**40 if max_tokens else 8000
        search = None if query is None else Search.checked(query, Filters(["archive", "entries"]))
        if max_tokens is None:
            return self._access("context", lambda work: assembly.build(work, session, chars, Ranking.of(work, search)))
        if not (tokenizer is None or callable(tokenizer)):
            raise InvalidInput("`tokenizer` must be a function that counts a text's tokens.")
        tokens, count = inputs.check_count(max_tokens, "max_tokens"), tokenizer or estimate_tokens
        return self._access(
            "context",
            lambda work: assembly.within_tokens(work, session, chars, tokens, count, Ranking.of(work, search)),
        )

    def preserve(self, session: str, messages: Iterable[dict[str, Any] | NewMessage] = ()) -> preserving.Preserved:
        """Before a host compacts: archive what is new in its window, and return the anchors for its summariser.

        A message without an id is recognised by its content and its place among the session's latest.
        """
        inputs.check_id(session, "session id")
        given = [m if isinstance(m, NewMessage) else NewMessage(m) for m in inputs.check_list(messages, "messages")]
        batch, has_id = archive.prepare_batch(session, given), [message.id is not None for message in given]
        stored = (
            self._access("message.add", lambda w: preserving.archive_new(w, session, batch, has_id)) if batch else 0
        )
        pinned = self.anchors(session)
        return preserving.Preserved(preserving.for_the_summariser(pinned), pinned, stored, len(batch) - stored)

    def recover(self, session: str, summary: str, *, max_chars: int | None = None) -> recovering.Recovered:
        """After a host has compacted: archive its summary, and return it with every anchor, once and byte for byte.

        `max_chars` is the context's budget. An empty summary is not archived, and marks the context as degraded.
        """
        max_chars = None if max_chars is None else inputs.check_count(max_chars, "max_chars")
        if inputs.check_text(summary, "summary", most=judging.MAX_SUMMARY_CHARS, blank=True).strip():
            prepared = archive.prepare(session, NewMessage(recovering.as_message(summary)))
            self._access("message.add", lambda work: recovering.archive_once(work, session, prepared))
        return recovering.recovered(summary, self.anchors(session), self.context(session, max_chars=max_chars))
