"""A library method as a remote call. Its route, body, answer and client methods all follow from its signature."""

import inspect
from collections.abc import Callable, Coroutine, Iterable
from dataclasses import field, make_dataclass
from datetime import timedelta
from functools import cached_property, partial, reduce
from operator import or_
from types import UnionType
from typing import Any, ClassVar, Concatenate, Generic, ParamSpec, TypeVar, Union, get_args, get_origin, overload

from pydantic import ConfigDict, ValidationError

from secure_memory._base import inputs
from secure_memory.errors import InvalidInput
from secure_memory.integrations.wire import codec
from secure_memory.memory.memory import Memory
from secure_memory.records import NewMessage
from secure_memory.vault import Vault, memory_for

P = ParamSpec("P")
R = TypeVar("R")
Mode = TypeVar("Mode")
# A client's way to its server. It takes an operation, the object that it was called on, and the method's arguments.
Link = Callable[Concatenate["Operation[..., Any]", "Calls[Any]", ...], Any]

# The tenant travels in the path, and a callback cannot travel.
_NOT_IN_BODY = ("self", "vault", "logged_as", "tenant", "progress", "tokenizer")
_BARE_OR_WRAPPED = Iterable[dict[str, Any] | NewMessage]


class Sync:
    """The mode in which a call returns its result."""


class Async:
    """The mode in which a call is awaited."""


class Calls(Generic[Mode]):
    """The remote twin of one of the library's objects."""

    # The attribute of Vault that leads to that object, and so the routes' common part.
    _group: ClassVar[str] = ""

    def __init__(self, link: Link, handle: dict[str, Any] | None = None) -> None:
        self._link = link
        # Sent with every call. A handle on a memory keeps its person here.
        self._handle = handle or {}


def is_awaited(calls: Calls[Any]) -> bool:
    return inspect.iscoroutinefunction(calls._link)


class Operation(Generic[P, R]):
    """Assign one in a subclass of Calls, and the server and both clients have the method."""

    # Of an answer that is a file.
    media_type = "application/octet-stream"

    def __init__(self, method: Callable[Concatenate[Any, P], R], action: str = "memory") -> None:
        """A call on a memory is refused before its method runs, so it names the `action` that the log is to show."""
        self.method: Callable[..., Any] = method
        self._action = action
        self.signature = inspect.signature(method, eval_str=True)

    def __set_name__(self, owner: type[Calls[Any]], name: str) -> None:
        self.group, self.name = owner._group, name
        self.route = f"{self.group}/{name}".lstrip("/")
        self.path = f"/v1/tenants/{{tenant}}/{self.route}"
        self.is_on_memory = self.group == "memory"
        # Bytes travel as they are, under a name that says nothing about the person.
        self.file_name = f"{name}.bin" if self.signature.return_annotation is bytes else None

    @overload
    def __get__(self, calls: Calls[Sync], owner: type) -> Callable[P, R]: ...
    @overload
    def __get__(self, calls: Calls[Async], owner: type) -> Callable[P, Coroutine[Any, Any, R]]: ...
    def __get__(self, calls: Calls[Any] | None, owner: type) -> object:
        return self if calls is None else partial(calls._link, self, calls)

    @cached_property
    def parameters(self) -> dict[str, inspect.Parameter]:
        """The body's fields: for a memory, those that name it come before the method's own."""
        methods = [memory_for, self.method] if self.is_on_memory else [self.method]
        every = [found for method in methods for found in inspect.signature(method, eval_str=True).parameters.values()]
        sent = [parameter for parameter in every if parameter.name not in _NOT_IN_BODY]
        by_name = {parameter.name: parameter for parameter in sent}
        # A path would let a caller name the server's files.
        if len(by_name) < len(sent) or any("Path" in str(parameter.annotation) for parameter in sent):
            raise TypeError(f"{self.method.__qualname__} takes a path, or an argument named like the handle's.")
        return by_name

    @cached_property
    def body_shape(self) -> type:
        described = [
            (name, _on_the_wire(p.annotation), field() if p.default is p.empty else field(default=p.default))
            for name, p in self.parameters.items()
        ]
        namespace = {"__pydantic_config__": ConfigDict(extra="forbid")}
        return make_dataclass(self._title("Request"), described, kw_only=True, namespace=namespace)

    @cached_property
    def answer_shape(self) -> type:
        described: list[Any] = [("result", self.signature.return_annotation)]
        described += [("binding", str | None)] * self.is_on_memory
        # Its result is a bare id, which has no room for this.
        described += [("withheld", list[str], field(default_factory=list))] * (self.route == "memory/add")
        return make_dataclass(self._title("Answer"), described)

    def write_request(self, calls: Calls[Any], arguments: dict[str, Any]) -> tuple[str, bytes]:
        """The path and the body for a call."""
        given, body = calls._handle | arguments, {}
        for name in filter(self.parameters.__contains__, given):
            # Left out, it means the same, also to an older server that does not know the argument.
            if (value := given[name]) is None is self.parameters[name].default:
                continue
            if self.parameters[name].annotation == _BARE_OR_WRAPPED:
                value = [m if isinstance(m, NewMessage) else NewMessage(m) for m in inputs.check_list(value, name)]
                inputs.check_batch(message.raw for message in value)
            body[name] = codec.checked_argument(value, name)
        try:
            encoded = codec.dumps(body)
        except ValueError:
            raise InvalidInput("An argument holds a value that JSON cannot carry.") from None
        codec.require_within_limit(len(encoded))
        return self.path.format(tenant=inputs.check_name(given["tenant"], "tenant")), encoded

    def perform(self, vault: Vault, tenant: str, body: bytes | bytearray) -> dict[str, Any]:
        """Make the call that a body asks for, and return the answer."""
        if not self.is_on_memory:
            target = getattr(vault, self.group) if self.group else vault
            return {"result": self.method(target, tenant=tenant, **self._arguments(body))}
        return self.answer_from(*self.on_memory(vault, tenant, body))

    def answer_from(self, memory: Memory, arguments: dict[str, Any]) -> dict[str, Any]:
        return {"result": self.method(memory, **arguments), "binding": memory.binding}

    def on_memory(self, vault: Vault, tenant: str, body: bytes | bytearray) -> tuple[Memory, dict[str, Any]]:
        """The memory that a body names, and the method's own arguments."""
        arguments = self._arguments(body)
        own = {name: arguments.pop(name) for name in self.signature.parameters if name in arguments}
        return memory_for(vault, self._action, tenant, **arguments), own

    def read_answer(self, calls: Calls[Any], body: bytes) -> Any:
        if self.file_name:
            return body
        answer = self._convert_answer(codec.loads(body))
        if self.is_on_memory and answer.binding:
            calls._handle["binding"] = answer.binding
        return answer.result

    def _arguments(self, body: bytes | bytearray) -> dict[str, Any]:
        given = codec.loads(body) if body else {}
        # Counting a list costs far less than converting its items.
        for name in self.parameters if isinstance(given, dict) else ():
            if isinstance(given.get(name), list):
                inputs.check_list(given[name], name)
        try:
            return dict(vars(self._convert_body(given)))
        except ValidationError as error:
            raise InvalidInput(self._explain(error)) from None

    @cached_property
    def _convert_body(self) -> Callable[[object], Any]:
        return codec.converter(self.body_shape)

    @cached_property
    def _convert_answer(self) -> Callable[[object], Any]:
        return codec.converter(self.answer_shape)

    def _title(self, suffix: str) -> str:
        return self.route.title().replace("/", "").replace("_", "") + suffix

    def _explain(self, error: ValidationError) -> str:
        """Name the argument and the fault. Pydantic's own report would repeat the input, and unknown keys."""
        fault = error.errors(include_input=False)[0]
        name, kind = next(iter(fault["loc"]), None), fault["type"]
        if name not in self.parameters:
            return f"The body must be a JSON object with no other keys than: {', '.join(self.parameters) or 'none'}."
        if kind == "value_error":
            return f"`{name}` is not valid. A time must be RFC 3339, with an offset, in the years 2 to 9998."
        is_fixed_text = kind.endswith("_type") or kind in ("missing", "literal_error", "unexpected_keyword_argument")
        return f"`{name}` is not valid: {fault['msg'] if is_fixed_text else kind}."


class Download(Operation[P, R]):
    """A method that writes an audit export: the server runs `source`, and the client writes the files."""

    media_type = "application/jsonl"

    def __init__(self, method: Callable[Concatenate[Any, P], R], *, source: Callable[..., object]) -> None:
        super().__init__(method)
        self.method = source


def _on_the_wire(hint: Any) -> Any:
    if hint == _BARE_OR_WRAPPED:
        # JSON could not tell a wrapper from a message that happens to have the key `raw`.
        return list[NewMessage]
    if hint is timedelta:
        return codec.Seconds
    if get_origin(hint) is Iterable:
        return list[get_args(hint)[0]]  # type: ignore[misc]
    if get_origin(hint) in (Union, UnionType):
        return reduce(or_, map(_on_the_wire, get_args(hint)))
    return hint
