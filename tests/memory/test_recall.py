import json
import unicodedata
from datetime import UTC, datetime
from hashlib import sha256
from types import SimpleNamespace

import numpy as np
import pytest
from language.models.model_support import use_minilm
from support import in_review, purpose_policy, reopen, said, use_policy

from secure_memory import NewMessage, Source, errors
from secure_memory._core.gate import stores
from secure_memory.language import models, terms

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


@pytest.mark.slow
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
        older.setattr(terms, "analyse", lambda text: terms.Analysis(0, bytes(range(12)), False, False))
        store(memory, "a zebra")
        memory.remember("zebra stripes")
    assert len(found(memory, "zebra")) == len(found(memory, "zebra")) == 2
    assert vault.audit.deep_check("acme").passed


def test_an_exact_identifier_ranks_first(memory):
    for text in ("pay 4471 pay 4471 invoice", "Invoice PAY-44710 invoice", "PAY-4472 is the invoice"):
        store(memory, text)
    long = "Among many other things that were settled on that long day there was also ticket:{}, by the way."
    for identifier in ("PAY-4471", "/var/log/app.log", "ann.lee@example.org"):
        store(memory, long.format(identifier), identifier.replace("-", " ").replace("/", " ").replace("@", " "))
        assert found(memory, f"invoice {identifier}")[0] == long.format(identifier)


def day(month, number=1):
    return datetime(2025, month, number, tzinfo=UTC)


def test_the_answer_to_a_matching_question_is_found_in_an_ordinary_chat(memory):
    store(memory)
    memory.add("chat", said("Which payment provider should we take?", role="assistant"))
    memory.add("other", said("Unrelated, but stored in between."))
    memory.add("chat", said("Adyen, I think."), id="answer")
    [answer] = [hit for hit in memory.recall("payment provider", explain=True) if hit.id == "answer"]
    assert answer.reasons["answers_a_match"] > 0 and "keywords" not in answer.reasons
    assert sum(answer.reasons.values()) == pytest.approx(answer.score, abs=1e-3)
    assert len(memory.recall("payment provider")) == 2


@pytest.mark.parametrize(
    ("query", "wanted"),
    [
        ("what did Ines say about the roof", "ines"),
        ("roof in March", "march"),
        ("roof on 7 June 2025", "june"),
        ("roof, June 7th", "june"),
        ("roof am 7.6.2025", "june"),
        ("roof en marzo de 2025", "march"),
    ],
)
def test_a_speaker_or_a_date_in_the_query_picks_among_equals(memory, query, wanted):
    for name, speaker, at in [("march", "Ola", day(3, 9)), ("ines", "Ines", day(1)), ("june", "Ola", day(6, 7))]:
        memory.add(name, {"role": "user", "name": speaker, "content": f"The roof needs {name[::-1]}"}, id=name, at=at)
    assert memory.recall(query)[0].id == wanted


def test_each_filter_narrows_the_hits(memory):
    memory.add("s1", said("The roof of Atlas leaks"), id="a", at=day(1), importance="high")
    memory.add("s2", said("The roof is red"), id="b", at=day(5), importance="low")
    entry = memory.remember("Mend the roof", kind="commitment", importance="medium", valid_from=day(9)).id
    for options, expected in [
        ({"session": "s2"}, {"b"}),
        ({"since": day(5)}, {"b", entry}),
        ({"until": day(5)}, {"a"}),
        ({"as_of": day(5)}, {"a", "b"}),
        ({"kind": "commitment", "layers": ["entries"]}, {entry}),
        ({"importance": "medium"}, {"a", entry}),
        ({"entity": "atlas"}, {"a"}),
        ({"entity": "%"}, set()),
    ]:
        assert {hit.id for hit in memory.recall("roof", **options)} == expected


def test_hits_carry_provenance_widen_and_keep_to_a_budget(memory):
    messages = [
        NewMessage(said(f"line {n} " + "filler " * 30), f"m{n}", day(1), Source("log.jsonl", n)) for n in (1, 2, 3)
    ]
    memory.add_many("s1", messages)
    [hit] = memory.recall("2", limit=1, widen=1)
    assert (hit.id, hit.session, hit.source, hit.age_seconds > 86_400) == ("m2", "s1", Source("log.jsonl", 2), True)
    assert hit.hash == sha256(json.dumps(messages[1].raw, separators=(",", ":")).encode()).hexdigest()
    assert [(near.offset, near.message_id) for near in hit.surrounding] == [(-1, "m1"), (1, "m3")]
    for budget in (1, 50, 300, 500):
        hits = memory.recall("line", max_chars=budget, widen=1)
        assert 0 < sum(len(part.text) for hit in hits for part in (hit, *hit.surrounding)) <= budget


def test_near_duplicates_do_not_crowd_and_an_unrelated_query_finds_nothing(memory):
    for number in range(120):
        memory.add(f"s{number}", said("The backup finished without any trouble at that point"))
    memory.add("other", said("We should move the backup to another, much colder and cheaper site next year"))
    assert "colder" in found(memory, "backup")[1] and len(found(memory, "backup")) == 10
    assert found(memory, "boiling point of tungsten") == []


def test_a_trace_says_why(vault, memory, travel):
    use_policy(vault, purpose_policy('retention.archive = { at_most = "1 day" }'))
    memory.add("s0", said("roof"), id="aged")
    travel(days=2)
    vault.apply_retention("acme")
    for name, text in [("best", "roof tiles"), ("weak", "roof"), ("other", "lunch"), ("dropped", "roof")]:
        memory.add(name, said(text), id=name)
    memory.forget(message_id="dropped")
    names = ("best", "weak", "other", "dropped", "aged", "absent")
    outcomes = [memory.trace("roof tiles", message_id=name, limit=1).outcome for name in names]
    assert outcomes == ["recalled", "ranked_too_low", "no_match", "forgotten", "expired", "never_stored"]
    old = memory.remember("red roof", key="roof")
    memory.remember("blue roof", key="roof")
    assert memory.trace("roof", entry_id=old.id).outcome == "superseded"
    vault.cases.approve("acme", in_review(vault, "alice", "restriction"))
    assert memory.trace("roof", message_id="best").outcome == "restricted"


class Stub:
    """A model that knows one thing: a lorry is a truck."""

    floor, baseline, passage_chars = 0.5, 0.0, 800

    def __init__(self, name, dimensions):
        self.id, self.dimensions = name, dimensions

    def embed(self, texts, *, is_query=False):
        axes = [ord(self.id) % 4 + 4 * ("truck" in text or "lorry" in text) for text in texts]
        return np.eye(self.dimensions, dtype=np.float32)[axes]


def test_a_change_of_model_is_named_and_loses_nothing(vault, memory, monkeypatch):
    store(memory, "The truck is late")
    for model in (Stub("A", 8), Stub("B", 8), Stub("C", 16)):
        monkeypatch.setattr(models, "embedder", lambda model=model: model)
        status = memory.embedding_status()
        assert (status.model, status.embedded, status.mismatch) == (model.id, 0, model.id != "A")
        assert (found(memory, "truck")[0], found(memory, "lorry")) == ("The truck is late", [])
        memory.flush()
        assert memory.embedding_status().embedded == memory.embedding_status().items >= 4
        assert found(memory, "lorry", layers=["archive"]) == ["The truck is late"]
    memory.forget(session="s3")
    assert found(memory, "lorry") == [] and vault.audit.deep_check("acme").passed


def test_the_schedule_embeds_for_a_new_model_what_a_short_process_has_only_read(vault, monkeypatch):
    with reopen(vault) as brief:
        store(brief.memory("acme", "alice"), "The truck is late")
        brief.memory("acme", "alice").flush()
    monkeypatch.setattr(models, "embedder", lambda: Stub("A", 8))
    with reopen(vault) as brief:
        assert found(brief.memory("acme", "alice"), "lorry") == []
    vault.run_scheduled()
    assert found(vault.memory("acme", "alice"), "lorry", layers=["archive"]) == ["The truck is late"]


def test_caches_are_bounded_and_go_with_the_person(vault, monkeypatch):
    monkeypatch.setattr(stores, "_MOST_CACHED_BYTES", 1)
    for user in ("alice", "bob"):
        store(vault.memory("acme", user))
        assert found(vault.memory("acme", user), "lunch")
    alices, bobs = vault._gate._pool._idle.values()
    assert (bool(alices.file.caches[0]), bool(bobs.file.caches[0])) == (False, True)
    vault.erase("acme", "bob")
    assert not bobs.file.caches[0]


def test_the_real_model_finds_a_paraphrase_and_no_noise(memory, monkeypatch):
    use_minilm(monkeypatch)
    store(memory, "My physician prescribed new tablets")
    assert found(memory, "doctor medication") == []
    memory.flush()
    assert found(memory, "doctor medication")[0] == "My physician prescribed new tablets"
    assert found(memory, "quantum chromodynamics") == found(memory, "%") == []


def test_a_reranker_is_blended_in_and_keeps_identifiers_first(memory, monkeypatch):
    store(memory, "old roof", "red roof", "new roof", "ticket PAY-4471")
    with pytest.raises(errors.Refused):
        memory.recall("roof", rerank=True)
    first, *_, last = found(memory, "roof PAY-4471")
    reranker = SimpleNamespace(scores=lambda query, texts: np.array([{last: 9.0}.get(text, 0.0) for text in texts]))
    monkeypatch.setattr(models, "reranker", lambda: reranker)
    reranked = found(memory, "roof PAY-4471", rerank=True)
    assert (first, reranked[:2]) == ("ticket PAY-4471", [first, last])


def test_a_stem_counts_only_in_its_own_language(memory):
    memory.add("s1", said("Ik heb het niet gezien, maar hij is er wel."))
    memory.add_many("s2", [said("Pets make us happy."), said("My pet is a turtle.")])
    memory.add("s3", said("Who does not love Peter Parker?"))
    assert [hit.text for hit in memory.recall("Peter", layers=["archive"])] == ["Who does not love Peter Parker?"]


@pytest.mark.parametrize(
    "frame",
    ["We paid invoice {} of 250 euros.", "I have a loan with the number {}.", "I opened ticket {}."],
)
def test_a_second_thing_with_its_own_code_outdates_nothing(memory, frame):
    memory.add_many("s1", [said(frame.format(code)) for code in ("INV-1001", "INV-1002")])
    memory.flush()
    [hit] = memory.recall("INV-1001", limit=1)
    assert (hit.text, hit.outdated_by) == (frame.format("INV-1001"), None)


def test_an_announced_code_outdates_the_old_one_which_is_still_found_by_its_code(memory):
    memory.add_many("s1", [said("My customer number is K-1001."), said("My customer number is now K-2002.")])
    memory.flush()
    [hit] = memory.recall("K-1001", limit=1)
    assert "K-1001" in hit.text and "K-2002" in hit.outdated_by.text
