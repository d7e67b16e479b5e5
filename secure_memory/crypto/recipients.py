"""Sealing a file to a recipient's hybrid public key."""

import base64
import binascii
import re
from typing import NamedTuple

from cryptography.hazmat.primitives import hpke
from cryptography.hazmat.primitives.asymmetric.mlkem import MLKEM768PublicKey
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PublicKey

from secure_memory.crypto import hybrid
from secure_memory.crypto.sealing import KEY_BYTES, NotAuthentic, new_key, seal, unseal
from secure_memory.errors import InvalidInput, NewerFormat, UnreadableFile

_PUBLIC, _PRIVATE = "secure-memory-recipient-1:", "SECURE-MEMORY-SECRET-1:"
_HEADER = b"secure-memory sealed 1\n"
_ANY_HEADER = re.compile(rb"secure-memory sealed ([0-9]{1,4})\b")
_PUBLIC_BYTES, _WRAPPED_BYTES, _CHUNK_BYTES, _SEAL_OVERHEAD = 1216, 1168, 2**20, 41


class RecipientKeys(NamedTuple):
    secret: str
    public: str


def new_recipient() -> RecipientKeys:
    """A secret key, and the public key to which an export can be sealed."""
    seed = new_key()
    public = hybrid.key_from_seed(seed).public
    return RecipientKeys(_PRIVATE + base64.b64encode(seed).decode(), _PUBLIC + base64.b64encode(public).decode())


def _decode(text: object, prefix: str, length: int) -> bytes:
    compact = "".join(text.split()) if isinstance(text, str) else ""
    try:
        data = base64.b64decode(compact.removeprefix(prefix), validate=True)
    except (binascii.Error, ValueError):
        data = b""
    if not compact.startswith(prefix) or len(data) != length:
        raise InvalidInput(f"This is not a key that begins with `{prefix}`.")
    return data


class Recipient:
    def __init__(self, public_key: str) -> None:
        public, self._key = _decode(public_key, _PUBLIC, _PUBLIC_BYTES), new_key()
        suite = hpke.Suite(hpke.KEM.MLKEM768_X25519, hpke.KDF.HKDF_SHA256, hpke.AEAD.AES_256_GCM)
        try:
            halves = MLKEM768PublicKey.from_public_bytes(public[:-32]), X25519PublicKey.from_public_bytes(public[-32:])
            self._wrapped = suite.encrypt(self._key, hpke.MLKEM768X25519PublicKey(*halves), info=_HEADER)
        except ValueError:
            raise InvalidInput("The recipient's key is damaged.") from None

    def seal(self, data: bytes) -> bytes:
        starts = range(0, len(data) or 1, _CHUNK_BYTES)
        chunks = (
            seal(self._key, data[at : at + _CHUNK_BYTES], "export", n, len(starts)) for n, at in enumerate(starts)
        )
        return b"".join([_HEADER, self._wrapped, *chunks])


def open_sealed(sealed: bytes, secret_key: str) -> bytes:
    """Open an export that was sealed to this key's public half. Raises UnreadableFile."""
    if (header := _ANY_HEADER.match(sealed)) and int(header[1]) > 1:
        raise NewerFormat("The file was sealed by a newer version.")
    pair, body = hybrid.key_from_seed(_decode(secret_key, _PRIVATE, KEY_BYTES)), len(_HEADER) + _WRAPPED_BYTES
    starts = range(body, len(sealed), size := _CHUNK_BYTES + _SEAL_OVERHEAD)
    try:
        if not sealed.startswith(_HEADER) or not starts:
            raise NotAuthentic
        key = pair.decrypt(sealed[len(_HEADER) : body], _HEADER)
        return b"".join(unseal(key, sealed[at : at + size], "export", n, len(starts)) for n, at in enumerate(starts))
    except NotAuthentic:
        raise UnreadableFile("The file was not sealed to this key, or has been altered.") from None
