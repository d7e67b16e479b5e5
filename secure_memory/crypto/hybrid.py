"""HPKE (RFC 9180, base mode) with X-Wing, HKDF-SHA256 and AES-256-GCM.

`cryptography` has the whole suite. liboqs has only ML-KEM, so X-Wing and the key schedule are composed around it here.
"""

import hashlib

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives import hpke
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF, HKDFExpand

from secure_memory.crypto import mlkem
from secure_memory.crypto.sealing import NotAuthentic

# The KEM, KDF and AEAD ids of the HPKE registry.
SUITE_ID = bytes.fromhex("647a 0001 0002")
_ENCAPSULATION_BYTES = mlkem.CIPHERTEXT_BYTES + 32
_XWING_LABEL = b"\\.//^\\"


def expand_seed(seed: bytes) -> tuple[bytes, X25519PrivateKey]:
    expanded = hashlib.shake_256(seed).digest(96)
    return expanded[:64], X25519PrivateKey.from_private_bytes(expanded[64:])


def key_schedule(suite_id: bytes, shared_secret: bytes, info: bytes) -> tuple[bytes, bytes]:
    """The AEAD key and first nonce of RFC 9180, section 5.1."""
    prefix = b"HPKE-v1HPKE" + suite_id

    def extract(salt: bytes, label: bytes, material: bytes) -> bytes:
        return HKDF.extract(SHA256(), salt, prefix + label + material)

    context = b"\x00" + extract(b"", b"psk_id_hash", b"") + extract(b"", b"info_hash", info)
    secret = extract(shared_secret, b"secret", b"")

    def expand(label: bytes, length: int) -> bytes:
        return HKDFExpand(SHA256(), length, length.to_bytes(2) + prefix + label + context).derive(secret)

    return expand(b"key", 32), expand(b"base_nonce", 12)


class ComposedKey:
    """An X-Wing key pair over any ML-KEM."""

    def __init__(self, lattice: mlkem.MlKemKey, curve: X25519PrivateKey) -> None:
        self._lattice, self._curve = lattice, curve
        self._curve_public = curve.public_key().public_bytes_raw()
        self.public = lattice.public + self._curve_public

    def _combine(self, lattice_secret: bytes, curve_secret: bytes, ephemeral: bytes) -> bytes:
        return hashlib.sha3_256(lattice_secret + curve_secret + ephemeral + self._curve_public + _XWING_LABEL).digest()

    def decapsulate(self, encapsulation: bytes) -> bytes:
        ciphertext, ephemeral = encapsulation[: mlkem.CIPHERTEXT_BYTES], encapsulation[mlkem.CIPHERTEXT_BYTES :]
        curve_secret = self._curve.exchange(X25519PublicKey.from_public_bytes(ephemeral))
        return self._combine(self._lattice.decapsulate(ciphertext), curve_secret, ephemeral)

    def encrypt(self, plaintext: bytes, info: bytes) -> bytes:
        lattice_secret, ciphertext = self._lattice.encapsulate()
        private = X25519PrivateKey.generate()
        ephemeral = private.public_key().public_bytes_raw()
        shared_secret = self._combine(lattice_secret, private.exchange(self._curve.public_key()), ephemeral)
        key, nonce = key_schedule(SUITE_ID, shared_secret, info)
        return ciphertext + ephemeral + AESGCM(key).encrypt(nonce, plaintext, b"")

    def decrypt(self, sealed: bytes, info: bytes) -> bytes:
        try:
            key, nonce = key_schedule(SUITE_ID, self.decapsulate(sealed[:_ENCAPSULATION_BYTES]), info)
            return AESGCM(key).decrypt(nonce, sealed[_ENCAPSULATION_BYTES:], b"")
        except (InvalidTag, ValueError):
            raise NotAuthentic from None


class NativeKey:
    """An X-Wing key pair in `cryptography`'s own HPKE."""

    def __init__(self, lattice: mlkem.CryptographyKey, curve: X25519PrivateKey) -> None:
        self._suite = hpke.Suite(hpke.KEM.MLKEM768_X25519, hpke.KDF.HKDF_SHA256, hpke.AEAD.AES_256_GCM)
        self._private = hpke.MLKEM768X25519PrivateKey(lattice.private, curve)
        self._public = self._private.public_key()
        self.public = lattice.public + curve.public_key().public_bytes_raw()

    def encrypt(self, plaintext: bytes, info: bytes) -> bytes:
        return self._suite.encrypt(plaintext, self._public, info=info)

    def decrypt(self, sealed: bytes, info: bytes) -> bytes:
        try:
            return self._suite.decrypt(sealed, self._private, info=info)
        except (InvalidTag, ValueError):
            raise NotAuthentic from None


def key_from_seed(seed: bytes) -> ComposedKey | NativeKey:
    lattice_seed, curve = expand_seed(seed)
    if mlkem.backend() == "liboqs":
        return ComposedKey(mlkem.LiboqsKey(lattice_seed), curve)
    return NativeKey(mlkem.CryptographyKey(lattice_seed), curve)
