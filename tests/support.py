"""What several test files share."""

import json
import tempfile
from pathlib import Path

import pytest

from secure_memory import Vault, verify_export

DATA = Path(__file__).parents[2] / "shared" / "data"
needs_data = pytest.mark.skipif(not DATA.is_dir(), reason="the test data in ../shared/data is absent")

TWO_PURPOSES = """
version = 1
name = "two"
default_purpose = "support"
[purposes.support]
description = "Answering customers."
[purposes.sales]
description = "Making offers."
"""


def said(text, role="user"):
    return {"role": role, "content": text}


def reopen(vault, **options):
    """Open the vault of the `vault` fixture again, beside or after it."""
    return Vault.open(vault.path, keyring=vault.path.parent / "keys", **options)


def texts(memory, session="s1"):
    return [message.raw["content"] for message in memory.messages(session)]


def store_files(vault):
    return sorted((vault.path / "stores").glob("*/*.db"))


def readable_in(directory, *needles):
    """The needles that stand in clear in any file or file name under a directory."""
    haystacks = [
        str(path.relative_to(directory)).encode() + (path.read_bytes() if path.is_file() else b"")
        for path in Path(directory).rglob("*")
    ]
    spellings = {needle: (needle.encode(), needle.encode("utf-16-le")) for needle in needles}
    return [needle for needle in needles if any(s in hay for hay in haystacks for s in spellings[needle])]


def verified_events(vault, tenant="acme", **options):
    with tempfile.TemporaryDirectory() as directory:
        vault.audit.export(tenant, directory)
        verify_export(directory, vault.audit.key(tenant), **options)
        return [json.loads(line) for line in Path(directory, "events.jsonl").read_text().splitlines()]


def use_policy(vault, text, tenant="acme"):
    path = vault.path.parent / "policy.toml"
    path.write_text(text)
    vault.set_policy(tenant, path)
