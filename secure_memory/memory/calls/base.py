"""What every method of Memory stands on."""

from collections.abc import Callable
from typing import TypeVar

from secure_memory._core.gate.gate import Gate, Handle
from secure_memory._core.store.work import Work
from secure_memory.memory.derive.background import Background

T = TypeVar("T")


class Calls:
    def __init__(self, gate: Gate, background: Background, handle: Handle) -> None:
        self._gate, self._background, self._handle = gate, background, handle

    def _access(self, action: str, operation: Callable[[Work], T]) -> T:
        try:
            return self._gate.access(self._handle, action, operation)
        finally:
            self._background.note(self._handle.tenant, self._handle.store_id)
