"""ML-KEM-768 from liboqs where it is installed, otherwise from `cryptography`."""

import ctypes
import functools
import logging
import os
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric import mlkem

from secure_memory._base.inputs import check_choice
from secure_memory.crypto.sealing import NotAuthentic
from secure_memory.errors import BackendUnavailable

SETTING = "SECURE_MEMORY_MLKEM"
SEED_BYTES = 64
CIPHERTEXT_BYTES = 1088


class MlKemKey(Protocol):
    """A key pair made from a 64-byte seed."""

    public: bytes

    def encapsulate(self) -> tuple[bytes, bytes]:
        """Return a new shared secret and its ciphertext."""

    def decapsulate(self, ciphertext: bytes) -> bytes: ...


class CryptographyKey:
    def __init__(self, seed: bytes) -> None:
        self.private = mlkem.MLKEM768PrivateKey.from_seed_bytes(seed)
        self.public = self.private.public_key().public_bytes_raw()

    def encapsulate(self) -> tuple[bytes, bytes]:
        return self.private.public_key().encapsulate()

    def decapsulate(self, ciphertext: bytes) -> bytes:
        _check_length(ciphertext, CIPHERTEXT_BYTES)
        return self.private.decapsulate(ciphertext)


class LiboqsKey:
    def __init__(self, seed: bytes) -> None:
        _check_length(seed, SEED_BYTES)
        self._kem = liboqs().KeyEncapsulation("ML-KEM-768")
        self.public: bytes = self._kem.generate_keypair_seed(seed)

    def encapsulate(self) -> tuple[bytes, bytes]:
        ciphertext, secret = self._kem.encap_secret(self.public)
        return secret, ciphertext

    def decapsulate(self, ciphertext: bytes) -> bytes:
        _check_length(ciphertext, CIPHERTEXT_BYTES)
        return bytes(self._kem.decap_secret(ciphertext))

    def __del__(self) -> None:
        if hasattr(self, "_kem"):
            self._kem.free()


def _check_length(value: bytes, length: int) -> None:
    # liboqs-python would pad a short value with zeros.
    if len(value) != length:
        raise NotAuthentic


def _installed_library() -> str | None:
    """Ask the dynamic loader itself: `ctypes.util.find_library` would run ldconfig and a compiler."""
    prefix = Path(os.environ.get("OQS_INSTALL_PATH") or os.path.expanduser("~/_oqs"))  # noqa: PTH111
    names = ["liboqs.so", "liboqs.dylib"]
    paths = [str(prefix / folder / name) for folder in ("lib", "lib64") for name in names]
    for candidate in (*paths, *names, *(f"liboqs.so.{version}" for version in range(12, 7, -1))):
        with suppress(OSError):
            ctypes.CDLL(candidate)
            return candidate
    return None


@functools.cache
def liboqs() -> Any:
    """The `oqs` module, or None where the C library is missing or was built without ML-KEM-768."""
    if not (library := _installed_library()):
        return None
    from unittest.mock import patch

    # Left alone, the import logs to stdout, searches by running programs, and clones and builds what it misses.
    logging.getLogger("oqs.oqs").disabled = True
    with (
        patch.dict(os.environ, PYOQS_VERSION="never-download"),
        patch("ctypes.util.find_library", return_value=library),
        warnings.catch_warnings(action="ignore"),
        suppress(Exception, SystemExit),
    ):
        import oqs

        return oqs if oqs.is_kem_enabled("ML-KEM-768") else None
    return None


def openssl_version() -> str:
    """Of the copy that `cryptography` uses."""
    from cryptography.hazmat.backends.openssl import backend

    return backend.openssl_version_text()


def backend() -> str:
    """Name the back end in use, or raise BackendUnavailable."""
    wanted = check_choice(os.environ.get(SETTING) or "auto", SETTING, ("auto", "liboqs", "cryptography"))
    if wanted != "cryptography" and liboqs():
        return "liboqs"
    if wanted == "liboqs":
        raise BackendUnavailable(f"{SETTING} demands liboqs, and no liboqs with ML-KEM-768 is installed.")
    try:
        mlkem.MLKEM768PrivateKey.from_seed_bytes(bytes(SEED_BYTES))
    except UnsupportedAlgorithm:
        raise BackendUnavailable from None
    return "cryptography"
