"""The library and the two clients must be the same thing to their users."""

import asyncio
import inspect
import json
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from datetime import UTC, datetime, timedelta, timezone
from io import BytesIO
from itertools import groupby
from zipfile import ZipFile

import pytest
from http_support import call, running, seed
from moves import NEW, move
from questions import BURIED, QUESTION, for_the_question
from support import DATA, needs_data, said, texts

from secure_memory import (
    Memory,
    NewMessage,
    Source,
    Vault,
    VaultError,
    errors,
    new_recipient,
    open_sealed,
    verify_export,
    verify_receipt,
)
from secure_memory._base import clock, inputs
from secure_memory.client import AsyncClient, Client
from secure_memory.integrations.wire.operation import Operation

NOW = datetime(2026, 7, 1, tzinfo=UTC)
MARCH = datetime(2026, 3, 1, 0, 30, 0, 7, tzinfo=timezone(timedelta(hours=2)))
ODD_TEXTS = ["cut \ud83d here", "before\x00afterword", "\\\ud83d \udc00 \u2028 \U0001f600"]
# These take a path on the server.
LIBRARY_ONLY = {"import_files", "export_notes"}


async def settled(result):
    return await result if inspect.isawaitable(result) else result


async def scenario(connect, folder):
    """Everything that a user sees, of results and of errors."""
    agent, dpo, auditor, operator = map(connect, ["agent", "dpo", "auditor", "operator"])
    seen = []

    async def do(method, *args, **kwargs):
        seen.append(await settled(method(*args, **kwargs)))
        return seen[-1]

    async def refused(kind, method, *args, **kwargs):
        with pytest.raises(VaultError) as caught:
            await settled(method(*args, **kwargs))
        assert caught.type is kind

    memory = agent.memory("acme", "alice")
    await do(memory.add, "s1", said("We chose Adyen."), id="m1", at=MARCH)
    wrapped = NewMessage(said("Adyen it is.", "assistant"), "m2", MARCH, Source("chat.jsonl", 7))
    await do(memory.add_many, "s1", iter([wrapped, {"raw": {"looks": "wrapped"}, "id": "not an id"}]))
    await do(memory.messages, "s1")
    await do(memory.messages, session="s1", after="m1", limit=1)
    await do(memory.sessions)
    await do(memory.remember, "Lives in Graz", key="home", valid_from=MARCH, message_ids={"m1"}, metadata={"a": [1.0]})
    await do(memory.remember, "Lives in Linz", key="home", kind="person")
    await do(memory.entries, as_of=MARCH)
    await do(memory.entries, history=True)
    await do(memory.pin, None, "Refunds need two approvers")
    await do(memory.anchors, "s1")
    assert len(await do(memory.recall, "adyen", layers=("archive",))) == 2
    await do(memory.recall, "lives", as_of=MARCH, limit=1)
    await do(memory.add, "s0", said(BURIED), id="m0", importance="low")
    await settled(memory.flush())
    assert BURIED in for_the_question((await settled(memory.context("s1", query=QUESTION))).text)
    await refused(errors.LimitExceeded, memory.context, "s1", query="x" * (inputs.MAX_QUERY_CHARS + 1))
    await do(memory.forget, message_id="m1", rekey=True)
    await do(memory.flush)
    await refused(errors.MessageConflict, memory.add, "s1", said("Other"), id="m2")
    await refused(errors.NotFound, memory.forget, message_id="m1")
    await refused(errors.Forbidden, agent.erase, "acme", "alice")
    await refused(errors.InvalidInput, memory.recall, "x", as_of=MARCH.replace(tzinfo=None))
    await refused(errors.InvalidInput, memory.recall, "x", layers="archive")
    await refused(errors.InvalidInput, memory.recall, object())
    await refused(errors.InvalidInput, memory.add, b"s1", said("Bytes"))
    await refused(errors.InvalidInput, dpo.erase, "../acme", "alice")
    for unfaithful in ({1: "a"}, {"a": (1,)}, {"a": MARCH}, {"a": float("nan")}):
        await refused(errors.InvalidInput, memory.add, "s1", unfaithful)
        await refused(errors.InvalidInput, memory.add_many, "s1", [unfaithful])

    key = await settled(auditor.audit.key("acme"))
    before = await settled(auditor.audit.checkpoint("acme"))
    size = await do(auditor.audit.export, "acme", folder / "all")
    assert verify_export(folder / "all", key).size == size
    await refused(errors.AlreadyExists, auditor.audit.export, "acme", folder / "all")
    await refused(errors.Forbidden, agent.audit.export, "acme", folder / "refused")
    assert not (folder / "refused").exists()

    receipt = await settled(dpo.erase("acme", "alice"))
    assert verify_receipt(receipt.to_json(), key) == receipt
    await refused(errors.Erased, memory.sessions)
    await do(agent.memory("acme", "alice").add, "s1", said("A fresh start"))
    await refused(errors.Erased, memory.add, "s1", said("Too late"))
    await refused(errors.Erased, agent.memory("acme", "alice", binding=memory.binding).sessions)

    await do(operator.keys.rotate, "acme", progress=lambda *_: None)
    await refused(errors.RetirementUnsafe, operator.keys.retire, "acme")
    await do(operator.keys.retire, "acme", without_backup=True)
    await do(operator.keys.status, "acme")
    final = await settled(dpo.receipts.get("acme", receipt.id))
    seen += [final.state, final.counts, [found.scope for found in await settled(dpo.receipts.list("acme"))]]
    await do(auditor.audit.export, "acme", folder / "new", first=size)
    assert verify_export(folder / "new", key, since=before).first == size
    page = await settled(auditor.audit.events("acme", outcome="erased", since=NOW, limit=2))
    seen += [page.next, [(event["seq"], event["action"]) for event in page.events]]
    seen.append(len(await settled(auditor.audit.inclusion_proof("acme", 3, size))))
    seen.append(len(await settled(auditor.audit.consistency_proof("acme", 3, size))))
    assert (await do(auditor.audit.deep_check, "acme")).passed
    listed = await settled(operator.credentials.list("acme"))
    await do(operator.credentials.revoke, "acme", next(found.id for found in listed if found.role == "dpo"))
    await refused(errors.Unauthenticated, dpo.receipts.list, "acme")
    seen.append(sorted(listed, key=lambda found: found.role))
    if not isinstance(agent, Vault):
        for client in (agent, dpo, auditor, operator):
            await settled(client.close())
    # A repr shows types and time offsets, which equality would overlook.
    return [re.sub(r"'[0-9a-f]{16,32}'", "ID", repr(result)) for result in seen]


def test_one_scenario_gives_equal_results_through_the_library_and_both_clients(tmp_path, monkeypatch):
    monkeypatch.setattr(clock, "now", lambda: NOW)

    def run(client_class, folder):
        with Vault.create(folder / "vault", keyring=folder / "keys") as vault, ExitStack() as stack:
            vault.create_tenant("acme")
            url = client_class and stack.enter_context(running(lambda: vault))

            def connect(role):
                token = vault.credentials.create("acme", role).token
                return client_class(url, token) if client_class else vault.acting_as(token)

            return asyncio.run(scenario(connect, folder))

    expected = run(None, tmp_path / "library")
    assert run(Client, tmp_path / "sync") == expected
    assert run(AsyncClient, tmp_path / "async") == expected


def test_every_public_method_of_memory_is_in_the_server_and_both_clients(url, token, client):
    public = {name for name in dir(Memory) if not name.startswith("_")} - LIBRARY_ONLY
    methods = {name for name in public if callable(getattr(Memory, name))}
    paths = call(url, "/v1/openapi.json", token, method="GET").json["paths"]
    assert {path.rpartition("/")[2] for path in paths if "/memory/" in path} == methods
    for remote in (client.memory("acme", "alice"), AsyncClient(url, token).memory("acme", "alice")):
        assert {name for name in dir(remote) if not name.startswith("_")} == public
        assert all(getattr(type(remote), name).method is getattr(Memory, name) for name in methods)


def test_an_argument_left_at_none_is_not_sent_so_that_an_older_server_takes_the_call(client):
    remote = client.memory("acme", "alice")
    _, body = type(remote).context.write_request(remote, {"session": "s1", "query": None})
    assert json.loads(body) == {"user": "alice", "temporary": False, "session": "s1"}


def test_a_method_that_takes_a_path_cannot_be_exposed():
    operation = Operation(Memory.import_files)
    operation.is_on_memory = True
    with pytest.raises(TypeError, match="takes a path"):
        _ = operation.body_shape


def test_odd_characters_large_integers_and_key_order_survive(client, memory):
    remote = client.memory("acme", "alice")
    for text in ODD_TEXTS:
        raw = {"z": 10**40 + 1, "content": text, text: [-0.0, 1.0, 5e-324, -(2**63) - 1], "a": {"b": None, "a": True}}
        message_id = remote.add("s1", raw)
        assert repr(remote.messages("s1")[-1].raw) == repr(memory.messages("s1")[-1].raw) == repr(raw)
        entry = remote.remember(text, metadata=raw)
        assert (entry.text, repr(entry.metadata)) == (text, repr(raw))
        assert remote.recall(text) == memory.recall(text)
        assert text == ODD_TEXTS[-1] or {hit.id for hit in remote.recall(text)} >= {message_id, entry.id}
    assert remote.recall("afterword", layers=["archive"])[0].text == ODD_TEXTS[1]


def test_threads_and_tasks_may_share_a_client(client, url, token, memory):
    remote = client.memory("acme", "alice")
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(lambda number: remote.add("s1", said(f"{number}")), range(20)))

    async def add_together():
        async with AsyncClient(url, token) as shared:
            await asyncio.gather(*(shared.memory("acme", "alice").add("s1", said(f"{n}")) for n in range(20, 40)))

    asyncio.run(add_together())
    assert sorted(map(int, texts(memory))) == list(range(40))


@needs_data
def test_a_locomo_conversation_reads_back_equal_and_is_recalled_as_by_the_library(client, memory):
    lines, questions = (
        [json.loads(line) for line in (DATA / "locomo" / f"conv-26.{part}.jsonl").read_text().splitlines()]
        for part in ("messages", "questions")
    )
    remote = client.memory("acme", "alice")
    for session, said_there in groupby(lines, lambda line: line["session"]):
        remote.add_many(session, (NewMessage(m, m["id"], datetime.fromisoformat(m["at"])) for m in said_there))
    assert [message.raw for session in remote.sessions() for message in remote.messages(session.id)] == lines
    for question in questions[:40]:
        assert remote.recall(question["question"]) == memory.recall(question["question"])
    assert questions[0]["evidence"] in [hit.message_ids for hit in remote.recall(questions[0]["question"])]


def test_a_length_of_time_travels_as_seconds(client, url, token):
    entry = client.memory("acme", "alice").remember("Is on holiday", ttl=timedelta(days=2, milliseconds=500))
    assert entry.expires_at - entry.stored_at == timedelta(days=2, milliseconds=500)
    for ttl in (0, -1, 1e300, True, "60", "PT1M"):
        assert call(url, "memory/remember", token, {"user": "alice", "text": "x", "ttl": ttl}).code == "invalid_input"


def test_a_temporary_memory_stays_with_its_handle(client, memory):
    temporary = client.memory("acme", "alice", temporary=True)
    temporary.add_many("s1", [said("One")])
    temporary.add("s1", said("Two"))
    assert texts(temporary) == ["One", "Two"]
    assert texts(memory) == texts(client.memory("acme", "alice", temporary=True)) == []
    temporary.discard()
    with pytest.raises(errors.Erased):
        temporary.sessions()


def test_an_officers_results_equal_the_librarys_and_an_export_is_bytes(vault, url):
    ids, token = seed(vault), vault.credentials.create("acme", "dpo").token
    secret, public = new_recipient()
    with Client(url, token) as dpo:
        assert dpo.cases.list("acme") == vault.cases.list("acme")
        assert dpo.holds.list("acme") == vault.holds.list("acme")
        assert dpo.holds.restrictions("acme") == vault.holds.restrictions("acme")
        assert dpo.cases.plan("acme", ids["blocked_erasure"]) == vault.cases.plan("acme", ids["blocked_erasure"])
        assert [entry.text for entry in dpo.cases.holdings("acme", ids["access"]).stores[0].entries] == [
            "Lives in Enns"
        ]
        copy = open_sealed(dpo.export("acme", "alice", recipient=public), secret)
        with pytest.raises(errors.IllegalState):
            dpo.cases.export("acme", ids["access"])
    assert b"Lives in Steyr" in ZipFile(BytesIO(copy)).read("assistant/entries.json")
    headers = call(url, "export", token, {"user": "alice"}).headers
    assert headers["content-type"] == "application/octet-stream"
    assert headers["content-disposition"] == 'attachment; filename="export.bin"'


def test_both_clients_give_changes_and_links_as_the_librarys_records(client, url, token, memory):
    link = move(memory)

    async def read(one):
        return [
            await settled(one.recall("Graz", widen=1)),
            await settled(one.entries(history=True)),
            (await settled(one.trace("Graz", message_id="old"))).outdated_by,
            await settled(one.links()),
        ]

    async def compare():
        async with AsyncClient(url, token) as other:
            expected = await read(memory)
            assert expected[0][1].outdated_by.text == expected[2].text == NEW
            assert await read(client.memory("acme", "alice")) == await read(other.memory("acme", "alice")) == expected
            assert [await other.memory("acme", "alice").unlink(link.id)] == memory.links() != [link]

    asyncio.run(compare())
