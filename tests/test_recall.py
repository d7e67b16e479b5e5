import unicodedata

import pytest
from support import reopen, said

from secure_memory.memory.search import terms

FILLER = ["The weather is mild today", "Lunch was late", "Nobody called back"]


def store(memory, *texts):
    """Each text in a session of its own, so that none is another's neighbour."""
    for number, text in enumerate([*FILLER, *texts]):
        memory.add(f"s{number}", said(text))


def found(memory, query, **options):
    return [hit.text for hit in memory.recall(query, **options)]


@pytest.mark.parametrize(
    "query", ["PAY-4471", "2027-05-06", "due:", '"PAY', "(due", "pay NEAR/2 due*", "'; invoice --"]
)
def test_a_query_is_never_syntax(vault, memory, query):
    vault.create_tenant("other")
    store(memory, "Invoice PAY-4471 due 2027-05-06")
    assert found(memory, query) == ["Invoice PAY-4471 due 2027-05-06"]
    assert found(vault.memory("other", "alice"), query) == found(vault.memory("acme", "bob"), query) == []


def test_a_query_without_words_finds_nothing(memory):
    store(memory, "Do not refund in cash")
    for query in ("DO NOT REFUND!", "refund in cash?", "do not"):
        assert found(memory, query) == ["Do not refund in cash"]
    for query in ("%", "*", "", "_", " ", "submarine"):
        assert found(memory, query) == []


@pytest.mark.parametrize(
    ("text", "query"),
    [
        ("客户要求退款到原账户", "退款"),
        ("請求書を再発行します", "再発行"),
        ("환불을 요청했습니다", "환불"),
        ("ลูกค้าขอคืนเงินวันนี้", "คืนเงิน"),
        ("Şube Diyarbakır", "DİYARBAKIR"),
        ("Hafenstraße", "HAFENSTRASSE"),
        ("Řehoř", "rehor"),
        ("Řehoř", unicodedata.normalize("NFD", "Řehoř")),
        ("Łódź", "lodz"),
        ("ग्राहक को पैसे वापस चाहिए", "पैसे"),
        ("ＡＢＣ１２３", "abc123"),
        ("We refunded both payments", "refund payment"),
        ("Die Rechnungen sind noch nicht bezahlt", "Rechnung"),
        ("Les factures ne sont pas payées", "facture"),
        ("Las facturas de los clientes", "factura"),
        ("To jsou smlouvy pro klienta", "smlouva"),
        ("Это счета для клиентов", "клиент"),
    ],
)
def test_every_script_and_spelling_is_found_and_stays_unchanged(memory, text, query):
    store(memory, text)
    assert found(memory, query) == [text]


def test_recall_spans_sessions_and_layers(memory):
    store(memory, "We chose Adyen")
    memory.remember("Adyen handles payments")
    assert sorted(hit.layer for hit in memory.recall("adyen")) == ["archive", "entries"]
    assert found(memory, "adyen", layers=["archive"]) == ["We chose Adyen"]
    assert len(memory.recall("adyen", limit=1)) == 1


def test_a_huge_message_gives_an_excerpt_around_the_match(memory):
    log = "INFO all is well\n" * 150_000
    memory.add("s1", said(f"{log}ERR-7719 disk gone\n{log}", role="tool"))
    [text] = found(memory, "ERR-7719")
    assert "ERR-7719 disk gone" in text and len(text) < 1000


def test_the_cached_index_follows_another_process(vault, memory):
    store(memory)
    assert found(memory, "zebra") == []
    with reopen(vault) as other:
        other.memory("acme", "alice").add("s9", said("a zebra"), id="z")
        assert found(memory, "zebra") == ["a zebra"]
        other.memory("acme", "alice").forget(message_id="z")
        assert found(memory, "zebra") == []


def test_rows_from_another_analyser_are_indexed_again(vault, memory, monkeypatch):
    with monkeypatch.context() as older:
        older.setattr(terms, "ANALYSER", terms.ANALYSER ^ 1)
        older.setattr(terms, "analyse", lambda text: (0, [1, 2, 3]))
        store(memory, "a zebra")
        memory.remember("zebra stripes")
    assert len(found(memory, "zebra")) == len(found(memory, "zebra")) == 2
    assert vault.audit.deep_check("acme").passed
