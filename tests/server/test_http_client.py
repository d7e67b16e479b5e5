"""The client's own behaviour, mostly against servers that are not what it expects."""

import asyncio
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
from http_support import running
from starlette.responses import Response
from support import said

from secure_memory import errors, verify_export
from secure_memory._core.proof import audit
from secure_memory.client import AsyncClient, Client
from secure_memory.integrations.wire import codec
from secure_memory.server import app

ROOT = Path(__file__).parents[2]


@contextmanager
def impostor(response):
    """A server that gives one answer to everything, and the list of the paths that it was asked for."""
    asked = []

    async def answer(scope, receive, send):
        if scope["type"] == "http":
            asked.append(scope["path"])
            await response(scope, receive, send)

    with running(app=answer) as url:
        yield url, asked


@pytest.fixture
def dead_url():
    """A port that this test holds, and on which nothing listens."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{held.getsockname()[1]}"


def test_an_unreachable_server_is_unavailable(dead_url):
    with pytest.raises(errors.Unavailable) as caught:
        Client(dead_url, "token").memory("acme", "alice").sessions()
    assert caught.type is errors.ServerUnreachable
    with pytest.raises(errors.ServerUnreachable):
        asyncio.run(AsyncClient(dead_url, "token").memory("acme", "alice").sessions())


def test_a_silent_server_times_out():
    with socket.create_server(("127.0.0.1", 0)) as silent, pytest.raises(errors.ServerUnreachable, match="Timeout"):
        Client(f"http://127.0.0.1:{silent.getsockname()[1]}", "token", timeout_seconds=0.05).audit.key("acme")


@pytest.mark.parametrize(
    "response",
    [Response("<h1>Bad gateway</h1>", 502), Response('{"result": 5}'), Response("", 307, {"Location": "/elsewhere"})],
)
def test_a_foreign_answer_is_named_and_no_redirect_is_followed(response, tmp_path):
    with impostor(response) as (url, asked), Client(f"{url}/prefix", "token") as client:
        with pytest.raises(errors.ServerUnreachable, match=f"HTTP {response.status_code}"):
            client.audit.key("acme")
        with pytest.raises(errors.ServerUnreachable):
            client.audit.export("acme", tmp_path / "out")
    assert asked == ["/prefix/v1/tenants/acme/audit/key", "/prefix/v1/tenants/acme/audit/export"]


def test_a_newer_servers_extra_fields_and_unknown_codes_are_tolerated():
    newer = Response('{"result": {"ids": ["a"], "stored": 1, "skipped": 0, "new": 1}, "binding": null, "more": 2}')
    with impostor(newer) as (url, _), Client(url, "token") as client:
        assert client.memory("acme", "alice").add_many("s1", []).ids == ["a"]
    newer = Response('{"code": "brand_new", "message": "Not today.", "hint": ""}', 409)
    with impostor(newer) as (url, _), Client(url, "token") as client, pytest.raises(errors.VaultError, match="today"):
        client.audit.key("acme")


def test_proxy_variables_are_ignored_for_loopback(url, token, dead_url, monkeypatch):
    for name in ("http_proxy", "all_proxy", "no_proxy"):
        for spelling in (name, name.upper()):
            monkeypatch.setenv(spelling, "" if name == "no_proxy" else dead_url)
    with Client(url, token) as client:
        assert client.memory("acme", "alice").sessions() == []


def test_bad_settings_are_refused_before_anything_is_sent(dead_url, tmp_path):
    for url in ("", "127.0.0.1:1", "ftp://127.0.0.1", "http://a:b@127.0.0.1", "http://memory.invalid", None):
        with pytest.raises(errors.InvalidInput):
            Client(url, "token")
    Client("http://memory.invalid", "token", allow_plain_http=True).close()
    for token in ("", "secret\r\nX: y", "sécret", None):
        with pytest.raises(errors.Unauthenticated):
            Client(dead_url, token)
    with pytest.raises(errors.InvalidInput):
        Client(dead_url, "token", tls_ca=tmp_path / "missing.pem")


def test_an_oversized_call_and_a_closed_client_are_refused_before_anything_is_sent(dead_url, monkeypatch):
    monkeypatch.setattr(codec, "MAX_BODY_BYTES", 1000)
    with Client(dead_url, "token") as client, pytest.raises(errors.LimitExceeded):
        client.memory("acme", "alice").add("s1", said("x" * 1000))
    with pytest.raises(errors.VaultClosed):
        client.audit.key("acme")


def test_an_export_in_many_chunks_equals_the_librarys(vault, url, memory, tmp_path, monkeypatch):
    monkeypatch.setattr(app, "_LINES_A_CHUNK", 2)
    for number in range(10):
        memory.add("s1", said(f"{number}"))
    token, progress = vault.credentials.create("acme", "auditor").token, []
    size = vault.audit.export("acme", tmp_path / "library")
    Client(url, token).audit.export("acme", tmp_path / "sync", progress=lambda *report: progress.append(report))
    asyncio.run(AsyncClient(url, token).audit.export("acme", tmp_path / "async"))
    for name in ("sync", "async"):
        assert verify_export(tmp_path / name, vault.audit.key("acme")).size == size
        assert (tmp_path / name / "events.jsonl").read_bytes() == (tmp_path / "library" / "events.jsonl").read_bytes()
    assert progress[0] == (0, size)


@pytest.mark.parametrize("error", [errors.ControlDamaged, None])
def test_an_export_that_breaks_off_raises_and_leaves_no_file(vault, url, tmp_path, monkeypatch, error):
    def one_line(*_):
        yield b"{}"
        if error:
            raise error

    monkeypatch.setattr(audit, "read_lines", one_line)
    token = vault.credentials.create("acme", "auditor").token
    with pytest.raises(errors.ServerUnreachable):
        Client(url, token).audit.export("acme", tmp_path / "out")
    with pytest.raises(errors.ServerUnreachable):
        asyncio.run(AsyncClient(url, token).audit.export("acme", tmp_path / "out"))
    assert list((tmp_path / "out").glob("*")) == []


def test_the_client_imports_nothing_of_the_server():
    code = "import sys, secure_memory.client; print(sorted({'fastapi', 'starlette', 'uvicorn'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "[]\n"


def test_the_manuals_example_runs(url, token, monkeypatch, capsys):
    example = (ROOT / "docs" / "http.md").read_text().partition("```python\n")[2].partition("```")[0]
    monkeypatch.setenv("SECURE_MEMORY_TOKEN", token)
    exec(example.replace("http://127.0.0.1:8770", url), {})
    assert capsys.readouterr().out == "We chose Adyen.\n" * 2


@pytest.mark.parametrize("seconds", ["5", 0, -1, float("nan"), float("inf")])
def test_a_timeout_that_is_no_span_of_time_is_refused_by_name(seconds):
    with pytest.raises(errors.InvalidInput, match="timeout_seconds"):
        Client("http://127.0.0.1:1", "token", timeout_seconds=seconds)
