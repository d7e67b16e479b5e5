from contextlib import ExitStack

import pytest
from server.identity.identity_support import issuer, running_issuer, serving  # noqa: F401
from support import reopen


@pytest.fixture
def serve(vault):
    """Starts another node on the vault, with these tables of settings."""
    with ExitStack() as nodes:
        yield lambda **settings: nodes.enter_context(serving(reopen(vault), settings))
