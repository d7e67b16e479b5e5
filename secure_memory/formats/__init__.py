"""Readers for the files that `import` takes. They know nothing of the vault."""

import os
import re
import stat
import zipfile
from collections import deque
from collections.abc import Callable, Generator, Iterator
from pathlib import Path, PurePosixPath
from typing import BinaryIO

from secure_memory.errors import UnreadableFile
from secure_memory.formats import blobs, markdown, transcripts
from secure_memory.formats.json_file import Item, read_json
from secure_memory.formats.naming import Found, FoundEntry, Namer, Notice, Reading
from secure_memory.formats.text import TextFile

__all__ = ["Found", "FoundEntry", "Notice", "Reading", "check_expansion", "read_file", "size_of"]

_ZIP_STARTS, _SQLITE_START = (b"PK\x03\x04", b"PK\x05\x06"), b"SQLite format 3\0"
_JSON_START = re.compile(r'\s*+(\[\s*+)?\{\s*+"')
_SUFFIXES = {".json", ".jsonl", ".ndjson", ".sqlite", *markdown.SUFFIXES}
_ACCOUNT_FILE = re.compile(r"(?P<root>(.*/)?)conversations(-\d+)?\.json")
_OUR_FILE = re.compile(r"(?P<root>(.*/)?)(?P<purpose>[^/]+)/(archive|entries|anchors)\.json")
_TEMPORARY = re.compile(r"-temporary-\d+$")
# The readers return whether they knew the format.
_Read = Generator[Item, None, bool]


def size_of(path: Path) -> int:
    """The number that `read_file`'s progress ends at."""
    with blobs.readable(path.name):
        return sum(_files_in(path)[0].values()) if path.is_dir() else path.stat().st_size


def check_expansion(path: Path, purpose: str | None = None) -> None:
    """Raise LimitExceeded if anything here expands too far. Unpacking is hundreds of times faster than parsing."""
    deque(_Weighing(Reading(purpose), None).path(path), maxlen=0)


def read_file(
    path: Path, *, progress: Callable[[int], None] | None = None, reading: Reading | None = None
) -> Iterator[Item]:
    """Stream the messages and entries of a file, zip or folder in order. The same content gives the same result.

    `progress` is told now and then how many bytes have been read; the number never falls. What is left out is counted
    in `reading`. Raises UnreadableFile or LimitExceeded, with the file's name and the line, possibly after some items.
    """
    walk, size = _Walk(reading or Reading(), progress), size_of(path)
    check_expansion(path, reading.purpose if reading else None)
    if not (yield from walk.path(path)):
        raise UnreadableFile(f"{path.name or path}: This holds no chat, transcript, note or listing of a known format.")
    walk.report(size)


class _Walk:
    def __init__(self, reading: Reading, progress: Callable[[int], None] | None) -> None:
        self._reading, self._progress = reading, progress
        self._done_bytes = self._reported_bytes = 0

    def report(self, total_bytes: int) -> None:
        if self._progress and total_bytes > self._reported_bytes:
            self._reported_bytes = total_bytes
            self._progress(total_bytes)

    def path(self, path: Path) -> _Read:
        name = path.name or str(path)
        return self.folder(path, name) if path.is_dir() else self.file(path, name, is_member=False)

    def folder(self, folder: Path, name: str) -> _Read:
        sizes, passed_over = _files_in(folder)
        self._reading.counts[Notice.OTHER_FILES] += passed_over
        is_known = False
        for path in _choose(list(sizes), name, self._reading):
            is_known |= yield from self._member(self.file(folder / path, path, is_member=True), path, sizes[path])
        return is_known

    def file(self, path: Path, name: str, *, is_member: bool) -> _Read:
        namer = Namer(name, name)
        with blobs.open_file(path, name) as (blob, stream):
            start = blob.head(len(_SQLITE_START))
            if start.startswith(_ZIP_STARTS) and not is_member:
                return (yield from self._zip(stream, blob))
            if start != _SQLITE_START:
                return (yield from self._text(blobs.decompressed(blob), namer, is_member=is_member))
        # Only now, since closing any descriptor of a file drops the locks that SQLite holds on it.
        return (yield from self._database(path, blob.size, namer))

    def _database(self, path: Path, size: int, namer: Namer) -> _Read:
        return transcripts.read_database(path, size, namer, self._reading, self._report_here)

    def _zip(self, stream: BinaryIO, blob: blobs.Blob) -> _Read:
        with blobs.intact_zip(blob.name):
            archive = zipfile.ZipFile(stream)
        with archive:
            files = [info for info in archive.infolist() if not info.filename.endswith(("/", "\\"))]
            # Windows has written backslashes. A name is never used as a path on disk.
            plain = [info for info in files if not stat.S_ISLNK(info.external_attr >> 16)]
            members = {info.filename.replace("\\", "/").removeprefix("./"): info for info in plain}
            if len(members) < len(plain):
                raise UnreadableFile(f"{blob.name}: The zip archive holds two files of the same name.")
            self._reading.counts[Notice.OTHER_FILES] += len(files) - len(plain)
            chosen = _choose(list(members), blob.name, self._reading)
            # zipfile reads no more than a member declares.
            blobs.check_expansion(blob.name, blob.size, sum(members[path].file_size for path in chosen))
            is_known = False
            for path in chosen:
                member = blobs.member(archive, members[path], f"{blob.name}/{path}")
                read = self._text(member, Namer(member.name, path), is_member=True)
                # Archives in an archive would multiply the bound.
                if path.lower().endswith((".zst", ".sqlite")):
                    self._reading.counts[Notice.OTHER_FILES] += 1
                else:
                    is_known |= yield from self._member(read, path, member.size)
            return is_known

    def _member(self, read: _Read, path: str, size: int) -> _Read:
        is_known = (yield from read) or bool(_OUR_FILE.fullmatch(path))
        self._reading.counts[Notice.OTHER_FILES] += not is_known
        self._done_bytes += size
        self.report(self._done_bytes)
        return is_known

    def _text(self, blob: blobs.Blob, namer: Namer, *, is_member: bool) -> _Read:
        file, path = TextFile(blob, self._report_here), namer.path.lower()
        is_note = path.endswith(markdown.SUFFIXES) or (".json" not in path and markdown.looks_like_note(file.start))
        if not is_note or _JSON_START.match(file.start):
            is_known = yield from read_json(file, namer, self._reading, is_optional=is_member or is_note)
            if is_known or not is_note:
                return is_known
        yield from markdown.read_note(file, namer, self._reading)
        return True

    def _report_here(self, bytes_read: int) -> None:
        self.report(self._done_bytes + bytes_read)


class _Weighing(_Walk):
    """The same walk, which unpacks everything and parses nothing."""

    def _text(self, blob: blobs.Blob, namer: Namer, *, is_member: bool) -> _Read:
        if blob.is_zstd:
            deque(blob.pieces(), maxlen=0)
        yield from ()
        return True

    def _database(self, path: Path, size: int, namer: Namer) -> _Read:
        return transcripts.read_database(path, size, namer, None, self._report_here)


def _files_in(folder: Path) -> tuple[dict[str, int], int]:
    """The size of each plain file by its path from the folder, and how many hidden or linked ones are passed over."""
    sizes, passed_over, waiting = {}, 0, [""]
    while waiting:
        prefix = waiting.pop()
        with blobs.readable(prefix or folder.name), os.scandir(folder / prefix) as children:
            for child in children:
                if child.name.startswith(".") or child.is_symlink() or not (child.is_dir() or child.is_file()):
                    passed_over += 1
                elif child.is_dir():
                    waiting.append(f"{prefix}{child.name}/")
                else:
                    sizes[prefix + child.name] = child.stat().st_size
    return sizes, passed_over


def _choose(paths: list[str], name: str, reading: Reading) -> list[str]:
    """The paths to read, in order. The rest are counted. Names only choose files; content tells the format."""
    ours = _our_files(paths)
    exports = ours + [match for path in paths if (match := _ACCOUNT_FILE.fullmatch(path))]
    # Beside its conversations an export holds uploads and descriptions, which are not the person's notes.
    roots = tuple({match["root"] for match in exports})
    foreign = _of_other_purposes(ours, name, reading.purpose)
    chosen = {match[0] for match in exports} - foreign
    chosen |= {path for path in paths if not path.startswith(roots) and _may_be_known(path)}
    reading.counts[Notice.OTHER_PURPOSES] += len(foreign)
    reading.counts[Notice.OTHER_FILES] += sum(path not in chosen and path not in foreign for path in paths)
    return sorted(chosen)


def _our_files(paths: list[str]) -> list[re.Match[str]]:
    """Those that come in pairs, since anyone may call a file archive.json."""
    present = set(paths)
    return [
        match
        for match in map(_OUR_FILE.fullmatch, paths)
        if match and {f"{match['root']}{match['purpose']}/{n}.json" for n in ("archive", "entries")} <= present
    ]


def _of_other_purposes(ours: list[re.Match[str]], name: str, purpose: str | None) -> set[str]:
    """What was kept apart by purpose is not merged."""
    if len({match["root"] for match in ours}) > 1:
        raise UnreadableFile(
            f"{name}: This holds several access exports, perhaps of several people. Import each apart."
        )
    purposes = {match["purpose"] for match in ours if not _TEMPORARY.search(match["purpose"])}
    if len(purposes) > 1 and purpose not in purposes:
        cause = "The export holds several purposes, and not the one to import into. Name one, or unpack its folder."
        raise UnreadableFile(f"{name}: {cause}")
    wanted = purposes if len(purposes) == 1 else {purpose}
    return {match[0] for match in ours if match["purpose"] not in wanted}


def _may_be_known(path: str) -> bool:
    *_, last = parts = PurePosixPath(path.lower()).parts or ("",)
    is_hidden = any(part.startswith(".") or part == "__macosx" for part in parts)
    # OpenClaw archives a transcript as NAME.jsonl.reset.TIME, perhaps compressed.
    return not is_hidden and (PurePosixPath(last.removesuffix(".zst")).suffix in _SUFFIXES or ".jsonl." in last)
