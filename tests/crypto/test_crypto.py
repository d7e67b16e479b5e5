import ctypes
import json
import os
import subprocess
import sys

import pytest
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import hpke
from cryptography.hazmat.primitives.ciphers.aead import ChaCha20Poly1305
from support import DATA, needs_data, reopen, said, texts

from secure_memory import Vault, errors
from secure_memory.crypto import hybrid, mlkem, sealing
from secure_memory.crypto.envelope import EpochKey, StoreSecrets

needs_liboqs = pytest.mark.skipif(not mlkem.liboqs(), reason="liboqs is not installed")
each_backend = pytest.mark.parametrize(
    "lattice", [mlkem.CryptographyKey, pytest.param(mlkem.LiboqsKey, marks=needs_liboqs)]
)
unhex = bytes.fromhex


def vectors(name):
    return json.loads((DATA / "vectors" / name).read_text())


def composed(lattice, seed):
    lattice_seed, curve = hybrid.expand_seed(seed)
    return hybrid.ComposedKey(lattice(lattice_seed), curve)


def native(seed):
    lattice_seed, curve = hybrid.expand_seed(seed)
    return hybrid.NativeKey(mlkem.CryptographyKey(lattice_seed), curve)


@needs_data
@each_backend
def test_ml_kem_key_generation_vectors(lattice):
    cases = vectors("ml-kem-768-keygen.json")["testGroups"][0]["tests"]
    assert len(cases) == 25
    for case in cases:
        key = lattice(unhex(case["d"] + case["z"]))
        assert key.public == unhex(case["ek"])
        secret, ciphertext = key.encapsulate()
        assert key.decapsulate(ciphertext) == secret


@needs_data
@needs_liboqs
def test_ml_kem_encapsulation_and_decapsulation_vectors():
    """Only liboqs takes an expanded private key, or the randomness of an encapsulation."""
    encapsulation, decapsulation = vectors("ml-kem-768-encap-decap.json")["testGroups"]
    cases = encapsulation["tests"] + [case | {"dk": decapsulation["dk"]} for case in decapsulation["tests"]]
    assert len(cases) == 35
    for case in cases:
        with mlkem.liboqs().KeyEncapsulation("ML-KEM-768", unhex(case["dk"])) as kem:
            assert kem.decap_secret(unhex(case["c"])) == unhex(case["k"])
    for case in encapsulation["tests"]:
        ciphertext, secret = ctypes.create_string_buffer(1088), ctypes.create_string_buffer(32)
        mlkem.liboqs().native().OQS_KEM_ml_kem_768_encaps_derand(
            ciphertext, secret, unhex(case["ek"]), unhex(case["m"])
        )
        assert (ciphertext.raw, secret.raw) == (unhex(case["c"]), unhex(case["k"]))


@needs_data
@each_backend
def test_x_wing_vectors(lattice):
    cases = vectors("x-wing.json")
    assert len(cases) == 3
    for case in cases:
        key = composed(lattice, unhex(case["sk"]))
        assert key.public == native(unhex(case["sk"])).public == unhex(case["pk"])
        assert key.decapsulate(unhex(case["ct"])) == unhex(case["ss"])


@needs_data
@each_backend
def test_hpke_vector_through_the_composition(lattice):
    [case] = vectors("hpke-x-wing.json")
    shared_secret = composed(lattice, unhex(case["skRm"])).decapsulate(unhex(case["enc"]))
    key, nonce = hybrid.key_schedule(unhex("647a00010003"), shared_secret, unhex(case["info"]))
    assert (shared_secret.hex(), key.hex(), nonce.hex()) == (case["shared_secret"], case["key"], case["base_nonce"])
    for message in case["encryptions"]:
        plaintext = ChaCha20Poly1305(key).decrypt(unhex(message["nonce"]), unhex(message["ct"]), unhex(message["aad"]))
        assert plaintext == unhex(message["pt"])


@needs_data
def test_hpke_vector_through_cryptographys_own_suite():
    from cryptography.hazmat.bindings._rust import openssl

    [case] = vectors("hpke-x-wing.json")
    suite = hpke.Suite(hpke.KEM.MLKEM768_X25519, hpke.KDF.HKDF_SHA256, hpke.AEAD.CHACHA20_POLY1305)
    first, key = case["encryptions"][0], native(unhex(case["skRm"]))._private
    opened = openssl.hpke._decrypt_with_aad(
        suite, unhex(case["enc"] + first["ct"]), key, unhex(case["info"]), unhex(first["aad"])
    )
    assert opened == unhex(first["pt"])


@each_backend
def test_the_composition_and_the_native_suite_open_each_other(lattice):
    for number in range(20):
        seed, text = bytes([number]) * 32, bytes(range(number))
        ours, theirs = composed(lattice, seed), native(seed)
        assert theirs.decrypt(ours.encrypt(text, b"info"), b"info") == text
        assert ours.decrypt(theirs.encrypt(text, b"info"), b"info") == text


@each_backend
@pytest.mark.parametrize("length", [0, 1, 1087, 1088, 1119, 1120, 1135])
def test_a_short_ciphertext_is_refused_and_never_padded(lattice, length):
    key = composed(lattice, bytes(32))
    for pair in (key, native(bytes(32))):
        with pytest.raises(sealing.NotAuthentic):
            pair.decrypt(key.encrypt(b"", b"")[:length], b"")
    with pytest.raises(sealing.NotAuthentic):
        lattice(bytes(64)).decapsulate(bytes(1087))


def test_an_envelope_opens_only_whole_and_in_its_place():
    epoch, secrets = EpochKey(1, bytes(32)), StoreSecrets(b"s" * 32, b"a" * 32, "Zoë")
    envelope = epoch.seal(secrets, "vault", "store", 1)
    assert epoch.open(envelope, "vault", "store", 1) == secrets
    assert envelope[:15] == unhex("01 647a 0001 0002") + epoch.key_id
    flipped = [envelope[:at] + bytes([envelope[at] ^ 1]) + envelope[at + 1 :] for at in range(0, len(envelope), 7)]
    attempts = [(epoch, bad, ("vault", "store", 1)) for bad in flipped]
    attempts += [(epoch, envelope, ("vault", "store", 2)), (epoch, envelope, ("vaults", "tore", 1))]
    for key, sealed, place in [*attempts, (EpochKey(1, b"x" * 32), envelope, ("vault", "store", 1))]:
        with pytest.raises(sealing.NotAuthentic):
            key.open(sealed, *place)


def test_a_sealed_field_never_repeats_and_opens_only_in_its_place():
    key = sealing.new_key()
    sealed = sealing.seal(key, b"text", "journal", "store", 7)
    assert sealed != sealing.seal(key, b"text", "journal", "store", 7)
    assert sealing.unseal(key, sealed, "journal", "store", 7) == b"text"
    for bad, position in [(sealed, 8), (b"", 7), (b"\x02" + sealed[1:], 7), (sealed[:-1], 7)]:
        with pytest.raises(sealing.NotAuthentic):
            sealing.unseal(key, bad, "journal", "store", position)


@needs_liboqs
@pytest.mark.parametrize(("maker", "reader"), [("liboqs", "cryptography"), ("cryptography", "liboqs")])
def test_a_vault_made_with_one_back_end_opens_with_the_other(tmp_path, monkeypatch, maker, reader):
    monkeypatch.setenv(mlkem.SETTING, maker)
    with Vault.create(tmp_path / "vault", keyring=tmp_path / "keys") as vault:
        vault.create_tenant("acme")
        vault.memory("acme", "alice").add("s1", said("hello"))
    monkeypatch.setenv(mlkem.SETTING, reader)
    with reopen(vault) as again:
        assert (mlkem.backend(), texts(again.memory("acme", "alice"))) == (reader, ["hello"])


@pytest.mark.parametrize("setting", ["auto", "liboqs", "cryptography"])
def test_without_any_ml_kem_nothing_is_created(tmp_path, monkeypatch, setting):
    def unsupported(_):
        raise UnsupportedAlgorithm("absent")

    monkeypatch.setenv(mlkem.SETTING, setting)
    monkeypatch.setattr(mlkem, "liboqs", lambda: None)
    monkeypatch.setattr(mlkem.mlkem.MLKEM768PrivateKey, "from_seed_bytes", unsupported)
    with pytest.raises(errors.BackendUnavailable):
        Vault.create(tmp_path / "vault", keyring=tmp_path / "keys")
    assert not list(tmp_path.iterdir())


def test_looking_for_liboqs_spawns_fetches_and_prints_nothing(tmp_path):
    program = """
import os, sys
from secure_memory import Vault
seen = []
watched = ("subprocess.", "os.system", "os.exec", "os.posix_spawn", "os.fork", "socket.")
sys.addaudithook(lambda event, _: seen.append(event) if event.startswith(watched) else None)
with Vault.create("vault", keyring="keys") as vault:
    vault.create_tenant("acme")
    vault.memory("acme", "alice").add("s1", {"content": "hello"})
assert not seen and "PYOQS_VERSION" not in os.environ, seen
"""
    environment = {name: value for name, value in os.environ.items() if name != "PYOQS_VERSION"}
    for number, changes in enumerate([{}, {"OQS_INSTALL_PATH": str(tmp_path), mlkem.SETTING: "auto"}]):
        (home := tmp_path / str(number)).mkdir()
        run = subprocess.run([sys.executable, "-c", program], cwd=home, env=environment | changes, capture_output=True)
        assert (run.returncode, run.stdout, run.stderr) == (0, b"", b"")
