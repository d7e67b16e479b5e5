"""The runbook's commands, run as the page gives them."""

import os
import re
import subprocess
from pathlib import Path

import pytest
from cli_support import ALICE
from support import said, store_files

from secure_memory._core.keys import providers

PAGE = (Path(__file__).parents[2] / "docs" / "runbook.md").read_text()
BOB, CAROL = (f"--tenant acme --user {user}" for user in ("bob", "carol"))
TITLE, COPY = "Runbook: keys, backups and recovery", "The second copy of the keyring"


@pytest.fixture
def follow(cli, monkeypatch):
    """Run the shell blocks under a heading, or one of them. Every command must succeed."""
    # The page opens the keyring some forty times.
    monkeypatch.setitem(providers._ARGON2, "memory_kib", 64)

    def run(heading, block=None):
        section = re.search(rf"^#+ {re.escape(heading)}\n(.*?)(?=^#|\Z)", PAGE, re.M | re.S)[1]
        blocks = re.findall(r"```sh\n(.*?)```", section, re.S)
        assert blocks
        for line in ("".join(blocks) if block is None else blocks[block]).splitlines():
            match line.split():
                case ["secure-memory", *words]:
                    cli(" ".join(words))
                case ["export", *settings]:
                    for setting in settings:
                        monkeypatch.setenv(*setting.split("="))
                case ["unset", name]:
                    monkeypatch.delenv(name)
                case _:
                    subprocess.run(["sh", "-ec", line], check=True)

    return run


def remembered(cli, who):
    return [entry["text"] for entry in cli(f"entries {who} --json").json["entries"]]


def test_from_a_new_vault_to_a_final_erasure_and_through_two_restores(cli, follow):
    Path("passphrase.txt").write_text("correct horse\n")
    follow(TITLE)
    for who in (ALICE, BOB, CAROL):
        cli(f"remember {who}", "Lives in Linz")
    follow("Key providers")
    assert cli("keys status --tenant acme --json").json["provider"] == "passphrase"
    follow(COPY)
    follow("Backup, check and drill")
    cli(f"remember {BOB}", "Prefers email")

    follow("Making an erasure final")
    assert [receipt["state"] for receipt in cli("receipt list --tenant acme --json").json["receipts"]] == ["final"]
    assert cli("keys status --tenant acme --keyring keys-copy --json").json["old_epochs"] == []
    follow("The schedule")

    follow("Restore")
    assert (remembered(cli, ALICE), remembered(cli, BOB)) == ([], ["Lives in Linz", "Prefers email"])
    assert cli("tenants --vault vault --json", exits=3).json["code"] == "vault_fenced"

    assert cli("restore monday.bak --vault refused --json", exits=1).json["code"] == "epoch_retired"
    follow("From a backup of a retired epoch")
    assert (remembered(cli, ALICE), remembered(cli, BOB)) == ([], ["Lives in Linz"])

    follow(COPY)
    Path("keys/ledger").unlink()
    assert cli("tenants --json", exits=3).json["code"] == "ledger_damaged"
    follow("A lost ledger", block=0)
    assert remembered(cli, CAROL) == ["Lives in Linz"]


def test_a_ledger_that_is_lost_for_good_costs_the_decisions_since_the_backup(cli, follow):
    follow(TITLE)
    for who in (ALICE, BOB):
        cli(f"remember {who}", "Lives in Linz")
    follow(COPY)
    cli(f"erase {ALICE} --yes")
    cli("backup --out wednesday.bak")
    cli(f"erase {BOB} --yes")
    Path("keys/ledger").unlink()

    follow("A lost ledger", block=0)
    assert cli("tenants --json", exits=3).json["code"] == "ledger_damaged"
    follow("A lost ledger", block=1)
    assert (remembered(cli, ALICE), remembered(cli, BOB)) == ([], ["Lives in Linz"])
    cli(f"erase {BOB} --yes")


@pytest.mark.embedded
def test_a_damaged_store_holds_up_retirement_until_it_is_given_up(cli, follow, vault, memory):
    memory.add("s1", said("hello"))
    vault.close()
    [path] = store_files(vault)
    path.write_bytes(os.urandom(path.stat().st_size))
    [finding] = cli("audit deep-check --tenant acme --json", exits=1).json["findings"]
    assert path.name == f"{finding['store']}.1.db"
    cli("keys rotate --tenant acme")
    follow(COPY)
    cli("backup --out partial.bak", exits=1)
    cli("backup check partial.bak --keyring-copy keys-copy", exits=1)
    assert cli("keys retire --tenant acme --json", exits=1).json["code"] == "retirement_unsafe"

    assert cli(f"erase {ALICE} --purpose assistant --yes --json").json["uncounted_stores"] == 1
    follow("Backup, check and drill")
    cli("keys retire --tenant acme")
