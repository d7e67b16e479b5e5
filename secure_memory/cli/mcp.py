"""Serving one person's memory to an MCP host."""

import typer

from secure_memory.cli import options
from secure_memory.cli.hosts import TlsCa, TokenFile, Url, connect
from secure_memory.cli.options import Purpose, Tenant, User
from secure_memory.errors import InvalidInput

commands = typer.Typer()


@commands.command()
def mcp(
    tenant: Tenant,
    user: User,
    purpose: Purpose = None,
    url: Url = None,
    token_file: TokenFile = None,
    tls_ca: TlsCa = None,
) -> None:
    """Serve one person's memory to an MCP host, on stdin and stdout.

    With --url, the token comes from --token-file or else SECURE_MEMORY_TOKEN. Nothing but the protocol goes to stdout,
    so errors go to stderr even with --json.
    """
    options.common.json = False
    if url is not None and (options.common.vault or options.common.keyring):
        raise InvalidInput("Give --url, or --vault and --keyring, not both.")
    # The SDK is optional, and takes longer to import than most commands take to run.
    from secure_memory.integrations.mcp import serve_stdio

    with connect(tenant, user, purpose, url, token_file, tls_ca) as memory:
        serve_stdio(memory)
