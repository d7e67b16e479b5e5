"""Importing files of messages."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

from secure_memory import formats, inputs
from secure_memory.errors import InvalidInput, UnreadableFile
from secure_memory.gate.gate import Gate, Handle
from secure_memory.memory import archive
from secure_memory.records import Imported, Progress

_BATCH_MESSAGES, _BATCH_BYTES = 1000, 8 * 2**20


def import_files(gate: Gate, handle: Handle, paths: list[Path], progress: Progress | None) -> Imported:
    sizes = [path.stat().st_size if path.is_file() else 0 for path in paths]

    def read(rounds_done: int) -> Iterator[formats.Found]:
        done = rounds_done * sum(sizes)
        for path, size in zip(paths, sizes, strict=True):
            report = progress and partial(_report, progress, done, 2 * sum(sizes))
            yield from formats.read_file(path, progress=report)
            done += size

    # Every file is read to its end first, so that a broken line leaves nothing half imported.
    for found in read(0):
        _check(found)
    stored = skipped = 0
    for batch in _batches(read(1)):
        added = gate.access(handle, "message.import", partial(archive.add, batch=batch, keep_conflicts=True))
        stored, skipped = stored + added.stored, skipped + added.skipped
    return Imported(stored, skipped)


def _report(progress: Progress, before: int, total: int, bytes_read: int) -> None:
    progress(min(before + bytes_read, total), total)


def _check(found: formats.Found) -> None:
    try:
        inputs.encode_object(found.message.raw, "message")
    except InvalidInput as error:
        source = found.message.source
        raise UnreadableFile(f"{source.file}, line {source.line}: {error}" if source else str(error)) from None


def _batches(found: Iterator[formats.Found]) -> Iterator[list[archive.Prepared]]:
    batch, size = [], 0
    for item in found:
        batch.append(archive.prepare(item.session, item.message))
        size += len(batch[-1].row["raw"])
        if len(batch) == _BATCH_MESSAGES or size >= _BATCH_BYTES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
