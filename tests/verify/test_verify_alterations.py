"""Any change to an export is caught, but for the signature line of a key that the verifier does not know."""

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from made_logs import write_files
from support import said

from secure_memory import Vault, verify_export
from secure_memory.errors import VerificationFailed
from secure_memory.verify.checkpoints import COSIGNATURE, Note, Signer

WITNESS = Signer("witness.example", COSIGNATURE, bytes(32))


@pytest.fixture(scope="module", params=[0, 3], ids=["whole", "incremental"])
def export(request, tmp_path_factory):
    """A real vault's cosigned export, and the function that verifies a version of it."""
    home = tmp_path_factory.mktemp("altered")
    with Vault.create(home / "vault", keyring=home / "keys") as vault:
        vault.create_tenant("acme")
        memory = vault.memory("acme", "alice")
        for number in range(3):
            memory.add("s1", said(f"Message {number}."))
        key, since = vault.audit.key("acme"), vault.audit.checkpoint("acme") if request.param else None
        memory.recall("message")
        vault.erase("acme", "alice")
        vault.audit.export("acme", home / "export", first=request.param)
    files = {path.name: path.read_bytes() for path in sorted((home / "export").iterdir())}
    files["checkpoint"] += WITNESS.signature_line(Note.parse(files["checkpoint"].decode()).unverified, 5).encode()

    def verify(version):
        return verify_export(write_files(home / "export", version), key, since=since, witnesses=[str(WITNESS.key)])

    assert verify(files).first == request.param
    return files, verify


@st.composite
def alterations(draw, original):
    is_by_line = draw(st.booleans())
    parts = original.splitlines(keepends=True) if is_by_line else [bytes([byte]) for byte in original]
    fresh = st.binary(max_size=40).map(lambda data: data + b"\n") if is_by_line else st.binary(min_size=1, max_size=2)
    for _ in range(draw(st.integers(1, 3))):
        # Scaled, so that the draws do not depend on the file's length.
        here, there = (draw(st.integers(0, 9999)) * len(parts) // 10_000 for _ in range(2))
        match draw(st.sampled_from(["replace", "insert", "append", "copy", "move", "delete", "truncate"])):
            case "replace":
                parts[here : here + 1] = [draw(fresh)]
            case "insert":
                parts.insert(here, draw(fresh))
            case "append":
                parts.append(draw(fresh))
            case "copy":
                parts[here:here] = parts[there : there + 1]
            case "move" if parts:
                parts.insert(there, parts.pop(here))
            case "delete":
                del parts[here : here + 1]
            case "truncate":
                del parts[here:]
    return b"".join(parts)


def without_cosignature(data):
    return [line for line in data.splitlines(keepends=True) if not line.startswith(f"— {WITNESS.key.name} ".encode())]


@settings(max_examples=400)
@given(data=st.data())
def test_every_random_alteration_is_caught(export, data):
    files, verify = export
    name = data.draw(st.sampled_from(list(files)))
    altered = data.draw(alterations(files[name]))
    assume(altered != files[name])
    # Anyone may cosign, so a cosignature has no fixed place among the signature lines.
    is_reordered = sorted(altered.splitlines(True)) == sorted(files[name].splitlines(True))
    assume(not (is_reordered and without_cosignature(altered) == without_cosignature(files[name])))
    with pytest.raises(VerificationFailed):
        verify(files | {name: altered})


def test_a_flipped_bit_near_any_line_break_is_caught(export):
    files, verify = export
    for name, data in files.items():
        for place in range(len(data)):
            # Base64 has spare bits at its end, and a lax reader skips white space.
            if b"\n" in data[max(place - 1, 0) : place + 4]:
                with pytest.raises(VerificationFailed):
                    verify(files | {name: data[:place] + bytes([data[place] ^ 1]) + data[place + 1 :]})


def test_a_missing_file_is_caught(export):
    files, verify = export
    for missing in files:
        with pytest.raises(VerificationFailed):
            verify({name: data for name, data in files.items() if name != missing})


def test_the_line_of_an_unknown_key_may_be_added(export):
    files, verify = export
    assert verify(files | {"checkpoint": files["checkpoint"] + "— stranger AAAAAAAA\n".encode()}) == verify(files)
