import signal
from contextlib import closing
from datetime import timedelta

import pytest
from hypothesis import HealthCheck, settings
from servers import POSTGRES, SOFTHSM, Postgres, new_hsm
from support import require

from secure_memory import Vault
from secure_memory._base import clock
from secure_memory._core.proof import checkpointing
from secure_memory.memory.derive import background
from secure_memory.server import probes, served_vault
from secure_memory.server.identity import provider

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck)
settings.load_profile("seeded")
# A shell starts a background job with Ctrl-C ignored, which the programs that the tests interrupt would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def _only_what_a_test_asks_for(tmp_path_factory, monkeypatch):
    """No model from the developer's cache, and no work that a timer starts, so that results do not vary."""
    monkeypatch.setenv("SECURE_MEMORY_MODELS", str(tmp_path_factory.getbasetemp() / "no-models"))
    monkeypatch.setattr(background, "_QUIET_SECONDS", 3600)
    monkeypatch.setattr(background, "_LONGEST_WAIT_SECONDS", 3600)
    monkeypatch.setattr(served_vault, "_SCHEDULE_SECONDS", 3600)


@pytest.fixture(autouse=True)
def _patient(monkeypatch):
    """A busy machine must not look like an outage. A test of one of these limits sets its own."""
    monkeypatch.setattr(checkpointing, "_DEADLINE_SECONDS", 25)
    monkeypatch.setattr(probes, "_PATIENCE_SECONDS", 25)
    monkeypatch.setattr(provider, "_TIMEOUT_SECONDS", 25)


def pytest_generate_tests(metafunc):
    """A test that has a vault runs on both control databases, unless its marker names one."""
    if "engine" in metafunc.fixturenames:
        marked = metafunc.definition.get_closest_marker
        engines = [] if marked("cluster") else ["sqlite"]
        if not (marked("embedded") or marked("browser") or marked("openclaw")):
            engines.append(pytest.param("postgresql", marks=pytest.mark.cluster))
        metafunc.parametrize("engine", engines)


@pytest.fixture(scope="session")
def postgres():
    assert POSTGRES and SOFTHSM, "The cluster's tests need PostgreSQL and SoftHSM."
    with closing(Postgres("fsync=off")) as server:
        yield server


@pytest.fixture
def hsm(tmp_path_factory, monkeypatch):
    require(SOFTHSM, "SoftHSM is not installed")
    return new_hsm(tmp_path_factory.mktemp("hsm"), monkeypatch.setenv)


@pytest.fixture
def site(engine, tmp_path, request):
    """The arguments that say where a vault's keys and database are."""
    if engine == "sqlite":
        return {"keyring": tmp_path / "keys"}
    server, hsm = request.getfixturevalue("postgres"), request.getfixturevalue("hsm")
    return {"keyring": server.fresh_url("keys"), "database": server.fresh_url("control"), "hsm": hsm}


@pytest.fixture
def vault(tmp_path, site):
    """A vault in tmp_path/vault with the tenant `acme`. An embedded one has its keyring in tmp_path/keys."""
    with Vault.create(tmp_path / "vault", **site) as created:
        created.create_tenant("acme")
        created.site = site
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
