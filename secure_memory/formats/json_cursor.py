"""A forward-only walk through JSON of any size, which knows its line and holds one value at a time."""

import json
import re
from collections.abc import Collection, Iterator
from typing import Any, NoReturn

from secure_memory._base import inputs
from secure_memory.errors import InvalidInput, LimitExceeded, VaultError
from secure_memory.formats.text import TextFile

# Joining files leaves byte order marks between their values.
_SPACES = " \t\n\ufeff"
_SPACE = re.compile(f"[{_SPACES}]*")
_STRING = re.compile(r'"[^"\\]*+(?:\\.[^"\\]*+)*+"?')
# This near the end of the window, a token may only look wrong, or complete, because it is cut.
_EDGE_CHARS = 16
_LONG_CHARS = 2**20
# Escapes make a message up to three times as long in a file as in the vault, and indentation adds to that.
_CHARS_PER_BYTE = 4
_ADVICE = {
    **dict.fromkeys("/#", " Remove any comments."),
    **dict.fromkeys(",]}", " Look for a comma or bracket too many."),
    "`": " Remove the Markdown fence.",
    "'": " Strings need double quotes.",
    "\n": " A string is not closed before the end of its line.",
}


class JsonCursor:
    """`records`, `items` and `members` stop before each value, which the caller must then consume."""

    def __init__(self, file: TextFile) -> None:
        self.bytes_read = 0
        self.record_line = 1
        """Where the current document or array item starts."""
        self.is_unfinished = False
        """Whether the error raised is about a last line that has no line break yet."""
        self._file = file
        self._chunks = file.chunks(may_be_cut=True)
        self._at_end = False
        self._window = ""
        self._window_offset = self._index = self._counted_index = 0
        self._line = 1
        self._scout: JsonCursor | None = None

    @property
    def offset(self) -> int:
        """How many characters lie behind the cursor."""
        return self._window_offset + self._index

    @property
    def line(self) -> int:
        """Where the next value starts."""
        self.peek()
        return self._current_line()

    def skip_to(self, offset: int) -> None:
        while offset > self._window_offset + len(self._window) and not self._at_end:
            self._index = len(self._window)
            self._slide()
        self._index = min(offset - self._window_offset, len(self._window))
        self.record_line = self._current_line()

    def scout(self) -> "JsonCursor":
        """Another cursor at this place, to look ahead with. It is the same each time, so the file is read only once."""
        self._scout = self._scout or JsonCursor(self._file)
        self._scout.skip_to(self.offset)
        return self._scout

    def peek(self) -> str:
        """Move to the next character that is not white space and return it, or "" at the end."""
        if (character := self._window[self._index : self._index + 1]) not in _SPACES:
            return character
        while True:
            if space := _SPACE.match(self._window, self._index):
                self._index = space.end()
            if self._index < len(self._window) or self._at_end:
                return self._window[self._index : self._index + 1]
            self._slide()

    def records(self) -> Iterator[bool]:
        """Each value of the file, or its items if it is an array. Yields whether the record stands outside one."""
        while opening := self.peek():
            self.record_line = self._current_line()
            for _ in self.items() if opening == "[" else [None]:
                yield opening != "["

    def items(self) -> Iterator[None]:
        outer_line = self.record_line
        for _ in self._elements("[", "]"):
            self.record_line = self._current_line()
            yield
            self.record_line = outer_line

    def members(self) -> Iterator[str]:
        for _ in self._elements("{", "}"):
            if self.peek() != '"':
                raise self._broken(self._index)
            key = self.value()
            self._expect(":")
            yield key

    def under(self, keys: Collection[str]) -> Iterator[str]:
        """As `members`, but the values under other keys are passed over."""
        for key in self.members():
            if key in keys:
                yield key
            else:
                self.value()

    def value(self) -> Any:
        self.peek()
        while (decoded := self._decode()) is None:
            self._check_unfinished_size()
            self._slide()
        return decoded[0]

    def outline(self, long_keys: Collection[str], wrapper: str | None = None) -> Any:
        """Consume a value. Lists and objects under these of its keys may be of any size, and may come back empty.

        The same holds for each item under the key `wrapper`.
        """
        if self.peek() != "{":
            return self.value()
        try:
            if decoded := self._decode():
                return decoded[0]
        except VaultError:
            # The walk below meets the same fault, and can name the item that has it.
            pass
        pairs: list[tuple[str, Any]] = []
        most_offset = self.offset + _CHARS_PER_BYTE * inputs.MAX_MESSAGE_BYTES
        for key in self.members():
            if (key in long_keys or key == wrapper) and (opening := self.peek()) in ("[", "{"):
                long_offset = self.offset
                for _ in self.items() if opening == "[" else self.members():
                    self.outline(long_keys) if key == wrapper else self.value()
                most_offset += self.offset - long_offset
                pairs.append((key, [] if opening == "[" else {}))
            else:
                pairs.append((key, value := self.value()))
                # A record with a role is one message, so a message's limits hold for the rest of it.
                if key == "role" and isinstance(value, str) and value.strip():
                    long_keys, wrapper = (), None
            if self.offset > most_offset or len(pairs) > inputs.MAX_VALUES:
                raise self._too_large()
        try:
            return _build_object(pairs)
        except InvalidInput as error:
            raise self.error(error) from None

    def error(self, cause: str | VaultError) -> VaultError:
        return self._file.error(self.record_line, cause)

    def _elements(self, opening: str, closing: str) -> Iterator[None]:
        self._expect(opening)
        if self.peek() != closing:
            yield
            while self.peek() == ",":
                self._index += 1
                self.peek()
                yield
        self._expect(closing)

    def _expect(self, character: str) -> None:
        if self.peek() != character:
            raise self._broken(self._index)
        self._index += 1

    def _decode(self) -> tuple[Any] | None:
        """Consume a value, unless it runs past the window."""
        edge = len(self._window) - _EDGE_CHARS
        try:
            value, end = _raw_decode(self._window, self._index)
        except json.JSONDecodeError as error:
            if not self._at_end and (error.pos > edge or error.msg.startswith("Unterminated string")):
                return None
            raise self._broken(error.pos) from None
        except InvalidInput as error:
            raise self._file.error(self._current_line(), error) from None
        except ValueError:
            raise self.error(LimitExceeded("A number has too many digits.")) from None
        except RecursionError:
            raise self.error(LimitExceeded(f"The JSON is nested more than {inputs.MAX_NESTING} deep.")) from None
        if end > edge and not self._at_end:
            return None
        self._index = end
        if end > _LONG_CHARS:
            # The caller should not have to hold a long value twice.
            self._drop_consumed()
        return (value,)

    def _check_unfinished_size(self) -> None:
        """Refuse a value whose beginning is already too much, before it fills the memory."""
        is_short = len(self._window) - self._index <= inputs.MAX_MESSAGE_BYTES
        if is_short and self._window.count(",", self._index) <= inputs.MAX_VALUES:
            return
        text = self._window[self._index :]
        structure = _STRING.sub("", text)
        padding = sum(map(structure.count, " \t\n")) + 5 * text.count("\\u") + text.count("\\/") + _EDGE_CHARS
        if (
            len(text) - padding > inputs.MAX_MESSAGE_BYTES
            or len(text) > _CHARS_PER_BYTE * inputs.MAX_MESSAGE_BYTES
            or structure.count(",") > inputs.MAX_VALUES
        ):
            raise self._too_large()

    def _slide(self) -> None:
        """Drop what is consumed and read on. Growing by half keeps the retries on a long value linear in all."""
        self._drop_consumed()
        pieces = [self._window]
        wanted_chars = len(self._window) // 2
        for text, bytes_read in self._chunks:
            self.bytes_read = bytes_read
            pieces.append(text)
            wanted_chars -= len(text)
            if wanted_chars < 0:
                break
        else:
            self._at_end = True
        self._window = "".join(pieces)

    def _drop_consumed(self) -> None:
        self._current_line()
        self._window_offset += self._index
        self._window, self._index, self._counted_index = self._window[self._index :], 0, 0

    def _current_line(self) -> int:
        self._line += self._window.count("\n", self._counted_index, self._index)
        self._counted_index = self._index
        return self._line

    def _broken(self, index: int) -> VaultError:
        last_line = self._line + self._window.count("\n", self._counted_index)
        self.is_unfinished = self._at_end and last_line == self.record_line
        if self._at_end and index >= len(self._window):
            return self.error("The JSON that starts here is cut off by the end of the file.")
        line = self._line + self._window.count("\n", self._counted_index, index)
        advice = _ADVICE.get(self._window[index : index + 1], "")
        if line == self.record_line:
            return self.error(f"This is not valid JSON.{advice}")
        return self.error(f"The JSON that starts here stops being valid at line {line}.{advice}")

    def _too_large(self) -> VaultError:
        limits = f"{inputs.MAX_MESSAGE_BYTES} bytes or {inputs.MAX_VALUES} values"
        return self.error(LimitExceeded(f"The message is larger than {limits}."))


def _build_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    built = dict(pairs)
    if len(built) < len(pairs):
        for key, value in pairs:
            # A repeated scalar loses nothing. Lists and objects are not compared, since `outline` may not hold them.
            kept = built[key]
            if value is not kept and (isinstance(value, list | dict) or type(value) is not type(kept) or value != kept):
                raise InvalidInput("A key occurs twice in one object. Keep one of its values.")
    return built


def _refuse_constant(_: str) -> NoReturn:
    raise InvalidInput("NaN and Infinity are not JSON. Write null or a string.")


_raw_decode = json.JSONDecoder(object_pairs_hook=_build_object, parse_constant=_refuse_constant).raw_decode
