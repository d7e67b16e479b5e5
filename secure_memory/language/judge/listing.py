"""Reading anchors from whatever lists them: one of our blocks, JSON, or a plain or Markdown list."""

import json
import re
from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace

from secure_memory._base import inputs
from secure_memory.errors import InvalidInput
from secure_memory.language.reading import CLOSING, OPENING
from secure_memory.records import Anchor

BULLET = r"[ \t]*+(?:[-*+•–]|\d{1,4}[.)])[ \t]+(?:\[[ xX]\][ \t]+)?"
_ITEM = re.compile(BULLET)
_NOTE = re.compile(rf"(?:{BULLET}|\s*)(Evidence|Verify): +(\S.*)", re.IGNORECASE)
_KINDS = {"rules": "rule", "to do": "todo", "decisions": "decision", "progress": "progress"}
_HEADING = re.compile(r"\s*#{1,6}\s+(.*)")
_DECORATION = re.compile(r"\s*(?:[-=*_]{3,}|```\w*|[-*+•])?\s*")
_END_OF_ANCHORS = re.compile(rf'{CLOSING}$|## Summary$|Lines that begin with ">"|\d+ more messages and \d+ entries')
_COLOUR = re.compile(r"\x1b\[[\d;]*m")
_AROUND_JSON = re.compile(r"^(?:```|//).*", re.MULTILINE)
_JSON_START = re.compile(r'\s*(?:\{\s*["}]|\[\s*["{\]])')


@dataclass(frozen=True, slots=True)
class Listed:
    text: str
    kind: str | None = None
    evidence: str | None = None


def read(anchors: str | Iterable[str | Anchor]) -> list[Listed]:
    found = _from_text(anchors) if isinstance(anchors, str) else _from_items(anchors)
    if not found:
        raise InvalidInput("There are no anchors to look for.")
    return list(dict.fromkeys(found))


def as_typed(text: str) -> str:
    """Without what copying from a terminal or a web page adds, unless that is all there is."""
    plain = _COLOUR.sub("", text).replace("\u00a0", " ")
    return plain if plain.strip() else text


def _from_text(text: str) -> list[Listed]:
    text = as_typed(text.lstrip("\ufeff"))
    if _JSON_START.match(bare := _AROUND_JSON.sub("", text)):
        return _from_json(bare)
    lines = re.split(r"\r\n?|\n", text)
    starts = [number for number, line in enumerate(lines) if line.strip() == OPENING]
    return _from_block(lines[starts[0] + 1 :]) if starts else _from_list(lines)


def _from_json(text: str) -> list[Listed]:
    try:
        value = json.loads(text)
    except json.JSONDecodeError as error:
        if error.msg != "Extra data":
            raise InvalidInput(f"The anchors begin like JSON, which breaks in line {error.lineno}.") from None
        try:
            value = [json.loads(line) for line in text.split("\n") if line.strip()]
        except (ValueError, RecursionError):
            raise InvalidInput(f"The anchors begin like JSON, but go on in line {error.lineno}.") from None
    except (ValueError, RecursionError):
        raise InvalidInput("The anchors begin like JSON, which cannot be read.") from None
    if not isinstance(value, dict):
        return _from_items(value)
    # An answer over HTTP holds the document under `result`.
    value = value.get("result", value)
    if isinstance(value, dict) and "anchors" not in value and isinstance(block := value.get("text"), str):
        return _from_items([value]) if "kind" in value else _from_text(block)
    return _from_items(value.get("anchors", []) if isinstance(value, dict) else value)


def _from_items(items: object) -> list[Listed]:
    found = []
    for item in inputs.check_list(items, "anchors"):
        fields = asdict(item) if isinstance(item, Anchor) else item if isinstance(item, dict) else {"text": item}
        text = inputs.check_text(fields.get("text"), "text of each anchor")
        kind, evidence = (
            inputs.check_text(fields[name], name) if fields.get(name) else None for name in ("kind", "evidence")
        )
        if fields.get("status") not in ("done", "superseded"):
            found.append(Listed(text, kind, evidence))
    return found


def _from_block(lines: list[str]) -> list[Listed]:
    """Here an anchor, and its evidence, may run over several lines."""
    items: list[dict[str, str]] = []
    kind, field = None, "text"
    for line in lines:
        if _END_OF_ANCHORS.match(line.strip()):
            break
        if line.startswith("## ") and line[3:].strip().lower() in _KINDS:
            kind = _KINDS[line[3:].strip().lower()]
        elif kind and (line.startswith("- ") or (line.strip() and not (items and items[-1]["kind"] == kind))):
            items.append({"kind": kind, (field := "text"): line.removeprefix("- ")})
        elif items and (note := _NOTE.match(line)):
            items[-1][field := note[1].lower()] = note[2]
        elif items:
            items[-1][field] += f"\n{line}"
    return _from_items({name: value.strip() for name, value in item.items()} for item in items)


def _from_list(lines: list[str]) -> list[Listed]:
    found: list[Listed] = []
    kind, filled = None, [line for line in lines if line.strip()]
    for line, following in zip(filled, [*filled[1:], ""], strict=False):
        heading, item, note = _HEADING.match(line), _ITEM.match(line), _NOTE.match(line)
        is_title = line.strip(" \t*").endswith(":") or re.fullmatch(r"===+\s*", following)
        if found and note:
            if note[1].lower() == "evidence":
                found[-1] = replace(found[-1], evidence=note[2].strip())
        elif heading or (is_title and not item):
            kind = _KINDS.get(line.strip(" \t#*:").lower())
        elif not _DECORATION.fullmatch(line) and (text := line[item.end() if item else 0 :].strip()):
            found.append(Listed(text, kind))
    return found
