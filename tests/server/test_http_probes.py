"""Liveness, readiness and metrics."""

import logging
import os
import threading
from pathlib import Path

import pytest
from http_support import METRICS, call, logged, running, scraped, wait_until
from support import said

from secure_memory import Vault, errors
from secure_memory._core.keys.hsm import HsmProvider
from secure_memory.server import ServerSettings, create_app, probes, served_vault

CANARY = "zorvathine"
ADD = {"user": CANARY, "session": CANARY, "message": said(CANARY)}
ROUTE = "/v1/tenants/{tenant}/memory/add"


def health(url):
    return call(url, "/v1/health", method="GET")


@pytest.mark.parametrize("fault", [errors.DatabaseUnavailable, errors.LedgerDamaged, errors.HsmUnavailable])
def test_an_outage_gives_503_and_ends_by_itself(vault, url, token, memory, monkeypatch, caplog, fault):
    def fail(*_):
        raise fault(CANARY)

    caplog.set_level(logging.INFO, "secure_memory")
    monkeypatch.setattr(probes, "_FRESH_SECONDS", 0)
    with monkeypatch.context() as outage:
        outage.setattr(vault._control, "commit", fail)
        for answer in (health(url), health(url)):
            assert (answer.status, answer.headers["retry-after"]) == (503, "3")
            assert CANARY not in answer.text
        refused = call(url, "memory/add", token, ADD)
        assert (refused.status, refused.code, refused.headers.get_all("retry-after")) == (503, fault.code, ["3"])
        assert call(url, "/v1/live", method="GET").status == 200
    assert health(url).json == {"state": "ready"}
    assert call(url, "memory/add", token, ADD).status == 200
    assert [line["code"] for line in logged(caplog, "server.not_ready")] == [fault.code]


def test_an_hsm_that_goes_away_is_reported_while_cached_keys_go_on_serving(tmp_path, hsm, monkeypatch, caplog):
    caplog.set_level(logging.INFO, "secure_memory")
    monkeypatch.setattr(served_vault, "_HSM_SECONDS", 0.01)
    tokens = Path(os.environ["SOFTHSM2_CONF"]).with_name("tokens")
    vault = Vault.create(tmp_path / "vault", keyring=tmp_path / "keys", hsm=hsm)
    vault.create_tenant("acme")
    token = vault.credentials.create("acme", "agent").token
    with running(lambda: vault, metrics=METRICS) as url:
        assert (health(url).json, scraped(url)["hsm_away",]) == ({"state": "ready"}, 0)
        tokens.rename(tmp_path / "away")
        wait_until(lambda: logged(caplog, "server.hsm_away"))
        assert (health(url).status, health(url).json) == (200, {"state": "degraded"})
        assert (scraped(url)["hsm_away",], scraped(url)["ready",]) == (1, 1)
        assert call(url, "memory/add", token, ADD).status == 200
        (tmp_path / "away").rename(tokens)
        wait_until(lambda: logged(caplog, "server.hsm_back"))
        assert (health(url).json, len(logged(caplog, "server.hsm_away"))) == ({"state": "ready"}, 1)

        answers = threading.Event()
        monkeypatch.setattr(served_vault, "_HSM_PATIENCE_SECONDS", 0.01)
        monkeypatch.setattr(HsmProvider, "is_there", lambda _: answers.wait(30))
        try:
            wait_until(lambda: health(url).json == {"state": "degraded"})
        finally:
            answers.set()


def test_readiness_costs_one_transaction_at_a_time_and_does_not_wait_for_one_that_hangs(vault, url, monkeypatch):
    checks, go = [], threading.Event()
    monkeypatch.setattr(vault, "check_ready", lambda: (checks.append(1), go.wait(30)))
    monkeypatch.setattr(probes, "_PATIENCE_SECONDS", 0.01)
    monkeypatch.setattr(probes, "_FRESH_SECONDS", 600)
    try:
        assert [health(url).json["state"] for _ in range(3)] == ["unavailable"] * 3
    finally:
        go.set()
    wait_until(lambda: health(url).status == 200)
    assert (health(url).status, checks) == (200, [1])


def test_metrics_are_off_without_a_token_and_open_to_that_token_alone(vault, url):
    operator = vault.credentials.create("acme", "operator").token
    assert call(url, "/metrics", operator, method="GET").status == 404
    with running(lambda: vault, metrics=METRICS) as address:
        for token in (None, operator, "é", METRICS["token"][:-1]):
            refused = call(address, "/metrics", token, method="GET")
            assert refused.status == 401 and "credential create" not in refused.json["hint"]
        assert call(address, "memory/add", METRICS["token"], ADD).status == 401


def test_a_weak_or_missing_metrics_token_stops_the_start(tmp_path):
    for metrics in ({"token": CANARY}, {"token": ""}, {"token_file": tmp_path / "absent"}):
        with pytest.raises(errors.InvalidInput, match=r"metrics\.token") as caught:
            create_app(None, ServerSettings(metrics=metrics))
        assert CANARY not in str(caught.value)


def test_metrics_count_requests_errors_and_tasks_with_nothing_of_the_callers(vault, token, monkeypatch):
    monkeypatch.setattr(served_vault, "_SCHEDULE_SECONDS", 0.01)
    with running(lambda: vault, metrics=METRICS) as url:
        for _ in range(2):
            call(url, f"memory/add?{CANARY}", token, ADD)
        call(url, f"/v1/tenants/{CANARY}/memory/add", token, ADD)
        call(url, "memory/add", CANARY, ADD)
        call(url, f"/{CANARY}", token, method="PURGE")
        wait_until(lambda: ("scheduled_tasks_total", "ok", "checkpoint") in scraped(url))
        found = scraped(url)
    assert [found["requests_total", ROUTE, status] for status in ("200", "401", "403")] == [2, 1, 1]
    assert found["requests_total", "", "404"] == 1
    assert found["request_seconds_count", ROUTE] == found["request_seconds_bucket", "+Inf", ROUTE] == 4
    assert {key[1:] for key in found if key[0] == "errors_total"} == {
        ("forbidden", "acme"),
        ("unauthenticated", ""),
        ("unknown_route", ""),
    }
    assert [found[name,] for name in ("ready", "requests_in_flight", "requests_queued", "threads_busy")] == [1, 1, 0, 0]
    assert found["process_resident_memory_bytes",] > 2**20
    assert CANARY not in str(found)


def test_a_sealed_server_still_gives_metrics():
    def sealed():
        raise errors.Sealed

    with running(sealed, metrics=METRICS) as url:
        assert scraped(url)["ready",] == 0
