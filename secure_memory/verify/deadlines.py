"""Whether people's requests were answered in time, from the events of their cases alone."""

from dataclasses import dataclass, field
from typing import Any

# An erasure that a hold or a legal minimum keeps from finishing has been answered too.
_ANSWERED = ("completed", "partly_completed", "refused", "withdrawn")


@dataclass(frozen=True, slots=True)
class LateCase:
    """`answered_at` and `answered_by`, a credential's id, are None if it was still open when the log ends."""

    case: str
    kind: str
    due: str
    answered_at: str | None
    answered_by: str | None


@dataclass(frozen=True, slots=True)
class Deadlines:
    answered_in_time: int = 0
    open_in_time: int = 0
    late: list[LateCase] = field(default_factory=list)


class Tally:
    """Takes events before the checkpoint has vouched for them, so it must bear any shape."""

    def __init__(self) -> None:
        self._cases: dict[str, LateCase] = {}

    def add(self, event: dict[str, Any]) -> None:
        match event:
            case {"detail": {"case": str(case), "kind": str(kind), "due": str(due), "state": state}, "time": str(time)}:
                if case not in self._cases or not self._cases[case].answered_at:
                    answer = (time, event.get("credential")) if state in _ANSWERED else (None, None)
                    self._cases[case] = LateCase(case, kind, due, *answer)

    def result(self, last_event: dict[str, Any]) -> Deadlines:
        late = [case for case in self._cases.values() if (case.answered_at or str(last_event.get("time"))) >= case.due]
        answered = sum(bool(case.answered_at) for case in self._cases.values())
        in_time = answered - sum(bool(case.answered_at) for case in late)
        return Deadlines(in_time, len(self._cases) - len(late) - in_time, late)
