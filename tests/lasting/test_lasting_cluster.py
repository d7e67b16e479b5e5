"""What only a cluster or an HSM stored. The tests of test_lasting_fixtures.py that take `old` run on a cluster too."""

import shutil
from random import Random

import pytest
from lasting.history import ALICE
from lasting.lasting_support import contents, differences, open_in, restored_contents
from lasting.portable import dump_database, labels_in, load_token
from support import edit_control, said, texts, verified_events

from secure_memory import Vault, errors

pytestmark = pytest.mark.cluster


def test_a_keyring_in_an_hsm_opens_and_moves_into_a_cluster(home, expected, site):
    hsm, people = site["hsm"], expected["people"]
    shutil.copyfile(home / "hsm-keyring.json", home / "keyring/keyring.json")
    with pytest.raises(errors.WrongKeyring):
        open_in(home, hsm=hsm)
    load_token(hsm, home / "hsm-keys.json")
    # From a copy, since reading adds look-ups.
    with open_in(shutil.copytree(home, home.parent / "copy"), hsm=hsm) as vault:
        assert differences(expected["vault"], contents(vault, people)) == []

    new = {"new_database": site["database"], "new_keyring": site["keyring"]}
    assert Vault.migrate(home / "vault", keyring=home / "keyring", hsm=hsm, **new).unreadable_stores == []
    with Vault.open(home / "node", **site) as vault:
        assert differences(expected["vault"], contents(vault, people)) == []
        assert verified_events(vault, since=(home / "audit/checkpoint").read_text("utf-8"), accept_restores=[2])


def test_retiring_an_old_epoch_destroys_its_key_in_the_hsm(old):
    before = labels_in(old.site["hsm"])
    with old.open() as vault:
        vault.keys.rotate("acme")
        vault.keys.retire("acme", without_backup=True)
    [destroyed] = before - labels_in(old.site["hsm"])
    assert destroyed.endswith("/2")
    with old.open() as vault:
        assert vault.memory("acme", ALICE).profile()["home"] == "Lives in Wels"


def test_a_clusters_backup_restores_without_those_erased_since(old, postgres):
    site = old.site | {"database": postgres.fresh_url("control")}
    assert Vault.restore(old.home / "current.backup", old.home / "vault", **site).unreadable_stores == []
    with open_in(old.home, **site) as vault:
        found = restored_contents(vault, old.expected["people"])
        assert differences(old.expected["current.backup"], found) == []
        assert [found["acme"]["people"][user]["about.json"]["stores"] for user in ("bob", "carol")] == [[], []]
        assert vault.audit.deep_check("acme").findings == []
    with pytest.raises(errors.VaultFenced):
        old.open()


@pytest.mark.parametrize("name", ["database", "keyring"])
def test_an_old_database_once_opened_has_the_tables_of_a_new_one(old, postgres, name):
    """So a changed column or index needs a new format version, and an upgrade."""
    new = old.site | {"database": postgres.fresh_url("control"), "keyring": postgres.fresh_url("keys")}
    Vault.create(old.home / "new", **new).close()
    old.open().close()
    assert dump_database(old.site[name], "--schema-only") == dump_database(new[name], "--schema-only")


def test_a_snapshot_in_parts_of_one_mebibyte_opens(vault, memory, site):
    """No fixture is that large, so cut a new snapshot as version 1 did."""
    memory.add("s1", said(long := Random(1).randbytes(2**20).hex()))
    memory.flush()
    vault.close()
    parts = edit_control(vault, "WITH gone AS (DELETE FROM snapshots RETURNING *) SELECT * FROM gone ORDER BY part")
    whole = b"".join(content for _, _, content in parts)
    for part, start in enumerate(range(0, len(whole), 2**20)):
        edit_control(vault, "INSERT INTO snapshots VALUES (?, ?, ?)", parts[0][0], part, whole[start : start + 2**20])
    assert part > 1
    with Vault.open(vault.path, **site) as again:
        assert texts(again.memory("acme", "alice")) == [long]
