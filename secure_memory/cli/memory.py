"""Storing, reading and forgetting what one person said."""

from datetime import datetime
from itertools import starmap
from pathlib import Path
from typing import Annotated, get_args

import typer
from rich.text import Text

from secure_memory import Message
from secure_memory.cli import output
from secure_memory.cli.entries import with_change
from secure_memory.cli.options import Purpose, Shared, Tenant, UserOrNone, open_memory, time_option
from secure_memory.errors import InvalidInput
from secure_memory.integrations.provider.window import whose
from secure_memory.language import reading
from secure_memory.records import Hit, Layer

commands = typer.Typer()

_MOST_FLUSHED = 1000

Query = Annotated[str, typer.Argument(help="Plain words; there is no query syntax.", metavar="QUERY")]
AsOf = Annotated[datetime | None, time_option("Keep what had been said, and was valid, at this time.")]


@commands.command("import")
def import_files(
    files: Annotated[list[Path], typer.Argument(help="Files, zip archives or folders.", metavar="FILE...")],
    tenant: Tenant,
    user: UserOrNone = None,
    shared: Shared = None,
    purpose: Purpose = None,
) -> None:
    """Import a person's chats, transcripts, notes or exports, in formats told from their content.

    Nothing is stored unless every file can be read, and importing again adds only what is new. Up to 1,000 messages
    are also rated, summarised and embedded at once; after more, run `flush`.
    """
    with open_memory(tenant, user, purpose, shared) as memory, output.progress("Importing") as progress:
        done = memory.import_files(*files, progress=progress)
        # That work takes several times as long as storing, and no background thread outlives this command.
        if is_flushed := done.messages <= _MOST_FLUSHED:
            memory.flush()
    stored = output.counted(done.messages - done.entries, "message")
    if done.entries:
        stored += f" and {output.counted(done.entries, 'entry')}"
    next_step = ["Next: `flush`, to rate, summarise and embed them."] * (not is_flushed)
    output.report(done, f"Imported {stored}; skipped {done.skipped:,} already stored.", done.notices, next_step)


@commands.command()
def flush(tenant: Tenant, user: UserOrNone = None, shared: Shared = None, purpose: Purpose = None) -> None:
    """Do a memory's background work now: ratings, entries, links, summaries, vectors. A server does it itself."""
    with open_memory(tenant, user, purpose, shared) as memory:
        memory.flush()
    output.report({"flushed": True}, "Nothing is left to do for this memory.")


@commands.command()
def recall(
    query: Query,
    tenant: Tenant,
    user: UserOrNone = None,
    shared: Shared = None,
    purpose: Purpose = None,
    limit: Annotated[int, typer.Option(help="The most hits to show.", metavar="N")] = 10,
    layer: Annotated[Layer | None, typer.Option(help="Search this layer only.")] = None,
    as_of: AsOf = None,
) -> None:
    """Search all of a person's sessions and entries, best hit first."""
    with open_memory(tenant, user, purpose, shared) as memory:
        hits = memory.recall(query, limit=limit, layers=[layer] if layer else get_args(Layer), as_of=as_of)
    output.report({"hits": hits}, starmap(_quoted_hit, enumerate(hits, 1)) if hits else "Nothing was found.")


def _quoted_hit(rank: int, hit: Hit) -> Text:
    place = hit.source and f"{hit.source.file}:{hit.source.line}"
    return with_change([f"{rank}.", hit.at, hit.layer, hit.id, whose(hit), place], hit.text, hit.outdated_by)


@commands.command()
def trace(
    query: Query,
    tenant: Tenant,
    user: UserOrNone = None,
    shared: Shared = None,
    purpose: Purpose = None,
    message_id: Annotated[str | None, typer.Option(help="Explain this message.", metavar="ID")] = None,
    entry_id: Annotated[str | None, typer.Option(help="Explain this entry.", metavar="ID")] = None,
    limit: Annotated[int, typer.Option(help="The limit of the recall to explain.", metavar="N")] = 10,
    as_of: AsOf = None,
) -> None:
    """Say why `recall` does or does not return one message or entry, and what outdates it."""
    with open_memory(tenant, user, purpose, shared) as memory:
        found = memory.trace(query, message_id=message_id, entry_id=entry_id, limit=limit, as_of=as_of)
    outdated = [with_change([], change.outdated, change)] if (change := found.outdated_by) else []
    output.report(found, output.fields(found, "outcome", "rank", "reasons"), outdated)


@commands.command()
def messages(
    tenant: Tenant,
    user: UserOrNone = None,
    shared: Shared = None,
    purpose: Purpose = None,
    session: Annotated[str | None, typer.Option(help="One session, instead of all.", metavar="ID")] = None,
    after: Annotated[str | None, typer.Option(help="Start after this message of the session.", metavar="ID")] = None,
    limit: Annotated[int | None, typer.Option(help="The most messages to show.", metavar="N", min=1)] = None,
) -> None:
    """Show a person's messages in the order stored. With --json, `raw` is each message as it was sent."""
    if after is not None and session is None:
        raise InvalidInput("--after needs --session.")
    found: list[Message] = []
    with open_memory(tenant, user, purpose, shared) as memory:
        for each in [known.id for known in memory.sessions()] if session is None else [session]:
            if len(found) != limit:
                found += memory.messages(each, after=after, limit=limit and limit - len(found))
    output.report({"messages": found}, map(quoted_message, found) if found else "There are none.")


def quoted_message(message: Message) -> Text:
    read = reading.read(message.raw, is_abandoned=bool(message.source and message.source.is_abandoned))
    labels = [reading.label(origin, read.speaker) for origin in read.origins]
    return output.quoted([message.at, message.session, message.id, labels], reading.text_of(message.raw))


@commands.command()
def sessions(tenant: Tenant, user: UserOrNone = None, shared: Shared = None, purpose: Purpose = None) -> None:
    """List a person's sessions."""
    with open_memory(tenant, user, purpose, shared) as memory:
        found = memory.sessions()
    output.report({"sessions": found}, output.table(found, "id", "messages", "first_at", "last_at"))


@commands.command()
def forget(
    tenant: Tenant,
    user: UserOrNone = None,
    shared: Shared = None,
    purpose: Purpose = None,
    message_id: Annotated[str | None, typer.Option(help="Forget this message.", metavar="ID")] = None,
    session: Annotated[str | None, typer.Option(help="Forget this session.", metavar="ID")] = None,
    entry_id: Annotated[str | None, typer.Option(help="Forget this entry.", metavar="ID")] = None,
    key: Annotated[str | None, typer.Option(help="Forget every entry with this key.", metavar="NAME")] = None,
    anchor_id: Annotated[str | None, typer.Option(help="Forget this anchor.", metavar="ID")] = None,
    state: Annotated[str | None, typer.Option(help="Forget a framework's state of this session.", metavar="ID")] = None,
    rekey: Annotated[bool, typer.Option("--rekey", help="Also give the store a new key, and get a receipt.")] = False,
) -> None:
    """Delete one message, session, entry, key or anchor, with all that was derived from it.

    Only with --rekey can the copies in backups be made unreadable, by retiring the old key epoch.
    """
    with open_memory(tenant, user, purpose, shared) as memory:
        gone = memory.forget(
            message_id=message_id,
            session=session,
            entry_id=entry_id,
            key=key,
            anchor_id=anchor_id,
            state=state,
            rekey=rekey,
        )
    output.report(gone, output.fields({"forgotten": gone.counts, "receipt": gone.receipt_id}))
