"""`Memory.add` in two steps, so that a server can store many callers' messages in one commit."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from secure_memory._core.gate.together import Call, access_together
from secure_memory.memory import archive
from secure_memory.memory.memory import Memory
from secure_memory.records import NewMessage


@dataclass(slots=True)
class Addition:
    """A call of `add`, checked, for `add_together`, which sets `stored_id` if it has stored the message."""

    memory: Memory
    batch: list[archive.Prepared]
    stored_id: str | None = None

    @classmethod
    def of(
        cls, memory: Memory, session: str, message: dict[str, Any], *, is_rated_later: bool = False, **options: Any
    ) -> "Addition":
        return cls(memory, [archive.prepare(session, NewMessage(message, **options), rate_now=not is_rated_later)])

    def store_alone(self) -> str:
        return self.memory._access("message.add", partial(archive.add, batch=self.batch)).ids[0]


def add_together(additions: list[Addition], answer: Callable[[], object]) -> None:
    """Store what can share one commit, for memories of one vault, and call `answer` as soon as that is durable.

    The rest is untouched, and is for `store_alone`.
    """
    calls = [Call(addition.memory._handle, partial(archive.add, batch=addition.batch)) for addition in additions]

    def note_results() -> None:
        for addition, call in zip(additions, calls, strict=True):
            if call.result:
                addition.stored_id = call.result.ids[0]
                addition.memory._background.note(call.handle.tenant, call.handle.store_id)
        answer()

    if calls:
        access_together(additions[0].memory._gate, "message.add", calls, note_results)
    else:
        answer()
