"""LangChain's messages, OpenAI's saved responses, and conversations in a wrapper."""

import json

import pytest
from import_support import chatgpt, lines, node, notices, write
from support import said

from secure_memory._base import inputs
from secure_memory.errors import UnreadableFile
from secure_memory.formats import Reading, blobs, read_file


@pytest.fixture(params=[7, blobs.CHUNK_BYTES])
def read(request, tmp_path, monkeypatch):
    monkeypatch.setattr(blobs, "CHUNK_BYTES", request.param)
    return lambda text, **options: [each.message for each in read_file(write(tmp_path / "t", text), **options)]


@pytest.mark.parametrize("way", ["model_dump", "messages_to_dict", "dumpd"])
@pytest.mark.parametrize("frame", [json.dumps, lambda m: lines(*m), lambda m: json.dumps({"messages": m})])
def test_langchains_messages_are_kept_as_they_are_under_their_own_ids(read, way, frame):
    kinds = pytest.importorskip("langchain_core.messages")
    dump = {
        "model_dump": lambda message: message.model_dump(),
        "messages_to_dict": kinds.message_to_dict,
        "dumpd": pytest.importorskip("langchain_core.load").dumpd,
    }[way]
    messages = [
        kinds.SystemMessage("Be brief", id="a"),
        kinds.HumanMessage("Weather?", id="b"),
        kinds.AIMessage("", tool_calls=[{"name": "look", "args": {}, "id": "t"}], id="c"),
        kinds.ToolMessage("Rain", tool_call_id="t", id="d"),
        kinds.AIMessageChunk("It rains", id="e"),
        kinds.ChatMessage("Fine", role="critic", id="f"),
    ]
    records = [dump(message) for message in messages]
    found = read(frame(records))
    assert [(each.id, each.raw) for each in found] == list(zip([f"t/{n}" for n in "abcdef"], records, strict=True))


def completion(name, *texts, created=1798209000):
    choices = [{"index": n, "message": said(text, "assistant")} for n, text in enumerate(texts)]
    return {"id": name, "object": "chat.completion", "created": created, "choices": choices}


def test_a_completion_gives_its_messages_with_its_id_and_time(read):
    found = read(lines(said("Hello"), completion("c1", "Hi", "Hey")))[1:]
    assert [(each.id, each.raw, each.at.timestamp()) for each in found] == [
        ("t/c1", said("Hi", "assistant"), 1798209000),
        ("t/c1/1", said("Hey", "assistant"), 1798209000),
    ]


def item(name, role, **fields):
    return {"id": name, "type": "message", "role": role, "content": [{"type": "input_text", "text": name}]} | fields


def page(items, has_more=False):
    return {"object": "list", "data": items, "has_more": has_more}


CALL, OUTPUT = ({"id": n, "type": f"function_call{end}", "call_id": "k"} for n, end in [("b", ""), ("c", "_output")])


@pytest.mark.parametrize("step", [1, -1])
@pytest.mark.parametrize(
    "items",
    [
        [item("a", "user"), item("b", "assistant")],
        [item("a", "developer"), item("b", "user")],
        [item("a", "user"), CALL, OUTPUT, item("d", "user")],
        [item("a", "assistant", created_at=1798209000), item("b", "user", created_at=1798209001)],
        [completion("a", "one"), completion("b", "two", created=1798209001)],
    ],
)
def test_a_page_is_read_oldest_first_in_whichever_order_it_came(read, items, step):
    assert [each.id for each in read(json.dumps(page(items[::step])))] == [f"t/{each['id']}" for each in items]


def test_pages_come_newest_first_by_default_and_are_put_in_order_together(read):
    newest, oldest = page([item("c", "user"), item("b", "assistant")], True), page([item("a", "user")])
    whole, cut = Reading(), Reading()
    assert [each.id for each in read(lines(newest, oldest), reading=whole)] == ["t/a", "t/b", "t/c"]
    assert [each.id for each in read(lines(newest, said("Next")), reading=cut)] == ["t/b", "t/c", "t/#3"]
    assert (whole.notices(), cut.notices()) == ([], notices(MORE_PAGES=1))


def test_wrapped_conversations_keep_their_sessions_and_may_be_larger_than_a_message(read, monkeypatch):
    monkeypatch.setattr(inputs, "MAX_MESSAGE_BYTES", 1000)
    conversations = [
        chatgpt(node("a", None, "one"), id="gpt"),
        {"uuid": "claude", "chat_messages": [{"uuid": "a", "sender": "human"}]},
        {"messages": [said("x" * 200)] * 30, "id": "plain", "created_at": 1798209000},
    ]
    found = read(lines({"conversations": conversations, "version": 2}, {"conversations": [said("Hello")]}))
    assert [each.id for each in found] == ["gpt/a", "claude/a", *(f"plain/#{n}" for n in range(1, 31)), "t/#1"]
    assert found[2].at.timestamp() == 1798209000


@pytest.mark.parametrize(
    "content",
    [
        '{"conversations": [{"messages": [GOOD]},\n{"title": "SECRET"}]}\nGOOD',
        '{"conversations": [GOOD,\n{"conversations": [GOOD]}]}',
        '{"object": "list", "data": [GOOD,\n{"object": "embedding", "text": "SECRET"}]}',
        'GOOD\n{"choices": [{"message": GOOD}, {"text": "SECRET"}]}',
        'GOOD\n{"object": "chat.completion.chunk", "choices": [{"delta": {"content": "SECRET"}}]}',
        'GOOD\n{"lc": 1, "type": "constructor", "id": ["Document"], "kwargs": {"content": "SECRET"}}',
    ],
)
def test_what_is_no_message_in_these_shapes_is_refused_by_its_line(read, content):
    with pytest.raises(UnreadableFile, match=r"^t, line 2: ") as caught:
        read(content.replace("GOOD", json.dumps(said("Hello"))))
    assert "SECRET" not in str(caught.value)
