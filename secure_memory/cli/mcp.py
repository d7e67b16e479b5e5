"""Serving one person's memory to an MCP host."""

import os
from pathlib import Path
from typing import Annotated

import typer

from secure_memory.cli import opening, options
from secure_memory.cli.options import Purpose, Tenant, User
from secure_memory.errors import InvalidInput, Unauthenticated

commands = typer.Typer()

Url = Annotated[
    str | None,
    typer.Option("--url", help="A server to use, with SECURE_MEMORY_TOKEN, instead of a vault.", metavar="URL"),
]
TlsCa = Annotated[Path | None, typer.Option(help="A PEM file to trust for that server.", metavar="FILE")]


@commands.command()
def mcp(tenant: Tenant, user: User, purpose: Purpose = None, url: Url = None, tls_ca: TlsCa = None) -> None:
    """Serve one person's memory to an MCP host, on stdin and stdout.

    Nothing but the protocol goes to stdout, so errors go to stderr even with --json.
    """
    options.common.json = False
    if url is None and tls_ca:
        raise InvalidInput("--tls-ca needs --url.")
    if url is not None and (options.common.vault or options.common.keyring):
        raise InvalidInput("Give --url, or --vault and --keyring, not both.")
    if url is not None and opening.TOKEN not in os.environ:
        raise Unauthenticated(f"--url needs a credential in {opening.TOKEN}.")
    # The SDK is optional, and takes longer to import than most commands take to run.
    from secure_memory.client import Client
    from secure_memory.integrations.mcp import serve_stdio

    with opening.open_vault() if url is None else Client(url, os.environ[opening.TOKEN], tls_ca=tls_ca) as vault:
        serve_stdio(vault.memory(tenant, user, purpose=purpose))
