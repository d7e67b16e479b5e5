"""The Python interface: what the public modules export, and every class that can be reached from there."""

import dataclasses
import inspect
from types import NoneType, UnionType
from typing import ClassVar, Literal, Self, Union, get_args, get_origin, get_type_hints

from lasting.promises import ITSELF, giving

from secure_memory import errors
from secure_memory.integrations.wire.calls import MemoryCalls
from secure_memory.integrations.wire.operation import Operation, Sync

_PROTOCOLS = {"__enter__", "__exit__", "__aenter__", "__aexit__", "__iter__", "__len__", "__call__"}
_VARIADIC = {inspect.Parameter.VAR_POSITIONAL: "*", inspect.Parameter.VAR_KEYWORD: "**"}
# Names that some annotations use, and import only for the type checker.
_LATE_NAMES = {"MemoryCalls": MemoryCalls, "Sync": Sync}
# A policy's public form is its file, and the console's sessions are the server's alone.
_PRIVATE = "secure_memory._core.policy.", "secure_memory._core.access.sessions"


def describe(modules, samples=()):
    """`samples` are objects, which show the attributes that their constructors set."""
    objects = [getattr(module, name) for module in modules for name in _exports(module)]
    exported = [get_origin(found) or found for found in objects]
    exported = [found for found in exported if _is_ours(found) or inspect.isfunction(found)]
    walk = _Walk(samples, exported)
    walk.interface |= {f"module {module.__name__}": {name: [] for name in _exports(module)} for module in modules}
    for found in exported:
        walk.add_class(found) if inspect.isclass(found) else walk.add_function(found.__name__, found)
    # What a caller only receives may gain fields, so its constructor is no promise.
    for kind in filter(inspect.isclass, exported):
        is_built = kind not in walk.given or (dataclasses.is_dataclass(kind) and kind in walk.taken)
        if is_built and not issubclass(kind, Exception):
            walk.add_function(kind.__name__, kind.__init__)
    return walk.interface


def _exports(module):
    """Without `__all__`: the classes and type aliases that the module itself defines."""
    if hasattr(module, "__all__"):
        return sorted(module.__all__)
    return sorted(
        name for name, found in vars(module).items() if name[0] != "_" and (_is_ours(found) or get_origin(found))
    )


def describe_errors(module):
    kinds = [kind for kind in vars(module).values() if inspect.isclass(kind) and issubclass(kind, errors.VaultError)]
    return {
        f"error {kind.__name__}": {
            ITSELF: [f"code {kind.code}", f"HTTP {kind.http_status}", f"exit {kind.exit_code}"]
            + [f"is {base.__name__}" for base in kind.__mro__[1:-3]],
            **{name: [] for name in vars(kind())},
        }
        for kind in kinds
    }


class _Walk:
    def __init__(self, samples, exported):
        self._exported = exported
        self.interface, self.given, self.taken = {}, set(), set()
        self._samples, self._classes = {type(sample): sample for sample in samples}, {}

    def add_function(self, name, function):
        hints, members = get_type_hints(function, localns=_LATE_NAMES), {}
        parameters = [p for p in inspect.signature(function).parameters.values() if p.name not in ("self", "cls")]
        for position, parameter in enumerate(parameters, 1):
            hint = hints.get(parameter.name, object)
            self.taken.update(_classes_in(hint))
            member = _VARIADIC.get(parameter.kind, parameter.name)
            # A caller cannot make what is not exported, so taking it is no promise.
            hidden = {kind.__name__ for kind in _classes_in(hint) if kind not in self._exported}
            taken = [f"takes {kind}" for kind in _choices(hint) if kind not in hidden]
            members[member] = _passing(parameter, position) + taken
        if function.__name__ != "__init__":
            members[ITSELF] = self._giving(hints.get("return", object))
            members[ITSELF] += ["needs await", "awaitable"] * inspect.iscoroutinefunction(function)
        self.interface[f"{name}()"] = members

    def add_class(self, kind):
        name = kind.__name__
        if name in self._classes:
            assert self._classes[name] is kind, f"Two public classes are called {name}."
            return
        self._classes[name] = kind
        members = self.interface[name] = {}
        for field, hint in _fields(kind).items():
            members[field] = self._giving(hint)
        for attribute, value in vars(self._samples[kind]).items() if kind in self._samples else ():
            if not attribute.startswith("_"):
                members[attribute] = self._giving(type(value)) if _is_ours(type(value)) else []
        for attribute, value in _own_attributes(kind).items():
            if isinstance(value, property):
                members[attribute] = self._giving(get_type_hints(value.fget)["return"])
            elif isinstance(value, Operation):
                self._add_remote(f"{name}.{attribute}", value)
            elif inspect.isfunction(function := getattr(value, "__func__", value)):
                self.add_function(f"{name}.{attribute}", function)
                if function is not value:
                    self.interface[f"{name}.{attribute}()"][ITSELF].append("on the class")
                    self.given.update([kind] * (get_type_hints(function).get("return") is Self))

    def _add_remote(self, name, operation):
        def remote(): ...

        remote.__signature__ = signature = operation.signature
        remote.__annotations__ = {p.name: p.annotation for p in signature.parameters.values()}
        remote.__annotations__["return"] = signature.return_annotation
        self.add_function(name, remote)

    def _giving(self, hint):
        for kind in _classes_in(hint):
            self.given.add(kind)
            self.add_class(kind)
        return giving(_choices(hint), nothing="None")


def _is_ours(kind):
    module = getattr(kind, "__module__", "")
    return inspect.isclass(kind) and module.startswith("secure_memory") and not module.startswith(_PRIVATE)


def _classes_in(hint):
    own = [kind for kind in [get_origin(hint) or hint] if _is_ours(kind)]
    return own or [kind for part in get_args(hint) for kind in _classes_in(part)]


def _fields(kind):
    declared = {name for base in filter(_is_ours, kind.__mro__) for name in inspect.get_annotations(base)}
    hints = {name: hint for name, hint in get_type_hints(kind).items() if name in declared and name[0] != "_"}
    return {name: get_args(hint)[0] if get_origin(hint) is ClassVar else hint for name, hint in hints.items()}


def _own_attributes(kind):
    found = {name: value for base in filter(_is_ours, reversed(kind.__mro__)) for name, value in vars(base).items()}
    return {name: value for name, value in sorted(found.items()) if name[0] != "_" or name in _PROTOCOLS}


def _passing(parameter, position):
    if parameter.kind in _VARIADIC:
        return []
    traits = [f"position {position}"] * (parameter.kind != parameter.KEYWORD_ONLY)
    traits += ["by name"] * (parameter.kind != parameter.POSITIONAL_ONLY)
    return [*traits, "required" if parameter.default is parameter.empty else f"default {parameter.default!r}"]


def _choices(hint):
    """A type's alternatives, spelled alike in every version of Python."""
    origin, parts = get_origin(hint), get_args(hint)
    if origin in (Union, UnionType):
        return [choice for part in parts for choice in _choices(part)]
    if origin is Literal:
        return [repr(part) for part in parts]
    if origin or isinstance(hint, list):
        inner = ", ".join(" | ".join(sorted(_choices(part))) for part in (parts if origin else hint))
        return [f"{origin.__name__ if origin else ''}[{inner}]"]
    return ["None" if hint in (None, NoneType) else "..." if hint is ... else hint.__name__]
