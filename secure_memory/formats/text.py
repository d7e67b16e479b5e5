"""A file as text, however it was saved, and errors that name a place in it."""

import codecs
import io
import json
import os
import stat
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Self

from secure_memory.errors import LimitExceeded, UnreadableFile, VaultError

CHUNK_BYTES = 2**18


class TextFile:
    """An open file that can be read from the start by several readers at once."""

    def __init__(self, path: Path, progress: Callable[[int], None] | None) -> None:
        self.name = path.name or str(path)
        self._progress = progress
        self._reported_bytes = self._seen_bytes = 0
        try:
            # Opening a pipe would otherwise wait for a writer.
            self._descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        except OSError as error:
            raise self._refused(error) from None
        if not stat.S_ISREG(os.fstat(self._descriptor).st_mode):
            os.close(self._descriptor)
            raise UnreadableFile(f"{self.name}: This is a directory, pipe or device, not a file.")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        os.close(self._descriptor)

    def chunks(self) -> Iterator[tuple[str, int]]:
        """Yield text whose line breaks are all LF, each piece with the number of bytes read so far."""
        encoding = _detect_encoding(self._read(0, 4))
        decoder = codecs.getincrementaldecoder(encoding)()
        newlines = io.IncrementalNewlineDecoder(None, translate=True)
        offset, line, at_end, at_start = 0, 1, False, True
        while not at_end:
            data = self._read(offset, CHUNK_BYTES)
            offset += len(data)
            at_end = not data
            try:
                text = newlines.decode(decoder.decode(data, at_end), at_end)
            except UnicodeDecodeError as error:
                line += newlines.decode(error.object[: error.start].decode(encoding), True).count("\n")
                raise self.error(line, f"The text is not valid {encoding.upper()}. Save it as UTF-8.") from None
            if at_start and text:
                text, at_start = text.removeprefix("\ufeff"), False
            line += text.count("\n")
            self._seen_bytes = max(self._seen_bytes, offset)
            yield text, offset

    def report(self, bytes_read: int) -> None:
        if self._progress and bytes_read > self._reported_bytes:
            self._reported_bytes = bytes_read
            self._progress(bytes_read)

    def report_end(self) -> None:
        self.report(self._seen_bytes)

    def error(self, line: int, cause: str | VaultError) -> VaultError:
        kind = LimitExceeded if isinstance(cause, LimitExceeded) else UnreadableFile
        return kind(f"{self.name}, line {line}: {cause}")

    def _read(self, offset: int, count: int) -> bytes:
        try:
            return os.pread(self._descriptor, count, offset)
        except OSError as error:
            raise self._refused(error) from None

    def _refused(self, error: OSError) -> UnreadableFile:
        return UnreadableFile(f"{self.name}: The file cannot be read: {error.strerror}.")


def _detect_encoding(start: bytes) -> str:
    """Always name the byte order, so that a piece from the middle of the file can be decoded alone."""
    encoding = json.detect_encoding(start).removesuffix("-sig")
    if encoding in ("utf-16", "utf-32"):
        return encoding + ("-le" if start.startswith(codecs.BOM_LE) else "-be")
    return encoding
