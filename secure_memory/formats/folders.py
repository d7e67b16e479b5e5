"""Which files of a folder or zip archive are read. Names only choose the files; their content tells the format."""

import os
import re
from pathlib import Path, PurePosixPath

from secure_memory.errors import UnreadableFile
from secure_memory.formats import blobs, markdown
from secure_memory.formats.notices import Notice, Reading

_SUFFIXES = {".json", ".jsonl", ".ndjson", ".sqlite", *markdown.SUFFIXES}
_ACCOUNT_FILE = re.compile(r"(?P<root>(.*/)?)conversations(-\d+)?\.json")
_OUR_FILE = re.compile(r"(?P<root>(.*/)?)(?P<purpose>[^/]+)/(archive|entries|anchors)\.json")
_TEMPORARY = re.compile(r"-temporary-\d+$")


def files_in(folder: Path) -> tuple[dict[str, int], int]:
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


def choose(paths: list[str], name: str, reading: Reading) -> list[str]:
    """The paths to read, in order. The rest are counted."""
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


def is_ours(path: str) -> bool:
    return bool(_OUR_FILE.fullmatch(path))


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
