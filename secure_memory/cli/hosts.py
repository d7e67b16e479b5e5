"""How a program that hosts an agent reaches one person's memory: in a vault's directory, or on a server."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from secure_memory.cli import opening, saved
from secure_memory.errors import InvalidInput, Refused, Unauthenticated

if TYPE_CHECKING:
    from secure_memory.integrations.wire.calls import AnyMemory

Url = Annotated[str | None, typer.Option("--url", help="Use this server, not a vault's directory.", metavar="URL")]
TokenFile = Annotated[
    Path | None, typer.Option(help="With --url: a private file with an agent's token.", metavar="FILE")
]
TlsCa = Annotated[Path | None, typer.Option(help="With --url: the authorities to trust, as PEM.", metavar="FILE")]

# Without -P, Python would import from the project that the host is working in.
OWN_COMMAND = [sys.executable, "-P", "-m", "secure_memory"]


@contextmanager
def connect(
    tenant: str, user: str, purpose: str | None, url: str | None, token_file: Path | None, tls_ca: Path | None
) -> Iterator["AnyMemory"]:
    if url is None:
        if token_file or tls_ca:
            raise InvalidInput("--token-file and --tls-ca need --url.")
        with opening.open_memory(tenant, user, purpose) as memory:
            yield memory
        return
    # The HTTP library is slow to import.
    from secure_memory.client import Client

    with Client(url, _token(token_file), tls_ca=tls_ca) as client:
        yield client.memory(tenant, user, purpose=purpose)


def _token(file: Path | None) -> str:
    if file is None:
        if opening.TOKEN not in os.environ:
            raise Unauthenticated(f"--url needs a credential, in --token-file or {opening.TOKEN}.")
        return os.environ[opening.TOKEN]
    token = saved.read_text(file, "token file")
    if file.stat().st_mode & 0o007:
        raise Refused(f"Every user of this machine may open the token file. Run `chmod 600` on {file}.")
    return token


def try_out(
    tenant: str, user: str, purpose: str | None, url: str | None, token_file: Path | None, tls_ca: Path | None
) -> None:
    """A mistake is easier to see now than in a host's log."""
    if url and not token_file:
        raise InvalidInput("Give --token-file with --url, since the host will not have this shell's environment.")
    with connect(tenant, user, purpose, url, token_file, tls_ca) as memory:
        memory.embedding_status()


def absolute(path: Path | None) -> str | None:
    return None if path is None else str(path.absolute())
