"""Client certificates, over real TLS."""

import json
import ssl
from datetime import timedelta

import httpx2
import pytest
from cryptography import x509
from pydantic import ValidationError
from server.identity.identity_support import Authority
from support import TWO_PURPOSES, use_policy, verified_events

from secure_memory import errors
from secure_memory._base import clock
from secure_memory.client import Client
from secure_memory.server.settings.serving import ClientCertificateSettings

BOT = x509.UniformResourceIdentifier("spiffe://bank.example/support-bot")
CALLERS = [
    {"name": f"URI:{BOT.value}", "tenant": "acme", "role": "agent", "label": "support-bot"},
    {"name": "DNS:sales.bank.example", "tenant": "acme", "role": "agent", "label": "sales", "purposes": ["sales"]},
    {"name": "email:t.novak@bank.example", "tenant": "acme", "role": "auditor", "label": "t.novak"},
    {"name": "CN:Hana Weiß", "tenant": "acme", "role": "dpo", "label": "h.weiss"},
]


@pytest.fixture
def authority(tmp_path):
    return Authority(tmp_path, "bank")


@pytest.fixture
def node(serve, authority):
    """Starts a server, and gives the function that connects to it with a certificate."""
    clients = []

    def start(**changes):
        tls = dict(zip(("tls_cert", "tls_key"), authority.issue("memory"), strict=True))
        url = serve(server=tls, client_certificates={"ca_file": authority.file, "callers": CALLERS} | changes)

        def connect(files=None):
            context = ssl.create_default_context(cafile=authority.file)
            if files:
                context.load_cert_chain(*files)
            clients.append(httpx2.Client(base_url=f"{url}/v1/tenants/acme", verify=context, trust_env=False))
            return clients[-1]

        return connect

    yield start
    for client in clients:
        client.close()


def read(client, token=None, headers=None, **fields):
    headers = (headers or {}) | ({"Authorization": f"Bearer {token}"} if token else {})
    return client.post("/memory/sessions", json={"user": "alice"} | fields, headers=headers).status_code


@pytest.mark.parametrize("required", [True, False])
def test_the_handshake_refuses_foreign_and_expired_certificates_and_may_demand_one(
    vault, node, authority, tmp_path, required
):
    connect, token = node(required=required), vault.credentials.create("acme", "agent").token
    refused = [Authority(tmp_path, "bank").issue("bot", BOT), authority.issue("bot", BOT, to_day=-1)]
    for files in refused + [None] * required:
        with pytest.raises(httpx2.TransportError):
            read(connect(files), token)
    assert read(connect(authority.issue("bot", BOT))) == 200
    if not required:
        assert (read(connect(), token), read(connect())) == (200, 401)


def test_the_log_says_why_handshakes_fail_but_not_each_time(node, authority, tmp_path, caplog):
    connect, expired = node(), authority.issue("old", BOT, to_day=-1)
    for files in (expired, expired, None, None, Authority(tmp_path, "other").issue("bot", BOT)):
        with pytest.raises(httpx2.TransportError):
            read(connect(files))
    assert read(connect(authority.issue("bot", BOT))) == 200
    assert [json.loads(line)["reason"] for line in caplog.messages if "server.handshake_failed" in line] == [
        "certificate has expired",
        "PEER_DID_NOT_RETURN_A_CERTIFICATE",
        "unable to get local issuer certificate",
    ]


def test_each_kind_of_name_gives_its_role_and_purposes_to_its_own_connection(vault, node, authority):
    use_policy(vault, TWO_PURPOSES)
    connect, names = node(), (BOT, x509.DNSName("sales.bank.example"), x509.RFC822Name("t.novak@bank.example"))
    clients = [connect(authority.issue("x", name)) for name in names] + [connect(authority.issue("Hana Weiß"))]
    assert [read(client, purpose="support") for client in clients] == [200, 403, 403, 403]
    assert [read(client, purpose="sales") for client in clients] == [200, 200, 403, 403]
    assert [client.post("/cases/list", json={}).status_code for client in clients] == [403, 403, 403, 200]
    listed = {(one.issuer, one.account, one.role, one.label) for one in vault.credentials.list("acme")}
    assert listed == {("certificate", one["name"], one["role"], one["label"]) for one in CALLERS}


def test_a_certificate_that_names_no_caller_or_two_only_opens_the_connection(vault, node, authority):
    connect, token = node(), vault.credentials.create("acme", "agent").token
    for files in (
        authority.issue("stranger"),
        authority.issue("sales.bank.example"),
        authority.issue("Hana Weiß", BOT),
    ):
        client = connect(files)
        assert (read(client), read(client, token)) == (401, 200)


def test_a_header_decides_alone_and_a_browsers_certificate_is_no_credential(vault, node, authority):
    bot = node()(authority.issue("bot", BOT))
    assert read(bot, vault.credentials.create("acme", "agent", user="bob").token) == 403
    others = [
        {"Authorization": "Bearer x"},
        {"Authorization": "Basic eA=="},
        {"Origin": "null"},
        {"Sec-Fetch-Site": "none"},
    ]
    assert [read(bot, headers=headers) for headers in (*others, {})] == [401, 401, 401, 401, 200]


def test_expiry_reaches_an_open_connection_and_a_renewal_is_the_same_credential(vault, node, authority, travel):
    connect = node()
    old, renewed = (connect(authority.issue("bot", BOT, to_day=day)) for day in (1, 9))
    assert read(old) == 200
    travel(days=1)
    assert (read(old), read(renewed)) == (401, 200)
    [bot] = vault.credentials.list("acme")
    assert [event["credential"] for event in verified_events(vault) if event["outcome"] != "ok"] == [bot.id]


def test_revocation_bars_a_name_until_its_later_certificates_are_readmitted(vault, node, authority):
    stolen, later = authority.issue("bot", BOT, from_day=-3), authority.issue("bot", BOT, from_day=-1)
    connect = node()
    thief = connect(stolen)
    assert read(thief) == 200
    [bot] = vault.credentials.list("acme")
    vault.credentials.revoke("acme", bot.id)
    assert (read(thief), read(connect(later))) == (401, 401)
    connect = node(readmit={bot.id: clock.now() - timedelta(2)})
    assert (read(connect(stolen)), read(connect(later))) == (401, 200)


def test_the_python_client_shows_a_certificate(node, authority):
    url, (cert, key) = str(node()().base_url).partition("/v1")[0], authority.issue("bot", BOT)
    with Client(url, tls_ca=authority.file, tls_cert=cert, tls_key=key) as client:
        assert client.memory("acme", "alice").sessions() == []
    with Client(url, "token", tls_ca=authority.file) as client, pytest.raises(errors.ServerUnreachable):
        client.memory("acme", "alice").sessions()
    for files in ({"tls_cert": cert}, {"tls_key": key}, {"tls_cert": authority.file, "tls_key": key}):
        with pytest.raises(errors.InvalidInput, match="belong together"):
            Client(url, "token", **files)


@pytest.mark.parametrize(
    "callers", [CALLERS * 2, [CALLERS[0] | {"name": "support-bot"}], [CALLERS[2] | {"purposes": ["sales"]}]]
)
def test_unclear_callers_are_refused(callers):
    with pytest.raises(ValidationError):
        ClientCertificateSettings(ca_file="ca.pem", callers=callers)
