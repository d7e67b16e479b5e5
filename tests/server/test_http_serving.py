"""Starting, staying sealed, scheduled work and stopping."""

import json
import logging
import os
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from datetime import timedelta

import pytest
from http_support import METRICS, call, logged, running, scraped, unfinished_call, wait_until, write_certificate
from support import said, texts

from secure_memory import errors
from secure_memory._core.lifecycle import schedule
from secure_memory.client import Client
from secure_memory.privacy import chores
from secure_memory.server import listening, probes, serve, served_vault

SERVE = """
import sys
import threading
from datetime import timedelta
from concurrent.futures import ThreadPoolExecutor
from secure_memory import Vault
from secure_memory.privacy import chores
from secure_memory.server import serve
folder, *tls = sys.argv[1:]
options = dict(zip(["tls_cert", "tls_key"], tls))
serve(lambda: Vault.open(f"{folder}/vault", keyring=f"{folder}/keys"), port=0, **options)
"""


class ReachedBinding(Exception):
    pass


@pytest.fixture(autouse=True)
def hurried(monkeypatch, caplog):
    caplog.set_level(logging.INFO, "secure_memory")
    monkeypatch.setattr(served_vault, "_SCHEDULE_SECONDS", 0.01)
    monkeypatch.setattr(served_vault, "_UNSEAL_SECONDS", 0.01)
    monkeypatch.setattr(probes, "_FRESH_SECONDS", 0)
    # `serve` sets up the process's logging, which other tests share.
    monkeypatch.setattr(listening, "log_as_json", lambda: None)


def raising(error):
    def fail(*_, **__):
        raise error

    return fail


@contextmanager
def serving(*arguments, stop=signal.SIGTERM):
    """`serve` in a process of its own. Gives its port, and its log, which is whole after the block."""
    lines = []
    with subprocess.Popen([sys.executable, "-c", SERVE, *arguments], stdout=-1, stderr=subprocess.STDOUT) as process:
        try:
            while not lines or lines[-1]["event"] != "server.listening":
                lines.append(json.loads(process.stdout.readline()))
            yield lines[-1]["port"], lines
        finally:
            process.send_signal(stop)
            lines += map(json.loads, process.stdout)
    assert process.returncode == 0


@pytest.mark.embedded
def test_serve_logs_only_json_and_closes_the_vault_on_a_signal(tmp_path, token, memory):
    with serving(tmp_path) as (port, lines), Client(f"http://127.0.0.1:{port}", token) as client:
        client.memory("acme", "alice").add("s1", said("Hello"))
        with socket.create_connection(("127.0.0.1", port)) as connection:
            connection.sendall(b"zorvathine is not HTTP\r\n\r\n")
            assert connection.recv(12) == b"HTTP/1.1 400"
    events = [line["event"] for line in lines if line["event"] != "schedule.ran"]
    assert events == ["server.ready", "server.listening", "request", "server.http", "server.closed"]
    assert "zorvathine" not in str(lines)
    assert texts(memory) == ["Hello"]


@pytest.mark.embedded
def test_a_stop_under_load_keeps_exactly_the_writes_that_it_acknowledged(tmp_path, vault, token):
    acknowledged, is_loaded = {f"user{number}": [] for number in range(16)}, threading.Event()

    def write(client, user):
        with suppress(errors.ServerUnreachable):
            while True:
                text = f"Message {len(acknowledged[user])}"
                client.memory("acme", user).add("s1", said(text))
                acknowledged[user].append(text)
                if all(len(sent) > 2 for sent in acknowledged.values()):
                    is_loaded.set()

    with ThreadPoolExecutor(16) as pool, serving(tmp_path) as (port, lines):
        client = Client(f"http://127.0.0.1:{port}", token)
        writers = [pool.submit(write, client, user) for user in acknowledged]
        assert is_loaded.wait(30)
    client.close()
    assert [writer.exception() for writer in writers] == [None] * 16
    assert {line["status"] for line in lines if line["event"] == "request"} == {200}
    assert lines[-1]["event"] == "server.closed"
    assert {user: texts(vault.memory("acme", user)) for user in acknowledged} == acknowledged


@pytest.mark.embedded
def test_a_draining_server_is_not_ready_but_serves_until_a_second_signal(tmp_path, token):
    server = "{port = 0, drain_seconds = 600, shutdown_seconds = 0}"
    (tmp_path / "s.toml").write_text(f'vault = "vault"\nkeyring = "keys"\nserver = {server}')
    command = [sys.executable, "-m", "secure_memory", "serve", "--settings", tmp_path / "s.toml"]
    variables = os.environ | {"SECURE_MEMORY_METRICS_TOKEN": METRICS["token"]}
    with ThreadPoolExecutor() as pool, subprocess.Popen(command, stderr=subprocess.PIPE, env=variables) as process:
        try:
            port = next(line["port"] for line in map(json.loads, process.stderr) if "port" in line)
            url = f"http://127.0.0.1:{port}"
            assert call(url, "/v1/health", method="GET").status == 200
            process.terminate()
            wait_until(lambda: call(url, "/v1/health", method="GET").json["state"] == "stopping")
            stopping = call(url, "/v1/health", method="GET")
            assert (stopping.status, stopping.json["message"]) == (503, "The server is stopping.")
            assert call(url, "/v1/live", method="GET").status == 200
            assert call(url, "memory/sessions", token, {"user": "alice"}).status == 200
            unfinished = pool.submit(unfinished_call, url, "memory/add", token, "Content-Length: 100000")
            wait_until(lambda: scraped(url)["body_bytes_in_flight",])
            process.terminate()
            assert (unfinished.result().code, unfinished.result().headers["retry-after"]) == ("unavailable", "3")
            assert unfinished.result().json["hint"] == stopping.json["hint"] != errors.Unavailable.hint
            assert json.loads(process.communicate(timeout=30)[1].splitlines()[-1])["event"] == "server.closed"
            assert process.returncode == 0
        finally:
            process.kill()


def test_the_witness_exits_cleanly_on_a_signal(tmp_path, vault):
    (tmp_path / "log.key").write_text(vault.audit.key("acme"))
    words = "-m secure_memory audit witness --state state --name witness.example --key log.key --port 0"
    with subprocess.Popen([sys.executable, *words.split()], cwd=tmp_path, stderr=subprocess.PIPE) as process:
        try:
            port = next(line["port"] for line in map(json.loads, process.stderr) if "port" in line)
            assert call(f"http://127.0.0.1:{port}", "/add-checkpoint", body=b"").status == 400
            process.terminate()
            assert process.wait(30) == 0
        finally:
            process.kill()


@pytest.mark.embedded
def test_serve_speaks_tls_to_a_client_that_checks_it(tmp_path, token):
    certificate, key = write_certificate(tmp_path)
    with serving(tmp_path, certificate, key, stop=signal.SIGINT) as (port, _):
        with Client(f"https://127.0.0.1:{port}", token, tls_ca=certificate) as client:
            assert client.memory("acme", "alice").sessions() == []
        refused = pytest.raises(errors.ServerUnreachable, match=r"certificate was refused: self.signed.*`tls_ca`")
        with Client(f"https://127.0.0.1:{port}", token) as client, refused:
            client.memory("acme", "alice").sessions()


def test_plain_http_is_for_loopback_unless_allowed(monkeypatch, tmp_path):
    monkeypatch.setattr(listening, "listen", raising(ReachedBinding))
    certificate, key = write_certificate(tmp_path)
    never_opened = raising(AssertionError)
    for host in ("0.0.0.0", "::", "192.0.2.1", "localhost.invalid"):
        with pytest.raises(errors.InvalidInput, match="loopback"):
            serve(never_opened, host=host)
        for options in ({"allow_plain_http": True}, {"tls_cert": certificate, "tls_key": key}):
            with pytest.raises(ReachedBinding):
                serve(never_opened, host=host, **options)
    for host in ("127.0.0.1", "::1", "localhost"):
        with pytest.raises(ReachedBinding):
            serve(never_opened, host=host)
    for cert, private in [(certificate, None), (None, key), (key, certificate), (tmp_path / "absent", key), ("", "")]:
        with pytest.raises(errors.InvalidInput, match="TLS"):
            serve(never_opened, host="0.0.0.0", tls_cert=cert, tls_key=private)


def test_a_taken_port_and_a_missing_vault_stop_start_up_by_name():
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(errors.Unavailable, match="cannot listen"):
        serve(raising(AssertionError), port=taken.getsockname()[1])
    with pytest.raises(errors.Unavailable, match="Unknown host"):
        serve(raising(AssertionError), host="ü" * 70, port=0, allow_plain_http=True)
    with pytest.raises(errors.VaultMissing):
        serve(raising(errors.VaultMissing), port=0)


def test_a_sealed_server_says_so_and_opens_when_its_keys_arrive(vault, token, caplog):
    tries, has_keys = [], []

    def open_vault():
        tries.append(1)
        if not has_keys:
            raise errors.HsmUnavailable
        return vault

    with running(open_vault) as url:
        health, refused = call(url, "/v1/health", method="GET"), call(url, "memory/sessions", token, {"user": "alice"})
        assert (health.status, health.json["state"], health.code) == (503, "sealed", "sealed")
        assert (refused.status, refused.code, refused.headers["retry-after"]) == (503, "sealed", "3")
        wait_until(lambda: len(tries) > 3)
        has_keys.append(True)
        wait_until(lambda: call(url, "/v1/health", method="GET").json == {"state": "ready"})
        assert call(url, "memory/sessions", token, {"user": "alice"}).status == 200
    assert [(line["code"], line["will_retry"]) for line in logged(caplog, "server.sealed")] == [
        ("hsm_unavailable", True)
    ]
    with pytest.raises(errors.VaultClosed):
        vault.tenants()


def test_a_server_waits_for_its_database_at_the_start(vault, token, caplog):
    is_up = threading.Event()
    with running(lambda: vault if is_up.is_set() else raising(errors.DatabaseUnavailable)()) as url:
        health, refused = call(url, "/v1/health", method="GET"), call(url, "memory/sessions", token, {"user": "alice"})
        assert (health.status, health.json["state"]) == (503, "unavailable")
        assert (refused.status, refused.code, refused.headers["retry-after"]) == (503, "database_unavailable", "3")
        assert call(url, "/v1/live", method="GET").json == {"state": "live"}
        is_up.set()
        wait_until(lambda: call(url, "/v1/health", method="GET").status == 200)
        assert call(url, "memory/sessions", token, {"user": "alice"}).status == 200
    assert [line["code"] for line in logged(caplog, "server.waiting")] == ["database_unavailable"]


@pytest.mark.parametrize("before", [[], [errors.HsmUnavailable]])
def test_a_wrong_secret_is_tried_once(before, caplog):
    answers = [*before, errors.WrongSecret, AssertionError]
    sealed = served_vault.ServedVault(lambda: raising(answers.pop(0))())
    sealed.start()
    wait_until(lambda: not sealed._thread.is_alive())
    # `serve` starts the keeper, and so does the application's lifespan.
    sealed.start()
    assert sealed.is_sealed
    assert answers == [AssertionError]
    assert logged(caplog, "server.sealed")[-1].items() >= {"code": "wrong_secret", "will_retry": False}.items()


def test_a_stop_does_not_wait_for_a_long_scheduled_task(vault, caplog, monkeypatch):
    has_begun, ended_by = threading.Event(), []

    def scan():
        has_begun.set()
        try:
            wait_until(lambda: not vault.tenants())
        except Exception as error:
            ended_by.append(type(error))
            raise

    monkeypatch.setattr(served_vault, "_STOP_SECONDS", 0.01)
    monkeypatch.setattr(vault, "run_scheduled", scan)
    kept = served_vault.ServedVault(lambda: vault)
    kept.start()
    thread = kept._thread
    assert has_begun.wait(30)
    kept.stop()
    thread.join()
    assert ended_by == [errors.VaultClosed]
    assert "ERROR" not in caplog.text


def test_a_server_signs_while_its_schedule_is_in_a_long_scan(vault, caplog, monkeypatch):
    has_signed = threading.Event()
    monkeypatch.setattr(served_vault, "_STAND_IN_SECONDS", 0.01)
    monkeypatch.setattr(chores, "CHORES", [schedule.Chore("scan", timedelta(1), lambda *_: str(has_signed.wait()))])
    with running(lambda: vault):
        try:
            assert [run["task"] for run in wait_until(lambda: logged(caplog, "schedule.ran"))] == ["checkpoint"]
        finally:
            has_signed.set()


def test_scheduled_work_runs_is_logged_and_outlives_a_failure(vault, caplog, monkeypatch):
    with monkeypatch.context() as broken, running(lambda: vault):
        broken.setattr(vault, "run_scheduled", raising(KeyError("zorvathine")))
        [failure] = wait_until(lambda: logged(caplog, "schedule.failed"))
        vault.create_tenant("later")
        broken.undo()
        wanted = {"tenant": "later", "task": "checkpoint"}.items()
        [run] = wait_until(lambda: [line for line in logged(caplog, "schedule.ran") if line.items() >= wanted])
    assert failure["exception"] == "KeyError"
    assert run["outcome"] == "ok"
    assert "zorvathine" not in caplog.text
