import os
import shutil
from pathlib import Path

import pytest
from console_support import Person, Plain
from playwright.sync_api import sync_playwright
from server.http_support import running
from server.identity.identity_support import issuer, running_issuer  # noqa: F401
from support import require

from secure_memory import Vault


@pytest.fixture
def vault(tmp_path, site):
    """The tenant `acme`, under the gdpr preset."""
    with Vault.create(tmp_path / "vault", **site) as created:
        created.site = site
        created.create_tenant("acme", policy="gdpr")
        yield created


@pytest.fixture
def url(vault):
    with running(lambda: vault) as address:
        yield address


@pytest.fixture
def plain(vault, url):
    """Signs a new credential in, without a browser."""
    return lambda role="dpo", label=None: Plain(url).sign_in(vault.credentials.create("acme", role, label=label))


# For a module only: while Playwright runs, its thread has an event loop that other tests would trip over.
@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium")
    require(chromium, "chromium is not installed")
    quiet = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=quiet)


@pytest.fixture
def arrive(browser, vault, url):
    """Brings someone with a new credential to the sign-in page. No page of theirs may break a rule."""
    people = []

    def make(label, role="dpo"):
        people.append(Person(browser, url, vault.credentials.create("acme", role, label=label)))
        return people[-1]

    yield make
    for person in people:
        person.page.context.close()
    assert [trouble for person in people for trouble in person.troubles] == []


@pytest.fixture
def picture():
    """With SECURE_MEMORY_SCREENSHOTS=docs/images, the guide's pictures are taken again."""

    def take(person, name):
        if directory := os.environ.get("SECURE_MEMORY_SCREENSHOTS"):
            person.page.screenshot(path=Path(directory, f"{name}.png"))

    return take
