"""Ed25519 and ML-DSA-44 signatures over raw keys."""

from typing import Literal

from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from cryptography.hazmat.primitives.asymmetric.mldsa import MLDSA44PrivateKey, MLDSA44PublicKey

from secure_memory.crypto.sealing import NotAuthentic
from secure_memory.errors import BackendUnavailable

Algorithm = Literal["ed25519", "ml-dsa-44"]
_NO_MLDSA = "This build of cryptography has no ML-DSA."


class SigningKey:
    def __init__(self, algorithm: Algorithm, seed: bytes) -> None:
        load = Ed25519PrivateKey.from_private_bytes if algorithm == "ed25519" else MLDSA44PrivateKey.from_seed_bytes
        try:
            self._private: Ed25519PrivateKey | MLDSA44PrivateKey = load(seed)
        except UnsupportedAlgorithm:
            raise BackendUnavailable(_NO_MLDSA) from None
        self.public = self._private.public_key().public_bytes_raw()

    def sign(self, message: bytes) -> bytes:
        return self._private.sign(message)


def verify(algorithm: Algorithm, public: bytes, signature: bytes, message: bytes) -> None:
    try:
        if algorithm == "ed25519":
            Ed25519PublicKey.from_public_bytes(public).verify(signature, message)
        else:
            MLDSA44PublicKey.from_public_bytes(public).verify(signature, message)
    except (InvalidSignature, ValueError):
        raise NotAuthentic from None
    except UnsupportedAlgorithm:
        raise BackendUnavailable(_NO_MLDSA) from None
