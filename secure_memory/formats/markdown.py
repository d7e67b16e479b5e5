"""Markdown notes with front matter: anyone's, and our own, which carry an entry's fields."""

import json
import math
import re
from collections.abc import Iterator
from typing import Any, get_args

import yaml

from secure_memory._base import inputs
from secure_memory.errors import LimitExceeded
from secure_memory.formats.chat import word
from secure_memory.formats.naming import FoundEntry, Namer, Notice, Reading
from secure_memory.formats.text import TextFile, error_at
from secure_memory.records import EntryKind, Source

SUFFIXES = (".md", ".markdown")
_MARK, _NOTE, _INDEX = "secure_memory", "note/1", "index/1"
_FRONT_MATTER = re.compile(r"\s*+---[ \t]*\n(.*?)^(?:---|\.\.\.)[ \t]*(?:\n|\Z)", re.DOTALL | re.MULTILINE)
_OPENING = re.compile(r"\s*+---[ \t]*[\r\n]")
_HEADING_OR_LINK = re.compile(r"\A\s*+#{1,6} |\[\[[^\W\d][^\[\]\n]*\]\]")
_JSON_OBJECT = re.compile(r"\{\s*[\"']")
_HALF_CHARACTER = re.compile(r"[\ud800-\udfff]")

# YAML 1.1 would also read `no` as false and 12:30 as 750. Here those, and dates, stay the text that they were.
_WORDS = {"": None, "~": None} | {
    spelled: value
    for word, value in (("null", None), ("true", True), ("false", False))
    for spelled in (word, word.title(), word.upper())
}
_NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,4250})(\.[0-9]+)?([eE][-+]?[0-9]+)?\Z")


def looks_like_note(start: str) -> bool:
    """Any text is valid Markdown, so it takes a sign. Otherwise a table or a broken chat would become a note."""
    return bool(_OPENING.match(start) or (_HEADING_OR_LINK.search(start) and not _JSON_OBJECT.search(start)))


def read_note(file: TextFile, namer: Namer, reading: Reading) -> Iterator[FoundEntry]:
    content = _content(file)
    head, body = {}, content
    if match := _FRONT_MATTER.match(content):
        loaded = _load_yaml(match[1], file.name, content.count("\n", 0, match.start(1)) + 1)
        # Anything else is prose between two rules.
        if isinstance(loaded, dict):
            head, body = loaded, content[match.end() :]
    # An entry needs a text, by which it is also found.
    text = body if body.strip() else match[1] if match and head else ""
    if head.get(_MARK) == _INDEX:
        reading.counts[Notice.INDEXES] += 1
    elif head.get(_MARK) == _NOTE:
        yield FoundEntry(_our_fields(head, body), Source(file.name, 1))
    elif _MARK in head:
        raise file.error(1, "The note was written by a newer version of secure-memory.")
    elif not text:
        reading.counts[Notice.EMPTY] += 1
    else:
        kind = next((k for name in ("type", "kind") if (k := word(head, name)) in get_args(EntryKind)), "fact")
        fields = {"text": text, "kind": kind, "key": namer.key("note", namer.path, 1), "metadata": head}
        yield FoundEntry(fields, Source(file.name, 1))


def write_note(fields: dict[str, Any]) -> str:
    """A note from an entry's fields, as JSON values."""
    text = fields["text"]
    head = {_MARK: _NOTE, "type": fields["kind"]} | {k: v for k, v in fields.items() if k not in ("kind", "text")}
    if _as_body(text) != text:
        head["exact_text"] = text
    front_matter = yaml.dump(head, Dumper=_Dumper, allow_unicode=True, sort_keys=False, width=2**30)
    return f"---\n{front_matter}---\n{_as_body(text)}\n"


def write_index(notes: dict[str, dict[str, Any]]) -> str:
    """A link to each note, by type. The keys of `notes` are their file names."""
    lines = ["---", f"{_MARK}: {_INDEX}", "---", "# Index"]
    for kind in sorted({fields["kind"] for fields in notes.values()}):
        lines += ["", f"## {kind.capitalize()}", ""]
        lines += [f"- [{_label(fields['text'])}]({name})" for name, fields in notes.items() if fields["kind"] == kind]
    return "\n".join(lines) + "\n"


def _content(file: TextFile) -> str:
    pieces, chars = [], 0
    for text, _ in file.chunks():
        pieces.append(text)
        if (chars := chars + len(text)) > inputs.MAX_MESSAGE_BYTES:
            raise file.error(1, LimitExceeded(f"The note is longer than {inputs.MAX_MESSAGE_BYTES} characters."))
    return "".join(pieces)


def _our_fields(head: dict[str, Any], body: str) -> dict[str, Any]:
    del head[_MARK]
    text, exact = body.removesuffix("\n"), head.pop("exact_text", None)
    is_unedited = isinstance(exact, str) and _as_body(exact) == text
    kind = head.pop("type", "fact")
    return {"id": None} | head | {"kind": kind, "text": exact if is_unedited else text}


def _as_body(text: str) -> str:
    """A text file cannot hold half a character, and reading it makes all line breaks alike."""
    return _HALF_CHARACTER.sub("\ufffd", re.sub(r"\r\n?", "\n", text))


def _label(text: str) -> str:
    start = "".join(filter(str.isprintable, " ".join(text[:400].split())))[:80]
    return re.sub(r"[\\`*_\[\]<>&!#$%=~|]", r"\\\g<0>", start)


def _load_yaml(source: str, file_name: str, first_line: int) -> Any:
    """This builds only JSON values: no tag is obeyed and no alias is expanded."""
    # YAML is slow to parse, so its values are first counted by what parts them.
    if source.count(",") + source.count("\n") > inputs.MAX_VALUES:
        too_many = LimitExceeded(f"The front matter has more than {inputs.MAX_VALUES} lines and commas.")
        raise error_at(file_name, first_line, too_many)
    reader = _YamlReader(source, file_name, first_line)
    try:
        # All of it is parsed, since a fault may follow the first value.
        values = [reader.value(event, 0) for event in reader.events if isinstance(event, yaml.NodeEvent)]
    except (yaml.YAMLError, ValueError, OverflowError) as error:
        if isinstance(error, LimitExceeded):
            raise
        mark = getattr(error, "problem_mark", None)
        line = first_line + source.count("\n", 0, mark.index if mark else getattr(error, "position", 0))
        cause = "The front matter is not valid YAML. Indent with spaces, and quote values that hold `: ` or the like."
        raise error_at(file_name, line, cause) from None
    return values[0] if len(values) == 1 else values or {}


class _YamlReader:
    def __init__(self, source: str, file_name: str, first_line: int) -> None:
        self._source, self._file_name, self._first_line = source, file_name, first_line
        self.events: Iterator[Any] = yaml.parse(source, yaml.BaseLoader)
        self._end = 0

    def value(self, event: Any, depth: int) -> Any:
        if isinstance(event, yaml.AliasEvent) or event.tag:
            raise self._error(
                event, "YAML aliases (`*`) and tags (`!`) are not read. Write the value out, or quote it."
            )
        if depth > inputs.MAX_NESTING:
            raise self._error(event, LimitExceeded(f"The front matter is nested more than {inputs.MAX_NESTING} deep."))
        if isinstance(event, yaml.ScalarEvent):
            return event.value if event.style else _plain_scalar(event.value)
        if isinstance(event, yaml.SequenceStartEvent):
            return [self.value(item, depth + 1) for item in self._inside()]
        members = {}
        for start in self._inside():
            is_nested = not isinstance(start, yaml.ScalarEvent)
            self.value(start, depth + 1)
            # A template's `{{date}}` has an object as its key.
            key = self._source[start.start_mark.index : self._end] if is_nested else start.value
            if key in members:
                raise self._error(start, "A key occurs twice in the front matter. Keep one of its values.")
            members[key] = self.value(next(self.events), depth + 1)
        return members

    def _inside(self) -> Iterator[Any]:
        while not isinstance(event := next(self.events), yaml.CollectionEndEvent):
            yield event
        self._end = event.end_mark.index if event.end_mark else 0

    def _error(self, event: Any, cause: str | LimitExceeded) -> Exception:
        line = self._first_line + self._source.count("\n", 0, event.start_mark.index)
        return error_at(self._file_name, line, cause)


def _plain_scalar(text: str) -> Any:
    if _NUMBER.match(text) and (isinstance(number := json.loads(text), int) or math.isfinite(number)):
        return number
    return _WORDS.get(text, text)


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True


def _represent_text(dumper: _Dumper, text: str) -> yaml.ScalarNode:
    needs_quotes = not text.isprintable() or _NUMBER.match(text)
    return dumper.represent_scalar("tag:yaml.org,2002:str", text, '"' if needs_quotes else None)


_Dumper.add_representer(str, _represent_text)
