"""Erasure receipts: their form, their signatures and their offline check."""

import json
from collections.abc import Iterable
from hashlib import sha256
from typing import Any, Literal

import orjson
from pydantic import BaseModel, ConfigDict, ValidationError

from secure_memory.errors import NewerFormat, VerificationFailed
from secure_memory.verify import merkle
from secure_memory.verify.checkpoints import LogKey, Signer, decode, encode
from secure_memory.verify.events import canonical

_VERSION = 1
OUT_OF_REACH = [
    "Copies of the keyring that were made before the keys were retired.",
    "The agent platform's own transcripts, and what a model provider keeps.",
    "Earlier exports, and whatever was recalled before the erasure.",
]


def sign_document(kind: str, document: dict[str, Any], signers: Iterable[Signer]) -> dict[str, Any]:
    message = _signed_bytes(kind, document)
    return document | {"signatures": [encode(signer.sign(message)) for signer in signers]}


def verify_document(kind: str, text: str | bytes, key: LogKey) -> dict[str, Any]:
    """Check both signatures of a signed JSON document, and return it."""
    try:
        document = orjson.loads(text)
        # Readers disagree on which of two equal names counts, and orjson cannot report them.
        json.loads(text, object_pairs_hook=_refuse_repeats)
        signatures = document["signatures"]
        classical, lattice = map(decode, signatures if isinstance(signatures, list) else ())
        message = _signed_bytes(kind, {name: value for name, value in document.items() if name != "signatures"})
    except (ValueError, TypeError, KeyError, RecursionError):
        raise VerificationFailed(f"This is not a signed {kind}.") from None
    key.ed25519.verify(classical, message)
    key.ml_dsa.verify(lattice, message)
    if isinstance(version := document.get("version"), int) and version > _VERSION:
        raise NewerFormat(f"The {kind} was written by a newer version.")
    return dict(document)


def _refuse_repeats(members: list[tuple[str, Any]]) -> None:
    if len(dict(members)) < len(members):
        raise ValueError


def _signed_bytes(kind: str, document: dict[str, Any]) -> bytes:
    # No checkpoint starts like this, since an origin has no space.
    return f"secure-memory {kind}\n".encode() + canonical(document)


def facts_digest(facts: dict[str, Any]) -> str:
    """Binds an event to a receipt's unchanging facts, without showing them in the log."""
    return sha256(canonical(facts)).hexdigest()


class Receipt(BaseModel):
    """Signed proof of an erasure. It names no person.

    An erasure is `effective` at once, and `final` when every key epoch up to `last_epoch` has been retired.
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    version: Literal[1]
    id: str
    tenant: str
    scope: Literal["person", "purpose", "items", "tenant"]
    purpose: str | None
    erased_at: str
    stores: int
    uncounted_stores: int
    counts: dict[str, int]
    kept: list[str]
    last_epoch: int
    production: bool
    state: Literal["effective", "final"]
    issued_at: str
    out_of_reach: list[str]
    event: str
    inclusion_proof: list[str]
    checkpoint: str
    signatures: list[str]

    def to_json(self) -> str:
        return self.model_dump_json(indent=2) + "\n"


class _ErasureEvent(BaseModel):
    seq: int
    detail: dict[str, Any]


FACTS = {"id", "scope", "purpose", "stores", "uncounted_stores", "counts", "kept", "last_epoch", "production"}


def verify_receipt(receipt: str | bytes, key: str) -> Receipt:
    """Check a receipt's JSON against the text of `audit key`, with no vault. Raises VerificationFailed."""
    log_key = LogKey.parse(key)
    # 1. Both signatures cover every field.
    document = verify_document("receipt", receipt, log_key)
    try:
        checked = Receipt.model_validate(document)
        event = _ErasureEvent.model_validate_json(checked.event)
    except ValidationError:
        raise VerificationFailed("The receipt has a form that this version does not know.") from None
    # 2. The event is in the log that the checkpoint signs.
    checkpoint = log_key.verify(checked.checkpoint)
    proof = [decode(step) for step in checked.inclusion_proof]
    leaf = merkle.leaf_hash(checked.event.encode())
    merkle.verify_inclusion(leaf, event.seq, checkpoint.size, proof, checkpoint.root)
    # 3. That event is this erasure's.
    if event.detail.get("facts") != facts_digest(checked.model_dump(include=FACTS)):
        raise VerificationFailed("The receipt's event records another erasure.", damage="edit")
    return checked
