"""Installing OpenClaw's plugin, and answering it from an embedded vault."""

import json
import os
import sys
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from secure_memory._base import inputs
from secure_memory.cli import opening, output, settings_file
from secure_memory.cli.hosts import OWN_COMMAND, TlsCa, TokenFile, Url, absolute, try_out
from secure_memory.cli.options import Purpose, Tenant, group
from secure_memory.errors import InvalidInput, VaultError
from secure_memory.integrations import openclaw

commands = typer.Typer()
openclaw_commands = group(commands, "openclaw", "The plugin that gives OpenClaw a memory.")


@openclaw_commands.command()
def install(
    tenant: Tenant,
    user: Annotated[str, typer.Option(help="The user id of OpenClaw's owner.", metavar="ID")],
    purpose: Purpose = None,
    url: Url = None,
    token_file: TokenFile = None,
    tls_ca: TlsCa = None,
    session: Annotated[
        list[str] | None, typer.Option(help="A session key, and whose alone it is. Repeatable.", metavar="KEY=ID")
    ] = None,
    config: Annotated[Path | None, typer.Option(help="openclaw.json, if not the usual one.", metavar="FILE")] = None,
) -> None:
    """Copy the plugin beside openclaw.json, and select it there as the context engine."""
    sessions = {}
    for key, _, person in (pair.rpartition("=") for pair in session or []):
        if not key.startswith("agent:"):
            raise InvalidInput("Write --session as agent:main:telegram:direct:4711=alice.")
        sessions[key] = inputs.check_id(person, "user id")
    for person in dict.fromkeys([user, *sessions.values()]):
        try_out(tenant, person, purpose, url, token_file, tls_ca)
    connection: dict[str, Any] = {"tenant": tenant, "user": user, "purpose": purpose, "url": url}
    connection |= {"tokenFile": absolute(token_file), "tlsCa": absolute(tls_ca)}
    connection["command"] = None if url else [*OWN_COMMAND, "openclaw", "call", *opening.as_flags()]
    usual = Path(os.environ.get("OPENCLAW_STATE_DIR") or "~/.openclaw", "openclaw.json")
    path = Path(config or os.environ.get("OPENCLAW_CONFIG_PATH") or usual).expanduser().absolute()
    directory = path.with_name("secure-memory-plugin")
    with settings_file.editing(path, is_json5=True) as content:
        notices = openclaw.merge(content, directory, connection, sessions)
        openclaw.copy_plugin(directory)
    done = f"The plugin is selected in {path}. Restart OpenClaw's gateway."
    output.report({"config": path, "plugin": directory, "notices": notices}, notices, done)


@openclaw_commands.command()
def call(
    method: Annotated[Literal["add_many", "context", "recall"], typer.Argument(help="Of Memory.", metavar="METHOD")],
    tenant: Tenant,
) -> None:
    """Answer one request of the HTTP API from stdin, in one line. The plugin runs this for an embedded vault."""
    from secure_memory.integrations.wire import codec
    from secure_memory.integrations.wire.calls import OPERATIONS

    by_route = {operation.route: operation for operation in OPERATIONS}
    body = sys.stdin.buffer.read()
    try:
        with opening.open_vault() as vault:
            answer = by_route[f"memory/{method}"].perform(vault, tenant, body)
            output.write_json_lines([codec.dumps(answer)])
            if method == "add_many":
                # The plugin has gone on. An embedded vault has no other chance to write summaries and entries.
                request = json.loads(body)
                vault.memory(tenant, request["user"], purpose=request.get("purpose"), binding=answer["binding"]).flush()
    except VaultError as error:
        output.write_json_lines([codec.dumps({"code": error.code})])
        raise
