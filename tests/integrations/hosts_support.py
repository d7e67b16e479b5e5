"""What the tests of Claude Code and OpenClaw share."""

import os
import re
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
from server.http_support import running
from support import reopen

DOCS = Path(__file__).parents[2] / "docs"
ALICE = ["--tenant=acme", "--user=alice"]


@pytest.fixture
def home(vault, tmp_path, monkeypatch):
    """A home and working directory whose name needs quoting, and an environment that names the vault."""
    directory = tmp_path / "it's $HOME"
    directory.mkdir()
    monkeypatch.chdir(directory)
    for name in [name for name in os.environ if name.startswith("OPENCLAW_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(directory))
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("SECURE_MEMORY_VAULT", str(vault.path))
    monkeypatch.setenv("SECURE_MEMORY_KEYRING", str(tmp_path / "keys"))
    return directory


def serving(vault):
    return running(lambda: reopen(vault))


@contextmanager
def dead_server(*, is_listening):
    """The URL of a port of ours that refuses connections, or takes them and never answers."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        if is_listening:
            held.listen()
        yield f"http://127.0.0.1:{held.getsockname()[1]}"


def token_file(vault):
    path = vault.path.parent / "agent.token"
    path.touch(0o600)
    path.write_text(vault.credentials.create("acme", "agent").token + "\n")
    return path


def examples(page):
    return re.findall(r"```sh\n(.*?)```", (DOCS / page).read_text(encoding="utf-8"), re.DOTALL)


def run_example(script, url=""):
    script = script.replace("http://127.0.0.1:8770", url)
    done = subprocess.run(["sh", "-ec", script], capture_output=True, text=True, timeout=60)
    assert done.returncode == 0, done.stderr
