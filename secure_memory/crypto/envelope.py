"""Envelopes: a store's keys and its user id, sealed to one epoch of a tenant."""

import hashlib
from dataclasses import dataclass, field

from secure_memory.crypto import hybrid
from secure_memory.crypto.sealing import KEY_BYTES, NotAuthentic, Part, derive, frame, mac

_VERSION = b"\x01"
_PADDING_BYTES = 64


@dataclass(frozen=True, slots=True)
class StoreSecrets:
    store_key: bytes = field(repr=False)
    audit_key: bytes = field(repr=False)
    user: str = field(repr=False)


class EpochKey:
    """All that follows from one epoch's seed. The public key is never stored, so it cannot be replaced."""

    def __init__(self, number: int, seed: bytes) -> None:
        self.number = number
        self._pair = hybrid.key_from_seed(seed)
        self._lookup_key = derive(seed, "lookup")
        self.key_id = hashlib.sha256(self._pair.public).digest()[:8]
        self._header = _VERSION + hybrid.SUITE_ID + self.key_id

    def lookup(self, user: str) -> bytes:
        """The value by which a person is found while this epoch lasts."""
        return mac(self._lookup_key, "user", user)

    def seal(self, secrets: StoreSecrets, *place: Part) -> bytes:
        # An id never holds NUL, and the padding hides its length.
        user = secrets.user.encode()
        padded = user + bytes(-len(user) % _PADDING_BYTES)
        return self._header + self._pair.encrypt(secrets.store_key + secrets.audit_key + padded, self._info(place))

    def open(self, envelope: bytes, *place: Part) -> StoreSecrets:
        if not envelope.startswith(self._header):
            raise NotAuthentic
        plain = self._pair.decrypt(envelope[len(self._header) :], self._info(place))
        user = plain[2 * KEY_BYTES :].rstrip(b"\0").decode()
        return StoreSecrets(plain[:KEY_BYTES], plain[KEY_BYTES : 2 * KEY_BYTES], user)

    def _info(self, place: tuple[Part, ...]) -> bytes:
        return frame("secure-memory", "envelope", self._header, *place)
