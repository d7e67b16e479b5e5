"""Reading the settings file, and the files that hold secrets. No error here repeats what they hold."""

import re
import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from pydantic import SecretStr

from secure_memory._base.text import read_text
from secure_memory.errors import InvalidInput, Sealed, UnreadableFile


def read_toml(file: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(read_text(file, "settings file"))
    except (ValueError, RecursionError) as error:
        place = re.search(r" \(at (line \d+, column \d+|end of document)\)$", str(error))
        raise InvalidInput(f"The settings file {file} is not valid TOML{place[0] if place else ''}.") from None


def read_value(text: str, variable: str) -> object:
    try:
        return tomllib.loads(f"value = {text}")["value"]
    except (ValueError, RecursionError):
        raise InvalidInput(f'{variable} must be written as in TOML, such as ["a", "b"] or {{a = "b"}}.') from None


def secret(given: SecretStr | str | None, file: Path | None, key: str, check: Callable[[str], str] = str) -> str | None:
    """A file is read each time, so that a sealed server finds it when it arrives."""
    if file is None:
        return given.get_secret_value() if isinstance(given, SecretStr) else given
    try:
        text = read_text(file, f"`{key}_file`").rstrip("\r\n")
    except UnreadableFile as error:
        raise Sealed(str(error)) from None
    try:
        # A script whose lookup of the secret failed must not go on without protection.
        if not text:
            raise ValueError("it is empty")
        return check(text)
    except ValueError as error:
        raise InvalidInput(f"The `{key}_file` {file} is not valid: {error}.") from None
