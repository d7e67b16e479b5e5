"""Contexts, wrapping a host's compaction, and judging its summary."""

import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import islice, tee
from pathlib import Path
from typing import Annotated

import typer

from secure_memory import Grade, NewMessage, judge
from secure_memory._base import inputs
from secure_memory.cli import output, saved
from secure_memory.cli.options import Purpose, Tenant, User, open_memory
from secure_memory.errors import InvalidInput

commands = typer.Typer()

Session = Annotated[str, typer.Option(help="The session's id.", metavar="ID")]
MaxChars = Annotated[int | None, typer.Option(help="The context's budget; 8,000 unless given.", metavar="N")]
_MARKS: dict[str, output.Verdict] = {"verbatim": "ok", "paraphrased": "advice", "lost": "fault"}


def _read_summary(path: Path) -> str:
    """Any text, or what `recover` or `context` printed with --json."""
    text = saved.read_text(path, "summary")
    with suppress(ValueError, RecursionError):
        value = json.loads(text)
        if isinstance(value, dict):
            value = next((value[key] for key in ("summary", "text", "content") if key in value), None)
        if isinstance(value, str):
            return value
    return text


def _read_messages(paths: list[Path]) -> Iterator[NewMessage]:
    # The readers bring in sqlite3, which `judge` does not need.
    from secure_memory import formats

    for path in paths:
        for found in formats.read_file(path):
            if not isinstance(found, formats.Found):
                raise InvalidInput(f"{path} holds notes, not messages. Use `import` for it.")
            # The reader's ids follow from a place in a file, and one window after another may have that file's name.
            yield replace(found.message, id=None)


def _parse_percent(text: str) -> float:
    with suppress(ValueError):
        if 0 <= (percent := float(str(text).strip().removesuffix("%").replace(",", "."))) <= 100:
            return percent
    raise typer.BadParameter("Give a number from 0 to 100.")


@commands.command()
def context(
    tenant: Tenant,
    user: User,
    session: Session,
    purpose: Purpose = None,
    query: Annotated[str | None, typer.Option(help="Bring in first what answers this.", metavar="TEXT")] = None,
    max_chars: MaxChars = None,
    max_tokens: Annotated[int | None, typer.Option(help="A budget in estimated tokens.", metavar="N")] = None,
) -> None:
    """Print what an agent needs to go on with a session: anchors, what matters from earlier, and the latest turns."""
    with open_memory(tenant, user, purpose) as memory:
        built = memory.context(session, query=query, max_chars=max_chars, max_tokens=max_tokens)
    output.report_text(built, built.text)


@commands.command()
def preserve(
    tenant: Tenant,
    user: User,
    session: Session,
    files: Annotated[
        list[Path] | None, typer.Argument(help="The host's window, in a format that `import` reads.", metavar="FILE...")
    ] = None,
    purpose: Purpose = None,
) -> None:
    """Before a host compacts: archive the messages that are new, and print the anchors for its summariser."""
    # The files are read only as far as a batch may go.
    messages, counted = tee(islice(_read_messages(files or []), inputs.MAX_BATCH_MESSAGES + 1))
    inputs.check_batch(message.raw for message in counted)
    with open_memory(tenant, user, purpose) as memory:
        preserved = memory.preserve(session, messages)
    output.report_text(preserved, preserved.text)


@commands.command()
def recover(
    file: Annotated[Path, typer.Argument(help="The host's summary.", metavar="FILE")],
    tenant: Tenant,
    user: User,
    session: Session,
    purpose: Purpose = None,
    max_chars: MaxChars = None,
) -> None:
    """After a host has compacted: archive its summary, and print it with every anchor.

    With --json, the context and the judge's grades of the host's summary come too.
    """
    summary = _read_summary(file)
    with open_memory(tenant, user, purpose) as memory:
        recovered = memory.recover(session, summary, max_chars=max_chars)
    output.report_text(recovered, recovered.summary)


@commands.command("judge")
def judge_summary(
    before: Annotated[
        Path,
        typer.Option(help="The anchors: from `preserve` or `context`, as JSON, or one a line.", metavar="FILE"),
    ],
    after: Annotated[Path, typer.Option(help="The summary.", metavar="FILE")],
    min_verbatim: Annotated[
        float, typer.Option(help="Exit 1 if fewer are verbatim.", parser=_parse_percent, metavar="PERCENT")
    ] = 100,
) -> None:
    """Grade each anchor against any summary as verbatim, paraphrased or lost. It needs no vault.

    A changed number, name or negation is lost, and so is a decision without its evidence.
    """
    anchors, summary = saved.read_text(before, "list of anchors"), _read_summary(after)
    with saved.naming(before):
        found = judge(anchors, summary)
    passed = found.verbatim_percent >= min_verbatim
    total = f"{found.verbatim} of {len(found.grades)} verbatim, {found.paraphrased} paraphrased, {found.lost} lost"
    output.report(
        output.as_dict(found) | {"passed": passed},
        map(_graded, found.grades),
        output.verdict(passed, f"{total}; the minimum is {min_verbatim:g}% verbatim."),
        passed=passed,
    )


def _graded(grade: Grade) -> output.Shown:
    reason = f" ({grade.reason.replace('_', ' ')})" if grade.reason else ""
    return output.marked(_MARKS[grade.verdict], f"{grade.verdict}{reason}: {grade.text}")
