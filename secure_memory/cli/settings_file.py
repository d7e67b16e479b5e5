"""Changing another program's JSON settings, and nothing else in them."""

import json
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from pathlib import Path
from typing import Any

from secure_memory._base import files
from secure_memory.cli import output, saved
from secure_memory.errors import UnreadableFile


@contextmanager
def editing(path: Path, *, is_json5: bool = False) -> Iterator[dict[str, Any]]:
    """Yield the settings, then save them whole if they changed. A file that is not understood stays as it is."""
    # A link, as into a repository of dot files, stays a link.
    target = Path(os.path.realpath(path))
    text = saved.read_text(path, "settings file") if os.path.lexists(target) else ""
    with saved.naming(path, UnreadableFile):
        settings, is_plain = _parse(text, is_json5)
        before = deepcopy(settings)
        yield settings
    if settings == before:
        return
    target.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    if not is_plain:
        copy = target.with_name(f"{target.name}.before-secure-memory")
        with saved.new_file(copy) as file:
            file.write(target.read_bytes())
        output.show(f"The settings are now plain JSON. Their earlier text, with any comments, is {copy}.", stderr=True)
    with files.replacing(target) as file:
        # Half a character becomes the escape that it was.
        file.write(json.dumps(settings, indent=2, ensure_ascii=False).encode(errors="backslashreplace") + b"\n")
        if target.exists():
            earlier = target.stat()
            os.fchown(file.fileno(), *((earlier.st_uid, earlier.st_gid) if os.geteuid() == 0 else (-1, -1)))
            os.fchmod(file.fileno(), earlier.st_mode & 0o777)


def _parse(text: str, is_json5: bool) -> tuple[dict[str, Any], bool]:
    """Also returns whether the text is plain JSON."""
    try:
        try:
            settings, is_plain = json.loads(text if text.strip() else "{}", object_pairs_hook=_unique), True
        except json.JSONDecodeError:
            if not is_json5:
                raise
            import json5

            settings, is_plain = json5.loads(text, object_pairs_hook=_unique), False
        json.dumps(settings, allow_nan=False)
    except json.JSONDecodeError as error:
        raise UnreadableFile(f"Line {error.lineno} is not valid JSON: {error.msg}.") from None
    except (ValueError, RecursionError) as error:
        raise UnreadableFile(f"This cannot be kept as JSON: {str(error).replace('<string>:', 'line ')}.") from None
    if not isinstance(settings, dict):
        raise UnreadableFile("The settings must be a JSON object.")
    return settings, is_plain


def _unique(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    listed = list(pairs)
    if len(members := dict(listed)) < len(listed):
        raise ValueError("an object has the same key twice, and one would be lost")
    return members
