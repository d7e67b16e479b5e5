"""One message as a context shows it: masked, without attachments, and cut to a length."""

import json
from dataclasses import dataclass
from hashlib import sha256
from itertools import groupby
from operator import attrgetter
from typing import Any

from secure_memory._core.store import Row
from secure_memory.language import masking, tools
from secure_memory.language.encoded import without_marks
from secure_memory.language.reading import label, text_of, without_own_blocks
from secure_memory.memory.context.quoting import quoted
from secure_memory.memory.rows import reading_of

# An API checks these against each other, or against the call.
_WHOLE_KEYS = ("signature", "thinking", "encrypted_content", "id", "call_id", "tool_call_id", "tool_use_id")
_MEDIA = dict.fromkeys(["image", "image_url", "input_audio", "file", "document"], "text")
_MEDIA |= dict.fromkeys(["input_image", "input_file"], "input_text")
_ATTACHMENT = "[attachment in the archive]"
_MOST_LINES = 4
CARRIED = "{} turns follow, of {} ({})."


@dataclass(frozen=True, slots=True)
class Turn:
    """`cost` is the larger of its sizes as a line and as a message. `longest` is the longest text before any cut.

    `own_line` has the author's own words alone, if there are any. `notices` say what in it is out of date, and
    `quoted` are the entries that they quote.
    """

    item: int
    place: int
    role: str
    line: str
    own_line: str | None
    message: str
    cost: int
    longest: int
    is_whole: bool
    calls: frozenset[str]
    answers: frozenset[str]
    notices: tuple[str, ...] = ()
    quoted: tuple[int, ...] = ()

    @property
    def is_tools(self) -> bool:
        return self.role == "tool" or bool(self.calls)


def prepare(row: Row, raw: dict[str, Any], most_chars: int) -> Turn | None:
    """None for a message that only repeats memory, or that was edited away."""
    reading, calls, answers = reading_of(row, raw), tools.calls_in(raw), tools.answered_in(raw)
    # Masked before it is cut, since half a secret is not recognised.
    masked = masking.mask_value(_sendable(tools.unwrapped(raw)))
    words = reading.text or _ATTACHMENT * (text_of(masked) == _ATTACHMENT)
    if not (words or calls or answers) or reading.origin == "abandoned":
        return None

    lengths = []

    def fits(part: Any) -> bool:
        """Thinking is signed, so it can be left out but not cut."""
        is_thinking = isinstance(part, dict) and str(part.get("type")).endswith("thinking")
        lengths.append(len(str(part)) * is_thinking)
        return lengths[-1] <= most_chars

    def cut(words: str, most_chars: int = most_chars) -> str:
        """Both ends stay, since a question or a verdict often comes last."""
        lengths.append(len(words))
        if len(words) <= most_chars:
            return words
        pointer = f" … [{len(words)} characters in all: use recall, or read message {row['message_id']}] … "
        room = max(0, most_chars - len(pointer))
        return words if len(words) <= len(pointer) else words[: room // 2] + pointer + words[len(words) - room // 2 :]

    def shown(key: str, words: str) -> str:
        if key in _WHOLE_KEYS:
            return words
        short = cut(words := without_marks(without_own_blocks(words)))
        return json.dumps({"shortened": short}, ensure_ascii=False) if key == "arguments" and short != words else short

    if isinstance(parts := masked.get("content"), list):
        masked["content"] = list(filter(fits, parts))
    # A reasoning item is valid only with the very items that followed it.
    is_sent = masked.get("type") != "reasoning" and not (parts and not masked["content"])
    message = json.dumps(masking.map_strings(masked, shown), ensure_ascii=False) * is_sent
    # Whose words they are is told by a line for each, so that a pasted letter cannot pass for the user's.
    runs = [
        (origin, "".join(part.text for part in run)) for origin, run in groupby(reading.parts, attrgetter("origin"))
    ]
    runs = [run for run in runs if run[0] not in ("host", "thinking")] or runs or [(reading.origin, words)]
    if len(runs) > _MOST_LINES:
        runs = [(origin, reading.of(origin)) for origin in dict(runs)]
    lengths.append(sum(len(text) for _, text in runs))
    share = most_chars if lengths[-1] <= most_chars else most_chars // len(runs)
    line = "\n".join(quoted(label(origin, reading.speaker), cut(text, share)) for origin, text in runs)
    return Turn(
        item=row["id"],
        place=row["place"],
        role=reading.role,
        line=line,
        own_line=quoted(label(reading.origin, reading.speaker), cut(reading.own)) if reading.own else None,
        message=message,
        cost=max(len(line) + 1, len(message) + 2),
        longest=max(lengths),
        is_whole=max(lengths) <= most_chars,
        calls=frozenset(call.id for call in calls),
        answers=frozenset(answers),
    )


def mark_of(messages: list[dict[str, Any]], last_place: int) -> str:
    """A line by which `preserve` knows a context's turns when they come back, however they were cut or masked."""
    digest = sha256(json.dumps(messages, sort_keys=True).encode()).hexdigest()[:8]
    return CARRIED.format(len(messages), last_place, digest)


def _sendable(message: dict[str, Any]) -> dict[str, Any]:
    """Attachments would use up any budget. An item's id asks for its reasoning, and masking breaks a signature."""
    if message.get("type") in ("function_call", "message") and ("call_id" in message or "status" in message):
        message = {key: value for key, value in message.items() if key != "id"}
    if not isinstance(parts := message.get("content"), list):
        return message
    kept = []
    for part in parts:
        if not isinstance(part, dict):
            kept.append(part)
        elif kind := _MEDIA.get(str(part.get("type"))):
            kept.append({"type": kind, "text": _ATTACHMENT})
        elif "signature" not in part or masking.mask_value(part) == part:
            kept.append(_sendable(part))
    return message | {"content": kept}
