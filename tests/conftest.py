from datetime import timedelta

import pytest
from hypothesis import HealthCheck, settings

from secure_memory import Vault, clock
from secure_memory.memory.derive import background

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _only_what_a_test_asks_for(tmp_path_factory, monkeypatch):
    """No model from the developer's cache, and background work only on `flush`, so that results do not vary."""
    monkeypatch.setenv("SECURE_MEMORY_MODELS", str(tmp_path_factory.getbasetemp() / "no-models"))
    monkeypatch.setattr(background, "_QUIET_SECONDS", 3600)
    monkeypatch.setattr(background, "_LONGEST_WAIT_SECONDS", 3600)


@pytest.fixture
def vault(tmp_path):
    """A vault in tmp_path/vault, with its keyring in tmp_path/keys and the tenant `acme`."""
    with Vault.create(tmp_path / "vault", keyring=tmp_path / "keys") as created:
        created.create_tenant("acme")
        yield created


@pytest.fixture
def memory(vault):
    return vault.memory("acme", "alice")


@pytest.fixture
def travel(monkeypatch):
    """Move the vault's clock on, by the arguments of timedelta."""

    def move(**span):
        earlier = clock.now
        monkeypatch.setattr(clock, "now", lambda: earlier() + timedelta(**span))

    return move
