"""How an installation is set up: one TOML file, under the environment, under flags.

No error here repeats a value, since any could be a misplaced secret.
"""

import os
import re
import tomllib
from collections.abc import Callable, Iterator, Mapping
from copy import deepcopy
from difflib import get_close_matches
from pathlib import Path
from types import UnionType
from typing import Any, TypeVar, Union, get_args, get_origin

from pydantic import BaseModel, SecretStr, ValidationError

from secure_memory._base.text import read_text
from secure_memory.errors import InvalidInput, Sealed, UnreadableFile
from secure_memory.server.settings.model import is_url, without_secrets

PREFIX = "SECURE_MEMORY_"

Key = tuple[str, ...]
Model = TypeVar("Model", bound=BaseModel)


class Sources:
    def __init__(self, file: Path | None, environment: Mapping[str, str], prefix: str = PREFIX) -> None:
        self.file, self._environment, self._prefix = file, dict(environment), prefix
        self._document = _read_toml(file) if file else {}

    def load(self, model: type[Model], flags: Mapping[str, object] | None = None) -> Model:
        """`flags` are by dotted key, and None for one that was not given."""
        document, origins = self._merge(model, flags or {})
        try:
            return model.model_validate(document)
        except ValidationError as error:
            faults = error.errors(include_input=False)
        raise InvalidInput(" ".join(self._explain(fault, model, origins) for fault in faults[:5]))

    def shown(self, model: type[BaseModel], flags: Mapping[str, object]) -> Iterator[tuple[str, object, str]]:
        """Each key in effect, with its value or what stands for a secret, and where it came from."""
        origins = self._merge(model, flags)[1]
        for key, value in _flatten(self.load(model, flags)):
            origin = _origin(key, origins) or "default"
            if isinstance(value, SecretStr):
                value = "(hidden)"
            elif key in (("database",), ("keyring",)) and isinstance(value, str) and is_url(value):
                value = without_secrets(value)
            yield ".".join(key), value, origin

    def _merge(self, model: type[BaseModel], flags: Mapping[str, object]) -> tuple[dict[str, Any], dict[Key, str]]:
        document, origins, kinds = deepcopy(self._document), dict[Key, str](), dict(_keys(model))
        for layer in (self._from_file(kinds), self._from_environment(kinds), _from_flags(flags)):
            given = {key: (value, origin) for key, value, origin in layer}
            for key, (value, origin) in given.items():
                # A secret and the file that holds it are one setting.
                twin = (*key[:-1], key[-1].removesuffix("_file") if key[-1].endswith("_file") else f"{key[-1]}_file")
                if twin in given:
                    raise InvalidInput(f"Set {self._named(key, origin)} or {self._named(twin, origin)}, not both.")
                table = self._table(document, key[:-1])
                if twin in kinds:
                    table.pop(twin[-1], None)
                    origins.pop(twin, None)
                table[key[-1]], origins[key] = _checked(key, value, kinds[key], origin, self._base(origin)), origin
        return document, origins

    def _from_file(self, kinds: dict[Key, set[Any]]) -> Iterator[tuple[Key, object, str]]:
        for key, kind in kinds.items():
            if (value := _find(self._document, key)) is None:
                continue
            if SecretStr in kind:
                raise InvalidInput(
                    f"The secret `{'.'.join(key)}` does not belong in {self.file}. "
                    f"Set {self._variable(key)}, or name a file that holds it in `{key[-1]}_file`."
                )
            yield key, value, str(self.file)

    def _from_environment(self, kinds: dict[Key, set[Any]]) -> Iterator[tuple[Key, object, str]]:
        for key, kind in kinds.items():
            value = self._environment.get(variable := self._variable(key))
            # A script whose lookup of a secret failed must not go on without it.
            if value == "" and (SecretStr in kind or key == ("database",) or key[-1].endswith("_file")):
                raise InvalidInput(f"{variable} is set but empty.")
            if value:
                is_nested = kind & {list, tuple, dict, set, frozenset}
                yield key, _read_value(value, variable) if is_nested else value, variable

    def _variable(self, key: Key) -> str:
        return self._prefix + "_".join(key).upper()

    def _named(self, key: Key, origin: str) -> str:
        return self._variable(key) if origin.startswith(self._prefix) else f"`{'.'.join(key)}` in {origin}"

    def _base(self, origin: str) -> Path:
        return self.file.absolute().parent if self.file and origin == str(self.file) else Path()

    def _table(self, document: dict[str, Any], key: Key) -> dict[str, Any]:
        for name in key:
            if not isinstance(document := document.setdefault(name, {}), dict):
                raise InvalidInput(f"The setting `{name}` in {self.file} must be a table.")
        return document

    def _explain(self, fault: Mapping[str, Any], model: type[BaseModel], origins: dict[Key, str]) -> str:
        key = tuple(str(part) for part in fault["loc"] if part != "[key]")
        origin = _origin(key, origins) or self.file
        name = f"`{'.'.join(key)}`" + (f" ({origin})" if origin and fault["type"] != "missing" else "")
        if fault["type"] == "extra_forbidden":
            by_last_word = {known[-1]: known for known, _ in _keys(model)}
            known = {word: (word,) for word in model.model_fields} | by_last_word
            close = get_close_matches(key[-1], known, n=1)
            return f"There is no setting {name}." + (f" Is `{'.'.join(known[close[0]])}` meant?" if close else "")
        cause = "it must be a table" if fault["type"] == "model_type" else fault["msg"].removeprefix("Value error, ")
        return f"The setting {name} is not valid: {cause.rstrip('.')}."


def _from_flags(flags: Mapping[str, object]) -> Iterator[tuple[Key, object, str]]:
    for name, value in flags.items():
        key = tuple(name.split("."))
        flag = "--" + key[-1].replace("_", "-")
        if isinstance(value, str) and is_url(value) and re.search(r"://[^@]*:[^@]*@|password\s*=", value):
            raise InvalidInput(f"Every user of this machine could see a password in {flag}. Use a variable or a file.")
        if value is not None:
            yield key, value, flag


def _checked(key: Key, value: object, kind: set[Any], origin: str, base: Path) -> object:
    if not isinstance(value, str) or not (Path in kind or (key == ("keyring",) and not is_url(value))):
        return value
    if not value or "\0" in value or is_url(value):
        raise InvalidInput(f"The setting `{'.'.join(key)}` ({origin}) must be a path.")
    # Path.expanduser raises for an account without a home.
    return str(base / os.path.expanduser(value))  # noqa: PTH111


def _keys(model: type[BaseModel], table: Key = ()) -> Iterator[tuple[Key, set[Any]]]:
    """Each key that holds a value, with the types that it may have."""
    for name, field in model.model_fields.items():
        is_union = get_origin(field.annotation) in (Union, UnionType)
        kind = {get_origin(one) or one for one in (get_args(field.annotation) if is_union else [field.annotation])}
        if inner := next((one for one in kind if isinstance(one, type) and issubclass(one, BaseModel)), None):
            yield from _keys(inner, (*table, name))
        elif Any not in kind:
            yield (*table, name), kind


def _origin(key: Key, origins: dict[Key, str]) -> str | None:
    return next((origin for given, origin in origins.items() if key[: len(given)] == given), None)


def _find(document: Any, key: Key) -> object:
    for name in key:
        document = document.get(name) if isinstance(document, dict) else None
    return document


def _flatten(value: object, key: Key = ()) -> Iterator[tuple[Key, object]]:
    if not isinstance(value, BaseModel | dict):
        yield key, value
        return
    # What a tenant's table leaves out is inherited, so its model's default would mislead.
    is_partial = isinstance(value, BaseModel) and key[:2] == ("limits", "tenants")
    for name, item in (value.model_dump(exclude_unset=True) if is_partial else dict(value)).items():  # type: ignore[union-attr]
        yield from _flatten(item, (*key, name))


def _read_toml(file: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(read_text(file, "settings file"))
    except (ValueError, RecursionError) as error:
        place = re.search(r" \(at (line \d+, column \d+|end of document)\)$", str(error))
        raise InvalidInput(f"The settings file {file} is not valid TOML{place[0] if place else ''}.") from None


def _read_value(text: str, variable: str) -> object:
    try:
        return tomllib.loads(f"value = {text}")["value"]
    except (ValueError, RecursionError):
        raise InvalidInput(f'{variable} must be written as in TOML, such as ["a", "b"] or {{a = "b"}}.') from None


def secret(given: SecretStr | str | None, file: Path | None, key: str, check: Callable[[str], str] = str) -> str | None:
    """A file is read each time, so that a sealed server finds it when it arrives."""
    if file is None:
        return given.get_secret_value() if isinstance(given, SecretStr) else given
    try:
        text = read_text(file, f"`{key}_file`").rstrip("\r\n")
    except UnreadableFile as error:
        raise Sealed(str(error)) from None
    try:
        # A script whose lookup of the secret failed must not go on without protection.
        if not text:
            raise ValueError("it is empty")
        return check(text)
    except ValueError as error:
        raise InvalidInput(f"The `{key}_file` {file} is not valid: {error}.") from None
