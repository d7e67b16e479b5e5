"""A file as a stream of text, and errors that name a place in it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from secure_memory._base.text import decode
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
        self.start = "".join(decode([blob.head(_START_BYTES)], blob.name, to_lf=True, may_be_cut=True))
        """Enough of the text to tell its format."""

    def chunks(self, *, may_be_cut: bool = False) -> Iterator[tuple[str, int]]:
        """Yield text whose line breaks are all LF, each piece with the number of bytes read so far."""
        offset = 0

        def pieces() -> Iterator[bytes]:
            nonlocal offset
            for data, offset in self._blob.pieces():  # noqa: B007
                yield data

        return ((text, offset) for text in decode(pieces(), self.name, to_lf=True, may_be_cut=may_be_cut))

    def error(self, line: int, cause: str | VaultError) -> VaultError:
        return error_at(self.name, line, cause)
