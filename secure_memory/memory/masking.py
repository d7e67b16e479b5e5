"""Finding and masking secrets: keys, tokens, passwords and card numbers. Every pattern runs in linear time."""

import json
import re
from collections.abc import Callable
from typing import Any

MASK = "[secret]"
_NAMES = r"passw(?:or)?[dt]|passphrase|pwd|kennwort|heslo|contrase[nñ]a|mot de passe|secret|token|api[_ -]?key"
_NAMES += r"|(?:access|private|secret)[_-]?key"
_SECRET_NAME = re.compile(rf"(?:{_NAMES})$", re.IGNORECASE)
_SECRET_WORD = re.compile(rf"\b(?:{_NAMES}|pin|cvv|cvc)\b", re.IGNORECASE)
_UNLIKE_A_WORD = r"(?=[^\s\"']{0,200}[0-9!@#$%^&*_+=/])"
# Each has signs, one of which must be in the lower-cased text, and a pattern whose last group is the secret.
_KINDS = [
    (
        "pass|pwd|kennwort|heslo|contrase|secret|token|key",
        rf"(?i)(?:{_NAMES})(?:\\?[\"'])?(?: ?=|:(?= ?\\?[\"'])|(?::| is| ist| es| est| je):?(?= ?{_UNLIKE_A_WORD})) ?"
        r"(?:\\?\"([^\"\\\n]{4,500})|'([^'\n]{4,500})|([^\s\"']{3,2000}[^\s\"'.,;)]))",
    ),
    ("private key-", r"(?s)(-----BEGIN [A-Z ]{0,30}PRIVATE KEY-----.*?(?:-----END [A-Z ]{0,30}PRIVATE KEY-----|\Z))"),
    ("bearer |basic ", rf"(?i)(?:bearer|authorization: ?basic) {_UNLIKE_A_WORD}([\w.~+/=-]{{12,4000}})"),
    ("://", r"://[^\s/:@]{0,100}:([^\s/@]{1,200})@"),
    (
        "k-|k_|ghp_|gho_|ghu_|ghs_|ghr_|github_pat|glpat-|xox|akia|asia|aiza|eyj|sm1_",
        r"(?<![\w-])([sr]k[-_][\w-]{20,300}|(?:gh[pousr]_|github_pat_|glpat-|xox[abprs]-|AIza|sm1_)[\w-]{20,4000}"
        r"|A[KS]IA[A-Z0-9]{16}|eyJ[\w-]{8,2000}\.[\w-]{8,8000}\.[\w-]{8,2000})",
    ),
]
_PATTERNS = [(signs.split("|"), re.compile(pattern)) for signs, pattern in _KINDS]
_CARD = re.compile(r"(?<![\w.-])(?:[2-6]\d{3}([ -]?)\d{4}\1\d{4}\1\d{4}|3[47]\d\d([ -]?)\d{6}\2\d{5})(?![\w-]|\.\d)")
_TEN_DIGITS = re.compile(r"[2-6][0-9]{3}[ -]?[0-9]{4}[ -]?[0-9]{2}")
_LONG_CHARS, _SHORTEST_TOKEN = 10_000, 20


def mask(text: str) -> str:
    if _is_a_word(text):
        return text
    # Looking for a sign is a hundred times cheaper than matching, so a long log is taken in small blocks.
    if len(text) > _LONG_CHARS and "\n" in text and "PRIVATE KEY-" not in text:
        lines = text.split("\n")
        blocks = ("\n".join(lines[start : start + 10]) for start in range(0, len(lines), 10))
        return "\n".join(map(_mask_block, blocks))
    return _mask_block(text)


def _mask_block(text: str) -> str:
    holds = text.lower().__contains__
    for signs, pattern in _PATTERNS:
        if any(map(holds, signs)):
            text = pattern.sub(_mask_last_group, text)
    return _CARD.sub(_mask_card, text) if _TEN_DIGITS.search(text) else text


def holds_credential(text: str) -> bool:
    """Card numbers do not count, since one 16-digit id in ten passes for one."""
    return not _is_a_word(text) and any(pattern.search(text) for _, pattern in _PATTERNS)


def _is_a_word(text: str) -> bool:
    """Most keys, roles and names are. No secret of letters alone is this short."""
    return len(text) < _SHORTEST_TOKEN and text.replace("_", "").isalpha()


def is_secret_name(key: str) -> bool:
    return bool(_SECRET_NAME.search(key))


def asks_for_secret(question: str) -> bool:
    return bool(_SECRET_WORD.search(question))


def mask_value(value: Any, *, is_secret: bool = False) -> Any:
    """Mask the strings inside a JSON value, and whatever stands under a key such as `password`."""
    if isinstance(value, dict):
        return {
            _mask_key(key, place): _mask_arguments(item)
            if key == "arguments" and isinstance(item, str) and not is_secret
            else mask_value(item, is_secret=is_secret or is_secret_name(key))
            for place, (key, item) in enumerate(value.items(), 1)
        }
    if isinstance(value, list):
        return [mask_value(item, is_secret=is_secret) for item in value]
    if is_secret and value and not isinstance(value, bool):
        return MASK
    return mask(value) if isinstance(value, str) else value


def map_strings(value: Any, change: Callable[[str, str], str], key: str = "") -> Any:
    """A copy of a JSON value with each string changed, given the key that it stands under."""
    if isinstance(value, dict):
        return {name: map_strings(item, change, name) for name, item in value.items()}
    if isinstance(value, list):
        return [map_strings(item, change, key) for item in value]
    return change(key, value) if isinstance(value, str) else value


def _mask_arguments(encoded: str) -> str:
    """A tool call's are JSON inside a string, and must stay JSON."""
    try:
        masked = mask_value(decoded := json.loads(encoded))
    except (ValueError, RecursionError):
        return mask(encoded)
    return encoded if masked == decoded and mask(encoded) == encoded else json.dumps(masked, ensure_ascii=False)


def _mask_key(key: str, place: int) -> str:
    """The place keeps two masked keys of one object apart."""
    return f"{mask(key)} {place}" if holds_credential(key) else key


def _mask_last_group(match: re.Match[str]) -> str:
    start, end = match.span(match.lastindex or 0)
    return match.string[match.start() : start] + MASK + match.string[end : match.end()]


def _mask_card(match: re.Match[str]) -> str:
    """Only a number with a right Luhn check digit is a card's."""
    digits = [int(character) for character in reversed(match[0]) if character.isdigit()]
    total = sum(digits[::2]) + sum(sum(divmod(2 * digit, 10)) for digit in digits[1::2])
    return match[0] if total % 10 else MASK
