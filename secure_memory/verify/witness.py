"""A witness, as C2SP's tlog-witness defines it: it cosigns a checkpoint only if that extends the last one."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from hashlib import sha256
from http import HTTPStatus
from pathlib import Path

from secure_memory._base import clock, files
from secure_memory._base.logs import log
from secure_memory.crypto import sealing
from secure_memory.errors import InvalidInput, UnreadableFile, VerificationFailed
from secure_memory.verify import merkle
from secure_memory.verify.checkpoints import (
    COSIGNATURE,
    NAME_PATTERN,
    SIZE_PATTERN,
    Checkpoint,
    LogKey,
    Note,
    Signer,
    decode,
    encode,
)

# Room for the longest proof and some thirty ML-DSA lines.
MAX_BODY_BYTES = 128 * 2**10
_REQUEST = re.compile(rf"old ({SIZE_PATTERN})\n((?:[A-Za-z0-9+/]{{43}}=\n){{0,63}})\n(.+)", re.DOTALL)
_KEY_FILE = re.compile(rf"secure-memory witness 1\n({NAME_PATTERN})\n([0-9a-f]{{64}})\n")


@dataclass(frozen=True, slots=True)
class Submission:
    """The body of an `add-checkpoint` request."""

    old_size: int
    proof: list[bytes]
    unverified_note: str

    def __bytes__(self) -> bytes:
        return "\n".join([f"old {self.old_size}", *map(encode, self.proof), "", self.unverified_note]).encode()

    @classmethod
    def parse(cls, body: bytes) -> "Submission":
        if not (match := _REQUEST.fullmatch(body.decode(errors="replace"))):
            raise VerificationFailed("This is not an add-checkpoint request.")
        return cls(int(match[1]), [decode(line) for line in match[2].split()], match[3])


@dataclass(frozen=True, slots=True)
class Reply:
    status: HTTPStatus
    text: str
    content_type: str = "text/plain; charset=utf-8"


def witness_key(state_directory: files.StrPath, *, name: str) -> str:
    """The key by which a policy and a verifier know this witness. The first call makes it."""
    return str(_signer(Path(state_directory), name).key)


def _signer(directory: Path, name: str) -> Signer:
    if not re.fullmatch(NAME_PATTERN, name):
        raise InvalidInput("A witness's name is up to 255 printable ASCII characters, with no space and no plus sign.")
    path = directory / "witness.key"
    with files.named_os_errors():
        if not directory.is_dir():
            files.make_private_directory(directory)
        with files.Lock(directory / "lock"):
            if not path.exists():
                files.write_atomically(path, f"secure-memory witness 1\n{name}\n{sealing.new_key().hex()}\n".encode())
            match = _KEY_FILE.fullmatch(path.read_bytes().decode(errors="replace"))
    if not match:
        raise UnreadableFile(f"{path} is not a witness's private key.")
    # A cosignature does not cover its signer's name, so one key must never serve two names.
    if match[1] != name:
        raise InvalidInput(f"This directory belongs to the witness {match[1]}.")
    return Signer(name, COSIGNATURE, bytes.fromhex(match[2]))


class Witness:
    """Keeps the last checkpoint of each generation of each log in a file. Threads and processes may share them."""

    def __init__(self, state_directory: files.StrPath, log_keys: Iterable[str], *, name: str) -> None:
        keys = {LogKey.parse(text) for text in log_keys}
        self._logs = {key.ed25519.name: key for key in keys}
        if not keys or len(self._logs) < len(keys):
            raise InvalidInput("A witness needs at least one log, and exactly one key for each.")
        self._directory = Path(state_directory)
        self._signer = _signer(self._directory, name)
        for key in keys:
            with files.named_os_errors():
                files.make_private_directory(self._folder(key))
            self._last_cosigned(key)

    def add_checkpoint(self, body: bytes) -> Reply:
        """Answer a request. Raises only if the witness's own state cannot be read or saved."""
        try:
            submission = Submission.parse(body)
            origin = submission.unverified_note.partition("\n")[0]
            key = self._logs.get(origin.rpartition("/")[0])
            if not key or not key.owns(origin):
                return Reply(HTTPStatus.NOT_FOUND, "This witness does not know the log.\n")
            Note.parse(submission.unverified_note)
        except VerificationFailed as failure:
            return Reply(HTTPStatus.BAD_REQUEST, f"{failure}\n")
        try:
            checkpoint = key.verify(submission.unverified_note)
        except VerificationFailed as failure:
            return Reply(HTTPStatus.FORBIDDEN, f"{failure}\n")
        if submission.old_size > checkpoint.size:
            return Reply(HTTPStatus.BAD_REQUEST, "The old size is larger than the checkpoint's.\n")
        # Comparing and saving are one step, or a slow request could put an older checkpoint back.
        with files.Lock(self._folder(key) / "lock"):
            return self._advance(key, submission, checkpoint)

    def _advance(self, key: LogKey, submission: Submission, checkpoint: Checkpoint) -> Reply:
        last = self._last_cosigned(key)
        if last and checkpoint.generation < last.generation:
            return _inconsistent(checkpoint, "A later generation of this log has been cosigned.")
        held = last if last and last.origin == checkpoint.origin else None
        held_size = held.size if held else 0
        if submission.old_size != held_size:
            return Reply(HTTPStatus.CONFLICT, f"{held_size}\n", "text/x.tlog.size")
        if not _extends(checkpoint, held, submission.proof):
            return _inconsistent(checkpoint, "The checkpoint does not extend the last one cosigned.")
        # Saved even when unchanged: the request that wrote the file may have died before syncing its directory.
        path = self._folder(key) / f"{checkpoint.generation}.checkpoint"
        files.write_atomically(path, submission.unverified_note.encode())
        if not held and checkpoint.generation > 1:
            before = {"last_generation": last.generation, "last_size": last.size} if last else {}
            log.warning("witness.new_generation", origin=checkpoint.origin, size=checkpoint.size, **before)
        return Reply(HTTPStatus.OK, self._signer.signature_line(checkpoint, int(clock.now().timestamp())))

    def _folder(self, key: LogKey) -> Path:
        return self._directory / sha256(key.ed25519.name.encode()).hexdigest()[:32]

    def _last_cosigned(self, key: LogKey) -> Checkpoint | None:
        with files.named_os_errors():
            kept = [path for path in self._folder(key).iterdir() if re.fullmatch(r"[0-9]+\.checkpoint", path.name)]
            if not kept:
                return None
            path = max(kept, key=lambda path: int(path.stem))
            note = path.read_bytes().decode(errors="replace")
        try:
            return key.verify(note)
        except VerificationFailed:
            raise UnreadableFile(f"{path} is not a checkpoint of its log.") from None


def _extends(checkpoint: Checkpoint, held: Checkpoint | None, proof: list[bytes]) -> bool:
    if not held or not held.size:
        return not proof and (checkpoint.size > 0 or checkpoint.root == merkle.EMPTY_ROOT)
    try:
        merkle.verify_consistency(held.size, held.root, checkpoint.size, checkpoint.root, proof)
    except VerificationFailed:
        return False
    return True


def _inconsistent(checkpoint: Checkpoint, cause: str) -> Reply:
    root = encode(checkpoint.root)
    log.warning("witness.refused", cause=cause, origin=checkpoint.origin, size=checkpoint.size, root=root)
    return Reply(HTTPStatus.UNPROCESSABLE_ENTITY, f"{cause}\n")
