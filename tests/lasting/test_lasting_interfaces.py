"""A program written against a release keeps working: the interfaces may grow, and may not shrink."""

import copy
from dataclasses import field, make_dataclass
from typing import Literal

import pytest
import typer
from lasting import describe_python, describe_wire, make_snapshots, promises

import secure_memory
from secure_memory import Memory, errors
from secure_memory.integrations.wire.calls import KeyCalls
from secure_memory.privacy.holds import Hold


@pytest.mark.parametrize("name", make_snapshots.INTERFACES)
def test_every_promise_is_kept(name):
    promised, present = make_snapshots.promised(name), make_snapshots.INTERFACES[name]()
    assert promised
    assert promises.broken(promised, present) == []
    assert promises.from_text(promises.to_text(present)) == present


def test_the_script_drops_no_promise_unasked(tmp_path, monkeypatch):
    monkeypatch.setattr(make_snapshots, "SNAPSHOTS", tmp_path)
    monkeypatch.setattr(make_snapshots, "INTERFACES", {"cli": make_snapshots.cli})
    (tmp_path / "cli.txt").write_text("secure-memory dance\n")
    with pytest.raises(SystemExit, match="secure-memory dance is gone"):
        make_snapshots.main([])
    assert (tmp_path / "cli.txt").read_text() == "secure-memory dance\n"


# The rest shows, on made-up changes, that the first test can fail. `fault` is None for a harmless change.
def check(old, new, fault):
    found = promises.broken(old, new)
    assert any(fault in sentence for sentence in found) if fault else found == [], found


def test_real_parts_that_go_are_missed(monkeypatch):
    monkeypatch.setattr(secure_memory, "__all__", [name for name in secure_memory.__all__ if name != "judge"])
    monkeypatch.delattr(Memory, "flush")
    monkeypatch.delattr(KeyCalls, "rotate")
    monkeypatch.delitem(Hold.__annotations__, "reason")
    monkeypatch.setattr(errors.OnHold, "code", "held")
    monkeypatch.setattr(errors.Busy, "http_status", 418)
    found = "\n".join(promises.broken(make_snapshots.promised("python"), make_snapshots.python()))
    for fault in ("judge is gone", "Memory.flush() is gone", "KeyCalls.rotate() is gone", "Hold: reason is gone"):
        assert fault in found
    assert "OnHold: (itself) lost `code on_hold`" in found and "Busy: (itself) lost `HTTP 503`" in found


def library(source):
    module = type(secure_memory)("made_up")
    vars(module).update(Literal=Literal, __all__=["f"])
    exec(source + ": ...", vars(module))
    return describe_python.describe([module])


@pytest.mark.parametrize(
    ("changed", "fault"),
    [
        ("def f(a: str, b: int = 1, *, c: Literal['x', 'y'] = 'x', d: int = 0) -> str", None),
        ("def f(a: str | None = None, b: int = 1, c: Literal['x', 'y', 'z'] = 'x') -> str", None),
        ("def f(a: str, *, c: Literal['x', 'y'] = 'x') -> str", "b is gone"),
        ("def f(a: str, b: int = 1, *, c: Literal['x', 'y'] = 'x', d: int) -> str", "d is new and required"),
        ("def f(a: str, b: int, *, c: Literal['x', 'y'] = 'x') -> str", "b gained `required`"),
        ("def f(a: str, b: int = 2, *, c: Literal['x', 'y'] = 'x') -> str", "b lost `default 1`"),
        ("def f(a: str, d: int = 0, b: int = 1, *, c: Literal['x', 'y'] = 'x') -> str", "b lost `position 2`"),
        ("def f(a: str, *, b: int = 1, c: Literal['x', 'y'] = 'x') -> str", "b lost `position 2`"),
        ("def f(a: str, /, b: int = 1, *, c: Literal['x', 'y'] = 'x') -> str", "a lost `by name`"),
        ("def f(a: str, b: int = 1, *, c: Literal['x'] = 'x') -> str", "c lost `takes 'y'`"),
        ("def f(a: str, b: int = 1, *, c: Literal['x', 'y'] = 'x') -> str | None", "gained `may be None`"),
        ("def f(a: str, b: int = 1, *, c: Literal['x', 'y'] = 'x') -> str | int", "lost `gives str`"),
        ("async def f(a: str, b: int = 1, *, c: Literal['x', 'y'] = 'x') -> str", "gained `needs await`"),
    ],
)
def test_changes_to_a_function(changed, fault):
    check(library("def f(a: str, b: int = 1, *, c: Literal['x', 'y'] = 'x') -> str"), library(changed), fault)


@pytest.mark.parametrize(
    ("is_result", "added", "fault"),
    [(True, field(), None), (False, field(default=0), None), (False, field(), "b is new and required")],
)
def test_a_new_field_needs_a_default_only_where_callers_build_the_record(is_result, added, fault):
    def described(*fields):
        record = make_dataclass("Record", fields)
        record.__module__ = "secure_memory.records"

        def f(): ...

        f.__annotations__ = {"return": record if is_result else None}
        module = type(secure_memory)("made_up")
        vars(module).update(f=f, Record=record, __all__=["f", "Record"])
        return describe_python.describe([module])

    check(described(("a", int)), described(("a", int), ("b", int, added)), fault)


def command(parameters):
    app, names = typer.Typer(), {}
    exec(f"def run({parameters}): ...", names)
    app.command()(names["run"])
    return describe_wire.describe_commands(typer.main.get_group(app))


@pytest.mark.parametrize(
    ("changed", "fault"),
    [
        ("renamed: str, limit: int = 10, yes: bool = False, more: int = 0", None),
        ("query: str, yes: bool = False", "--limit is gone"),
        ("query: str, limit: int = 5, yes: bool = False", "--limit lost `default 10`"),
        ("query: str, limit: int = 10, yes: str = ''", "--yes lost `flag`"),
        ("query: str, second: str, limit: int = 10, yes: bool = False", "argument 2 is new and required"),
    ],
)
def test_changes_to_a_command(changed, fault):
    check(command("query: str, limit: int = 10, yes: bool = False"), command(changed), fault)


@pytest.fixture(scope="module")
def openapi():
    return make_snapshots.openapi_document()


@pytest.mark.parametrize(
    ("schema", "change", "fault"),
    [
        ("MemoryRecallRequest", lambda found: found["properties"].update(new={"type": "string"}), None),
        ("MemoryRecallRequest", lambda found: found["required"].remove("query"), None),
        ("MemoryRecallRequest", lambda found: found["properties"].pop("limit"), "limit is gone"),
        ("MemoryRecallRequest", lambda found: found["required"].append("limit"), "limit gained `required`"),
        ("MemoryRecallRequest", lambda found: found["properties"]["limit"].update(maximum=5), "limit maximum 5"),
        ("Hit", lambda found: (found["properties"].update(new={}), found["required"].append("new")), None),
        ("Hit", lambda found: found["required"].remove("text"), "text lost `always there`"),
        ("Hit", lambda found: found["properties"]["score"].update(type="string"), "score lost `gives number`"),
        (None, lambda paths: paths.update({"/v1/new": paths["/v1/openapi.json"]}), None),
        (None, lambda paths: paths.pop("/v1/tenants/{tenant}/erase"), "POST /v1/tenants/{tenant}/erase is gone"),
    ],
)
def test_changes_to_the_openapi_document(openapi, schema, change, fault):
    changed = copy.deepcopy(openapi)
    change(changed["components"]["schemas"][schema] if schema else changed["paths"])
    check(describe_wire.describe_routes(openapi), describe_wire.describe_routes(changed), fault)
