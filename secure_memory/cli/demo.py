"""A tour of a temporary vault, in which every line is the result of a check."""

import re
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import typer
from rich.text import Text

from secure_memory import Memory, Vault, VaultError, verify_export, verify_receipt
from secure_memory.cli import output
from secure_memory.errors import Erased, VerificationFailed
from secure_memory.verify.verifier import EVENTS_FILE

commands = typer.Typer()

_OLD, _NEW = "I live in Graz.", "I have moved to Linz."
_TENANT, _SESSION = "demo", "monday-call"
_ALICE, _BOB = "alice@example.org", "bob@example.org"
_CONVERSATIONS = {
    _ALICE: [
        ("user", "We are moving the shop to Rotterdam in September."),
        ("assistant", "Noted. Does anything else change?"),
        ("user", "Our payments now go through Adyen."),
        ("assistant", "Then I will draft the notice to your customers."),
    ],
    _BOB: [
        ("user", _OLD),
        ("user", "I am allergic to penicillin."),
        ("assistant", "I will mention that when I book your appointment."),
        ("user", "Thursday mornings suit me best."),
        ("user", _NEW),
    ],
}
_QUESTION, _ANSWER = "Which payment firm?", _CONVERSATIONS[_ALICE][2][1]


@dataclass(frozen=True, slots=True)
class Check:
    name: str
    passed: bool
    detail: str


@commands.command()
def demo() -> None:
    """Store, recall, erase and verify in a temporary vault.

    Every line is the result of a real check, and one that fails gives exit 1. The demo uses no network, ignores your
    own vault and leaves nothing behind.
    """
    checks = []
    for check in _run():
        checks.append(check)
        name = Text(f"{check.name:<9}", "bold")
        output.show(output.verdict(check.passed, name, check.detail))
    failed = sum(not check.passed for check in checks)
    verdict = f"{failed} of {len(checks)} checks failed." if failed else f"All {len(checks)} checks passed."
    summary = Text(f"\n{verdict}", "bold red" if failed else "bold green")
    output.report({"passed": not failed, "checks": checks}, summary, passed=not failed)


def _run() -> Iterator[Check]:
    with tempfile.TemporaryDirectory(prefix="secure-memory-demo-") as name:
        folder = Path(name)
        with Vault.create(folder / "vault", keyring=folder / "keys") as vault:
            try:
                yield from _tour(vault, folder)
            except VaultError as error:
                yield Check("Stopped", False, f"{error} ({error.code})")
    yield Check("Clean up", not folder.exists(), "The temporary vault and its keys are gone.")


def _tour(vault: Vault, folder: Path) -> Iterator[Check]:
    vault.create_tenant(_TENANT)
    alice, bob = vault.memory(_TENANT, _ALICE), vault.memory(_TENANT, _BOB)
    alice.add_many(_SESSION, _said_by(_ALICE))
    bobs = bob.add_many(_SESSION, _said_by(_BOB)).ids
    yield Check(
        "Store",
        _read(alice) == _said_by(_ALICE) and _read(bob) == _said_by(_BOB),
        f"Alice's {len(_said_by(_ALICE))} messages and Bob's {len(_said_by(_BOB))} read back exactly as sent.",
    )
    stores = _store_files(vault)
    yield Check(
        "Separate",
        len(stores) == len(_CONVERSATIONS) and not bob.recall(_QUESTION),
        "Each has an encrypted file, and Bob cannot recall Alice's words.",
    )
    best = next((hit.text for hit in alice.recall(_QUESTION)), "")
    yield Check("Recall", best == _ANSWER, f'"{_QUESTION}" finds "{best}"')
    bob.remember(_OLD, key="home", message_ids=bobs[:1])
    bob.remember(_NEW, key="home", message_ids=bobs[-1:])
    homes = bob.recall("Where do I live?")
    yield Check(
        "Change",
        [hit.text for hit in homes[:1]] == [_NEW] and [hit.text for hit in homes if hit.outdated_by] == [_OLD],
        f'"{_NEW}" comes first, and outdates "{_OLD}"',
    )
    yield _scan(folder)

    key, before = vault.audit.key(_TENANT), vault.audit.checkpoint(_TENANT)
    receipt = vault.erase(_TENANT, _ALICE)
    yield Check(
        "Erase",
        _raised(Erased, lambda: _read(alice)) is not None
        and not vault.memory(_TENANT, _ALICE).recall(_QUESTION)
        and len(stores - _store_files(vault)) == 1,
        "Alice's file is gone, her handle is refused, recall finds nothing.",
    )
    yield Check("Keep", _read(bob) == _said_by(_BOB), "Bob's conversation is intact.")
    erased = verify_receipt(receipt.to_json(), key).counts["archive"]
    yield Check(
        "Receipt",
        erased == len(_said_by(_ALICE)) and _ALICE not in receipt.to_json(),
        f"Signed with Ed25519 and ML-DSA: {erased} messages erased, no one named.",
    )

    export = folder / "export"
    size = vault.audit.export(_TENANT, export)
    yield Check(
        "Audit",
        verify_export(export, key, since=before).size == size,
        f"All {size} events verify against a checkpoint from before the erasure.",
    )
    edited = _disguise_a_recall(export / EVENTS_FILE)
    caught = _raised(VerificationFailed, lambda: verify_export(export, key))
    yield Check(
        "Tamper",
        isinstance(caught, VerificationFailed) and (caught.damage, caught.event) == ("edit", edited),
        f"We alter event {edited}. The verifier says: {caught or 'nothing.'}",
    )


def _said_by(user: str) -> list[dict[str, str]]:
    return [{"role": role, "content": text} for role, text in _CONVERSATIONS[user]]


def _read(memory: Memory) -> list[dict[str, str]]:
    return [message.raw for message in memory.messages(_SESSION)]


def _store_files(vault: Vault) -> set[Path]:
    return set(vault.path.glob("stores/*/*.db"))


def _raised(kind: type[VaultError], attempt: Callable[[], object]) -> VaultError | None:
    try:
        attempt()
    except kind as error:
        return error
    return None


def _scan(folder: Path) -> Check:
    """Search the open vault and its keyring, file names and write-ahead logs included."""
    texts = [text for conversation in _CONVERSATIONS.values() for _, text in conversation]
    # An index would hold single words. Short ones could turn up by chance, or as a field's name.
    words = re.findall(r"\w{9,}", " ".join(texts))
    needles = {text.lower().encode() for text in (*texts, *words, *_CONVERSATIONS, _SESSION, _QUESTION)}
    paths = [path for path in folder.rglob("*") if path.is_file()]
    contents = [(bytes(path.relative_to(folder)) + path.read_bytes()).lower() for path in paths]
    found = sum(any(needle in content for content in contents) for needle in needles)
    detail = f"{found or 'None'} of {len(needles)} texts, words and ids can be read in the {len(paths)} files on disk."
    return Check("Encrypt", bool(paths) and not found, detail)


def _disguise_a_recall(events: Path) -> int:
    """Make one read look like something else, and return its event's number."""
    before, _, after = events.read_bytes().partition(b'"action":"recall"')
    events.write_bytes(before + b'"action":"store.flush"' + after)
    return before.count(b"\n")
