"""Policy files: finding, reading and checking them."""

import tomllib
from hashlib import sha256
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from secure_memory._base import text as texts
from secure_memory._base.files import StrPath
from secure_memory._core.policy.model import Policy
from secure_memory.errors import InvalidPolicy, UnreadableFile

__all__ = ["Policy", "parse", "read", "read_text"]

# The wheel carries the presets inside the package; a checkout has them at its top.
_PACKAGED = Path(__file__).parent / "presets"
_PRESETS = _PACKAGED if _PACKAGED.is_dir() else Path(__file__).parents[3] / "policies"
_MAX_BYTES = 2**17


def read_text(preset_or_path: StrPath) -> str:
    """The text of a policy that is fit to be applied. Raises InvalidPolicy."""
    presets = {path.stem: path for path in _PRESETS.glob("*.toml")}
    try:
        file = presets.get(str(preset_or_path), Path(preset_or_path))
        text = texts.read_text(file, "policy", most_bytes=_MAX_BYTES, to_lf=True)
    except (UnreadableFile, ValueError, TypeError) as error:
        cause = error if isinstance(error, UnreadableFile) else "The policy must be a path or a preset."
        raise InvalidPolicy(f"{cause} The presets are {', '.join(sorted(presets))}.") from None
    parse(text, is_new=True)
    return text


def read(preset_or_path: StrPath) -> tuple[str, str]:
    """A checked policy's text and hash."""
    text = read_text(preset_or_path)
    return text, sha256(text.encode()).hexdigest()


def parse(text: str, *, is_new: bool = False) -> Policy:
    """Raises InvalidPolicy, which names the line of each mistake."""
    try:
        return Policy.model_validate(tomllib.loads(text), context={"is_new": is_new})
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InvalidPolicy(f"The policy is not TOML: {error}.") from None
    except ValidationError as error:
        mistakes = []
        for mistake in error.errors()[:5]:
            place = [part for part in mistake["loc"] if part != "[key]"]
            cause = "this key is unknown" if mistake["type"] == "extra_forbidden" else mistake["msg"]
            where = f"Line {_line_of(text, place)}, {'.'.join(map(str, place))}"
            mistakes.append(f"{where}: {cause.removeprefix('Value error, ')}.")
        raise InvalidPolicy(" ".join(mistakes)) from None


def _line_of(text: str, place: list[int | str]) -> int:
    """Where the statement begins that brings in as much of this key as the file has. tomllib keeps no positions."""

    def depth(document: Any) -> int:
        for reached, part in enumerate(place):
            try:
                document = document[part]
            except (LookupError, TypeError):
                return reached
        return len(place)

    lines, wanted, start = text.split("\n"), depth(tomllib.loads(text)), 1
    for end in range(1, len(lines) + 1):
        try:
            if depth(tomllib.loads("\n".join(lines[:end]))) == wanted:
                break
            start = end + 1
        except tomllib.TOMLDecodeError:
            continue
    return start
