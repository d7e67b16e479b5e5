"""Symmetric building blocks: framing, key derivation, MACs and sealed fields."""

import hmac
import os

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.argon2 import Argon2id
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

KEY_BYTES = 32
_VERSION = b"\x01"
_SALT_BYTES = 24
# Each key that `seal` derives encrypts once, so the nonce need not vary.
_NONCE = bytes(12)
_SHA256 = SHA256()

Part = bytes | str | int


class NotAuthentic(Exception):
    """A ciphertext or signature fails. Callers know what it was, and raise the named error."""


def new_key() -> bytes:
    return os.urandom(KEY_BYTES)


def new_id() -> str:
    return os.urandom(16).hex()


def frame(*parts: Part) -> bytes:
    """Join values, each behind its length, so that no two lists give the same bytes. Numbers go in decimal."""
    encoded = [part if isinstance(part, bytes) else str(part).encode() for part in parts]
    return b"".join([len(part).to_bytes(4) + part for part in encoded])


def derive(key: bytes, *context: Part, salt: bytes | None = None) -> bytes:
    return HKDF(_SHA256, KEY_BYTES, salt, frame("secure-memory", *context)).derive(key)


def mac(key: bytes, *parts: Part) -> bytes:
    return hmac.digest(key, frame("secure-memory", *parts), "sha256")


def seal(key: bytes, plaintext: bytes, *place: Part) -> bytes:
    """Encrypt for one place, whose first part is a label. The result opens nowhere else."""
    salt = os.urandom(_SALT_BYTES)
    return _VERSION + salt + AESGCM(derive(key, *place, salt=salt)).encrypt(_NONCE, plaintext, _VERSION)


def unseal(key: bytes, sealed: bytes, *place: Part) -> bytes:
    version, salt, ciphertext = sealed[:1], sealed[1 : 1 + _SALT_BYTES], sealed[1 + _SALT_BYTES :]
    try:
        return AESGCM(derive(key, *place, salt=salt)).decrypt(_NONCE, ciphertext, version)
    except InvalidTag:
        raise NotAuthentic from None


def stretch(passphrase: bytes, salt: bytes, *, passes: int, lanes: int, memory_kib: int) -> bytes:
    argon2 = Argon2id(salt=salt, length=KEY_BYTES, iterations=passes, lanes=lanes, memory_cost=memory_kib)
    return argon2.derive(passphrase)
