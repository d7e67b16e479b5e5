import json
import logging

import pytest
from http_support import call, logged, unfinished_call, wait_until
from support import said, texts

from secure_memory import errors
from secure_memory._base import inputs
from secure_memory.client import Client
from secure_memory.integrations.wire import codec
from secure_memory.memory import archive

CANARY = "zorvathine"
ADD = {"user": f"{CANARY}-user", "session": f"{CANARY}-session", "message": said(f"{CANARY} content")}
RECALL = {"user": ADD["user"], "query": f"{CANARY} query"}


def add_with_content(raw):
    return json.dumps(ADD | {"message": said("HERE")}).encode().replace(b'"HERE"', raw)


def batch_of(message):
    return {"user": ADD["user"], "session": ADD["session"], "messages": [{"raw": said("Fine")}, message]}


INVALID, TOO_LARGE = (422, "invalid_input"), (413, "limit_exceeded")
BAD_BODIES = [
    ("add", b"", INVALID),
    ("add", f'{{"user": "{CANARY}'.encode(), INVALID),
    ("add", [CANARY], INVALID),
    ("add", json.dumps(ADD).encode("utf-16"), INVALID),
    ("add", add_with_content(b'"\xff"'), INVALID),
    ("add", add_with_content(b'"\xed\xa0\xbd"'), INVALID),
    ("add", add_with_content(b"NaN"), INVALID),
    ("add", add_with_content(b"-Infinity"), INVALID),
    ("add", add_with_content(b"1e999"), INVALID),
    ("add", add_with_content(b"9" * 5000), INVALID),
    ("add", add_with_content(b"[" * 200 + b"]" * 200), TOO_LARGE),
    ("add", add_with_content(b"[" * 200_000 + b"]" * 200_000), TOO_LARGE),
    ("add", ADD | {CANARY: 1}, INVALID),
    ("add", ADD | {"\ud83d": 1}, INVALID),
    ("add", ADD | {"tenant": "other"}, INVALID),
    ("add", ADD | {"message": CANARY}, INVALID),
    ("add", ADD | {"session": [CANARY]}, INVALID),
    ("add", ADD | {"session": f"{CANARY}\n"}, INVALID),
    ("add", ADD | {"user": CANARY * 100}, TOO_LARGE),
    ("add", ADD | {"purpose": CANARY}, (403, "unknown_purpose")),
    *[("add", ADD | {"at": at}, INVALID) for at in (CANARY, "2026-03-01T00:30", "2026-03-01", "2026", 1.8e9, "\ud83d")],
    ("add_many", batch_of(said(CANARY)), INVALID),
    ("add_many", batch_of({"raw": {}, CANARY: 1}), INVALID),
    ("add_many", batch_of({"raw": {}, "at": "2026-03-01T00:30"}), INVALID),
    ("add_many", batch_of({"raw": {}, "source": {"file": CANARY, "line": "1"}}), INVALID),
    *[("recall", RECALL | {"limit": limit}, INVALID) for limit in (CANARY, "5", True, 0, 2.5, 10**30)],
    *[("recall", RECALL | {"layers": layers}, INVALID) for layers in ([CANARY], CANARY, ["\ud83d"])],
    ("forget", {"user": ADD["user"], "session": CANARY, "rekey": "no"}, INVALID),
    ("forget", {"user": ADD["user"], "session": CANARY}, (404, "not_found")),
]


def test_a_bad_body_gets_a_named_error_changes_nothing_and_is_repeated_nowhere(vault, url, token, caplog):
    caplog.set_level(logging.DEBUG)
    for number, (method, body, expected) in enumerate(BAD_BODIES):
        answer = call(url, f"memory/{method}", token, body)
        assert (answer.status, answer.code) == expected, number
        assert list(answer.json) == ["code", "message", "hint"]
        assert CANARY not in answer.text + str(answer.headers)
    wait_until(lambda: len(logged(caplog, "request")) == len(BAD_BODIES))
    assert CANARY not in caplog.text
    assert vault.memory("acme", ADD["user"]).sessions() == []


def test_a_validation_error_names_the_argument(url, token):
    assert "`query`" in call(url, "memory/recall", token, {"user": "alice"}).json["message"]
    assert "offset" in call(url, "memory/recall", token, RECALL | {"as_of": "2026-03-01T00:30"}).json["message"]


def test_a_request_is_logged_by_its_template_with_nothing_of_the_callers(url, token, caplog):
    caplog.set_level(logging.DEBUG)
    added = call(url, f"memory/add?{CANARY}", token, ADD, headers={"X-Request-Id": CANARY, "User-Agent": CANARY})
    assert CANARY in call(url, "memory/recall", token, RECALL).text
    call(url, f"/v1/tenants/{CANARY}/memory/recall", token, RECALL)
    call(url, f"/{CANARY}", token)
    wait_until(lambda: len(logged(caplog, "request")) == 4)
    lines = logged(caplog, "request")
    assert [(line["route"], line["status"], line.get("code")) for line in lines] == [
        ("/v1/tenants/{tenant}/memory/add", 200, None),
        ("/v1/tenants/{tenant}/memory/recall", 200, None),
        ("/v1/tenants/{tenant}/memory/recall", 403, "forbidden"),
        (None, 404, "unknown_route"),
    ]
    assert lines[0]["request_id"] == added.headers["x-request-id"] != lines[1]["request_id"]
    assert lines[0]["duration_ms"] > 0
    assert not [secret for secret in (CANARY, *token.split("_")[1:]) if secret in caplog.text]
    assert added.headers["cache-control"] == "no-store"


def test_unknown_routes_and_wrong_methods_have_the_same_shape(url, token):
    for path in ("/", "/docs", "/redoc", "/openapi.json", "/v1/health/", "memory/import_files", "credentials/create"):
        for method in ("GET", "POST"):
            answer = call(url, path, token, method=method)
            assert (answer.status, answer.code, answer.headers["cache-control"]) == (404, "unknown_route", "no-store")
    answer = call(url, "memory/recall", token, method="GET")
    assert (answer.status, answer.code, answer.headers["allow"]) == (405, "wrong_method", "POST")
    assert list(answer.json) == ["code", "message", "hint"]


def test_of_an_unexpected_exception_only_the_type_is_logged(url, token, caplog, monkeypatch):
    monkeypatch.setattr(archive, "add", lambda *_, **__: {}[CANARY])
    answer = call(url, "memory/add", token, ADD)
    assert (answer.status, answer.code) == (500, "vault_error")
    assert answer.headers["x-request-id"] in answer.json["message"]
    [line] = wait_until(lambda: logged(caplog, "request"))
    assert (line["level"], line["exception"]) == ("error", "KeyError")
    assert CANARY not in caplog.text + answer.text


def test_a_body_declared_too_large_is_refused_unread(url, token):
    assert codec.MAX_BODY_BYTES > inputs.MAX_BATCH_BYTES
    answer = unfinished_call(url, "memory/add", token, f"Content-Length: {codec.MAX_BODY_BYTES + 1}")
    assert (answer.status, answer.code, answer.headers["connection"]) == (*TOO_LARGE, "close")


def test_a_chunked_body_is_refused_as_it_passes_the_limit(url, token, monkeypatch):
    monkeypatch.setattr(codec, "MAX_BODY_BYTES", 1024)
    chunk = b"200\r\n" + b" " * 512 + b"\r\n"
    assert unfinished_call(url, "memory/add", token, "Transfer-Encoding: chunked", chunk * 3).code == "limit_exceeded"
    assert call(url, "memory/add", token, json.dumps(ADD).ljust(1024).encode()).status == 200


def test_a_message_of_16_megabytes_is_stored_whole(client, memory):
    message = said("Attached") | {"blob": "账" * (16 * 2**20 // 3 + 1)}
    client.memory("acme", "alice").add("s1", message)
    assert client.memory("acme", "alice").messages("s1")[0].raw == message
    assert texts(memory) == ["Attached"]


def test_a_closed_vault_is_a_503_with_a_time_to_wait(vault, url, token):
    vault.close()
    answer = call(url, "memory/add", token, ADD)
    assert (answer.status, answer.code, answer.headers["retry-after"]) == (503, "vault_closed", "3")
    with Client(url, token, retry_seconds=0) as client, pytest.raises(errors.VaultClosed):
        client.memory("acme", "alice").sessions()
