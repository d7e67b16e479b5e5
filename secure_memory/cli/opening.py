"""Opening the vault that the options and the environment name. Secrets never come as arguments."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal, TypedDict

from secure_memory import Hsm, Memory, Vault
from secure_memory.cli import saved
from secure_memory.cli.options import common
from secure_memory.errors import InvalidInput, Sealed, UnreadableFile
from secure_memory.inputs import check_choice

PREFIX = "SECURE_MEMORY_"
TOKEN = PREFIX + "TOKEN"


class Custody(TypedDict):
    passphrase: str | None
    hsm: Hsm | None


def given_directory(name: Literal["vault", "keyring"]) -> str | None:
    option: str | None = getattr(common, name)
    return os.environ.get(PREFIX + name.upper()) if option is None else option


def directory(name: Literal["vault", "keyring"]) -> Path:
    if given := given_directory(name):
        return Path(given).expanduser()
    raise InvalidInput(f"No {name} is named. Give --{name} DIR, or set {PREFIX}{name.upper()}.")


def _secret(variable: str) -> str | None:
    secret, path = os.environ.get(variable), os.environ.get(f"{variable}_FILE")
    if path is not None:
        if secret is not None:
            raise InvalidInput(f"Set {variable} or {variable}_FILE, not both.")
        try:
            secret = saved.read_text(Path(path), f"file in {variable}_FILE,", errors="strict").rstrip("\r\n")
        except UnreadableFile as error:
            raise Sealed(str(error)) from None
    # A script whose lookup of the secret failed must not go on without protection.
    if secret == "":
        raise InvalidInput(f"{variable} is set but empty, or its file is.")
    return secret


def custody(prefix: str = PREFIX) -> Custody:
    module, token = (os.environ.get(f"{prefix}HSM_{name}") for name in ("MODULE", "TOKEN"))
    pin = _secret(f"{prefix}HSM_PIN")
    hsm = Hsm(module, token, pin) if module and token and pin else None
    if not hsm and (module or token or pin):
        raise Sealed(f"An HSM needs all of {prefix}HSM_MODULE, {prefix}HSM_TOKEN and {prefix}HSM_PIN.")
    return {"passphrase": _secret(f"{prefix}PASSPHRASE"), "hsm": hsm}


def open_as_holder(*, create: bool = False) -> Vault:
    """With the rights of whoever holds the keyring."""
    variable = PREFIX + "WIPE_MEMORY"
    wipe = check_choice(os.environ.get(variable) or "0", variable, ("0", "1")) == "1"
    way_in = Vault.create if create else Vault.open
    return way_in(directory("vault"), keyring=directory("keyring"), wipe_memory=wipe, **custody())


@contextmanager
def open_vault() -> Iterator[Vault]:
    """With the rights of the credential in SECURE_MEMORY_TOKEN, if that is set, even to nothing."""
    with open_as_holder() as vault:
        yield vault.acting_as(os.environ[TOKEN].strip()) if TOKEN in os.environ else vault


@contextmanager
def open_memory(tenant: str, user: str, purpose: str | None) -> Iterator[Memory]:
    with open_vault() as vault:
        yield vault.memory(tenant, user, purpose=purpose)
