import json
import os
import traceback
import tracemalloc
from datetime import UTC, datetime
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from import_support import lines

from secure_memory._base import inputs
from secure_memory.errors import LimitExceeded, UnreadableFile
from secure_memory.formats import blobs, json_cursor, read_file
from secure_memory.records import Source

DATA = Path(__file__).parents[3] / "shared" / "data"
needs_data = pytest.mark.skipif(not DATA.is_dir(), reason="../shared/data is absent")

ASK = {"role": "user", "content": "Grüße 😀\u2028账\x85"}
REPLY = {"role": "Assistant", "content": None, "n": [1.5e10, -12345, True]}
GOOD = json.dumps(ASK)


@pytest.fixture
def read(tmp_path):
    def read(content, **options):
        path = tmp_path / "chat.txt"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return list(read_file(path, **options))

    return read


@pytest.fixture(params=[1, 7, blobs.CHUNK_BYTES])
def any_chunk_size(request, monkeypatch):
    monkeypatch.setattr(blobs, "CHUNK_BYTES", request.param)


def ids(found):
    return [each.message.id for each in found]


def raws(found):
    return [each.message.raw for each in found]


@needs_data
@pytest.mark.parametrize("number", [26, 30, 41, 42, 43])
def test_locomo_reads_back_equal(number):
    path = DATA / "locomo" / f"conv-{number}.messages.jsonl"
    for line, (found, data) in enumerate(zip(read_file(path), path.read_bytes().splitlines(), strict=True), 1):
        raw = json.loads(data)
        assert (found.session, found.message.id) == (raw["session"], f"{raw['session']}/{raw['id']}")
        assert (found.message.raw, found.message.at) == (raw, datetime.fromisoformat(raw["at"]))
        assert found.message.source == Source(path.name, line)


@needs_data
@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("openai-chat/empty-content", 4),
        ("openai-chat/content-parts", 4),
        ("openai-chat/null-content", 3),
        ("openai-responses/tool-use", 3),
        ("openai-responses/reasoning", 6),
        ("anthropic-messages/parallel-tools", 3),
        ("anthropic-messages/thinking", 3),
        ("anthropic-messages/image", 1),
    ],
)
def test_recorded_requests_read_back_whole(name, count):
    path = DATA / "transcripts" / f"{name}.json"
    request = json.loads(path.read_bytes())
    found = list(read_file(path))
    assert len(set(ids(found))) == count
    assert raws(found) == request.get("messages", request.get("input"))


@pytest.mark.parametrize(
    ("content", "starts"),
    [
        (lines(ASK, REPLY), [1, 2]),
        ("\n \n" + lines(ASK) + "\t\n" + lines(REPLY).strip(), [3, 5]),
        ("\ufeff" + lines(ASK) + "\ufeff" + lines(REPLY), [1, 2]),
        (json.dumps([ASK, REPLY]), [1, 1]),
        (json.dumps([ASK, REPLY], indent=2), [2, 6]),
        (json.dumps({"model": "m", "messages": [ASK, REPLY], "n": 1}, indent=2), [4, 8]),
        (json.dumps([{"messages": [ASK]}, {"messages": [REPLY]}], indent=2), [4, 12]),
        (lines({"input": [ASK], "output": [REPLY]}), [1, 1]),
        (lines({"messages": [ASK]}, {"messages": []}, {"messages": [REPLY]}), [1, 3]),
        (lines([ASK], REPLY), [1, 2]),
    ],
)
def test_every_shape_gives_the_same_messages_with_their_own_lines(read, any_chunk_size, content, starts):
    found = read(content)
    assert raws(found) == [ASK, REPLY]
    assert ids(found) == ["chat/#1", "chat/#2"]
    assert [each.message.source for each in found] == [Source("chat.txt", line) for line in starts]


@pytest.mark.parametrize(
    ("mark", "encoding"), [("", "utf-8"), ("\ufeff", "utf-8"), ("\ufeff", "utf-16-le"), ("\ufeff", "utf-16-be")]
)
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_the_way_a_file_was_saved_changes_nothing(read, any_chunk_size, encoding, mark, newline):
    clean = lines(ASK, {"messages": [REPLY]}, ASK)
    assert read((mark + clean.replace("\n", newline)).encode(encoding)) == read(clean)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16-le", "utf-16-be", "utf-32", "utf-32-be"])
@pytest.mark.parametrize(("name", "text"), [("a.json", '{"role": "user", "content": "Grüße"}'), ("a.md", "Grüße\n")])
def test_another_encoding_is_refused_with_advice(tmp_path, any_chunk_size, encoding, name, text):
    (tmp_path / name).write_bytes(text.encode(encoding))
    with pytest.raises(UnreadableFile, match=rf"^{name}, line 1: .* Save it as UTF-8"):
        list(read_file(tmp_path / name))


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("text", ["Tea\n", "\nTea", "Чай\nКофе"])
def test_utf_16_without_its_mark_is_not_taken_for_utf_8(tmp_path, any_chunk_size, encoding, text):
    (tmp_path / "a.md").write_bytes(text.encode(encoding))
    with pytest.raises(UnreadableFile, match="byte order mark"):
        list(read_file(tmp_path / "a.md"))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
def test_half_a_character_is_named_by_its_line(read, any_chunk_size, encoding):
    text = "\ufeff" + lines(*[ASK] * 200).replace("\n", "\r\n") + '{"role": "\ud83d"}\n'
    with pytest.raises(UnreadableFile, match=r"line 201: .* Save it as UTF-8"):
        read(text.encode(encoding, "surrogatepass"))


@pytest.mark.parametrize(
    "raw",
    [
        {"role": "user", "content": "cut \ud83d here, before\0after"},
        {"input": [1, 2], "messages": [ASK], "role": "tool"},
        {"type": "function_call_output", "call_id": "c", "output": [{"type": "input_text", "text": "4"}]},
    ],
)
def test_a_single_message_is_kept_verbatim(read, any_chunk_size, raw):
    assert raws(read(json.dumps(raw, indent=1))) == [raw]


def test_sessions_come_from_the_message_then_the_conversation_then_the_file(read, any_chunk_size):
    conversation = {"messages": [ASK, ASK | {"session_id": 7}, ASK | {"id": 3.0}, ASK], "conversation_id": "late"}
    found = read(lines(conversation, ASK | {"session": None, "id": ""}, ASK | {"session": "7", "id": 0}))
    assert ids(found) == ["late/#1", "7/#1", "late/3", "late/#3", "chat/#1", "7/0"]
    assert [each.session for each in found] == ["late", "7", "late", "late", "chat", "7"]


def test_long_ids_are_shortened_and_stay_apart(read):
    first, second = ids(read(lines(*(ASK | {"session": "s" * 512, "id": end} for end in "ab"))))
    assert inputs.check_id(first, "id") != inputs.check_id(second, "id")


def test_times_are_found_under_their_usual_keys(read):
    fields = [{"at": None, "create_time": 1798209000}, {"date": "25/12/2026", "time": "14:30"}, {"at": ""}, {}]
    when = datetime(2026, 12, 25, 14, 30, tzinfo=UTC)
    assert [each.message.at for each in read(lines(*(ASK | f for f in fields)))] == [when, when, None, None]


def test_a_key_repeated_with_the_same_value_is_accepted(read, any_chunk_size):
    assert raws(read('{"role": "user", "role": "user"}')) == [{"role": "user"}]


FAULTS = {
    "cut in a string": ('{"role": "user", "content": "SECRET', UnreadableFile),
    "cut after a value": ('{"role": "user", "content": "SECRET"', UnreadableFile),
    "prose": ("SECRET", UnreadableFile),
    "scalar": ('"SECRET"', UnreadableFile),
    "no role": ('{"content": "SECRET"}', UnreadableFile),
    "NaN": ('{"role": "SECRET", "n": NaN}', UnreadableFile),
    "overflow": ('{"role": "SECRET", "n": 1e999}', UnreadableFile),
    "repeated key": ('{"role": "user", "SECRET": 1, "SECRET": true}', UnreadableFile),
    "repeated list": (f'{{"messages": [{GOOD}], "messages": []}}', UnreadableFile),
    "bad bytes": ('{"role": "SECRET\udcff"}', UnreadableFile),
    "unprintable id": ('{"role": "user", "id": "SECRET' + "x" * 600 + '\\n"}', UnreadableFile),
    "unprintable session": ('{"role": "user", "session": "SECRET\\ud83d"}', UnreadableFile),
    "structured id": ('{"role": "user", "id": ["SECRET"]}', UnreadableFile),
    "unreadable time": ('{"role": "user", "at": "SECRET"}', UnreadableFile),
    "ambiguous time": ('{"role": "SECRET", "at": "03/04/2026"}', UnreadableFile),
    "long number": ('{"role": "SECRET", "n": ' + "1" * 5000 + "}", LimitExceeded),
    "deep": ('{"role": "SECRET", "n": ' + "[" * 101 + "]" * 101 + "}", LimitExceeded),
    "very deep": ('{"role": "SECRET", "n": ' + "[" * 30_000 + "]" * 30_000 + "}", LimitExceeded),
}


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize(
    "frame", ["GOOD\n\nBAD\nGOOD\n", "GOOD\r\rBAD", "[\nGOOD,\nBAD,\nGOOD]", '{"messages": [\nGOOD,\nBAD\n]}']
)
def test_a_fault_is_named_by_file_and_line_without_content(read, any_chunk_size, fault, frame):
    bad, kind = FAULTS[fault]
    with pytest.raises(kind, match=r"^chat\.txt, line 3: ") as caught:
        read(frame.replace("GOOD", GOOD).replace("BAD", bad).encode(errors="surrogateescape"))
    assert "SECRET" not in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize("content", ["", "\ufeff\n", "[]", "{}", '{"messages": []}', '{"input": "Hello"}'])
def test_a_file_without_messages_is_an_error(read, content):
    with pytest.raises(UnreadableFile, match=r"chat\.txt, line 1"):
        read(content)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (f"```json\n{GOOD}\n```", "line 1: .*Markdown fence"),
        (f"// exported\n{GOOD}", "line 1: .*comments"),
        (f"{GOOD},\n{GOOD}", "line 1: .*comma"),
        (f'{{"messages": [{GOOD}],\n"n": 1,\n}}', "line 3.*comma"),
        (f'{{"messages": [{GOOD}],\n"temperature": NaN}}', "line 2: NaN"),
        (str(ASK), "line 1: .*double quotes"),
    ],
)
def test_common_slips_are_named(read, any_chunk_size, content, cause):
    with pytest.raises(UnreadableFile, match=cause):
        read(content)


def test_a_document_cut_anywhere_is_an_error(read):
    whole = json.dumps({"messages": [ASK, REPLY], "n": 10}, ensure_ascii=False, indent=1).encode()
    for length in range(len(whole)):
        with pytest.raises(UnreadableFile):
            read(whole[:length])


def test_what_is_not_a_file_is_refused(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "folder").mkdir()
    for name in ["pipe", "folder", "missing"]:
        with pytest.raises(UnreadableFile, match=f"^{name}: "):
            list(read_file(tmp_path / name))


@pytest.fixture
def small_limits(monkeypatch):
    monkeypatch.setattr(inputs, "MAX_MESSAGE_BYTES", 20_000)
    monkeypatch.setattr(inputs, "MAX_VALUES", 1000)
    monkeypatch.setattr(blobs, "CHUNK_BYTES", 1024)


@pytest.mark.parametrize("character", ["x", "я", "😀"])
def test_the_size_limit_counts_what_is_stored_and_not_its_escapes(read, small_limits, character):
    fits = {"role": "user", "content": character * (19_900 // len(character.encode()))}
    assert raws(read(json.dumps(fits))) == [fits]
    with pytest.raises(LimitExceeded, match="line 1"):
        read(json.dumps(fits | {"more": "x" * 100}))


@pytest.fixture
def peak_bytes():
    def measure(work):
        tracemalloc.start()
        try:
            work()
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    return measure


@pytest.mark.parametrize("content", ["x" * 2**21, [[]] * 2**19], ids=["text", "values"])
def test_a_huge_message_is_refused_before_it_is_held(tmp_path, small_limits, peak_bytes, content):
    path = tmp_path / "huge"
    path.write_text(json.dumps({"role": "user", "content": content}))

    def refuse():
        with pytest.raises(LimitExceeded):
            list(read_file(path))

    assert peak_bytes(refuse) < 2**19


@pytest.mark.parametrize("shape", [lambda m: lines(*m), json.dumps, lambda m: json.dumps({"messages": m})])
def test_a_long_file_streams_with_progress(tmp_path, small_limits, peak_bytes, shape):
    path = tmp_path / "long"
    path.write_text(shape([{"role": "user", "content": "x" * 2000}] * 1000))
    reports = []
    assert peak_bytes(lambda: all(read_file(path, progress=reports.append))) < 2**19
    assert reports == sorted(set(reports))
    assert reports[0] < 10_000 and reports[-1] == path.stat().st_size


def test_a_long_message_is_not_parsed_again_for_each_chunk(read, monkeypatch):
    decode, scanned = json_cursor._raw_decode, []
    monkeypatch.setattr(json_cursor, "_raw_decode", lambda s, at: scanned.append(len(s) - at) or decode(s, at))
    monkeypatch.setattr(blobs, "CHUNK_BYTES", 1024)
    found = read(lines({"role": "user", "content": "x" * 2**21}, {"messages": [ASK]}))
    assert [each.message.source.line for each in found] == [1, 2]
    assert sum(scanned) < 10 * 2**21


json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3),
    max_leaves=6,
)


@settings(derandomize=True, deadline=None, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(json_values, min_size=1, max_size=4), st.integers(1, 60), st.sampled_from([None, 1]), st.booleans())
def test_chunk_edges_never_change_a_value(read, monkeypatch, contents, chunk_bytes, indent, escaped):
    monkeypatch.setattr(blobs, "CHUNK_BYTES", chunk_bytes)
    messages = [{"content": content, "role": "user"} for content in contents]
    content = "\n".join(json.dumps(v, indent=indent, ensure_ascii=escaped) for v in [{"messages": messages}, *messages])
    assert raws(read(content)) == messages * 2
