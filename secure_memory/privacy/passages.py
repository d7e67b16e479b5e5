"""Finding, quoting and redacting the sentences that name someone."""

import json
import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from secure_memory._base import inputs
from secure_memory.errors import InvalidInput
from secure_memory.language import encoded, terms
from secure_memory.language.sentences import sentences

REDACTED = "[redacted]"
_MOST_TERMS = 100
_SPACED_LETTER = rf"[^\W_{terms.UNSPACED}]"


def check_terms(given: object) -> list[str]:
    checked = [
        inputs.check_id(term, "search term").strip() for term in inputs.check_list(given, "terms", most=_MOST_TERMS)
    ]
    if any(len("".join(terms.words_of(terms.fold(term)))) < 2 for term in checked):
        raise InvalidInput("A search term needs two letters or digits; there are no wildcards.")
    return checked


class Terms:
    """Matches at the start of a word, whatever the case and accents, so that `Bob` finds `Bobs` and `Bobovi`.

    Namesakes and longer words match too, which is why a person confirms each match.
    """

    def __init__(self, given: Iterable[str]) -> None:
        words = [terms.words_of(terms.fold(term)) for term in given]
        self._signs = [max(term, key=len) for term in words]
        patterns = [
            ("" if re.match(f"[{terms.UNSPACED}]", term[0]) else f"(?<!{_SPACED_LETTER})") + r"[\W_]{0,3}".join(term)
            for term in words
        ]
        self._pattern = re.compile("|".join(patterns) or "(?!)")

    def may_be_in(self, stored: bytes) -> bool:
        """A quick look at undecoded JSON, which rules out nearly everything."""
        folded = terms.fold(stored.decode("utf-8", "surrogatepass"))
        # Tool arguments are JSON within JSON, whose escapes hide letters, as does an attachment's base64.
        return "\\\\" in folded or bool(encoded.TEXT_TYPE.search(folded)) or any(sign in folded for sign in self._signs)

    def passages(self, value: Any) -> list[str]:
        found: list[str] = []
        self.redact(value, found)
        return list(dict.fromkeys(found))

    def redact(self, value: Any, found: list[str] | None = None) -> Any:
        """A copy of a JSON value without the sentences that hold a term."""

        found = [] if found is None else found
        if isinstance(value, list):
            return [self.redact(item, found) for item in value]
        if isinstance(value, dict):
            value = encoded.with_attachment_changed(value, lambda text: self.redact(text, found))
            return {self._redact_key(key, found): self._redact_field(key, item, found) for key, item in value.items()}
        if not isinstance(value, str) or not self._is_in(value):
            return value
        # A term that runs over the end of a sentence, as `Dr. Novak` may, takes the whole text with it.
        for passage in [part for part in sentences(value) if self._is_in(part)] or [value]:
            found.append(passage)
            value = value.replace(passage, REDACTED)
        return REDACTED if self._is_in(value.replace(REDACTED, "||||")) else value

    def _redact_key(self, key: str, found: list[str]) -> str:
        """A format's own keys are single lower-case words, which a short term could match."""
        if (key.islower() and " " not in key) or not self._is_in(key):
            return key
        found.append(key)
        return f"{REDACTED} {len(found)}"

    def _redact_field(self, key: str, value: Any, found: list[str]) -> Any:
        if isinstance(value, str) and (key == "arguments" or encoded.is_escaped_json(value)):
            with suppress(ValueError, RecursionError):
                redacted = self.redact(decoded := json.loads(value), found)
                return value if redacted == decoded else json.dumps(redacted)
        return self.redact(value, found)

    def _is_in(self, text: str) -> bool:
        return bool(self._pattern.search(terms.fold(text)))
