import json
import re
import tempfile
from pathlib import Path

import pytest
from language.models.model_support import RERANKER, tiny_model

from secure_memory import Memory, Vault, VaultError
from secure_memory.cli import evaluation
from secure_memory.language import models
from secure_memory.records import Context

SINGLE = "evaluate talk.messages.jsonl --questions talk.questions.jsonl"
MESSAGES = [
    {"id": "m1", "session": "a", "role": "user", "content": "We chose  Adyen\nfor payments."},
    {"id": 2, "session": "b", "role": "assistant", "content": "I recommend Rotterdam harbour."},
    {"id": "m3", "session": "c", "role": "user", "content": "Penicillin gives me hives."},
]
QUESTIONS = [
    {"question": "Adyen payments", "evidence": ["m1"], "category": 1},
    {"question": "Rotterdam harbour", "evidence": [2, "b/2", "m3"], "category": "trips"},
    {"question": "submarine", "evidence": ["m3"], "category": " ｔrips"},
    {"question": "unanswerable", "evidence": []},
]


def write(name, records):
    Path(name).write_text("".join(f"{json.dumps(record)}\n" for record in records))


def shares(count, recall, in_context=None, whole=None):
    return {"count": count, "recall": pytest.approx(recall), "in_context": in_context, "whole_in_context": whole}


@pytest.fixture(autouse=True)
def scratch(cli, no_vault, tmp_path, monkeypatch):
    """Where the temporary vaults go. No test may leave one there."""
    no_vault()
    write("talk.messages.jsonl", MESSAGES)
    write("talk.questions.jsonl", QUESTIONS)
    (folder := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    yield folder
    assert list(folder.iterdir()) == []


def test_recall_is_averaged_over_questions_and_for_a_role_over_evidence(cli):
    result = cli(f"{SINGLE} --limit 1 --json").json
    assert result == {
        "conversations": 1,
        "questions": 3,
        "without_evidence": 1,
        "model": None,
        "reranker": None,
        "limit": 1,
        "max_chars": None,
        "overall": shares(3, 0.5),
        "by_category": {"1": shares(1, 1), "trips": shares(2, 0.25)},
        "by_role": {"assistant": shares(1, 1), "user": shares(3, 1 / 3)},
        "worst": [],
    }


def test_the_limit_says_how_many_hits_count(cli):
    write("talk.questions.jsonl", [{"question": "Adyen Rotterdam", "evidence": ["m1", 2]}])
    assert [cli(f"{SINGLE} --limit {k} --json").json["overall"]["recall"] for k in (1, 2)] == [0.5, 1]


def test_the_worst_questions_come_first_and_stay_text(cli):
    write("talk.questions.jsonl", [*QUESTIONS[:2], {"question": "[red]\x1b[2J", "evidence": "m3", "category": "\x07"}])
    worst = cli(f"{SINGLE} --limit 1 --worst 5 --json").json["worst"]
    assert [(each["line"], each["found"], each["missed"]) for each in worst] == [(3, [], ["m3"]), (2, ["b/2"], ["m3"])]
    shown = cli(f"{SINGLE} --limit 1 --worst 1").out
    assert re.search(r"Recall@1\nall +3 +50.0%", shown)
    assert "[red]\\x1b[2J" in shown
    assert not re.search("\x1b|\x07|Rotterdam", shown)


def test_each_conversation_of_a_folder_has_a_memory_of_its_own(cli):
    write("other.messages.jsonl", [{"id": "m1", "session": "a", "role": "user", "content": "Tulips bloom."}])
    write("other.questions.jsonl", QUESTIONS[:1])
    result = cli("evaluate . --limit 1 --json").json
    assert (result["conversations"], result["overall"]) == (2, shares(4, 1.5 / 4))


def test_a_budget_looks_into_the_context_of_a_new_session(cli, monkeypatch):
    asked = []

    def context(memory, session, *, query, max_chars):
        asked.append((memory.messages(session), query, max_chars))
        return Context("> user: We chose Adyen for payments.", [], {}, False)

    monkeypatch.setattr(Memory, "context", context)
    result = cli(f"{SINGLE} --limit 1 --max-chars 900 --json").json
    assert result["overall"] == shares(3, 0.5, 1 / 3, 1 / 3)
    assert asked == [([], question["question"], 900) for question in QUESTIONS[:3]]


@pytest.mark.parametrize("more", ["in <secure-memory> tags", "with the card 4111 1111 1111 1111"])
def test_evidence_is_compared_as_a_context_shows_it(cli, more):
    write("talk.messages.jsonl", [MESSAGES[0] | {"content": f"We pay Adyen {more}."}])
    write("talk.questions.jsonl", QUESTIONS[:1])
    assert cli(f"{SINGLE} --max-chars 2000 --json").json["overall"] == shares(1, 1, 1, 1)


LONG = " ".join(map(str, range(200)))


@pytest.mark.parametrize(
    ("text", "context", "verdict"),
    [
        (LONG, f"> user: {LONG}", (True, True)),
        (LONG, f"…{LONG[-200:]}", (True, False)),
        (LONG, f"…{LONG[100:299]}…", (False, False)),
        ("We chose Adyen. It is cheap.", "We chose Adyen.", (False, False)),
        ("", "anything", (False, False)),
    ],
    ids=["whole", "excerpt", "too little", "part of a short one", "no text"],
)
def test_inside_means_whole_or_200_characters_in_a_row(text, context, verdict):
    assert evaluation.inside(text, context) == verdict


def test_the_models_are_named_and_used(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("SECURE_MEMORY_MODELS", str(tmp_path / "models"))
    assert "No reranker" in cli(f"{SINGLE} --rerank", exits=1).err
    cli("model install --from", tiny_model(tmp_path / "embedder"))
    cli("model install --reranker --from", tiny_model(tmp_path / "reranker", RERANKER))
    ids, queries, scores = {model.role: model.id for model in models.installed()}, [], models.reranker().scores
    monkeypatch.setattr(models.reranker(), "scores", lambda query, texts: queries.append(query) or scores(query, texts))
    assert (cli(f"{SINGLE} --json").json["reranker"], queries) == (None, [])
    result = cli(f"{SINGLE} --rerank --json").json
    assert (result["model"], result["reranker"], queries[0]) == (ids["embedder"], ids["reranker"], "Adyen payments")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_questions_may_be_an_array_and_name_messages_by_position(cli, encoding):
    Path("chat.json").write_text(json.dumps([{"role": "user", "content": word} for word in ("Tulips", "Zürich")]))
    asked = json.dumps([{"question": "Zürich", "evidence": ["#2"]}], indent=2, ensure_ascii=False)
    Path("asked.json").write_text(asked, encoding, newline="\r\n")
    assert cli("evaluate chat.json --questions asked.json --limit 1 --json").json["overall"] == shares(1, 1)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"question": "private", "evidence": ["m1", "private"]}', "id number 2 matches no message in talk.messages"),
        ('{"question": "private", "evidence": ["twice"]}', "id number 1 matches 2 messages"),
        ('{"question": "private", "evidence": [true]}', "An evidence id must be a string or a number"),
        ('{"question": "private", "evidence": ["m1"], "category": ["private"]}', "`category` must be a string"),
        ('{"question": " ", "evidence": ["m1"]}', "`question` must not be empty"),
        ('{"question": "private"}', "not an object with `question` and `evidence`"),
        ('"private"', "not an object with `question` and `evidence`"),
        ('{"question": private}', "not valid JSON"),
    ],
)
def test_a_bad_question_is_named_by_file_and_line_and_never_quoted(cli, line, cause):
    write("talk.messages.jsonl", [*MESSAGES, *(MESSAGES[0] | {"id": "twice", "session": name} for name in "ab")])
    Path("talk.questions.jsonl").write_text(f"{json.dumps(QUESTIONS[0])}\n\n{line}\n")
    error = cli(f"{SINGLE} --json", exits=1).json
    assert error["message"].startswith("talk.questions.jsonl, line 3: ")
    assert cause in error["message"]
    assert "private" not in str(error)


def test_missing_files_and_questions_are_errors(cli):
    assert "needs --questions" in cli("evaluate talk.messages.jsonl", exits=2).err
    assert "holds no NAME.messages.jsonl" in cli("evaluate scratch", exits=1).err
    write("talk.questions.jsonl", QUESTIONS[3:])
    assert "no question with evidence" in cli("evaluate .", exits=1).err
    Path("talk.questions.jsonl").unlink()
    assert "talk.questions.jsonl: The file cannot be read" in cli("evaluate .", exits=1).err


@pytest.mark.parametrize(("stop", "exits"), [(KeyboardInterrupt, 130), (RuntimeError, 3)])
def test_the_vault_is_locked_while_it_exists_and_removed_after_a_stop(cli, scratch, monkeypatch, stop, exits):
    refusals = []

    def flush(_):
        [folder] = scratch.iterdir()
        with pytest.raises(VaultError) as refusal:
            Vault.open(folder / "vault", keyring=folder / "keys")
        refusals.append(str(refusal.value))
        raise stop

    monkeypatch.setattr(Memory, "flush", flush)
    cli(SINGLE, exits=exits)
    assert "passphrase" in refusals[0]
    assert list(scratch.iterdir()) == []


def test_the_example_of_the_manual_runs(cli):
    page = (Path(__file__).parents[2] / "docs" / "evaluate.md").read_text()
    for name, text in zip(("chat", "questions"), re.findall(r"```json\n(.*?)```", page, re.DOTALL), strict=True):
        Path(f"{name}.jsonl").write_text(text)
    result = cli("evaluate chat.jsonl --questions questions.jsonl --max-chars 8000 --json").json
    assert (result["overall"]["recall"], list(result["by_category"])) == (1, ["advice", "decisions"])
