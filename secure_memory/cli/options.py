"""The options that several commands share."""

from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Annotated, Any

import typer

from secure_memory.errors import InvalidInput
from secure_memory.formats.times import read_time


@dataclass
class Common:
    """The options that every command takes, before or after its name."""

    vault: str | None = None
    keyring: str | None = None
    json: bool = False

    def reset(self) -> None:
        self.vault, self.keyring, self.json = None, None, False


common = Common()


def _keep(parameter: typer.CallbackParam, value: Any) -> None:
    if value not in (None, False):
        setattr(common, str(parameter.name), value)


def _common_option(flag: str, description: str, metavar: str | None = None) -> Any:
    panel = "Options of every command"
    return typer.Option(
        flag, help=description, metavar=metavar, callback=_keep, expose_value=False, rich_help_panel=panel
    )


def declare_common(
    vault: Annotated[str | None, _common_option("--vault", "The vault, or SECURE_MEMORY_VAULT.", "DIR")] = None,
    keyring: Annotated[str | None, _common_option("--keyring", "Its keyring, or SECURE_MEMORY_KEYRING.", "DIR")] = None,
    json: Annotated[bool, _common_option("--json", "Print one JSON document, also for an error.")] = False,
) -> None:
    """Never called: its parameters are added to every command, and fill `common`."""


def _parse_time(text: str) -> datetime:
    try:
        return read_time(text)
    except InvalidInput:
        raise typer.BadParameter("Write the time as 2026-12-25T14:30:00Z; without a zone it is UTC.") from None


def time_option(description: str) -> Any:
    return typer.Option(help=description, parser=_parse_time, metavar="TIME")


def text_option(description: str) -> Any:
    return typer.Option(help=description, metavar="TEXT")


POLICY_HELP = "A preset's name, or a policy file."
Tenant = Annotated[str, typer.Option(help="The tenant's name.", metavar="NAME")]
User = Annotated[str, typer.Option(help="The person's user id, compared exactly.", metavar="ID")]
Purpose = Annotated[str | None, typer.Option(help="The purpose, if not the policy's default.", metavar="NAME")]
OnlyPurpose = Annotated[str | None, typer.Option(help="This purpose only, not all.", metavar="NAME")]
Yes = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask. Needed where there is no terminal.")]
KeyFile = Annotated[Path, typer.Option("--key", help="What `audit key` printed, saved to a file.", metavar="KEYFILE")]


def group(parent: typer.Typer, name: str, description: str) -> typer.Typer:
    child = typer.Typer(name=name, help=description, no_args_is_help=True)
    parent.add_typer(child)
    return child
