"""The backup format: a header line, then sealed and numbered frames, of which the last is the manifest."""

import re
from collections.abc import Callable, Container, Iterator
from functools import partial
from itertools import count
from pathlib import Path
from typing import BinaryIO, NotRequired, TypedDict, cast

import msgpack

from secure_memory._base import files
from secure_memory._core.control import segments
from secure_memory._core.keys.keyring import Keyring, KeySet
from secure_memory.crypto import sealing
from secure_memory.errors import BackupDamaged, BackupForeign, NewerFormat, UnreadableFile
from secure_memory.records import Progress

VERSION = 2
LEDGER = "ledger"
_MANIFEST = "manifest"
_CHUNK_BYTES, _MAX_FRAME_BYTES = 2**20, 16 * 2**20
_ANY_HEADER = re.compile(rb"secure-memory backup ([0-9]{1,4})\b")
_HEADER = re.compile(rb"secure-memory backup [0-9]{1,4} ([0-9a-f]{32}) ([0-9a-f]{16}) [0-9a-f]{32}\n")
_MEMBER = re.compile(
    rf"control\.db|ledger|stores/[0-9a-f]{{2}}/[0-9a-f]{{32}}\.[0-9]+\.db|{segments.FOLDER}/{segments.NAME.pattern}"
)


class Manifest(TypedDict):
    id: str
    begun_at: str
    epochs: dict[str, int]
    stores: int
    unreadable: list[str]
    lost_segments: NotRequired[list[str]]


class Writer:
    def __init__(self, file: BinaryIO, vault_id: str, keys: KeySet, backup_id: str) -> None:
        self._file, self._key, self._numbers = file, keys.backup, count()
        self._header = f"secure-memory backup {VERSION} {vault_id} {keys.backup_id} {backup_id}\n".encode()
        file.write(self._header)

    def add(self, name: str, content: BinaryIO) -> None:
        while chunk := content.read(_CHUNK_BYTES):
            self._frame(name, chunk)

    def finish(self, manifest: Manifest) -> None:
        self._frame(_MANIFEST, manifest)

    def _frame(self, name: str, value: object) -> None:
        sealed = sealing.seal(self._key, msgpack.packb([name, value]), "backup", self._header, next(self._numbers))
        self._file.write(len(sealed).to_bytes(4) + sealed)


def unpack(path: Path, keyring: Keyring, directory: Path, progress: Progress | None = None) -> Manifest:
    """Write the backup's files into a new directory. They are whole only if this returns."""
    return read_through(path, keyring, partial(_append, directory), progress)


def unpack_some(path: Path, keyring: Keyring, directory: Path, store_ids: Container[str]) -> Manifest:
    """The control database, and these stores."""

    def take(name: str, chunk: bytes) -> None:
        if name == "control.db" or name.rpartition("/")[2].partition(".")[0] in store_ids:
            _append(directory, name, chunk)

    return read_through(path, keyring, take)


def read_through(
    path: Path, keyring: Keyring, take: Callable[[str, bytes], None] | None = None, progress: Progress | None = None
) -> Manifest:
    """Authenticate every frame, and hand each chunk to `take` with its file's name."""
    with files.named_os_errors():
        if not path.is_file():
            raise UnreadableFile(f"There is no backup at {path}.")
        size = path.stat().st_size
        with path.open("rb") as file:
            for name, value in _frames(file, keyring):
                if name == _MANIFEST and isinstance(value, dict) and not file.read(1):
                    return cast(Manifest, value)
                if not _MEMBER.fullmatch(name) or not isinstance(value, bytes):
                    raise BackupDamaged("The backup goes on after its end.")
                if take:
                    take(name, value)
                if progress:
                    progress(file.tell(), size)
    raise BackupDamaged("The backup is truncated.")


def vault_of(path: Path) -> bytes | None:
    """The id that the file's header claims, if it has one."""
    with path.open("rb") as file:
        return match[1] if (match := _HEADER.fullmatch(file.readline(200))) else None


def _append(directory: Path, name: str, chunk: bytes) -> None:
    target = directory / name
    if not target.exists():
        for parent in reversed(Path(name).parents):
            (directory / parent).mkdir(mode=0o700, exist_ok=True)
        files.create_private(target).close()
    with target.open("ab") as file:
        file.write(chunk)


def _frames(file: BinaryIO, keyring: Keyring) -> Iterator[tuple[str, object]]:
    header = file.readline(200)
    if (match := _ANY_HEADER.match(header)) and int(match[1]) > VERSION:
        raise NewerFormat("The backup was written by a newer version.")
    if not (match := _HEADER.fullmatch(header)):
        raise BackupDamaged("This file does not begin like a backup.")
    if match[1].decode() != keyring.vault_id:
        raise BackupForeign
    key = keyring.backup_key(match[2].decode())
    for number in count():
        length = int.from_bytes(file.read(4))
        sealed = file.read(min(length, _MAX_FRAME_BYTES))
        if not length or len(sealed) < min(length, _MAX_FRAME_BYTES):
            return
        try:
            name, value = msgpack.unpackb(sealing.unseal(key, sealed, "backup", header, number))
        except sealing.NotAuthentic:
            raise BackupDamaged(f"Frame {number} of the backup was altered.") from None
        yield name, value
