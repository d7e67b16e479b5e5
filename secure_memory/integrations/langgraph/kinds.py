"""The only classes that a checkpoint can hold. Stored text picks from this table, and never names code to import."""

import dataclasses
from base64 import b64decode, b64encode
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from functools import partial
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network
from pathlib import PosixPath, PurePosixPath
from typing import Any, NamedTuple
from uuid import UUID
from zoneinfo import ZoneInfo

from langchain_core import messages
from langchain_core.documents import Document
from langgraph.checkpoint.serde.types import _DeltaSnapshot
from langgraph.store.base import Item, SearchItem
from langgraph.types import Command, Interrupt, Overwrite, Send, TimeoutPolicy
from pydantic import BaseModel

from secure_memory._base import inputs
from secure_memory.errors import InvalidInput

Fields = dict[str, Any]
_set = object.__setattr__


class Kind(NamedTuple):
    """How a class is taken apart into simpler values, and put together again."""

    apart: Callable[[Any], Any]
    together: Callable[[Any], Any]


def _model(cls: type[BaseModel]) -> Kind:
    """Validators do not run again, since they could change the value, or refuse what the policy has masked."""

    def apart(model: BaseModel) -> Fields:
        if model.__pydantic_private__:
            raise InvalidInput(f"A checkpoint cannot hold the private attributes of a {cls.__name__}.")
        return {name: getattr(model, name) for name in cls.model_fields} | (model.__pydantic_extra__ or {})

    return Kind(apart, lambda fields: cls.model_construct(**fields))


def _blank(cls: type[BaseModel]) -> Fields:
    declared = cls.model_fields
    return {n: None if f.is_required() else f.get_default(call_default_factory=True) for n, f in declared.items()}


def _message(cls: type[BaseModel], blank: Fields) -> Kind:
    """Threads are mostly messages, so this leaves out the fields at their defaults, and loads faster."""
    containers = [(name, type(value)) for name, value in blank.items() if isinstance(value, list | dict)]

    def apart(message: BaseModel) -> Fields:
        given = {name: value for name, value in vars(message).items() if name in blank and value != blank[name]}
        return given | (message.__pydantic_extra__ or {})

    def together(fields: Fields) -> BaseModel:
        message, own = cls.__new__(cls), blank | fields
        for name, empty in containers:
            if name not in fields:
                own[name] = empty()
        extra = {name: own.pop(name) for name in fields if name not in blank} if len(own) > len(blank) else {}
        _set(message, "__dict__", own)
        _set(message, "__pydantic_fields_set__", set(fields))
        _set(message, "__pydantic_extra__", extra)
        _set(message, "__pydantic_private__", None)
        return message

    return Kind(apart, together)


def _attributes(cls: type, names: Iterable[str]) -> Kind:
    known = tuple(names)

    def together(fields: Fields) -> object:
        made: object = object.__new__(cls)
        for name in filter(fields.__contains__, known):
            object.__setattr__(made, name, fields[name])
        return made

    return Kind(lambda value: {name: getattr(value, name) for name in known}, together)


def _by_form(cls: Any) -> Kind:
    if isinstance(cls, type):
        if issubclass(cls, BaseModel):
            return _model(cls)
        if issubclass(cls, Enum):
            return Kind(lambda member: member.value, cls)
        if dataclasses.is_dataclass(cls):
            return _attributes(cls, (field.name for field in dataclasses.fields(cls)))
        if issubclass(cls, tuple) and hasattr(cls, "_asdict"):
            return Kind(cls._asdict, lambda fields: cls(**fields))
    raise InvalidInput("`classes` takes pydantic models, dataclasses, named tuples and enums.")


def _bytes_apart(value: bytes) -> Fields:
    """Text stays readable, for the export and the search for mentions."""
    try:
        return {"text": value.decode()}
    except UnicodeDecodeError:
        return {"base64": b64encode(value).decode()}


def _bytes_together(fields: Fields) -> bytes:
    return fields["text"].encode() if "text" in fields else b64decode(fields["base64"])


def _moment(cls: type[datetime] | type[time]) -> Kind:
    def apart(moment: datetime | time) -> list[Any]:
        return [moment.isoformat(), moment.tzinfo.key if isinstance(moment.tzinfo, ZoneInfo) else None, moment.fold]

    def together(parts: list[Any]) -> datetime | time:
        moment = cls.fromisoformat(parts[0])
        return moment.replace(tzinfo=ZoneInfo(parts[1]) if parts[1] else moment.tzinfo, fold=parts[2])

    return Kind(apart, together)


_ROLES = ("AI", "Chat", "Function", "Human", "System", "Tool")
_MESSAGE_NAMES = ("RemoveMessage", *(f"{role}Message{end}" for role in _ROLES for end in ("", "Chunk")))
# Each class of message, with its fields at their defaults.
MESSAGES: dict[type, Fields] = {cls: _blank(cls) for cls in map(partial(getattr, messages), _MESSAGE_NAMES)}
_AS_TEXT = (float, complex, Decimal, UUID, PosixPath, PurePosixPath, IPv4Address, IPv4Network, IPv6Address, IPv6Network)
_ITEM_FIELDS = ("value", "key", "namespace", "created_at", "updated_at")
_BUILT_IN: dict[type, Kind] = {
    **{cls: _message(cls, blank) for cls, blank in MESSAGES.items()},
    **{cls: _by_form(cls) for cls in (Command, Document, Interrupt, Overwrite, TimeoutPolicy, _DeltaSnapshot)},
    **{cls: Kind(str, cls) for cls in _AS_TEXT},
    **{cls: Kind(list, cls) for cls in (tuple, set, frozenset)},
    Send: _attributes(Send, Send.__slots__),
    Item: _attributes(Item, _ITEM_FIELDS),
    SearchItem: _attributes(SearchItem, (*_ITEM_FIELDS, "score")),
    OrderedDict: Kind(dict, OrderedDict),
    deque: Kind(lambda queue: [list(queue), queue.maxlen], lambda parts: deque(*parts)),
    bytes: Kind(_bytes_apart, _bytes_together),
    bytearray: Kind(_bytes_apart, lambda fields: bytearray(_bytes_together(fields))),
    datetime: _moment(datetime),
    time: _moment(time),
    date: Kind(date.isoformat, date.fromisoformat),
    timedelta: Kind(lambda span: [span.days, span.seconds, span.microseconds], lambda parts: timedelta(*parts)),
}


class Kinds:
    """A value of one of these classes is stored as `{tag: its parts}`. Redaction spares a key in lower case."""

    def __init__(self, classes: Iterable[type]) -> None:
        own = {cls: _by_form(cls) for cls in inputs.check_list(classes, "classes") if cls not in _BUILT_IN}
        self.by_class = {
            cls: (prefix + cls.__name__.lower(), kind)
            for prefix, kinds in (("$", _BUILT_IN), ("$own.", own))
            for cls, kind in kinds.items()
        }
        self.by_tag = dict(self.by_class.values())
        if len(self.by_tag) < len(self.by_class):
            raise InvalidInput("Two of the `classes` have the same name.")


MESSAGE_TAGS = frozenset(f"${cls.__name__.lower()}" for cls in MESSAGES)
