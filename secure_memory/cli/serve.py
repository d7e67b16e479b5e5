"""Running the HTTP API, and checking the settings for it."""

from pathlib import Path
from typing import Annotated

import typer

from secure_memory.cli import opening, output
from secure_memory.cli.options import common

commands = typer.Typer()

_HOST = typer.Option(help="The address to listen on.", metavar="ADDRESS")
_PORT = typer.Option(help="The port to listen on.", metavar="N", min=0, max=65535)
Host = Annotated[str, _HOST]
Port = Annotated[int, _PORT]
TlsCert = Annotated[Path | None, typer.Option(help="The TLS certificate chain, as PEM.", metavar="FILE")]
TlsKey = Annotated[Path | None, typer.Option(help="Its private key, as PEM.", metavar="FILE")]
AllowPlainHttp = Annotated[
    bool, typer.Option("--allow-plain-http", help="Listen beyond this machine without TLS, as behind a proxy.")
]


@commands.command()
def serve(
    port: Annotated[int | None, _PORT] = None,
    host: Annotated[str | None, _HOST] = None,
    tls_cert: TlsCert = None,
    tls_key: TlsKey = None,
    allow_plain_http: AllowPlainHttp = False,
    processes: Annotated[int | None, typer.Option(help="Processes, at most one for each core.", metavar="N")] = None,
) -> None:
    """Serve the HTTP API, by default on 127.0.0.1:8770, logging JSON lines to stderr.

    Each request brings its own credential, so SECURE_MEMORY_TOKEN plays no part here.
    """
    # FastAPI takes longer to import than most commands take to run.
    from secure_memory import server

    given = {"port": port, "host": host, "tls_cert": tls_cert, "tls_key": tls_key, "processes": processes}
    flags = {f"server.{name}": value for name, value in given.items()}
    flags |= {"server.allow_plain_http": allow_plain_http or None}
    settings = common.sources.load(server.ServerSettings, common.flags | flags)
    server.serve(opening.open_as_holder, settings)


@commands.command()
def settings() -> None:
    """Check the settings, and show each with its value and where it comes from. Secrets are hidden.

    It reads the files that they name, as `serve` would, but opens no vault and no connection.
    """
    from secure_memory.server import ServerSettings
    from secure_memory.server.listening import configuration
    from secure_memory.server.served_vault import ServedVault

    checked = common.sources.load(ServerSettings, common.flags)
    configuration(ServedVault(opening.open_as_holder), checked)
    opening.custody()
    opening.database()
    if checked.keyring_file:
        opening.keyring()
    rows = [
        {"setting": key, "value": value, "source": source}
        for key, value, source in common.sources.shown(ServerSettings, common.flags)
    ]
    output.report({"settings": rows}, output.table(rows, "setting", "value", "source"))
