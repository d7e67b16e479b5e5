from contextlib import ExitStack, closing

import pytest
from servers import Postgres
from support import opened_at

from secure_memory import Vault, postgres


@pytest.fixture
def stack():
    with ExitStack() as entered:
        yield entered


@pytest.fixture
def new_server(stack):
    """Start a PostgreSQL server that the test may stop or kill."""
    return lambda *settings: stack.enter_context(closing(Postgres(*settings)))


@pytest.fixture
def new_cluster(tmp_path, hsm, stack):
    """Create a cluster with the tenant acme on the given URLs, and return its first node."""

    def create(database, keyring):
        site = {"database": database, "keyring": keyring, "hsm": hsm}
        with Vault.create(tmp_path / "vault", **site) as created:
            created.create_tenant("acme")
        return stack.enter_context(opened_at(tmp_path / "vault", site))

    return create


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(postgres, "PATIENCE_SECONDS", 2)
