"""Printing for people and for programs. A plain string is never markup here, and its controls are never raw."""

import dataclasses
import json
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from typing import Any, Literal, TextIO

import typer
from pydantic import BaseModel
from rich.console import Console
from rich.table import Table
from rich.text import Text

from secure_memory._base.text import counted as counted
from secure_memory.cli.options import common
from secure_memory.errors import Refused, VaultError, VerificationFailed
from secure_memory.records import Progress

Shown = str | Text | Table
Verdict = Literal["ok", "advice", "fault"]

# Controls, line separators, overrides of the writing direction, and halves of characters.
_UNSAFE = re.compile(r"[\x00-\x08\x0a-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_MARKS = {"ok": ("✓", "ok  ", "green"), "advice": ("!", "note", "yellow"), "fault": ("✗", "FAIL", "bold red")}
# Wide enough that a pipe gets each table row on one line.
_PIPE_COLUMNS = 10_000


def _console(stream: TextIO) -> Console:
    return Console(file=stream, force_terminal=stream.isatty(), width=None if stream.isatty() else _PIPE_COLUMNS)


def plain(value: object, style: str = "") -> Text:
    """Any value as one line of harmless text."""
    return Text(_escaped(_spelled(value)), style)


def _escaped(text: str) -> str:
    return _UNSAFE.sub(lambda found: ascii(found[0])[1:-1], text)


def _spelled(value: object) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, datetime):
        return value.isoformat(timespec="seconds").replace("+00:00", "Z")
    if isinstance(value, Mapping):
        return ", ".join(f"{name} {_spelled(item)}" for name, item in value.items()) or "-"
    if isinstance(value, list | tuple):
        return ", ".join(map(_spelled, value)) or "-"
    return "-" if value is None else str(value)


def quoted(heading: Iterable[object], body: str) -> Text:
    """Someone's text under a heading, indented so that none of it can pass for a heading."""
    indented = "".join(f"\n    {_escaped(line)}" for line in re.split(r"\r?\n", body))
    return Text.assemble(plain("  ".join(_spelled(part) for part in heading if part is not None), "cyan"), indented)


def marked(kind: Verdict, *parts: str | Text) -> Table:
    symbol, word, style = _MARKS[kind]
    row = Table.grid(padding=(0, 1))
    row.add_column(no_wrap=True)
    row.add_column(overflow="fold")
    mark = symbol if sys.stdout.encoding.lower().startswith("utf") else word
    row.add_row(Text(mark, style), Text.assemble(*(plain(part) if isinstance(part, str) else part for part in parts)))
    return row


def verdict(passed: bool, *parts: str | Text) -> Table:
    return marked("ok" if passed else "fault", *parts)


def table(records: Iterable[Any], *names: str) -> Shown:
    """A row for each record, with the named attributes or keys."""
    shown = Table(box=None, pad_edge=False)
    for name in names:
        shown.add_column(_label(name), overflow="fold")
    for record in records:
        shown.add_row(
            *(plain(record[name] if isinstance(record, Mapping) else getattr(record, name)) for name in names)
        )
    return shown if shown.row_count else "There are none."


def fields(record: Any, *names: str) -> Table:
    """A line for each named field of one record, or for all of them."""
    values = record if isinstance(record, Mapping) else as_dict(record)
    shown = Table.grid(padding=(0, 2))
    shown.add_column(style="bold")
    shown.add_column(overflow="fold")
    for name in names or values:
        shown.add_row(_label(name), plain(values[name]))
    return shown


def _label(name: str) -> str:
    return name.removeprefix("is_").replace("_", " ").capitalize()


def as_dict(record: Any) -> dict[str, Any]:
    if isinstance(record, BaseModel):
        return record.model_dump()
    return {field.name: getattr(record, field.name) for field in dataclasses.fields(record)}


def _jsonable(value: object) -> object:
    if isinstance(value, datetime):
        return value.isoformat().replace("+00:00", "Z")
    return str(value) if isinstance(value, Path) else as_dict(value)


def show(*items: Shown | Iterable[Shown], stderr: bool = False) -> None:
    """Print for people, which --json turns off."""
    if common.json:
        return
    stream = sys.stderr if stderr else sys.stdout
    console = _console(stream)
    for item in items:
        for part in [item] if isinstance(item, Shown) else item:
            stream.write(_rendered(plain(part) if isinstance(part, str) else part, console))
    stream.flush()


def _rendered(part: Text | Table, console: Console) -> str:
    if isinstance(part, Text) and not console.is_terminal:
        # Laying out a message of many megabytes would take seconds.
        return part.plain + "\n"
    with console.capture() as capture:
        console.print(part, soft_wrap=isinstance(part, Text))
    return "\n".join(line.rstrip(" ") for line in capture.get().split("\n"))


def print_json(document: object) -> None:
    # ASCII survives any locale and shell, and carries half characters and escapes unchanged but harmless.
    print(json.dumps(document, default=_jsonable, indent=2))


def report(document: object, *shown: Shown | Iterable[Shown], passed: bool = True) -> None:
    """Print the document with --json, and otherwise what is shown. A check that has not passed ends with exit 1."""
    if common.json:
        print_json(document)
    show(*shown)
    if not passed:
        raise typer.Exit(Refused.exit_code)


def report_exactly(document: object, text: str, *, passed: bool = True) -> None:
    """For signed text, which must come out as the same UTF-8 bytes in every locale."""
    if not common.json:
        sys.stdout.buffer.write(text.encode())
    report(document, passed=passed)


def report_text(document: object, text: str) -> None:
    """For text that is saved or passed on: UTF-8 in every locale, with its lines and tabs and no other control."""
    lines = text.removesuffix("\n").split("\n") if text else []
    report_exactly(document, "".join(f"{_escaped(line)}\n" for line in lines))


def write_json_lines(lines: Iterable[bytes]) -> None:
    """JSON itself escapes only some controls. The others can stand only in its strings, where an escape is equal."""
    for line in lines:
        text = _UNSAFE.sub(lambda found: f"\\u{ord(found[0]):04x}", line.decode().removesuffix("\n"))
        sys.stdout.buffer.write(f"{text}\n".encode())
    sys.stdout.flush()


def report_error(error: VaultError, hint: str | None = None) -> int:
    document: dict[str, object] = {"code": error.code, "message": str(error), "hint": hint or error.hint}
    name = error.code
    if isinstance(error, VerificationFailed):
        document |= {"damage": error.damage, "event": error.event}
        name += f": {error.damage}"
    if common.json:
        report(document)
    else:
        show(Text.assemble((f"Error ({name}): ", "bold red"), plain(error)), plain(document["hint"]), stderr=True)
    return error.exit_code


def confirm(question: str) -> None:
    """Raises Refused unless someone at a terminal says yes. The question may name a person, so no error repeats it."""
    if not sys.stdin.isatty():
        raise Refused("This would delete data, and there is no terminal to ask on. Pass --yes to go ahead.")
    print(plain(question), "This cannot be undone. [y/N] ", end="", file=sys.stderr, flush=True)
    if sys.stdin.readline().strip().lower() not in ("y", "yes"):
        raise Refused("It was not confirmed.")


@contextmanager
def progress(label: str) -> Iterator[Progress | None]:
    """A bar on stderr, if that is a terminal."""
    if not sys.stderr.isatty():
        yield None
        return
    from rich.progress import Progress as Bar

    with Bar(console=_console(sys.stderr), transient=True, redirect_stdout=False, redirect_stderr=False) as bar:
        task = bar.add_task(label, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)
