"""A stored message as the background reads it."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from secure_memory.memory import text, tools
from secure_memory.memory.importance import Classification, classify
from secure_memory.store.work import Row

_MOST_SENTENCES, _LONGEST_SENTENCE = 60, 600


@dataclass
class Said:
    row: Row

    @cached_property
    def raw(self) -> dict[str, Any]:
        return text.decoded(self.row)

    @cached_property
    def reading(self) -> text.Reading:
        return text.read(self.raw)

    @property
    def by(self) -> str:
        return self.reading.speaker or self.reading.role

    @cached_property
    def sentences(self) -> list[tuple[str, Classification]]:
        """What a person or the assistant said, each sentence with its rating. Tools and calls have no say."""
        if self.reading.role == "tool" or tools.calls_in(self.raw):
            return []
        parts = text.sentences(self.reading.text[: _MOST_SENTENCES * _LONGEST_SENTENCE])[:_MOST_SENTENCES]
        return [(part, classify(part, self.reading.role)) for part in parts if len(part) <= _LONGEST_SENTENCE]
