"""Rates, quotas and back-pressure: who is turned away, and who is not."""

import asyncio
import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import UTC, datetime
from types import SimpleNamespace

import pytest
from http_support import METRICS, call, running, scraped, unfinished_call, wait_until
from support import reopen, said, texts

from secure_memory import Provider, Vault, errors
from secure_memory import client as clients
from secure_memory._base import clock
from secure_memory.client import AsyncClient, Client
from secure_memory.integrations.provider import outbox
from secure_memory.integrations.wire.operation import Operation
from secure_memory.server import admission, limits

ALICE, SLOW = {"user": "alice"}, {"user": "slow"}
CONFIRMED = {"confirm_unknown": True}
OFFICERS_CALLS = [("export", ALICE), ("erase", ALICE | CONFIRMED)]
BETA = "/v1/tenants/beta/memory/sessions"


def message(size):
    """A body of exactly this many bytes."""
    empty = json.dumps(ALICE | {"session": "s1", "message": said("")})
    return empty.replace('""', f'"{"x" * (size - len(empty))}"').encode()


@pytest.fixture
def beta(vault):
    vault.create_tenant("beta")
    return vault.credentials.create("beta", "agent").token


@pytest.fixture
def dpo(vault):
    return vault.credentials.create("acme", "dpo").token


@pytest.fixture
def now(monkeypatch):
    """The limits' clock, which moves only when a test sets it."""
    now = SimpleNamespace(seconds=0.0)
    monkeypatch.setattr(limits, "time", SimpleNamespace(monotonic=lambda: now.seconds))
    return now


@pytest.fixture(autouse=True)
def noon(monkeypatch):
    today = datetime.now(UTC).replace(hour=12, minute=0, second=0, microsecond=0)
    monkeypatch.setattr(limits, "clock", SimpleNamespace(now=lambda: today + (clock.now() - datetime.now(UTC))))


@pytest.fixture
def stuck(monkeypatch):
    """Requests for the user `slow` stay in their threads, or in the queue, until the block ends."""
    go, perform = threading.Event(), Operation.perform

    def held(self, vault, tenant, body):
        assert b'"slow"' not in body or go.wait(30)
        return perform(self, vault, tenant, body)

    @contextmanager
    def block(url, token, count):
        with ThreadPoolExecutor(count) as pool:
            try:
                answers = [pool.submit(call, url, "memory/sessions", token, SLOW) for _ in range(count)]
                wait_until(lambda: (seen := scraped(url))["threads_busy",] + seen["requests_queued",] == count)
                yield
            finally:
                go.set()
        assert [answer.result().status for answer in answers] == [200] * count

    monkeypatch.setattr(Operation, "perform", held)
    return block


def test_a_rate_binds_one_tenants_agents_and_nobody_else(vault, token, beta, dpo, now):
    settings = {"requests_per_second": 0.25, "burst": 2, "tenants": {"beta": {"burst": 4}}}
    second = vault.credentials.create("acme", "agent").token
    with running(lambda: vault, limits=settings) as url:
        # A stranger spends nothing, and a caller spends its own tenant's allowance whichever the path names.
        assert {call(url, "memory/sessions", token[:-4] + "zzzz", ALICE).status for _ in range(3)} == {401}
        assert call(url, "memory/sessions", beta, ALICE).status == 403
        assert [call(url, "memory/sessions", one, ALICE).status for one in (token, second)] == [200, 200]
        refused = call(url, "memory/add", token, message(200))
        assert (refused.status, refused.code, refused.headers["retry-after"]) == (429, "rate_limited", "4")
        assert [call(url, BETA, beta, ALICE).status for _ in range(4)] == [200, 200, 200, 429]
        assert [call(url, route, dpo, body).status for route, body in (*OFFICERS_CALLS, ("export", ALICE))] == [200] * 3
        now.seconds += 4
        assert [call(url, "memory/sessions", token, ALICE).json.get("result") for _ in range(2)] == [[], None]


def test_a_revoked_credential_cannot_go_on_spending(vault, token, now):
    revoked = vault.credentials.create("acme", "agent")
    with running(lambda: vault, limits={"requests_per_second": 3}) as url:
        assert call(url, "memory/sessions", revoked.token, ALICE).status == 200
        vault.credentials.revoke("acme", revoked.id)
        assert {call(url, "memory/sessions", revoked.token, ALICE).status for _ in range(5)} == {401}
        assert call(url, "memory/sessions", token, ALICE).status == 200


def test_a_revoked_credential_cannot_hold_places_with_bodies_that_never_end(vault, url, monkeypatch):
    revoked = vault.credentials.create("acme", "agent")
    assert call(url, "memory/sessions", revoked.token, ALICE).status == 200
    vault.credentials.revoke("acme", revoked.id)
    monkeypatch.setattr(admission, "_REMEMBER_SECONDS", 0)
    assert unfinished_call(url, "memory/add", revoked.token, "Content-Length: 10").status == 401


def test_requests_under_way_are_bounded_for_a_tenant(vault, token, dpo, stuck):
    with running(lambda: vault, limits={"concurrent_requests": 2}, metrics=METRICS) as url:
        with stuck(url, token, 2):
            assert call(url, "memory/sessions", token, ALICE).code == "rate_limited"
            assert call(url, "erase", dpo, ALICE | CONFIRMED).status == 200
        assert call(url, "memory/sessions", token, ALICE).status == 200


def test_a_tenant_that_fills_its_threads_and_its_queue_holds_up_nobody_else(vault, token, beta, dpo, stuck):
    with running(lambda: vault, server={"threads": 3, "max_requests_in_flight": 9}, metrics=METRICS) as url:
        assert call(url, "memory/sessions", token, ALICE).status == 200
        with stuck(url, token, 6):
            assert scraped(url)["threads_busy",] == 2
            refused = call(url, "memory/add", token, message(200))
            assert (refused.status, refused.code, refused.headers["retry-after"]) == (503, "busy", "1")
            assert call(url, BETA, beta, ALICE).status == 200
            assert [call(url, route, dpo, body).status for route, body in OFFICERS_CALLS] == [200, 200]
            assert call(url, "/v1/health", method="GET").status == 200
        assert call(url, "memory/sessions", token, ALICE).json["result"] == []


def test_strangers_wait_in_threads_of_their_own(vault, token, monkeypatch):
    go, acting_as = threading.Event(), Vault.acting_as
    monkeypatch.setattr(
        Vault, "acting_as", lambda self, given: (given == token or go.wait(30)) and acting_as(self, given)
    )
    with running(lambda: vault, server={"threads": 1}, metrics=METRICS) as url, ThreadPoolExecutor(10) as pool:
        assert call(url, "memory/sessions", token, ALICE).status == 200
        try:
            strangers = [pool.submit(call, url, "memory/sessions", f"wrong{n}", ALICE) for n in range(10)]
            wait_until(lambda: scraped(url)["requests_queued",] == 2)
            assert call(url, "memory/sessions", token, ALICE).status == 200
        finally:
            go.set()
        assert {stranger.result().status for stranger in strangers} == {401}


def test_bytes_in_flight_are_bounded_shared_and_given_back(vault, token, beta):
    head = f"POST /v1/tenants/acme/memory/add HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {token}\r\n"
    with running(lambda: vault, server={"max_body_bytes_in_flight": 300_000}, metrics=METRICS) as url:
        assert call(url, "memory/add", token, message(200_000)).status == 200
        assert unfinished_call(url, "memory/add", token, "Content-Length: 200001").code == "limit_exceeded"
        with socket.create_connection(("127.0.0.1", int(url.rpartition(":")[2]))) as uploading:
            uploading.sendall(f"{head}Content-Length: 200000\r\n\r\n".encode())
            wait_until(lambda: scraped(url)["body_bytes_in_flight",] == 200_000)
            assert call(url, "memory/add", token, message(70_000)).code == "busy"
            chunk = b"11170\r\n" + b" " * 70_000 + b"\r\n"
            assert unfinished_call(url, "memory/add", token, "Transfer-Encoding: chunked", chunk).code == "busy"
            assert call(url, "memory/add", token, message(200)).status == 200
            assert call(url, "/v1/tenants/beta/memory/add", beta, message(70_000)).status == 200
        wait_until(lambda: scraped(url)["body_bytes_in_flight",] == 0)


def test_a_body_that_stops_arriving_gives_up_its_place(vault, token):
    with running(lambda: vault, server={"wait_seconds": 0.05}) as url:
        assert "stopped arriving" in unfinished_call(url, "memory/add", token, "Content-Length: 10").json["message"]


def test_a_quota_counts_what_is_stored_outlasts_a_restart_and_ends_at_midnight(vault, token, beta, dpo, travel):
    settings = {"bytes_per_day": 1000, "tenants": {"beta": {"bytes_per_day": 0}}}
    with running(lambda: reopen(vault), limits=settings) as url:
        assert call(url, "memory/add", token, b"[" + message(599)).status == 422
        assert call(url, "memory/add", token, message(600)).status == 200
    with running(lambda: reopen(vault), limits=settings) as url:
        refused = call(url, "memory/add", token, message(401))
        assert (refused.status, refused.code) == (429, "quota_exceeded")
        assert abs(int(refused.headers["retry-after"]) - 12 * 3600) <= 1
        assert call(url, "memory/add", token, message(400)).status == 200
        assert call(url, "memory/remember", token, ALICE | {"text": "x"}).status == 429
        assert len(call(url, "memory/messages", token, ALICE | {"session": "s1"}).json["result"]) == 2
        assert call(url, "memory/forget", token, ALICE | {"session": "s1"}).status == 200
        assert call(url, "erase", dpo, ALICE | CONFIRMED).status == 200
        assert call(url, "/v1/tenants/beta/memory/add", beta, message(2000)).status == 200
        travel(days=1)
        assert call(url, "memory/add", token, message(1000)).status == 200


def test_two_nodes_share_a_quota_and_write_it_only_now_and_then(vault, token, now, monkeypatch):
    def row():
        return vault._control.run(vault.caller, "acme", "check", lambda found: found.rows("usage").get("bytes"))

    monkeypatch.setattr(limits, "SETTLE_SECONDS", 600)
    settings = {"bytes_per_day": 1000}
    with running(lambda: reopen(vault), limits=settings) as one, running(lambda: reopen(vault), limits=settings) as two:
        assert [call(url, "memory/add", token, message(300)).status for url in (one, two, one)] == [200] * 3
        assert row() is None
        now.seconds += 1201
        assert call(one, "memory/add", token, message(1001)).status == 429
        assert call(two, "memory/add", token, message(101)).status == 429
        assert row()["bytes"] == 900
    monkeypatch.setattr(limits, "SETTLE_SECONDS", 0.01)
    with running(lambda: reopen(vault), limits=settings) as url:
        assert call(url, "memory/add", token, message(100)).status == 200
        wait_until(lambda: row()["bytes"] == 1000)


def test_mcp_tools_that_store_count_against_the_quota(vault):
    token = vault.credentials.create("acme", "agent", user="alice").token
    headers = {"Content-Type": "application/json", "Accept": "application/json, text/event-stream"}

    def use(name, **arguments):
        body = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": name, "arguments": arguments}}
        return call(url, "/mcp", token, body, headers=headers)

    with running(lambda: vault, limits={"bytes_per_day": 200}) as url:
        assert [use("store_memory", text="Lives in Linz").code for _ in range(2)] == [None, "quota_exceeded"]
        assert "Linz" in use("recall_memory", query="Linz").text


def test_clients_wait_as_told_and_send_again_only_what_was_not_begun(vault, token, memory, now, monkeypatch):
    pauses = []

    def sleep(seconds):
        pauses.append(seconds)
        now.seconds += seconds

    async def sleep_async(seconds):
        sleep(seconds)

    async def add_async(url):
        async with AsyncClient(url, token) as client:
            await client.memory("acme", "alice").add("s1", said("Three"))

    def fail(*_):
        raise errors.Busy

    monkeypatch.setattr(clients, "time", SimpleNamespace(sleep=sleep, monotonic=lambda: now.seconds))
    monkeypatch.setattr(clients, "anyio", SimpleNamespace(sleep=sleep_async))
    with running(lambda: reopen(vault), limits={"requests_per_second": 0.5}) as url, Client(url, token) as client:
        for text in ("One", "Two"):
            client.memory("acme", "alice").add("s1", said(text))
        asyncio.run(add_async(url))
        with Client(url, token, retry_seconds=1) as hasty, pytest.raises(errors.RateLimited) as caught:
            hasty.memory("acme", "alice").sessions()
        assert caught.value.retry_after_seconds == 2
        now.seconds += 2
        monkeypatch.setattr(Operation, "on_memory", fail)
        with pytest.raises(errors.Busy):
            client.memory("acme", "alice").add("s1", said("Perhaps stored"))
    assert [2 <= pause <= 3 for pause in pauses] == [True, True]
    assert texts(memory) == ["One", "Two", "Three"]


def test_a_provider_keeps_what_is_turned_away_and_does_not_press(vault, token, memory, now, monkeypatch):
    settings = {"limits": {"requests_per_second": 0.001}, "metrics": METRICS}
    with running(lambda: reopen(vault), **settings) as url, Client(url, token) as client:
        remote = client.memory("acme", "alice")
        remote.sessions()
        pressing = Provider(remote, "s1", window_tokens=4000, timeout_seconds=0.05)
        pressing.on_message(said("Never sent"))
        wait_until(lambda: pressing.status().error == "rate_limited")
        assert pressing.on_session_end().queued == 1
        assert scraped(url)["errors_total", "rate_limited", "acme"] == 1
        assert pressing.close().dropped == {"closed": 1}
        monkeypatch.setattr(outbox, "_LONGEST_HOLD_SECONDS", 0.01)
        with Provider(remote, "s1", window_tokens=4000, timeout_seconds=30) as provider:
            provider.on_message(said("Kept"))
            wait_until(lambda: provider.status().error == "rate_limited")
            now.seconds += 1000
    assert texts(memory) == ["Kept"]
