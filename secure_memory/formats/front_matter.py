"""YAML to and from JSON values. Reading builds only those: no tag is obeyed and no alias is expanded."""

import json
import math
import re
from collections.abc import Iterator
from typing import Any

import yaml

from secure_memory._base import inputs
from secure_memory.errors import LimitExceeded
from secure_memory.formats.text import error_at

# YAML 1.1 would also read `no` as false and 12:30 as 750. Here those, and dates, stay the text that they were.
_WORDS = {"": None, "~": None} | {
    spelled: value
    for word, value in (("null", None), ("true", True), ("false", False))
    for spelled in (word, word.title(), word.upper())
}
_NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,4250})(\.[0-9]+)?([eE][-+]?[0-9]+)?\Z")


def load(source: str, file_name: str, first_line: int) -> Any:
    # YAML is slow to parse, so its values are first counted by what parts them.
    if source.count(",") + source.count("\n") > inputs.MAX_VALUES:
        too_many = LimitExceeded(f"The front matter has more than {inputs.MAX_VALUES} lines and commas.")
        raise error_at(file_name, first_line, too_many)
    reader = _Reader(source, file_name, first_line)
    try:
        # All of it is parsed, since a fault may follow the first value.
        values = [reader.value(event, 0) for event in reader.events if isinstance(event, yaml.NodeEvent)]
    except (yaml.YAMLError, ValueError, OverflowError) as error:
        if isinstance(error, LimitExceeded):
            raise
        mark = getattr(error, "problem_mark", None)
        line = first_line + source.count("\n", 0, mark.index if mark else getattr(error, "position", 0))
        cause = "The front matter is not valid YAML. Indent with spaces, and quote values that hold `: ` or the like."
        raise error_at(file_name, line, cause) from None
    return values[0] if len(values) == 1 else values or {}


class _Reader:
    def __init__(self, source: str, file_name: str, first_line: int) -> None:
        self._source, self._file_name, self._first_line = source, file_name, first_line
        self.events: Iterator[Any] = yaml.parse(source, yaml.BaseLoader)
        self._end = 0

    def value(self, event: Any, depth: int) -> Any:
        if isinstance(event, yaml.AliasEvent) or event.tag:
            raise self._error(
                event, "YAML aliases (`*`) and tags (`!`) are not read. Write the value out, or quote it."
            )
        if depth > inputs.MAX_NESTING:
            raise self._error(event, LimitExceeded(f"The front matter is nested more than {inputs.MAX_NESTING} deep."))
        if isinstance(event, yaml.ScalarEvent):
            return event.value if event.style else _plain(event.value)
        if isinstance(event, yaml.SequenceStartEvent):
            return [self.value(item, depth + 1) for item in self._inside()]
        members = {}
        for start in self._inside():
            is_nested = not isinstance(start, yaml.ScalarEvent)
            self.value(start, depth + 1)
            # A template's `{{date}}` has an object as its key.
            key = self._source[start.start_mark.index : self._end] if is_nested else start.value
            if key in members:
                raise self._error(start, "A key occurs twice in the front matter. Keep one of its values.")
            members[key] = self.value(next(self.events), depth + 1)
        return members

    def _inside(self) -> Iterator[Any]:
        while not isinstance(event := next(self.events), yaml.CollectionEndEvent):
            yield event
        self._end = event.end_mark.index if event.end_mark else 0

    def _error(self, event: Any, cause: str | LimitExceeded) -> Exception:
        line = self._first_line + self._source.count("\n", 0, event.start_mark.index)
        return error_at(self._file_name, line, cause)


def _plain(text: str) -> Any:
    if _NUMBER.match(text) and (isinstance(number := json.loads(text), int) or math.isfinite(number)):
        return number
    return _WORDS.get(text, text)


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True


def _represent_text(dumper: _Dumper, text: str) -> yaml.ScalarNode:
    needs_quotes = not text.isprintable() or _NUMBER.match(text)
    return dumper.represent_scalar("tag:yaml.org,2002:str", text, '"' if needs_quotes else None)


_Dumper.add_representer(str, _represent_text)


def dump(values: dict[str, Any]) -> str:
    return yaml.dump(values, Dumper=_Dumper, allow_unicode=True, sort_keys=False, width=2**30)
