import pytest
from http_support import running

from secure_memory.client import Client


@pytest.fixture
def url(vault):
    """A real server in this process, over the `vault` fixture."""
    with running(lambda: vault) as address:
        yield address


@pytest.fixture
def token(vault):
    return vault.credentials.create("acme", "agent").token


@pytest.fixture
def client(url, token):
    with Client(url, token) as connected:
        yield connected
