"""What is past a limit is refused before the costly work on it begins."""

import sqlite3
from contextlib import closing

import pytest
from formats.import_support import claude_code, lines, write, zipped
from server.http_support import call, running
from support import said

from secure_memory._base import inputs
from secure_memory.cli import main
from secure_memory.client import Client
from secure_memory.errors import LimitExceeded
from secure_memory.formats import markdown, read_file
from secure_memory.formats.blobs import zstd
from secure_memory.formats.json_cursor import JsonCursor
from secure_memory.formats.naming import Namer
from secure_memory.integrations.wire import codec
from secure_memory.integrations.wire.operation import Operation
from secure_memory.language import reading as text

SHORT_LINE = lines(said("a")).encode()


@pytest.fixture
def allow(monkeypatch):
    """Fails the test when a function is called more than so many times."""

    def watch(times, owner, name):
        real, calls = getattr(owner, name), []

        def counting(*arguments, **options):
            calls.append(name)
            assert len(calls) <= times, f"`{name}` ran for input that is past a limit"
            return real(*arguments, **options)

        monkeypatch.setattr(owner, name, counting)

    return watch


@pytest.mark.parametrize("method", ["add_many", "preserve"])
@pytest.mark.parametrize("letter", ["a", "語"])
def test_no_message_of_too_large_a_batch_is_read(memory, allow, method, letter):
    allow(0, text, "read")
    with pytest.raises(LimitExceeded, match="batch is larger"):
        getattr(memory, method)("s1", [said(letter * (2**20 // len(letter.encode())))] * 130)


@pytest.mark.parametrize("method", ["add_many", "preserve"])
def test_a_server_reads_no_message_of_too_large_a_batch_and_a_client_encodes_none(vault, allow, monkeypatch, method):
    monkeypatch.setattr(inputs, "MAX_BATCH_BYTES", 128 * 2**10)
    token, batch = vault.credentials.create("acme", "agent").token, [said("a" * 2**10)] * 130
    allow(0, text, "read")
    with running(lambda: vault) as url, Client(url, token) as client:
        body = {"user": "alice", "session": "s1", "messages": [{"raw": raw} for raw in batch]}
        assert call(url, f"memory/{method}", token, body).code == "limit_exceeded"
        allow(0, codec, "dumps")
        with pytest.raises(LimitExceeded, match="batch is larger"):
            getattr(client.memory("acme", "alice"), method)("s1", batch)


def test_a_server_counts_a_list_before_it_converts_the_items(vault, monkeypatch):
    monkeypatch.setattr(Operation, "_convert_body", property(lambda _: None))
    body = {"user": "alice", "session": "s1", "messages": [{"raw": {}}] * (inputs.MAX_BATCH_MESSAGES + 1)}
    with running(lambda: vault) as url:
        answer = call(url, "memory/add_many", vault.credentials.create("acme", "agent").token, body)
    assert answer.code == "limit_exceeded"


@pytest.mark.embedded
@pytest.mark.parametrize(("limit", "most"), [("MAX_BATCH_BYTES", 100), ("MAX_BATCH_MESSAGES", 10)])
def test_the_preserve_command_stops_reading_at_a_batchs_limit(vault, tmp_path, allow, monkeypatch, capfd, limit, most):
    monkeypatch.setattr(inputs, limit, most)
    monkeypatch.setitem(inputs.check_list.__kwdefaults__, "most", inputs.MAX_BATCH_MESSAGES)
    allow(11, Namer, "found")
    where = f"--vault {vault.path} --keyring {tmp_path / 'keys'} --tenant acme --user alice --session s1"
    assert main(["preserve", str(write(tmp_path / "window.jsonl", SHORT_LINE * 1000)), *where.split()]) == 2
    assert "limit_exceeded" in capfd.readouterr().err


def as_zstd(path):
    return write(path / "z.jsonl.zst", zstd.compress(SHORT_LINE * 3_000_000))


def as_zstd_frames(path):
    return write(path / "z.jsonl.zst", zstd.compress(SHORT_LINE * 30_000) * 100)


def as_zip(path):
    return write(path / "z.zip", zipped({"a.jsonl": SHORT_LINE * 3_000_000}))


def as_database(path):
    with closing(sqlite3.connect(path / "z.sqlite")) as sql, sql:
        sql.execute("CREATE TABLE transcript_events (session_id, seq, event_json, event_zstd)")
        row = zstd.compress(lines(claude_code("a", "a" * 2**20)).encode())
        sql.executemany("INSERT INTO transcript_events VALUES ('s', ?, NULL, ?)", [(seq, row) for seq in range(70)])
    return path / "z.sqlite"


@pytest.mark.parametrize("make", [as_zstd, as_zstd_frames, as_zip, as_database])
def test_nothing_is_parsed_if_any_file_expands_too_far(memory, tmp_path, allow, make):
    sound = write(tmp_path / "given" / "a.jsonl", SHORT_LINE)
    expanding = make(sound.parent)
    allow(0, Namer, "found")
    for paths in [[sound, expanding], [expanding]] + [[sound.parent]] * (make is not as_zip):
        with pytest.raises(LimitExceeded, match="expands"):
            memory.import_files(*paths)
    with pytest.raises(LimitExceeded, match="expands"):
        next(read_file(expanding))


def test_a_list_in_a_message_is_not_walked_like_a_conversations(tmp_path, allow):
    path = write(tmp_path / "a.json", '{"role": "user", "input": [' + "0," * 3 * inputs.MAX_VALUES + "0]}")
    allow(10, JsonCursor, "value")
    with pytest.raises(LimitExceeded, match="values"):
        next(read_file(path))


@pytest.mark.parametrize("form", ["a: [{}0]", "a:\n{}- 0"])
def test_front_matter_of_too_many_values_is_not_parsed(tmp_path, allow, form):
    values = form.format(("0," if "[" in form else "- 0\n") * (inputs.MAX_VALUES + 1))
    allow(0, markdown.yaml, "parse")
    with pytest.raises(LimitExceeded, match="front matter"):
        next(read_file(write(tmp_path / "a.md", f"---\n{values}\n---\nA note")))
