"""A file as text, however it was saved, and errors that name a place in it."""

import codecs
import io
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain

from secure_memory.errors import InvalidInput, LimitExceeded, UnreadableFile, VaultError
from secure_memory.formats.blobs import Blob

_START_BYTES = 4096


def error_at(name: str, line: int, cause: str | VaultError) -> VaultError:
    kind = LimitExceeded if isinstance(cause, LimitExceeded) else UnreadableFile
    return kind(f"{name}, line {line}: {cause}")


@contextmanager
def located(name: str, line: int) -> Iterator[None]:
    """Give a place to whatever the vault's checks refuse."""
    try:
        yield
    except InvalidInput as error:
        raise error_at(name, line, error) from None


class TextFile:
    """Text that can be read from the start by several readers at once."""

    def __init__(self, blob: Blob, report: Callable[[int], None]) -> None:
        self.name, self.report, self._blob = blob.name, report, blob
        head = blob.head(_START_BYTES)
        self._encoding = _detect_encoding(head[:4])
        self.start = head.decode(self._encoding, "replace").removeprefix("\ufeff")
        """Enough of the text to tell its format."""

    def chunks(self, *, may_be_cut: bool = False) -> Iterator[tuple[str, int]]:
        """Yield text whose line breaks are all LF, each piece with the number of bytes read so far.

        With `may_be_cut`, part of a character at the very end becomes U+FFFD, with which no JSON ends.
        """
        encoding = self._encoding
        decoder = codecs.getincrementaldecoder(encoding)()
        newlines = io.IncrementalNewlineDecoder(None, translate=True)
        offset, line, at_start = 0, 1, True
        for piece in chain(self._blob.pieces(), [None]):
            data, offset = piece or (b"", offset)
            if not piece and may_be_cut:
                decoder.errors = "replace"
            try:
                text = newlines.decode(decoder.decode(data, not piece), not piece)
            except UnicodeDecodeError as error:
                line += newlines.decode(error.object[: error.start].decode(encoding), True).count("\n")
                raise self.error(line, f"The text is not valid {encoding.upper()}. Save it as UTF-8.") from None
            if at_start and text:
                text, at_start = text.removeprefix("\ufeff"), False
            line += text.count("\n")
            yield text, offset

    def error(self, line: int, cause: str | VaultError) -> VaultError:
        return error_at(self.name, line, cause)


def _detect_encoding(start: bytes) -> str:
    """Always name the byte order, so that a piece from the middle of the file can be decoded alone."""
    encoding = json.detect_encoding(start).removesuffix("-sig")
    if encoding in ("utf-16", "utf-32"):
        return encoding + ("-le" if start.startswith(codecs.BOM_LE) else "-be")
    return encoding
