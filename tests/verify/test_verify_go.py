"""Go's sumdb packages, which share no code with ours, judge a real vault's log."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest
from made_logs import MadeLog
from support import said

from secure_memory.verify.checkpoints import Note, encode

# Where Debian's golang-golang-x-mod-dev puts the packages.
GOPATH = Path("/usr/share/gocode")
WRONG_HASH = encode(bytes(32))


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    if not shutil.which("go") or not (GOPATH / "src/golang.org/x/mod/sumdb").is_dir():
        stop = pytest.fail if os.environ.get("SECURE_MEMORY_TEST_ALL") == "1" else pytest.skip
        stop("needs Debian's golang-go and golang-golang-x-mod-dev")
    built = tmp_path_factory.mktemp("go") / "check"
    settings = {"GO111MODULE": "off", "GOPATH": str(GOPATH), "CGO_ENABLED": "0"}
    subprocess.run(
        ["go", "build", "-o", built, Path(__file__).with_name("check.go")], env=os.environ | settings, check=True
    )
    return built


@pytest.fixture
def accepts(program, vault, tmp_path):
    """Whether Go accepts. An argument in bytes is passed as a file."""

    def run(mode, checkpoint, *arguments, key=None):
        command = [program, mode]
        for number, argument in enumerate([(key or vault.audit.key("acme")).encode(), checkpoint.encode(), *arguments]):
            if isinstance(argument, bytes):
                (tmp_path / str(number)).write_bytes(argument)
            command.append(tmp_path / str(number) if isinstance(argument, bytes) else str(argument))
        done = subprocess.run(command, capture_output=True, text=True)
        assert (done.returncode, done.stdout[:8]) in [(0, "accepted"), (1, "rejected")], done.stderr
        return done.returncode == 0

    return run


@pytest.fixture
def checkpoints(vault, memory):
    """The log's checkpoints as it grows, by size."""
    notes = [vault.audit.checkpoint("acme")]
    for number in range(9):
        memory.add("s1", said(f"Message {number}."))
        notes.append(vault.audit.checkpoint("acme"))
    return {Note.parse(note).unverified.size: note for note in notes}


def test_go_accepts_an_export_and_rejects_an_altered_one(vault, checkpoints, accepts):
    export = vault.audit.stream("acme")
    note, events = export.checkpoint, b"".join(line + b"\n" for line in export.lines)
    assert accepts("export", note, events)
    assert not accepts("export", note, events.replace(b"message.add", b"message.get", 1))
    assert not accepts("export", note, events, key=MadeLog().key)
    assert not accepts("export", note.replace("/1\n", "/2\n"), events)
    assert not accepts("export", checkpoints[min(checkpoints)], events)


def test_go_accepts_every_inclusion_proof_and_rejects_altered_ones(vault, checkpoints, accepts):
    size = max(checkpoints)
    for index, line in enumerate(vault.audit.stream("acme").lines):
        proof = vault.audit.inclusion_proof("acme", index, size)
        assert accepts("inclusion", checkpoints[size], index, line, *proof)
        assert not accepts("inclusion", checkpoints[size], index, line + b" ", *proof)
        assert not accepts("inclusion", checkpoints[size], index, line, *proof[1:], WRONG_HASH)


def test_go_accepts_every_consistency_proof_and_rejects_altered_ones(vault, checkpoints, accepts):
    for size, note in checkpoints.items():
        for old_size in (old_size for old_size in checkpoints if old_size <= size):
            proof, earlier = vault.audit.consistency_proof("acme", old_size, size), checkpoints[old_size].encode()
            assert accepts("consistency", note, earlier, *proof)
            assert not accepts("consistency", note, earlier, *proof[:-1], WRONG_HASH)


def test_go_accepts_the_proof_in_a_receipt(vault, checkpoints, accepts):
    receipt = vault.erase("acme", "alice")
    index = vault.audit.events("acme", action="erase").events[0]["seq"]
    assert accepts("inclusion", receipt.checkpoint, index, receipt.event.encode(), *receipt.inclusion_proof)
