"""Where store files lie."""

from dataclasses import dataclass
from pathlib import Path

from secure_memory._base import files


@dataclass(frozen=True, slots=True)
class StoreName:
    """One key generation of one store."""

    id: str
    generation: int

    @property
    def file(self) -> str:
        return f"{self.id}.{self.generation}.db"

    @property
    def salt(self) -> bytes:
        """SQLCipher keeps its salt in clear at the start of the file, so a swapped file tells whose it is."""
        return bytes.fromhex(self.id)[:12] + self.generation.to_bytes(4)


class StoreFolder:
    is_durable = True

    def __init__(self, vault_directory: Path) -> None:
        self.directory = vault_directory / "stores"

    def path(self, name: StoreName) -> Path:
        return self.directory / name.id[:2] / name.file

    def prepare(self, name: StoreName) -> Path:
        """Make room for a new file, clearing what a crash may have left under its name."""
        path = self.path(name)
        for directory in (self.directory, path.parent):
            if not directory.is_dir():
                files.make_private_directory(directory)
        for suffix in ("-wal", "-shm", "-journal", ""):
            path.with_name(path.name + suffix).unlink(missing_ok=True)
        return path

    def files_of(self, id_prefix: str) -> list[Path]:
        return list((self.directory / id_prefix[:2]).glob(f"{id_prefix}*"))

    def remove(self, store_id: str, *, below_generation: int) -> None:
        with files.named_os_errors():
            doomed = [path for path in self.files_of(store_id) if _generation(path) < below_generation]
            for path in doomed:
                path.unlink(missing_ok=True)
            if doomed:
                self.sync(doomed[0].parent)

    def sync(self, path: Path) -> None:
        if self.is_durable:
            files.sync(path)


class CacheFolder(StoreFolder):
    """The files of one open store on a node of a cluster. Losing them loses nothing."""

    is_durable = False

    def __init__(self, directory: Path) -> None:
        self.directory = directory

    def path(self, name: StoreName) -> Path:
        return self.directory / name.file

    def prepare(self, name: StoreName) -> Path:
        self.directory.mkdir(mode=0o700, exist_ok=True)
        return super().prepare(name)

    def files_of(self, id_prefix: str) -> list[Path]:
        return list(self.directory.glob(f"{id_prefix}*"))


def _generation(path: Path) -> int:
    """A stray copy under another name counts as old."""
    digits = path.name.partition(".")[2].partition(".")[0]
    return int(digits) if digits.isdecimal() else 0
