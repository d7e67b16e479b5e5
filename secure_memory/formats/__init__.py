"""Readers for the files that `import` takes. They know nothing of the vault."""

from collections.abc import Callable, Iterator
from pathlib import Path

from secure_memory.errors import UnreadableFile
from secure_memory.formats.chat import read_chat
from secure_memory.formats.naming import Found, Namer
from secure_memory.formats.text import TextFile

__all__ = ["Found", "read_file"]


def read_file(path: Path, *, progress: Callable[[int], None] | None = None) -> Iterator[Found]:
    """Stream a file's messages in order. The same content always gives the same result.

    `progress` is told now and then how many bytes have been read; the number never falls.
    Raises UnreadableFile or LimitExceeded, with the file's name and the line, possibly after some messages.
    """
    with TextFile(path, progress) as file:
        namer = Namer(path)
        yield from read_chat(file, namer)
        if not namer.positions:
            raise UnreadableFile(f"{file.name}, line 1: The file holds no messages.")
        file.report_end()
