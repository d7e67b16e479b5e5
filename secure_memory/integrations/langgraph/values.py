"""A thread's values as readable JSON, in which each element of a list is stored once and then referred to.

An element becomes a record, and `{"$ref": number}` stands in its place. Each 16 neighbours in a list become a record
too, for which `{"$run": number}` stands, and so on upwards. A longer list therefore adds only a few references.
Records are numbered from a random start, since a hash would give away what a policy or a redaction has taken out.
"""

import itertools
import marshal
import math
import secrets
from collections.abc import Callable, Hashable, Iterable
from threading import Lock
from typing import Any

from langchain_core.messages.base import TextAccessor

from secure_memory._base import inputs
from secure_memory.errors import InvalidInput, LimitExceeded, NotFound
from secure_memory.integrations.langgraph.kinds import MESSAGE_TAGS, MESSAGES, Kinds
from secure_memory.integrations.langgraph.known import Known, fingerprint
from secure_memory.integrations.wire.calls import AnyMemory

Record = dict[str, Any]
_VALUES = "langgraph/value/"
_RUN = 16
# Up to this size, a value takes less room than its record would.
_INLINE_BYTES = 64
_PLAIN = frozenset({str, int, bool, type(None)})


class Text(str):
    """A string with attributes that are no part of its value."""


class Numbering(dict[str, Any]):
    """Versions or ids by name, stored as pairs. The policy would take a number under the key `pin` for a secret."""


class Values:
    """What one run knows of the records of one thread."""

    def __init__(self, memory: AnyMemory, thread: str, kinds: Kinds) -> None:
        self.memory, self.thread, self._kinds = memory, thread, kinds
        # A task's writes and the next checkpoint are saved side by side, and may refer to each other's records.
        self._lock = Lock()
        self._known, self._numbers = Known(), itertools.count(secrets.randbits(62))
        self._unsaved: dict[str, Record | None] = {}
        # A thread's records are deleted or expire together, so the first one met tells whether the others are there.
        self._witness: str | None = None

    def save(self, make: Callable[[], dict[str, Record]], *, overwrite: bool = True) -> None:
        """Store the records that `make` builds with `encode`, together with those that they newly refer to."""
        with self._lock:
            counts = [(refs, len(refs)) for refs in self._known.tables]
            try:
                records = make()
                self.memory.save_state(
                    self.thread, self._unsaved | records, overwrite=overwrite, requires=self._witness
                )
                self._witness = self._witness or next(iter(self._unsaved), None)
            except BaseException as error:
                for refs, count in counts:
                    while len(refs) > count:
                        refs.popitem()
                if isinstance(error, RecursionError):
                    raise LimitExceeded("The state contains itself, or is nested too deep.") from None
                raise
            finally:
                self._unsaved = {}

    def named(self, name: str, value: Any) -> Any:
        """A channel's value, which is not stored again while it stays the same."""
        return self.encode(value, name) if value is None or type(value) is list else self._element(value, name)

    def encode(self, value: Any, name: str | None = None) -> Any:
        """With a `name`, lists are split into records. Those keep the name, by which the policy knows a secret."""
        cls = type(value)
        if cls in _PLAIN or (cls is float and math.isfinite(value)):
            return value
        if cls is list:
            return [self.encode(item) for item in value] if name is None else self._list(value, name)
        if cls is dict:
            return self._dict(value, name)
        if cls is Numbering:
            return {"$dict": [[key, self.encode(Numbering(v) if type(v) is dict else v)] for key, v in value.items()]}
        if isinstance(value, Text | TextAccessor):
            return str.__str__(value)
        if cls not in self._kinds.by_class:
            raise InvalidInput(
                f"A checkpoint cannot hold a {cls.__name__}. If it is a pydantic model, dataclass, named tuple or "
                "enum, name it in the saver's `classes`."
            )
        tag, kind = self._kinds.by_class[cls]
        return {tag: self.encode(kind.apart(value), None if cls in MESSAGES else name)}

    def _dict(self, value: dict[Any, Any], name: str | None) -> Record:
        if {*map(type, value)} <= {str} and not _tag_of(value) and (name is None or len(value) < _RUN):
            return {key: self.encode(item, name and (key or name)) for key, item in value.items()}
        pairs = [{k: v} if type(k) is str and not k.startswith("$") else [k, v] for k, v in value.items()]
        return {"$dict": self.encode(pairs, name)}

    def _run(self, values: list[Any], name: str) -> Record:
        if not (ref := self._known.run(values)):
            members = [self._element(value, name) for value in values]
            self._known.add_run(values, members, ref := self._record("$run", members, name))
        return ref

    def _list(self, values: list[Any], name: str) -> list[Any]:
        end = len(values) // _RUN * _RUN
        level = [self._run(values[start : start + _RUN], name) for start in range(0, end, _RUN)]
        rest = [self._element(value, name) for value in values[end:]]
        while (end := len(level) // _RUN * _RUN) > 0:
            rest = level[end:] + rest
            level = [self._record("$run", level[start : start + _RUN], name) for start in range(0, end, _RUN)]
        return level + rest

    def _element(self, value: Any, name: str) -> Any:
        is_message = type(value) in MESSAGES
        if is_message and (ref := self._known.message(value)):
            return ref
        mark = fingerprint(value)
        if ref := self._known.by_fingerprint.get(mark):
            return ref
        encoded = self.encode(value, name)
        if len(marshal.dumps(encoded, 2)) <= _INLINE_BYTES and not is_message:
            return encoded
        # Saving runs beside the graph, which may have changed the value meanwhile.
        ref = self._record("$ref", encoded, name, mark if mark == fingerprint(value) else None)
        if is_message:
            self._known.add_message(value, next(iter(encoded.values())), ref)
        return ref

    def _record(self, tag: str, encoded: Any, name: str, mark: Hashable = None) -> Record:
        mark = mark or (tag, fingerprint(encoded))
        if not (ref := self._known.by_fingerprint.get(mark)):
            ref = self._known.by_fingerprint[mark] = {tag: next(self._numbers)}
            self._unsaved[f"{_VALUES}{ref[tag]}"] = {name: encoded}
        return ref

    def load(self, encoded: list[Any]) -> list[Any]:
        """Fetch the records that these refer to, a level at a time, and decode them."""
        stored: dict[int, Any] = {}
        level = encoded
        while wanted := {f"{_VALUES}{number}": number for number in _references(level) if number not in stored}:
            keys, level = list(wanted), []
            for start in range(0, len(keys), inputs.MAX_BATCH_MESSAGES):
                for found in self.memory.state(self.thread, keys=keys[start : start + inputs.MAX_BATCH_MESSAGES]):
                    [value] = found.value.values()
                    stored[wanted[found.key]] = value
                    level.append(value)
            if len(level) < len(keys):
                raise NotFound("Some of this thread's records have been deleted. Delete the thread.")
        decoding = _Decoding(self._kinds, stored)
        decoded: list[Any] = decoding.decode(encoded)
        with self._lock:
            self._witness = self._witness or next((f"{_VALUES}{number}" for number in stored), None)
            for table, more in zip(self._known.tables, decoding.known.tables, strict=True):
                table.update(more)
        return decoded


class _Decoding:
    def __init__(self, kinds: Kinds, stored: dict[int, Any]) -> None:
        self._kinds, self._stored = kinds.by_tag, stored
        self.known = Known()

    def decode(self, value: Any) -> Any:
        if type(value) is list:
            return self._list(value, [])
        if type(value) is not dict:
            return value
        if not (tag := _tag_of(value)):
            return {key: item if type(item) in _PLAIN else self.decode(item) for key, item in value.items()}
        if tag == "$ref":
            return self._element(value)
        if tag == "$dict":
            pairs = self.decode(value[tag])
            return dict(pair for entry in pairs for pair in (entry.items() if type(entry) is dict else [entry]))
        if tag not in self._kinds:
            raise InvalidInput("The checkpoint holds a class that is not among the saver's `classes`.")
        return self._kinds[tag].together(self.decode(value[tag]))

    def _element(self, ref: Record) -> Any:
        encoded = self._stored[ref["$ref"]]
        if type(encoded) is dict and (tag := _tag_of(encoded)) in MESSAGE_TAGS:
            fields = encoded[tag]
            is_plain = _PLAIN.issuperset(map(type, fields.values()))
            decoded = self._kinds[tag].together(fields if is_plain else self.decode(fields))
            if self.known.add_message(decoded, fields, ref):
                return decoded
        else:
            decoded = self.decode(encoded)
        self.known.by_fingerprint[fingerprint(decoded) or ("$ref", fingerprint(encoded))] = ref
        return decoded

    def _list(self, values: list[Any], found: list[Any]) -> list[Any]:
        for value in values:
            is_tagged = type(value) is dict and len(value) == 1
            if is_tagged and "$run" in value:
                self._list(run := self._stored[value["$run"]], found)
                self.known.by_fingerprint["$run", fingerprint(run)] = value
                self.known.add_run(found[-_RUN:], run, value)
            else:
                found.append(self._element(value) if is_tagged and "$ref" in value else self.decode(value))
        return found


def _tag_of(value: Record) -> str | None:
    if len(value) != 1:
        return None
    [key] = value
    return key if key.startswith("$") else None


def _references(values: Iterable[Any]) -> list[int]:
    found = []
    for value in values:
        if type(value) is list:
            found += _references(value)
        elif type(value) is dict:
            [key] = value if len(value) == 1 else [None]
            if key in ("$ref", "$run"):
                found.append(value[key])
            elif key not in MESSAGE_TAGS:
                found += _references(value.values())
    return found
