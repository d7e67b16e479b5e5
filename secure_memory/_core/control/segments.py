"""The files that hold a log's older events. Each is written once, and never renamed, changed or deleted.

A segment is a Zstandard stream of lines with a frame for each block, so that one block can be read alone.
"""

import os
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import NamedTuple

from secure_memory._base import clock, files
from secure_memory._base.compression import zstd
from secure_memory._core.control.database import Sql
from secure_memory._core.control.sealed_rows import SealedRows
from secure_memory.errors import ControlDamaged, StorageFailed
from secure_memory.verify import merkle

# A block is a complete subtree of the log's tree.
BLOCK_LEVEL = 6
BLOCK_EVENTS = 1 << BLOCK_LEVEL
FOLDER = "log"
NAME = re.compile(r"[0-9a-f]{32}/[0-9]{12}-[0-9a-f]{16}-[0-9]+\.jsonl\.zst")
# Without it the directory may be a bare mount point, where the files would vanish under the mount.
_MARKER = "is-a-log-archive"
_MOST_BLOCK_BYTES = 2**30
_WITH_CHECKSUM: dict[int, int] = {zstd.CompressionParameter.checksum_flag: 1}


class Block(NamedTuple):
    """`seq` is its first event. `hashes` are its root, and those of the larger subtrees that end with it."""

    seq: int
    hashes: bytes
    segment: str
    start: int
    size: int


class Segments:
    """They lie in the vault's directory, unless the operator has named another, which the control database keeps."""

    def __init__(self, vault_directory: Path, rows: Callable[[Sql], SealedRows]) -> None:
        self._own, self._rows = vault_directory / FOLDER, rows
        self._last_read: tuple[bytes, list[bytes]] = b"", []

    def named(self, sql: Sql) -> list[Path]:
        """The one in use first."""
        rows = sorted(self._rows(sql).all().items(), key=lambda row: row[1]["number"], reverse=True)
        return [Path(os.fsdecode(fields["path"])) for _, fields in rows]

    def name(self, sql: Sql, directory: Path) -> None:
        number = len(self._rows(sql).all())
        self._rows(sql).put(str(number), {"number": number, "path": bytes(directory)})

    def place_for_new(self, sql: Sql) -> Path | None:
        """A node's own directory is only a cache."""
        return next(iter(self.named(sql)), None if sql.is_concurrent else self._own)

    def directories(self, sql: Sql) -> list[Path]:
        return [self._own, *self.named(sql)]

    def read(self, sql: Sql, block: Block) -> list[bytes]:
        """The block's lines, checked against its root."""
        root, lines = self._last_read
        if root == block.hashes:
            return lines
        for path in _paths(self.directories(sql), block.segment):
            with suppress(OSError, zstd.ZstdError, TypeError), path.open("rb", buffering=0) as file:
                frame = os.pread(file.fileno(), min(block.size, _MOST_BLOCK_BYTES), block.start)
                lines = zstd.ZstdDecompressor().decompress(frame, _MOST_BLOCK_BYTES).split(b"\n")[:-1]
                if block.hashes.startswith(root_of(lines)):
                    self._last_read = block.hashes, lines
                    return lines
        raise ControlDamaged(
            f"Events {block.seq} to {block.seq + BLOCK_EVENTS - 1} lie in a segment file that is missing or damaged."
            " Mount the log's archive, or take the file from a restored backup."
        )

    def write(
        self, directory: Path, tenant_id: str, seq: int, blocks: Sequence[tuple[bytes, list[bytes]]]
    ) -> list[Block]:
        """Given each block's hashes and lines. The file is durable, and has been read back."""
        frames = [zstd.compress(b"\n".join([*lines, b""]), options=_WITH_CHECKSUM) for _, lines in blocks]
        content, written, start = b"".join(frames), [], 0
        with files.named_os_errors():
            if directory != self._own and not (directory / _MARKER).is_file():
                raise StorageFailed(f"The log's archive {directory} is empty or missing. Mount it.")
            for folder in (directory, directory / tenant_id):
                folder.mkdir(mode=0o700, exist_ok=True)
            # Named by content, since a restored vault may go on differently. What a crash has torn has to stay.
            for attempt in count():
                segment = f"{tenant_id}/{seq:012}-{blocks[-1][0][:8].hex()}-{attempt}.jsonl.zst"
                if _holds(directory / segment, content):
                    break
            for path in (directory / segment, directory / tenant_id, directory, directory.parent):
                files.sync(path)
        for number, ((hashes, _), frame) in enumerate(zip(blocks, frames, strict=True)):
            written.append(Block(seq + number * BLOCK_EVENTS, hashes, segment, start, len(frame)))
            start += len(frame)
        return written


def establish(directory: Path) -> None:
    with files.named_os_errors():
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        with suppress(FileExistsError), files.create_private(directory / _MARKER) as marker:
            marker.write(clock.to_text(clock.now()).encode())


def _paths(directories: list[Path], segment: object) -> list[Path]:
    return [one / segment for one in directories] if isinstance(segment, str) and NAME.fullmatch(segment) else []


def whole_file(directories: list[Path], segment: str, size: int) -> Path | None:
    """The first copy that is neither cut short nor damaged, by its frames' checksums."""
    for path in _paths(directories, segment):
        with suppress(OSError, EOFError, zstd.ZstdError), zstd.open(path) as lines:
            if path.stat().st_size >= size and lines.seek(0, os.SEEK_END):
                return path
    return None


def _holds(path: Path, content: bytes) -> bool:
    if path.exists():
        return path.read_bytes() == content
    with files.create_private(path) as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    if path.read_bytes() != content:
        raise StorageFailed("The log's archive does not give back what was written to it.")
    return True


def root_of(lines: Sequence[bytes]) -> bytes:
    tree = merkle.GrowingTree()
    for line in lines:
        tree.append(merkle.leaf_hash(line))
    return tree.root()
