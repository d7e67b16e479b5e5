"""Running the HTTP API."""

import logging
from pathlib import Path
from typing import Annotated

import typer

from secure_memory.cli import opening

commands = typer.Typer()

Host = Annotated[str, typer.Option(help="The address to listen on.", metavar="ADDRESS")]
Port = Annotated[int, typer.Option(help="The port to listen on.", metavar="N", min=0, max=65535)]
TlsCert = Annotated[Path | None, typer.Option(help="The TLS certificate chain, as PEM.", metavar="FILE")]
TlsKey = Annotated[Path | None, typer.Option(help="Its private key, as PEM.", metavar="FILE")]
AllowPlainHttp = Annotated[
    bool, typer.Option("--allow-plain-http", help="Listen beyond this machine without TLS, as behind a proxy.")
]


def log_to_stderr() -> None:
    logger = logging.getLogger("secure_memory")
    logger.addHandler(logging.StreamHandler())
    logger.setLevel(logging.INFO)


@commands.command()
def serve(
    port: Port = 8770,
    host: Host = "127.0.0.1",
    tls_cert: TlsCert = None,
    tls_key: TlsKey = None,
    allow_plain_http: AllowPlainHttp = False,
) -> None:
    """Serve the HTTP API, logging JSON lines to stderr.

    Each request brings its own credential, so SECURE_MEMORY_TOKEN plays no part here.
    """
    # FastAPI takes longer to import than most commands take to run.
    from secure_memory import server

    log_to_stderr()
    server.serve(
        opening.open_as_holder,
        host=host,
        port=port,
        tls_cert=tls_cert,
        tls_key=tls_key,
        allow_plain_http=allow_plain_http,
    )
