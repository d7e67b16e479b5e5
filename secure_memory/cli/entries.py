"""What is remembered about a person, and what is pinned for their sessions."""

import sys
from collections.abc import Iterator
from datetime import datetime, timedelta
from typing import Annotated

import typer
from rich.text import Text

from secure_memory import Anchor, Change, Entry, Link
from secure_memory._base.inputs import MAX_TEXT_CHARS
from secure_memory._base.text import in_force_since, judged
from secure_memory.cli import output
from secure_memory.cli.options import (
    Purpose,
    Shared,
    Tenant,
    UserOrNone,
    open_memory,
    period_option,
    text_option,
    time_option,
)
from secure_memory.errors import InvalidInput
from secure_memory.records import AnchorKind, EntryKind, Importance

commands = typer.Typer()

_BY = {"replaces": "replaced by", "ends": "ended by", "corrects": "corrected by"}

Words = Annotated[str, typer.Argument(help="The text, or `-` to read it from stdin.", metavar="TEXT")]
EntryId = Annotated[str, typer.Argument(help="The entry's id.", metavar="ID")]
Evidence = Annotated[str | None, text_option("What shows that it is so.")]
History = Annotated[bool, typer.Option("--history", help="Also show what is no longer in force.")]


def _read(text: str) -> str:
    if text != "-":
        return text
    try:
        # In the C locale, Python reads a wrong byte as half a character, which only encoding brings to light.
        return sys.stdin.read(MAX_TEXT_CHARS + 2).encode().decode().removesuffix("\n")
    except UnicodeError:
        raise InvalidInput(f"The text on stdin is not {sys.stdin.encoding}. Convert it first.") from None


@commands.command()
def remember(
    text: Words,
    tenant: Tenant,
    user: UserOrNone = None,
    shared: Shared = None,
    purpose: Purpose = None,
    kind: Annotated[EntryKind, typer.Option(help="What kind of entry it is.")] = "fact",
    key: Annotated[str | None, typer.Option(help="Supersede earlier entries with this key.", metavar="NAME")] = None,
    valid_from: Annotated[datetime | None, time_option("When it became true, if not now.")] = None,
    valid_until: Annotated[datetime | None, time_option("When it stops being true.")] = None,
    message_id: Annotated[
        list[str] | None, typer.Option(help="A source message, with which it is forgotten. Repeatable.", metavar="ID")
    ] = None,
    importance: Annotated[Importance | None, typer.Option(help="Instead of the classifier's rating.")] = None,
    rationale: Annotated[str | None, text_option("Why it was decided.")] = None,
    evidence: Evidence = None,
    by: Annotated[str | None, text_option("Who said or decided it.")] = None,
    entity: Annotated[
        list[str] | None, typer.Option(help="Someone or something that it is about. Repeatable.", metavar="NAME")
    ] = None,
    core: Annotated[bool, typer.Option("--core", help="Load it into every context.")] = False,
    live_state: Annotated[bool, typer.Option("--live-state", help="It is a claim that may go stale.")] = False,
    ttl: Annotated[timedelta | None, period_option('Delete it after this long, such as "30 days".')] = None,
) -> None:
    """Store an entry about a person."""
    text = _read(text)
    with open_memory(tenant, user, purpose, shared) as memory:
        entry = memory.remember(
            text,
            kind=kind,
            key=key,
            valid_from=valid_from,
            valid_until=valid_until,
            message_ids=message_id or (),
            importance=importance,
            rationale=rationale,
            evidence=evidence,
            by=by,
            entities=entity or (),
            core=core,
            live_state=live_state,
            ttl=ttl,
        )
    output.report(entry, f"Remembered as entry {entry.id}.")


@commands.command()
def entries(
    tenant: Tenant,
    user: UserOrNone = None,
    shared: Shared = None,
    purpose: Purpose = None,
    kind: Annotated[EntryKind | None, typer.Option(help="Only this kind.")] = None,
    key: Annotated[str | None, typer.Option(help="Only entries with this key.", metavar="NAME")] = None,
    entity: Annotated[str | None, typer.Option(help="Only entries about this entity.", metavar="NAME")] = None,
    as_of: Annotated[datetime | None, time_option("What was valid at this time, instead of now.")] = None,
    history: History = False,
) -> None:
    """Show a person's entries, oldest first."""
    with open_memory(tenant, user, purpose, shared) as memory:
        found = memory.entries(key=key, kind=kind, entity=entity, as_of=as_of, history=history)
    output.report({"entries": found}, map(quoted_entry, found) if found else "There are none.")


@commands.command()
def confirm(
    id: EntryId,
    tenant: Tenant,
    user: UserOrNone = None,
    shared: Shared = None,
    purpose: Purpose = None,
    core: Annotated[bool | None, typer.Option(help="Load it into every context, or no longer.")] = None,
) -> None:
    """Vouch for an entry. To reject one, `forget` it."""
    with open_memory(tenant, user, purpose, shared) as memory:
        entry = memory.confirm(id, core=core)
    output.report(entry, quoted_entry(entry))


@commands.command()
def correct(
    id: EntryId, text: Words, tenant: Tenant, user: UserOrNone = None, shared: Shared = None, purpose: Purpose = None
) -> None:
    """Supersede an entry with another text. The old one stays as history."""
    text = _read(text)
    with open_memory(tenant, user, purpose, shared) as memory:
        entry = memory.correct(id, text)
    output.report(entry, quoted_entry(entry))


@commands.command()
def upkeep(tenant: Tenant, user: UserOrNone = None, shared: Shared = None, purpose: Purpose = None) -> None:
    """Demote a person's unused entries and merge duplicates, then show what waits for review.

    A pair waits if the later entry may outdate the earlier. If both hold, `confirm` the earlier; otherwise correct or
    forget it.
    """
    with open_memory(tenant, user, purpose, shared) as memory:
        done = memory.upkeep()
    shown: list[output.Shown] = []
    for entry in done.proposed_for_core:
        shown += ["Proposed for the core:", quoted_entry(entry)]
    for pair in done.contradictions:
        shown += ["The second may outdate the first:", *map(quoted_entry, pair)]
    output.report(done, output.fields(done, "demoted", "merged"), shown)


@commands.command()
def links(tenant: Tenant, user: UserOrNone = None, shared: Shared = None, purpose: Purpose = None) -> None:
    """Show which of a person's entries were judged to outdate which. Only an active link marks anything."""
    with open_memory(tenant, user, purpose, shared) as memory:
        found = memory.links()
        ends = memory.entries(history=True) if found else []
    output.report({"links": found}, quoted_links(found, ends) if found else "There are none.")


@commands.command()
def unlink(
    id: Annotated[str, typer.Argument(help="The link's id.", metavar="ID")],
    tenant: Tenant,
    user: UserOrNone = None,
    shared: Shared = None,
    purpose: Purpose = None,
) -> None:
    """Undo a wrong link, so that the earlier statement is in force again. The two are never linked again."""
    with open_memory(tenant, user, purpose, shared) as memory:
        link = memory.unlink(id)
    output.report(link, f"Link {link.id} is {link.status}.")


def quoted_links(found: list[Link], ends: list[Entry]) -> Iterator[Text]:
    texts = {entry.id: entry.text for entry in ends}
    for link in found:
        heading = [link.stored_at, link.id, link.status, judged(link.judge, link.certainty)]
        earlier = output.quoted(heading, texts.get(link.earlier, "-"))
        yield Text("\n").join([earlier, output.quoted([f"  {_BY[link.relation]}"], texts.get(link.later, "-"))])


def with_change(heading: list[object], text: str, change: Change | None) -> Text:
    """Someone's text, and what is in force instead of it."""
    if not change:
        return output.quoted(heading, text)
    link = change.link_id and f"link {change.link_id}"
    why = [f"  {in_force_since(change.since)}", change.relation, judged(change.judge, change.certainty), link]
    return Text("\n").join([output.quoted([*heading, "outdated"], text), output.quoted(why, change.text)])


def quoted_entry(entry: Entry) -> Text:
    sources = f"from {', '.join(entry.message_ids)}" if entry.message_ids else None
    until = f"until {entry.valid_until:%Y-%m-%d}" if entry.valid_until else None
    heading: list[object] = [entry.valid_from, until, entry.id, entry.kind, entry.key, entry.status, sources]
    return with_change(heading, entry.text, entry.outdated_by)


@commands.command()
def pin(
    text: Words,
    tenant: Tenant,
    user: UserOrNone = None,
    shared: Shared = None,
    purpose: Purpose = None,
    session: Annotated[str | None, typer.Option(help="Pin it to this session, not to all.", metavar="ID")] = None,
    kind: Annotated[AnchorKind, typer.Option(help="What kind of anchor it is.")] = "rule",
    evidence: Evidence = None,
    verify: Annotated[str | None, text_option("How to check the progress. It is never run.")] = None,
    supersedes: Annotated[str | None, typer.Option(help="The anchor that it replaces.", metavar="ID")] = None,
) -> None:
    """Pin text, so that it is in every context byte for byte. Pinning the same text again changes nothing."""
    text = _read(text)
    with open_memory(tenant, user, purpose, shared) as memory:
        anchor = memory.pin(session, text, kind=kind, evidence=evidence, verify=verify, supersedes=supersedes)
    output.report(anchor, f"Anchor {anchor.id} is {anchor.status}.")


@commands.command()
def anchors(
    tenant: Tenant,
    user: UserOrNone = None,
    shared: Shared = None,
    purpose: Purpose = None,
    session: Annotated[str | None, typer.Option(help="Also this session's own anchors.", metavar="ID")] = None,
    history: History = False,
) -> None:
    """Show the open anchors that are pinned to all of a person's sessions."""
    with open_memory(tenant, user, purpose, shared) as memory:
        found = memory.anchors(session, history=history)
    output.report({"anchors": found}, map(quoted_anchor, found) if found else "There are none.")


def quoted_anchor(anchor: Anchor) -> Text:
    return output.quoted([anchor.stored_at, anchor.session, anchor.id, anchor.kind, anchor.status], anchor.text)


@commands.command()
def finish(
    id: Annotated[str, typer.Argument(help="The anchor's id.", metavar="ID")],
    tenant: Tenant,
    user: UserOrNone = None,
    shared: Shared = None,
    purpose: Purpose = None,
) -> None:
    """Mark an anchor as done, which takes it out of the context."""
    with open_memory(tenant, user, purpose, shared) as memory:
        anchor = memory.finish(id)
    output.report(anchor, f"Anchor {anchor.id} is {anchor.status}.")
