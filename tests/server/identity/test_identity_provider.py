"""Finding the provider's keys: rotation, outages, and where the server will and will not connect."""

import json
import re
import ssl
import threading
import tomllib
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
from joserfc import jwt
from pydantic import ValidationError
from server.http_support import call, wait_until
from server.identity.identity_support import AUDIENCE, HERE, ROLES, Authority, new_key

from secure_memory import errors
from secure_memory._base import clock
from secure_memory.server.identity import Identities
from secure_memory.server.identity.provider import OidcProvider
from secure_memory.server.settings import serving as settings
from secure_memory.server.settings.serving import ClientCertificateSettings, OidcSettings, ServerSettings

DISCOVERY = "/.well-known/openid-configuration"
USUAL = {"issuer": "https://login.example", "audience": AUDIENCE, "tenant": "acme", "roles": ROLES}
KEY = new_key()


def signed(key=KEY):
    return jwt.encode({"alg": "RS256", "kid": key.kid}, {}, key)


def ask(url, token):
    return call(url, "memory/sessions", token, {"user": "marta.lindner"})


@pytest.fixture
def new_site():
    """Starts a web server whose `pages` a test fills, for the answers that no real provider gives."""

    def start(certificate=None):
        found = SimpleNamespace(requests=[], may_answer=threading.Event())

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                found.requests.append(self.path)
                found.may_answer.wait()
                page = found.pages[self.path]
                self.send_response(302 if isinstance(page, str) else 200)
                self.send_header("location", page if isinstance(page, str) else "/")
                self.end_headers()
                self.wfile.write(page if isinstance(page, bytes) else json.dumps(page).encode())

        server = stack.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), Handler))
        if certificate:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(*certificate)
            server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        stack.callback(server.shutdown)
        stack.callback(found.may_answer.set)
        found.url = url = f"http{'s' if certificate else ''}://127.0.0.1:{server.server_port}"
        found.pages = {DISCOVERY: {"issuer": url, "jwks_uri": f"{url}/keys"}, "/keys": {"keys": [KEY.as_dict()]}}
        found.provider = lambda **changes: OidcProvider(OidcSettings(**USUAL | {"issuer": url} | changes))
        found.may_answer.set()
        return found

    with ExitStack() as stack:
        yield start


def test_a_new_key_works_at_once_and_a_withdrawn_one_stops(issuer, serve, travel):
    url, old = serve(oidc=issuer.settings()), issuer.machine_token()
    assert ask(url, old).status == 200
    issuer.change(keys=[key := new_key(), issuer.key])
    travel(seconds=3)
    new = issuer.machine_token()
    assert [ask(url, token).status for token in (new, old)] == [200, 200]
    issuer.change(keys=[key])
    travel(minutes=5)
    assert [ask(url, token).status for token in (old, new)] == [401, 200]
    assert issuer.requests("/jwks") == 3


def test_unknown_keys_cost_the_provider_one_fetch_in_a_pause(new_site, monkeypatch, travel):
    stopped = clock.now()
    monkeypatch.setattr(clock, "now", lambda: stopped)
    home, stranger = new_site(), signed(new_key())
    provider = home.provider()
    for fetches in (1, 2):
        with ThreadPoolExecutor(8) as pool:
            tries = [pool.submit(provider.verify, token) for token in (stranger, signed()) * 20]
        assert [type(one.exception()) for one in tries] == [errors.Unauthenticated, type(None)] * 20
        assert home.requests == [DISCOVERY, "/keys"] * fetches
        travel(seconds=3)


def test_while_the_provider_is_away_only_what_needs_it_gets_503_and_service_returns(vault, issuer, serve, travel):
    token, own = issuer.signed(), vault.credentials.create("acme", "agent").token
    issuer.change(is_away=True)
    url = serve(oidc=issuer.settings())
    answer = ask(url, token)
    assert (answer.status, answer.code, answer.headers["retry-after"]) == (503, "issuer_unavailable", "3")
    assert [ask(url, other).status for other in (own, "nonsense")] == [200, 401]
    issuer.change(is_away=False)
    travel(seconds=3)
    assert ask(url, token).status == 200

    issuer.change(is_away=True)
    travel(minutes=59)
    assert [ask(url, one).status for one in (token, issuer.signed(key=new_key()))] == [200, 503]
    travel(minutes=1)
    assert ask(url, token).status == 503
    issuer.change(is_away=False)
    travel(seconds=3)
    assert ask(url, token).status == 200


def test_nobody_queues_behind_a_provider_that_hangs(new_site, travel):
    home = new_site()
    provider = home.provider()
    provider.verify(signed())
    home.may_answer.clear()
    travel(minutes=5)
    with ThreadPoolExecutor(1) as pool:
        fetching = pool.submit(provider.verify, signed())
        wait_until(lambda: len(home.requests) == 3)
        provider.verify(signed())
        assert not fetching.done()
        home.may_answer.set()


def test_the_server_connects_only_to_origins_in_its_settings(new_site, monkeypatch):
    home, elsewhere = new_site(), new_site()
    for name in ("HTTP_PROXY", "http_proxy", "ALL_PROXY"):
        monkeypatch.setenv(name, elsewhere.url)
    pointing = jwt.encode({"alg": "RS256", "kid": "other", "jku": f"{elsewhere.url}/keys"}, {}, KEY)
    with pytest.raises(errors.Unauthenticated):
        home.provider().verify(pointing)
    home.pages["/keys"] = f"{elsewhere.url}/keys"
    with pytest.raises(errors.IssuerUnavailable, match="status 302"):
        home.provider().verify(signed())
    for address in (f"{home.url}@{elsewhere.url[7:]}/keys", None, "http://[", f"{elsewhere.url}/keys"):
        home.pages[DISCOVERY]["jwks_uri"] = address
        with pytest.raises(errors.IssuerUnavailable, match="other_origins"):
            home.provider().verify(signed())
    assert elsewhere.requests == []
    home.provider(other_origins=[elsewhere.url]).verify(signed())
    assert elsewhere.requests == ["/keys"]


def test_the_providers_certificate_is_checked(new_site, tmp_path):
    authority = Authority(tmp_path, "bank")
    home = new_site(authority.issue("login"))
    with pytest.raises(errors.IssuerUnavailable, match="certificate"):
        home.provider().verify(signed())
    assert home.provider(ca_file=authority.file).verify(signed()).claims == {}


@pytest.mark.parametrize("path", [DISCOVERY, "/keys"])
def test_a_senseless_answer_is_an_outage(new_site, path):
    home = new_site()
    too_large = json.dumps(home.pages[path]).encode() + b" " * 2**20
    for page in (
        b"",
        b"<html>",
        b"\xff",
        b"[" * 10**5,
        [],
        {},
        {"keys": 7, "issuer": "https://other.example"},
        too_large,
    ):
        home.pages[path] = page
        with pytest.raises(errors.IssuerUnavailable):
            home.provider().verify(signed())


@pytest.mark.filterwarnings("ignore::joserfc.errors.SecurityWarning")
def test_weak_broken_and_encryption_keys_are_passed_over(new_site):
    home, weak, for_encryption = new_site(), new_key(1024), new_key()
    others = [7, "text", {}, {"kty": "RSA"}, {"kty": "new"}, weak.as_dict(), for_encryption.as_dict(use="enc")]
    home.pages["/keys"]["keys"][:0] = others
    provider = home.provider()
    assert provider.verify(signed()).claims == {}
    for key in (weak, for_encryption):
        with pytest.raises(errors.Unauthenticated):
            provider.verify(signed(key))


@pytest.mark.parametrize(
    "changes",
    [
        *({"issuer": url} for url in ("http://login.example", "login.example", "https://", "https://a:b", "ftp://[")),
        *({"issuer": url} for url in ("http://127.0.0.1@login.example", "https://a.example?b", "https://a.example\n")),
        {"other_origins": ["http://keys.example"]},
        *({"algorithms": names} for names in ([], ["HS256"], ["none"])),
        *({"tenant": None}, {"tenant_claim": "org"}, {"tenants": {"7": "acme"}}),
        *({"roles": {}}, {"roles": {"admins": "local"}}),
        *({"client_claim": "sub"}, {"client_claim": "email", "user_claim": "email"}, {"access_token_claim": "aud"}),
        {"console": {"client_id": AUDIENCE, "origin": "https://memory.example"}},
        {"console": {"client_id": "console", "origin": "https://memory.example/console"}},
        {"console": {"client_id": "console", "origin": "https://memory.example", "scope": "profile"}},
        {"readmit": {"0" * 16: "2027-02-01T00:00:00"}},
    ],
    ids=str,
)
def test_unsafe_settings_are_refused(changes):
    with pytest.raises(ValidationError):
        OidcSettings(**USUAL | changes)


@pytest.mark.parametrize("content", [None, b"", b"\xff\xfe", b"two\nlines"])
def test_an_unusable_file_is_named(tmp_path, content):
    path = tmp_path / "file"
    if content is not None:
        path.write_bytes(content)
    console = {"client_id": "console", "origin": "https://memory.example", "client_secret_file": path}
    for changes, name in (({"ca_file": path}, "oidc.ca_file"), ({"console": console}, "client_secret_file")):
        with pytest.raises(errors.InvalidInput, match=name):
            Identities(OidcSettings(**USUAL | changes), None)
    with pytest.raises(errors.InvalidInput, match=r"client_certificates\.ca_file"):
        Identities(None, ClientCertificateSettings(ca_file=path)).uvicorn_options()


def test_the_manuals_examples_are_valid_and_it_names_every_setting():
    page = (HERE.parents[2] / "docs" / "identity.md").read_text()
    loaded = ServerSettings.model_validate(tomllib.loads("".join(re.findall(r"```toml\n(.*?)```", page, re.DOTALL))))
    assert loaded.oidc.console and loaded.oidc.readmit and loaded.client_certificates.callers
    tables = (OidcSettings, settings.ConsoleSettings, ClientCertificateSettings, settings.CertifiedCaller)
    assert [name for table in tables for name in table.model_fields if f"`{name}`" not in page] == []
