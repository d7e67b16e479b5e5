"""Logs made without a vault, so that a test can sign what no honest vault would."""

import copy
import json
import socket
import threading
from contextlib import contextmanager
from hashlib import sha256

import uvicorn

from secure_memory.verify import merkle
from secure_memory.verify.checkpoints import ED25519, ML_DSA, Checkpoint, LogKey, Signer, encode
from secure_memory.verify.events import NO_PREVIOUS, RESTORE_ACTION, Event
from secure_memory.verify.witness import Submission


class MadeLog:
    def __init__(self, size=0, *, name="log.example/acme", seed=b"a"):
        self.signers = [Signer(name, kind, sha256(seed + bytes([kind])).digest()) for kind in (ED25519, ML_DSA)]
        self.key = str(LogKey(*(signer.key for signer in self.signers)))
        self.name, self.generation, self.lines, self.nodes = name, 1, [], []
        self.grow(size)

    def grow(self, count, action="message.add", detail=None):
        for _ in range(count):
            seq = len(self.lines)
            event = Event(action, "local", "ab" * 32, "2030-01-02T03:04:05.678901Z", "ok", "support", detail or {})
            self.lines.append(event.line(seq, self.nodes[-1][0].hex() if seq else NO_PREVIOUS))
            self.nodes.append(merkle.completed_by(seq, merkle.leaf_hash(self.lines[-1]), self.subtree))
        return self

    def subtree(self, level, end):
        return self.nodes[end - 1][level]

    def cut(self, size):
        """A copy that has only the first events."""
        other = copy.copy(self)
        other.lines, other.nodes = self.lines[:size], self.nodes[:size]
        return other

    def restored(self, size, *, lost=0, **changes):
        other = self.cut(size)
        other.generation += 1
        detail = {
            "generation": other.generation,
            "restored_size": size,
            "restored_root": encode(merkle.root(size, self.subtree)),
            "last_checkpoint": None,
            "events_lost_at_least": lost,
        }
        return other.grow(1, RESTORE_ACTION, detail | changes)

    def checkpoint(self):
        size = len(self.lines)
        return Checkpoint(f"{self.name}/{self.generation}", size, merkle.root(size, self.subtree))

    def note(self):
        return self.checkpoint().sign(self.signers, 1_900_000_000)

    def submission(self, old_size=0):
        proof = merkle.consistency_proof(old_size, len(self.lines), self.subtree)
        return bytes(Submission(old_size, proof, self.note()))

    def files(self, first=0):
        files = {"events.jsonl": b"".join(line + b"\n" for line in self.lines[first:])}
        if first:
            peaks = map(encode, merkle.peaks(0, first, self.subtree))
            files["start"] = "\n".join([str(first), *peaks, ""]).encode()
        return files | {"checkpoint": self.note().encode()}


def write_files(directory, files):
    directory.mkdir(exist_ok=True)
    for stale in directory.iterdir():
        stale.unlink()
    for name, data in files.items():
        (directory / name).write_bytes(data)
    return directory


def policy_with(witnesses):
    """A policy's text, from the URL of each witness by its key."""
    tables = [f"[[audit.witnesses]]\nurl = {json.dumps(url)}\nkey = {json.dumps(k)}\n" for k, url in witnesses.items()]
    head = 'version = 1\nname = "witnessed"\ndefault_purpose = "assistant"\noutbound_hosts = ["127.0.0.1"]\n'
    return (
        head
        + '[purposes.assistant]\ndescription = "Answering customers."\nlawful_basis = "Contract."\n'
        + "".join(tables)
    )


@contextmanager
def listening(app):
    """Serve an ASGI app on a port of its own, and give its URL."""
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, lifespan="off", timeout_graceful_shutdown=1))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join()
