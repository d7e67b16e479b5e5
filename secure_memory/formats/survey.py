"""What only later lines of a transcript tell about earlier ones: rewinds, and what became of queued prompts."""

from collections import defaultdict, deque
from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum, auto

from secure_memory.formats.chat import SESSION_KEYS, Record, abandoned, first, word
from secure_memory.formats.naming import digest

TURN_TYPES = ("user", "human", "assistant", "message")
_HOST_FLAGS = ("isMeta", "isCompactSummary")
# These bound the search for a queued prompt within a later line.
_MOST_QUEUED, _START_CHARS = 100, 1000


class Fate(Enum):
    """Of an `enqueue` line."""

    WAITING = auto()
    TAKEN = auto()
    """The agent read it, and no other line has it."""
    DELIVERED = auto()
    """A later line has the same text."""
    GONE = auto()
    """It was withdrawn, or a later line has it in another form."""


@dataclass(slots=True, eq=False)
class Queued:
    id: str
    start: str
    digest: str
    fate: Fate = Fate.WAITING


class Survey:
    """Takes each line with its session, if the line does not name it, and a number that grows through the file."""

    def __init__(self, events: Iterable[tuple[int, Record, object]]) -> None:
        self.queues: defaultdict[str, Queue] = defaultdict(Queue)
        self.trees: defaultdict[str, Tree] = defaultdict(Tree)
        header = None
        for place, record, given in events:
            header = first(record, ("id",)) if word(record, "type") == "session" else header
            if not record.get("isSidechain") and record.get("appendMode") != "side":
                session = str(first(record, SESSION_KEYS, header) if given is None else given)
                self.queues[session].note(record, place)
                self.trees[session].note(record, place)
        for tree in self.trees.values():
            tree.finish()


class Tree:
    """Parallel tool calls and the host's own lines fork too. Only a second prompt after one turn shows a rewind."""

    def __init__(self) -> None:
        self.abandoned: set[str] = set()
        self._turn_of: dict[str, str | None] = {}
        self._parents: dict[str, str | None] = {}
        self._places: dict[str, float] = {}
        self._prompts: set[str] = set()

    def note(self, record: Record, place: int) -> None:
        name = first(record, ("uuid", "id"))
        if not isinstance(name, str) or name in self._turn_of:
            return
        # With a `leaf` line, OpenClaw returns to an earlier one.
        is_jump = word(record, "type") == "leaf"
        parent = first(record, ("targetId",) if is_jump else ("parentUuid", "logicalParentUuid", "parentId"))
        self._turn_of[name] = turn = self._turn_of.get(str(parent))
        role = _role(record)
        if role and (role != "user" or _is_typed(record)):
            self._turn_of[name], self._parents[name], self._places[name] = name, turn, place
            if role == "user":
                self._prompts.add(name)
        elif is_jump and turn:
            self._places[turn] = place

    def finish(self) -> None:
        turns = abandoned(self._parents, self._places, self._prompts)
        self.abandoned = {name for name, turn in self._turn_of.items() if turn in turns}


class Queue:
    """Claude Code's queue. The line that delivers a prompt is preferred, since only that says who wrote it."""

    def __init__(self) -> None:
        self.entered: dict[int, Queued] = {}
        self.delivered: dict[int, Queued] = {}
        self.echoes: set[int] = set()
        """User lines that repeat an attachment."""
        self._waiting: deque[Queued] = deque(maxlen=_MOST_QUEUED)
        self._removed: deque[Queued] = deque(maxlen=_MOST_QUEUED)
        self._unanswered: list[tuple[Queued, Fate]] = []
        self._attached_texts: set[str] = set()
        self._attached_ids: set[str] = set()
        self._dequeued, self._is_mid_turn = 0, False

    def note(self, record: Record, place: int) -> None:
        if word(record, "type") == "queue-operation":
            self._operate(record, place)
        elif is_queued_command(record):
            text = _text(record["attachment"].get("prompt"))
            self._attached_texts.add(digest(text))
            self._attached_ids.add(word(record["attachment"], "source_uuid"))
            likely = self._just_removed()
            self._deliver(text, place, [*reversed(self._removed), *self._waiting], likely, len(likely) or 1)
        elif role := _role(record):
            self._is_mid_turn = role == "tool" or _has_block(record, "tool_use")
            if role == "user":
                self._prompt(record, place)
            elif role == "assistant":
                # Until the agent goes on, a line that delivers these may yet be written.
                for queued, fate in self._unanswered:
                    queued.fate = fate if queued.fate is Fate.WAITING else queued.fate
                self._unanswered, self._attached_texts = [], set()

    def _operate(self, record: Record, place: int) -> None:
        operation, text = word(record, "operation"), _text(record.get("content"))
        if operation == "enqueue":
            queued = Queued(f"queued-{digest(record, len(self.entered))}", text[:_START_CHARS], digest(text))
            self._waiting.append(queued)
            self.entered[place] = queued
        elif operation == "dequeue":
            self._dequeued += 1
        elif operation in ("remove", "popall", "popone"):
            wanted = digest(text)
            named = [queued for queued in self._waiting if not text or queued.digest == wanted]
            # Older versions give no reason. The agent takes prompts in only between tool calls.
            reason = word(record, "reason")
            is_taken = operation == "remove" and (reason.startswith("absorbed") if reason else self._is_mid_turn)
            if operation != "popall" or text:
                named = named[-1:] if operation == "popone" else named[:1]
            for queued in named:
                self._waiting.remove(queued)
                if operation == "remove":
                    self._removed.append(queued)
                    self._unanswered.append((queued, Fate.TAKEN if is_taken else Fate.GONE))
                queued.fate = Fate.WAITING if is_taken else Fate.GONE

    def _prompt(self, record: Record, place: int) -> None:
        if not (self._waiting or self._removed or self._attached_ids):
            self._dequeued = 0
            return
        text, oldest = _text(record["message"].get("content")), list(self._waiting)
        count = self._deliver(text, place, [*oldest, *self._just_removed()], oldest, self._dequeued)
        self._dequeued = max(0, self._dequeued - count)
        self._removed.clear()
        if not count and (digest(text) in self._attached_texts or (word(record, "uuid") or None) in self._attached_ids):
            self.echoes.add(place)

    def _just_removed(self) -> list[Queued]:
        return [queued for queued, _ in self._unanswered[-_MOST_QUEUED:] if queued in self._removed]

    def _deliver(self, text: str, place: int, candidates: list[Queued], likely: list[Queued], most: int) -> int:
        """Return how many prompts the line has. The host joins them, and expands commands and pasted text."""
        wanted = digest(text)
        if same := [queued for queued in candidates if queued.digest == wanted][:1]:
            self.delivered[place] = same[0]
        found = (
            same or ([queued for queued in candidates if queued.start and queued.start in text] or likely[:1])[:most]
        )
        for queued in found:
            queued.fate = Fate.DELIVERED if same else Fate.GONE
            (self._waiting if queued in self._waiting else self._removed).remove(queued)
        return len(found)


def is_queued_command(record: Record) -> bool:
    return word(record, "type") == "attachment" and word(record.get("attachment"), "type") == "queued_command"


def _role(record: Record) -> str:
    kind = word(record, "type")
    if kind not in TURN_TYPES or not isinstance(record.get("message"), dict):
        return ""
    return "tool" if _has_block(record, "tool_result") else word(record["message"], "role") or kind


def _has_block(record: Record, kind: str) -> bool:
    content = record["message"].get("content")
    return isinstance(content, list) and any(word(block, "type") == kind for block in content)


def _is_typed(record: Record) -> bool:
    if any(map(record.get, _HOST_FLAGS)) or word(record.get("origin"), "kind") not in ("", "human"):
        return False
    text = _text(record["message"].get("content"))
    is_markup = text.startswith("<") and text.endswith(">")
    return not is_markup and not text.startswith("[Request interrupted")


def _text(content: object) -> str:
    parts = (
        [block.get("text") for block in content if isinstance(block, dict)] if isinstance(content, list) else [content]
    )
    return "\n".join(part for part in parts if isinstance(part, str)).strip()
