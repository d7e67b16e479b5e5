from contextlib import ExitStack, closing, contextmanager

import pytest
from servers import Postgres
from support import opened_at

from secure_memory import Vault
from secure_memory._core import postgres


@pytest.fixture
def stack():
    with ExitStack() as entered:
        yield entered


@pytest.fixture
def new_server(stack):
    """Start a PostgreSQL server that the test may stop or kill. What it wrote outlives that without an fsync."""
    return lambda: stack.enter_context(closing(Postgres("fsync=off")))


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
    """A block for calls that must time out. Those that must succeed stay outside, where they have their usual time."""

    @contextmanager
    def block():
        with monkeypatch.context() as patch:
            patch.setattr(postgres, "PATIENCE_SECONDS", 2)
            yield

    return block
