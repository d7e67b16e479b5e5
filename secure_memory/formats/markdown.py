"""Markdown notes with front matter: anyone's, and our own, which carry an entry's fields."""

import re
from collections.abc import Iterator
from typing import Any, get_args

from secure_memory._base import inputs
from secure_memory.errors import LimitExceeded
from secure_memory.formats import front_matter
from secure_memory.formats.chat import word
from secure_memory.formats.naming import FoundEntry, Namer, Notice, Reading
from secure_memory.formats.text import TextFile
from secure_memory.records import EntryKind, Source

SUFFIXES = (".md", ".markdown")
_MARK, _NOTE, _INDEX = "secure_memory", "note/1", "index/1"
_FRONT_MATTER = re.compile(r"\s*+---[ \t]*\n(.*?)^(?:---|\.\.\.)[ \t]*(?:\n|\Z)", re.DOTALL | re.MULTILINE)
_OPENING = re.compile(r"\s*+---[ \t]*[\r\n]")
_HEADING_OR_LINK = re.compile(r"\A\s*+#{1,6} |\[\[[^\W\d][^\[\]\n]*\]\]")
_JSON_OBJECT = re.compile(r"\{\s*[\"']")
_HALF_CHARACTER = re.compile(r"[\ud800-\udfff]")


def looks_like_note(start: str) -> bool:
    """Any text is valid Markdown, so it takes a sign. Otherwise a table or a broken chat would become a note."""
    return bool(_OPENING.match(start) or (_HEADING_OR_LINK.search(start) and not _JSON_OBJECT.search(start)))


def read_note(file: TextFile, namer: Namer, reading: Reading) -> Iterator[FoundEntry]:
    content = _content(file)
    head, body = {}, content
    if match := _FRONT_MATTER.match(content):
        loaded = front_matter.load(match[1], file.name, content.count("\n", 0, match.start(1)) + 1)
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
    return f"---\n{front_matter.dump(head)}---\n{_as_body(text)}\n"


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
