"""The options that several commands share."""

import os
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import cached_property, partial
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from secure_memory._base import clock
from secure_memory._core.policy.periods import Period
from secure_memory.errors import InvalidInput
from secure_memory.formats.times import read_time
from secure_memory.server.settings import PREFIX, Settings, Sources


@dataclass
class Common:
    """The options that every command takes, before or after its name."""

    settings: str | None = None
    vault: str | None = None
    keyring: str | None = None
    json: bool = False

    def reset(self) -> None:
        vars(self).clear()

    @cached_property
    def sources(self) -> Sources:
        file = os.environ.get(PREFIX + "SETTINGS") if self.settings is None else self.settings
        if file == "":
            raise InvalidInput(f"--settings or {PREFIX}SETTINGS is empty. It must name a file.")
        return Sources(None if file is None else Path(os.path.expanduser(file)), os.environ)  # noqa: PTH111

    @property
    def flags(self) -> dict[str, object]:
        return {"vault": self.vault, "keyring": self.keyring}

    def load(self) -> Settings:
        return self.sources.load(Settings, self.flags)


common = Common()


def _keep(context: typer.Context, parameter: typer.CallbackParam, value: Any) -> None:
    if value not in (None, False):
        setattr(common, str(parameter.name), value)
    is_last = not isinstance(context.command, TyperGroup)
    if parameter.name == "settings" and is_last and common.sources.file:
        _pass_on(context, common.load())


def _pass_on(context: typer.Context, settings: Settings) -> None:
    """The library reads these from the environment, also in commands that open no vault."""
    for name in settings.model_fields_set & {"models", "mlkem"}:
        if not os.environ.get(variable := PREFIX + name.upper()):
            os.environ[variable] = str(getattr(settings, name))
            context.call_on_close(partial(os.environ.pop, variable, None))


def _common_option(flag: str, description: str, metavar: str | None = None) -> Any:
    return typer.Option(
        flag,
        help=description,
        metavar=metavar,
        callback=_keep,
        expose_value=False,
        # The settings are read last, when the flags that override them and the form of errors are known.
        is_eager=flag != "--settings",
        rich_help_panel="Options of every command",
    )


def declare_common(
    settings: Annotated[
        str | None, _common_option("--settings", "A TOML file of settings, or SECURE_MEMORY_SETTINGS.", "FILE")
    ] = None,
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


def _parse_period(text: str) -> timedelta:
    now = clock.now()
    try:
        return Period.parse(text).after(now) - now
    except ValueError as error:
        raise typer.BadParameter(f"{error}.") from None


def period_option(description: str) -> Any:
    return typer.Option(help=description, parser=_parse_period, metavar="PERIOD")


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
