"""The provider in provider.js, a certificate authority, and servers that trust them."""

import json
import shutil
import socket
import subprocess
import threading
import time
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from ipaddress import ip_address
from pathlib import Path
from urllib.parse import parse_qsl, urlsplit

import httpx2
import pytest
from authlib.integrations.httpx_client import OAuth2Client
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from joserfc import jwt
from joserfc.jwk import RSAKey
from server.http_support import wait_until
from servers import reserve_port
from support import require

from secure_memory.server.connections import BoundedServer
from secure_memory.server.listening import configuration
from secure_memory.server.served_vault import ServedVault
from secure_memory.server.settings.serving import ServerSettings

HERE = Path(__file__).parent
# To a browser this is another site than the console's 127.0.0.1, as a provider in use would be.
HOST = "127.0.0.2"
AUDIENCE, SECRET, APP_RETURN = "https://memory.example", "a secret: +/%", "http://127.0.0.1/app"
ROLES = {"bots": "agent", "customers": "agent_for_one_user", "privacy": "dpo", "audit": "auditor", "ops": "operator"}
ACCOUNTS = {
    "support-bot": {"roles": ["bots"]},
    "marta.lindner": {"roles": ["customers"]},
    "ivo.brandt": {"roles": ["customers"]},
    "u-1001": {"roles": ["privacy", "canteen"], "preferred_username": "h.weiss"},
    "u-1002": {"roles": ["privacy"], "preferred_username": "o.haddad@bank.example"},
    "u-1003": {"roles": ["audit"], "preferred_username": "<b>t.novak</b>"},
    "u-1004": {"roles": ["ops"], "preferred_username": "p.ruiz"},
}


@contextmanager
def serving(vault, settings):
    """A server as `serve` sets it up. `settings` may be a function of its URL."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        checked = ServerSettings.model_validate(settings(url) if callable(settings) else settings)
        config = configuration(ServedVault(lambda: vault), checked)
        server = BoundedServer(config, 64, checked.server.wait_seconds)
        thread = threading.Thread(target=server.run_on, args=(listener,))
        thread.start()
        try:
            wait_until(lambda: server.started)
            yield url.replace("http:", "https:") if server.config.is_ssl else url
        finally:
            server.should_exit = True
            thread.join()


@pytest.fixture(scope="session")
def running_issuer():
    is_installed = shutil.which("node") and (HERE / "node_modules" / "oidc-provider").is_dir()
    require(
        is_installed, "oidc-provider is not installed: npm install --prefix tests/server/identity --no-package-lock"
    )
    started = Issuer()
    yield started
    started.stop()


@pytest.fixture
def issuer(running_issuer):
    running_issuer.reset()
    return running_issuer


def new_key(bits=2048):
    return RSAKey.generate_key(bits, auto_kid=True)


class Issuer:
    def __init__(self):
        self._holder, port = reserve_port(HOST)
        self._process = subprocess.Popen(
            ["node", HERE / "provider.js", HOST, str(port)], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )
        self.key = new_key()

    def reset(self):
        self.change(
            keys=[self.key], redirects=[APP_RETURN], audience=AUDIENCE, accounts=ACCOUNTS, is_away=False, requests=[]
        )

    def change(self, **changes):
        print(json.dumps(changes, default=lambda key: key.as_dict(private=True)), file=self._process.stdin, flush=True)
        answer = json.loads(self._process.stdout.readline())
        self.url = answer["issuer"]
        return answer

    def stop(self):
        self._process.communicate()
        self._holder.close()

    def requests(self, path):
        return self.change()["requests"].count(path)

    def settings(self, **changes):
        usual = {"issuer": self.url, "audience": AUDIENCE, "tenant": "acme", "roles": ROLES}
        merged = usual | {"label_claim": "preferred_username"} | changes
        return {name: value for name, value in merged.items() if value is not None}

    def machine_token(self, resource=AUDIENCE):
        with OAuth2Client("support-bot", SECRET, scope="memory", trust_env=False) as client:
            return client.fetch_token(f"{self.url}/token", resource=resource)["access_token"]

    def tokens(self, account):
        """What the client `chat-app` gets when someone signs in to it."""
        options = {"scope": "openid profile memory", "redirect_uri": APP_RETURN, "code_challenge_method": "S256"}
        both = {"code_verifier": "v" * 43, "resource": AUDIENCE}
        with OAuth2Client("chat-app", SECRET, trust_env=False, **options) as client:
            back = self.sign_in(client.create_authorization_url(f"{self.url}/auth", **both)[0], account)
            return client.fetch_token(f"{self.url}/token", authorization_response=back, **both)

    def token(self, account):
        return self.tokens(account)["access_token"]

    def sign_in(self, address, account):
        """Do as a browser would, and return the address that the provider sends it back to."""
        with httpx2.Client(trust_env=False) as browser:
            form = browser.get(address).next_request.url
            return browser.send(browser.post(form, data={"account": account}).next_request).headers["location"]

    def signed(self, *, key=None, header=None, **changes):
        """A token of a shape that this provider does not issue, under its key. None leaves a field out."""
        key, now = key or self.key, int(time.time())
        claims = {"iss": self.url, "aud": AUDIENCE, "iat": now, "exp": now + 86_400, "sub": "marta.lindner"}
        claims |= {"client_id": "chat-app", "roles": ["customers"]} | changes
        head = {"alg": "RS256", "typ": "at+jwt", "kid": key.kid} | (header or {})
        head, claims = ({name: value for name, value in part.items() if value is not None} for part in (head, claims))
        return jwt.encode(head, claims, key, algorithms=[head["alg"]], default_type=None)


def query_of(address):
    return dict(parse_qsl(urlsplit(address).query))


class Authority:
    def __init__(self, folder, name):
        self._folder, self._name = folder, x509.Name.from_rfc4514_string(f"CN={name}")
        self._key = ec.generate_private_key(ec.SECP256R1())
        self.file, _ = self._write(self._name, self._key, x509.BasicConstraints(True, None), -9, 30)

    def issue(self, common_name, *names, from_day=-2, to_day=7):
        """The files of a certificate and of its key."""
        subject, key = x509.Name.from_rfc4514_string(f"CN={common_name}"), ec.generate_private_key(ec.SECP256R1())
        others = x509.SubjectAlternativeName([x509.IPAddress(ip_address("127.0.0.1")), *names])
        return self._write(subject, key, others, from_day, to_day)

    def _write(self, subject, key, extension, *days):
        serial, pem = x509.random_serial_number(), serialization.Encoding.PEM
        span = [datetime.now(UTC) + timedelta(day) for day in days]
        builder = x509.CertificateBuilder(self._name, subject, key.public_key(), serial, *span)
        files = self._folder / f"{serial}.pem", self._folder / f"{serial}.key"
        # From Python 3.13 on, a chain without these is refused.
        is_authority = key is self._key
        builder = builder.add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), False)
        builder = builder.add_extension(
            x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key()), False
        )
        builder = builder.add_extension(x509.KeyUsage(True, *[False] * 4, is_authority, *[False] * 3), True)
        files[0].write_bytes(
            builder.add_extension(extension, is_authority).sign(self._key, hashes.SHA256()).public_bytes(pem)
        )
        files[1].write_bytes(key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()))
        return files
