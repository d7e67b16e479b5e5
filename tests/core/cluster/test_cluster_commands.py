import json

import pytest

from secure_memory.cli import main

pytestmark = pytest.mark.cluster


def test_a_cluster_from_init_to_a_restore_and_a_tenants_removal(site, postgres, tmp_path, monkeypatch, capfd):
    def run(words, exits=0):
        capfd.readouterr()
        assert main([*words.split(), "--json"]) == exits
        return json.loads(capfd.readouterr().out)

    hsm = site["hsm"]
    (tmp_path / "settings.toml").write_text(
        f'vault = "cache"\ndatabase = "{site["database"]}"\nkeyring = "{site["keyring"]}"\n'
        f'hsm = {{ module = "{hsm.module}", token = "{hsm.token}" }}\n'
    )
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SECURE_MEMORY_SETTINGS", "settings.toml")
    monkeypatch.setenv("SECURE_MEMORY_HSM_PIN", hsm.pin)
    alice = "--tenant acme --user alice"
    assert run("init --tenant acme")["created_vault"] and run("doctor")["passed"]
    run(f"remember Linz {alice}")
    run("keys rotate --tenant acme")
    run("keys copy --out copy")
    run("backup --out monday.bak")
    assert run("backup check monday.bak --keyring-copy copy")["is_proven"]
    assert run("keys retire --tenant acme")["old_epochs"] == [] and run("drill")["passed"]
    assert run("restore monday.bak", exits=1)["code"] == "already_exists"
    monkeypatch.setenv("SECURE_MEMORY_DATABASE", postgres.fresh_url("control"))
    assert run("restore monday.bak")["stores"] == 1
    assert [entry["text"] for entry in run(f"entries {alice}")["entries"]] == ["Linz"]
    run("remove-tenant --tenant acme --receipt receipt.json", exits=2)
    assert run("remove-tenant --tenant acme --yes --receipt receipt.json")["state"] == "final"
    assert run(f"entries {alice}", exits=1)["code"] == "tenant_removed" and run("doctor")["passed"]
