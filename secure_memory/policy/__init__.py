"""Policy files: finding, reading and checking them."""

import tomllib
from pathlib import Path

from pydantic import ValidationError

from secure_memory.errors import InvalidPolicy
from secure_memory.files import StrPath
from secure_memory.policy.model import Policy

__all__ = ["Policy", "parse", "read_text"]

# The wheel carries the presets inside the package; a checkout has them at its top.
_PACKAGED = Path(__file__).parent / "presets"
_PRESETS = _PACKAGED if _PACKAGED.is_dir() else Path(__file__).parents[2] / "policies"


def read_text(preset_or_path: StrPath) -> str:
    presets = {path.stem: path for path in _PRESETS.glob("*.toml")}
    try:
        return presets.get(str(preset_or_path), Path(preset_or_path)).read_text("utf-8-sig")
    except (OSError, ValueError):
        names = ", ".join(sorted(presets))
        raise InvalidPolicy(f"The policy is neither a readable UTF-8 file nor a preset ({names}).") from None


def parse(text: str) -> Policy:
    try:
        return Policy.model_validate(tomllib.loads(text))
    except tomllib.TOMLDecodeError as error:
        raise InvalidPolicy(f"The policy is not TOML: {error}.") from None
    except ValidationError as error:
        mistakes = (f"{'.'.join(map(str, mistake['loc']))}: {mistake['msg']}" for mistake in error.errors())
        raise InvalidPolicy("; ".join(mistakes)) from None
