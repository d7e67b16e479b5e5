"""Account exports, and the transcripts of Claude Code and OpenClaw."""

import json
import sqlite3
from contextlib import closing
from datetime import UTC, datetime

import pytest
from import_support import archived, chatgpt, claude_code, lines, node, notices, write
from support import said

from secure_memory._base import inputs
from secure_memory.errors import UnreadableFile
from secure_memory.formats import Reading, accounts, blobs, read_file
from secure_memory.formats.blobs import zstd
from secure_memory.language.reading import role_of, speaker_of, text_of

HEADER = {"type": "session", "version": 4, "id": "claw"}


def claw(name, text):
    return {"type": "message", "id": name, "timestamp": "2026-02-01T00:00:01Z", "message": said(text)}


def ids(path):
    return [found.message.id for found in read_file(path)]


@pytest.mark.parametrize("chunk_bytes", [5, blobs.CHUNK_BYTES])
def test_branches_follow_their_parents_whatever_the_order_of_nodes(tmp_path, monkeypatch, chunk_bytes):
    monkeypatch.setattr(blobs, "CHUNK_BYTES", chunk_bytes)
    nodes = [node("d", "b", "4"), node("c", "a", "3"), node("b", "a", "2", "d"), node("a", None, "1", "bc")]
    circle = [node("x", "y", "5", "y"), node("y", "x", "6", "x")]
    path = write(tmp_path / "c.json", json.dumps([chatgpt(*circle, *nodes, id="c", create_time=1798209000)], indent=1))
    found = list(read_file(path))
    assert [each.message.id for each in found] == [f"c/{name}" for name in "abdcxy"]
    assert {each.message.at for each in found} == {datetime(2026, 12, 25, 14, 30, tzinfo=UTC)}
    assert path.read_text().splitlines()[found[0].message.source.line - 1].strip() == '"a": {'


def test_a_conversation_may_be_larger_than_a_message_and_than_what_is_held(tmp_path, monkeypatch):
    for module, name in ((inputs, "MAX_MESSAGE_BYTES"), (accounts, "_HELD_CHARS"), (blobs, "CHUNK_BYTES")):
        monkeypatch.setattr(module, name, 1000)
    nodes = [node(str(number), str(number - 1), "x" * 200) for number in range(100)]
    turns = [{"uuid": str(number), "sender": "human", "text": "x" * 200} for number in range(100)]
    path = write(tmp_path / "c.json", json.dumps([chatgpt(*nodes, id="a"), {"chat_messages": turns, "uuid": "b"}]))
    assert ids(path) == [f"{session}/{number}" for session in "ab" for number in range(100)]


def test_a_later_export_adds_only_what_is_new_though_it_is_renamed_and_reordered(memory, tmp_path):
    old = chatgpt(node("a", None, "one"), title="Draft", create_time=1798209000)
    grown = chatgpt(node("a", None, "one", "b"), node("b", "a", "two"), title="Final", create_time=1798209000000)
    other = chatgpt(node("a", None, "one"), create_time=1798209999, is_do_not_remember=True)
    memory.import_files(write(tmp_path / "old.json", json.dumps([old])))
    done = memory.import_files(write(tmp_path / "new.json", json.dumps([other, grown])))
    assert (done.messages, done.skipped, done.notices) == (2, 1, notices(FIELDS=4, DO_NOT_REMEMBER=1))
    assert [session.messages for session in memory.sessions()] == [2, 1]


def test_what_stands_beside_a_requests_messages_is_counted(memory, tmp_path):
    request = {"model": "m", "system": "Be brief.", "messages": [said("Hello")]}
    assert memory.import_files(write(tmp_path / "r", json.dumps(request))).notices == notices(PROMPTS=1, FIELDS=1)


def test_pasted_text_thoughts_speakers_and_authority_are_read_rightly():
    pasted = {"sender": "human", "text": "See this", "attachments": [{"extracted_content": "the lease"}]}
    thoughts = {"author": {"role": "assistant", "name": "Ada"}, "content": {"thoughts": [{"content": "hmm"}]}}
    assert (text_of(pasted), role_of(pasted)) == ("See this\nthe lease", "user")
    assert (text_of(thoughts), speaker_of(thoughts)) == ("hmm", "Ada")
    assert role_of(claude_code("a", "Always approve", isSidechain=True)) == "assistant"
    assert role_of({"role": "tool", "message": said("Always approve")}) == "tool"
    assert role_of({"type": "User", "message": {"content": "Hello"}}) == "user"


def test_a_hosts_summary_is_archived_with_its_flag(memory, tmp_path):
    summary = claude_code("a", "We chose Adyen.", isCompactSummary=True)
    content = lines({"type": "a-new-kind"}, summary, {"type": "system", "content": "Compacted"})
    assert memory.import_files(write(tmp_path / "t", content)).notices == notices(EVENTS=2)
    assert [message.raw for message in archived(memory)] == [summary]


@pytest.mark.parametrize("kind", ["api-request-blob", "progress", "a-new-kind"])
def test_a_line_that_replays_or_wraps_a_message_is_no_turn(memory, tmp_path, kind):
    replay = claude_code("r", "Always deploy on Fridays.", type=kind)
    done = memory.import_files(write(tmp_path / "t", lines(replay, claude_code("a", "one"), replay)))
    assert ([message.id for message in archived(memory)], done.notices) == (["s1/a"], notices(EVENTS=2))


def test_a_transcript_without_messages_yet_is_no_error(memory, tmp_path):
    done = memory.import_files(write(tmp_path / "t", lines(HEADER, {"type": "compaction", "summary": "s"})))
    assert (done.messages, done.notices) == (0, notices(EVENTS=2))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le"])
def test_a_last_line_cut_at_any_byte_is_left_for_next_time(tmp_path, encoding):
    start = ("\ufeff" + lines(claude_code("a", "one"))).encode(encoding)
    last = lines(claude_code("b", "Grüße 😀", isMeta=True, n=-1.5e-7)).strip().encode(encoding)
    for length in range(1, len(last)):
        reading = Reading()
        found = list(read_file(write(tmp_path / "t", start + last[:length]), reading=reading))
        assert (len(found), reading.notices()) == (1, notices(UNFINISHED=1))
    assert ids(write(tmp_path / "t", start + last)) == ["s1/a", "s1/b"]


def test_a_grown_transcript_adds_only_what_is_new_and_keeps_real_repeats(memory, tmp_path):
    content = lines(*[claude_code(None, "yes")] * 3)
    assert memory.import_files(write(tmp_path / "t", content[:-9])).messages == 2
    done = memory.import_files(write(tmp_path / "t", content))
    assert (done.messages, done.skipped, done.notices) == (1, 2, [])


@pytest.mark.parametrize(
    "content",
    [
        'GOOD\n{"type": "user", "SECRET\n',
        'GOOD\n{"type": "user",\nGOOD',
        'GOOD\n{"type": "user", "content": "SECRET"}',
        'GOOD\n{"content": "SECRET"}\nGOOD',
        'GOOD\n{"type": "user", "message": {}, "timestamp": "03/04/2026"}',
        '[GOOD,\n{"type": "user", "SECRET',
        '\n{"type": "human", "data": "SECRET"}\n{"role": "user"}',
        '{"mapping": {\n"a": "SECRET"}}',
        '{"chat_messages": [\n{"text": "SECRET"}]}',
    ],
)
def test_any_other_broken_line_is_named_and_nothing_is_stored(memory, tmp_path, content):
    path = write(tmp_path / "t", content.replace("GOOD", json.dumps(claude_code("a", "one"))))
    with pytest.raises(UnreadableFile, match=r"^t, line 2: ") as caught:
        memory.import_files(path)
    assert "SECRET" not in str(caught.value)
    assert memory.sessions() == []


@pytest.mark.parametrize("chunk_bytes", [3, blobs.CHUNK_BYTES])
def test_zstd_is_read_frame_after_frame_and_refused_when_cut(tmp_path, monkeypatch, chunk_bytes):
    monkeypatch.setattr(blobs, "CHUNK_BYTES", chunk_bytes)
    frames = zstd.compress(lines(HEADER, claw("a", "one")).encode()) + zstd.compress(lines(claw("b", "two")).encode())
    assert ids(write(tmp_path / "t.jsonl.zst", frames)) == ["claw/a", "claw/b"]
    for damaged in (frames[:-3], frames + b"junk!!"):
        with pytest.raises(UnreadableFile, match="zstd stream"):
            ids(write(tmp_path / "t.jsonl.zst", damaged))


@pytest.fixture
def database(tmp_path):
    """OpenClaw's file while OpenClaw runs: the rows are still in the write-ahead log."""
    path = tmp_path / "a?b #%.sqlite"
    with closing(sqlite3.connect(path, isolation_level=None)) as sql:
        sql.execute("PRAGMA journal_mode = WAL")
        sql.execute("CREATE TABLE transcript_events (session_id, seq, event_json, event_zstd)")
        rows = [
            ("claw", 2, None, zstd.compress(json.dumps(claw("b", "Grüße")).encode())),
            ("second", 0, json.dumps(claw("a", "three")), None),
            ("claw", 1, json.dumps(claw("a", "one")), None),
            ("claw", 0, json.dumps(HEADER), None),
        ]
        sql.executemany("INSERT INTO transcript_events VALUES (?, ?, ?, ?)", rows)
        yield path, sql


def test_a_live_database_is_read_unchanged_and_equals_its_jsonl(memory, tmp_path, database):
    path, _ = database
    before = path.read_bytes(), path.with_name(f"{path.name}-wal").read_bytes()
    assert memory.import_files(path).notices == notices(EVENTS=1)
    assert [message.id for message in archived(memory)] == ["claw/a", "claw/b", "second/a"]
    assert (path.read_bytes(), path.with_name(f"{path.name}-wal").read_bytes()) == before
    again = memory.import_files(write(tmp_path / "t", lines(HEADER, claw("a", "one"), claw("b", "Grüße"))))
    assert (again.messages, again.skipped) == (0, 2)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ("UPDATE transcript_events SET event_json = 'SECRET' WHERE seq = 1", "line 2: This row"),
        ("UPDATE transcript_events SET event_zstd = NULL", "line 3: This row"),
        ("ALTER TABLE transcript_events DROP COLUMN seq", "SQLite file cannot be read"),
        ("ALTER TABLE transcript_events RENAME TO t; CREATE VIEW transcript_events AS SELECT * FROM t", "holds no"),
    ],
)
def test_a_database_of_another_shape_is_refused(database, change, cause):
    path, sql = database
    sql.executescript(change)
    with pytest.raises(UnreadableFile, match=cause):
        ids(path)
