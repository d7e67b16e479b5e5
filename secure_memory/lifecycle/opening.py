"""Creating and opening a vault with its keyring."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from secure_memory import files
from secure_memory.control import schema
from secure_memory.control.database import Control
from secure_memory.crypto import mlkem
from secure_memory.errors import AlreadyExists, InvalidInput
from secure_memory.gate.authority import Authority
from secure_memory.inputs import check_path
from secure_memory.keys.keyring import Keyring
from secure_memory.keys.ledger import Ledger
from secure_memory.keys.providers import Custody
from secure_memory.lifecycle.snapshot import clear_abandoned_scratch


def separate_paths(vault: files.StrPath, keyring: files.StrPath) -> tuple[Path, Path]:
    vault_path, keyring_path = check_path(vault, "vault").resolve(), check_path(keyring, "keyring").resolve()
    if keyring_path.is_relative_to(vault_path) or vault_path.is_relative_to(keyring_path):
        raise InvalidInput("Keep the keyring and the vault in separate directories, neither inside the other.")
    return vault_path, keyring_path


@contextmanager
def undone_on_failure(directory: Path) -> Iterator[None]:
    """Demand an empty or absent directory, and leave it so if what follows fails."""
    files.require_vacant(directory)
    existed = directory.exists()
    try:
        yield
    except AlreadyExists:
        # Another creator got there first, and what lies there is theirs.
        raise
    except BaseException:
        shutil.rmtree(directory, ignore_errors=True)
        if existed:
            directory.mkdir(mode=0o700, exist_ok=True)
        raise


def create(directory: Path, keyring_directory: Path, custody: Custody) -> Authority:
    mlkem.backend()
    with undone_on_failure(directory), undone_on_failure(keyring_directory), files.named_os_errors():
        keyring = Keyring.create(keyring_directory, custody)
        ledger = Ledger(keyring)
        instance = ledger.begin_instance(directory)
        control = Control.create(directory)
        row = (schema.VERSION, keyring.vault_id, instance, 1, ledger.hashes[1])
        control.commit(lambda sql: sql.execute("INSERT INTO vault VALUES (?, ?, ?, ?, ?)", row).rowcount)
        return Authority(directory, control, keyring, ledger)


def open_existing(directory: Path, keyring_directory: Path, custody: Custody) -> Authority:
    mlkem.backend()
    control = Control(directory)
    try:
        keyring = Keyring(keyring_directory, custody)
        authority = Authority(directory, control, keyring, Ledger.open(keyring))
        authority.refresh()
        clear_abandoned_scratch(authority)
    except BaseException:
        control.close()
        raise
    return authority
