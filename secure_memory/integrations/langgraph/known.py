"""Finds the record that already holds a value, so that it is not stored again.

A node may change a message in place, so each step must look at all of them. Comparing a message with a copy is several
times as fast as taking its fingerprint, and more so for a whole run of neighbours at once. So a message counts as
unchanged while its fields are equal to the stored ones, as they are for LangChain's own `==`.
"""

import marshal
from collections.abc import Hashable
from hashlib import sha256
from typing import Any, NamedTuple

from secure_memory.integrations.langgraph.kinds import MESSAGES, Fields

Reference = dict[str, int]
_UNHASHED_BYTES = 4096


class _Run(NamedTuple):
    messages: list[Any]
    # The messages' own dictionaries, which change with them, and what those held when they were stored.
    fields: list[Fields]
    copies: list[Fields]
    extras: list[Fields]
    reference: Reference


class Known:
    def __init__(self) -> None:
        self.by_fingerprint: dict[Hashable, Reference] = {}
        self._by_message_id: dict[str | None, tuple[Fields, Reference]] = {}
        self._by_first_object: dict[int, _Run] = {}
        self.tables: list[dict[Any, Any]] = [self.by_fingerprint, self._by_message_id, self._by_first_object]

    def add_message(self, message: Any, stored: Fields, reference: Reference) -> bool:
        """What is stored serves as the copy. That fails if it holds a tag, or if another message has the id."""
        known = MESSAGES[type(message)] | stored, reference
        return known[0] == message.__dict__ and self._by_message_id.setdefault(known[0]["id"], known) is known

    def message(self, message: Any) -> Reference | None:
        fields = message.__dict__
        known = self._by_message_id.get(fields["id"])
        return known[1] if known and known[0] == fields and not message.__pydantic_extra__ else None

    def add_run(self, values: list[Any], members: list[Any], reference: Reference) -> None:
        """It counts only if `add_message` has taken each value, with its reference in `members`."""
        fields = [value.__dict__ for value in values if type(value) in MESSAGES]
        known = [self._by_message_id[one["id"]] for one in fields if one["id"] in self._by_message_id]
        if known and [one[1] for one in known] == members:
            copies, extras = [one[0] for one in known], [value.__pydantic_extra__ for value in values]
            self._by_first_object.setdefault(id(values[0]), _Run(values, fields, copies, extras, reference))

    def run(self, values: list[Any]) -> Reference | None:
        run = self._by_first_object.get(id(values[0]))
        is_same = run and run.messages == values and run.fields == run.copies and not any(run.extras)
        return run.reference if run and is_same else None


def fingerprint(value: Any) -> tuple[object, bytes] | None:
    """Equal only for the same content. None unless it is a message or plain data.

    Marshal is merely the fastest exact way to bytes. They stay in this process, and nothing loads them.
    """
    cls = type(value)
    try:
        dumped = marshal.dumps((value.__dict__, value.__pydantic_extra__) if cls in MESSAGES else value, 2)
    except ValueError:
        return None
    return cls, dumped if len(dumped) <= _UNHASHED_BYTES else sha256(dumped).digest()
