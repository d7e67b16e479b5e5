"""Running the command as a real process, and reading what it printed."""

import json
import os
import pty
import select
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import dataclass

COMMAND = [sys.executable, "-m", "secure_memory"]
ALICE = "--tenant acme --user alice"
PATIENCE_SECONDS = 60


@dataclass
class Result:
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)

    def expect(self, code, wanted):
        assert code == wanted, self
        assert "Traceback" not in self.out + self.err
        return self


def spawn(words, *verbatim, exits=0, **variables):
    """Use it beside the `cli` fixture, which sets the directory and the environment."""
    done = subprocess.run(
        [*COMMAND, *words.split(), *map(str, verbatim)],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        env=os.environ | variables,
        timeout=PATIENCE_SECONDS,
    )
    return Result(done.stdout.decode(), done.stderr.decode()).expect(done.returncode, exits)


@contextmanager
def running(words, **streams):
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | streams
    with subprocess.Popen([*COMMAND, *words.split()], env=os.environ | {"TERM": "xterm"}, **streams) as process:
        try:
            yield process
        finally:
            process.kill()


@contextmanager
def at_a_terminal(words):
    """The process, with stdin and stderr on a terminal, and that terminal's other end."""
    ours, theirs = pty.openpty()
    with (
        os.fdopen(ours, "r+b", 0) as terminal,
        os.fdopen(theirs),
        running(words, stdin=theirs, stderr=theirs) as process,
    ):
        yield process, terminal


def read_until(stream, wanted):
    seen = b""
    while wanted not in seen:
        assert select.select([stream], [], [], PATIENCE_SECONDS)[0], seen
        more = os.read(stream.fileno(), 4096)
        assert more, seen
        seen += more
    return seen
