"""The checkpointer under LangGraph's conformance suite, inside real graphs, and under the vault's rules."""

import asyncio
import gc
import json
import operator
import sys
from collections import OrderedDict, defaultdict, deque
from copy import deepcopy
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from ipaddress import ip_address
from itertools import product
from pathlib import Path
from typing import Annotated, Any, NamedTuple, TypedDict
from uuid import UUID, uuid4
from zoneinfo import ZoneInfo

import pytest
from adapters_support import exported
from hypothesis import given, settings
from hypothesis import strategies as st
from langchain_core.documents import Document
from langchain_core.messages import AIMessage, AIMessageChunk, HumanMessage, RemoveMessage, ToolMessage
from langgraph.channels import DeltaChannel
from langgraph.checkpoint.base import empty_checkpoint
from langgraph.checkpoint.conformance import checkpointer_test, validate
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.func import entrypoint, task
from langgraph.graph import END, START, MessagesState, StateGraph
from langgraph.types import Command, Interrupt, Overwrite, Send, interrupt
from pydantic import BaseModel, field_validator
from support import TWO_PURPOSES, in_review, officers, purpose_policy, readable_in, use_policy

from secure_memory import errors
from secure_memory.client import AsyncClient
from secure_memory.integrations.langgraph import VaultSaver, VaultStore, runs
from secure_memory.integrations.langgraph.kinds import Kinds
from secure_memory.integrations.langgraph.values import Values

ALICE = {"configurable": {"thread_id": "t1", "user_id": "alice"}}


def for_many(source, **options):
    return VaultSaver(source, "acme", user="user_id", **options)


def line(*nodes, state=MessagesState, **options):
    graph = StateGraph(state).add_sequence([(f"n{place}", node) for place, node in enumerate(nodes)])
    return graph.add_edge(START, "n0").compile(**options)


def echo(state):
    return {"messages": [AIMessage(f"Heard {len(state['messages'])}")]}


def ask(state):
    return {"messages": [HumanMessage(interrupt({"question": "Sure?"}))]}


def say(graph, text, config=ALICE, **options):
    return words(graph.invoke({"messages": [text]}, config, **options))


def words(state):
    return [message.content for message in state.get("messages", [])]


def put(saver, parent=ALICE, **channels):
    return saver.put(parent, empty_checkpoint() | {"channel_values": channels}, {}, {})


@pytest.mark.slow
def test_it_passes_the_conformance_suite(source):
    @checkpointer_test(name="VaultSaver")
    async def factory():
        yield VaultSaver(source.memory("acme", "alice"))

    results = asyncio.run(validate(factory)).results
    assert [failure for result in results.values() for failure in result.failures] == []
    passed = {name for name, result in results.items() if result.passed and result.tests_passed}
    assert passed == {"put", "put_writes", "get_tuple", "list", "delete_thread"}


def story(saver, durability):
    """Interrupts in a subgraph, time travel, an edit and a fork. Returns all that LangGraph shows on the way."""
    graph, seen = line(echo, line(echo, ask), echo, checkpointer=saver), []
    config = {"configurable": {"thread_id": UUID(int=1), "user_id": "alice"}}
    seen.append(say(graph, "Hello", config, durability=durability))
    [waiting] = graph.get_state(config, subgraphs=True).tasks
    seen += [words(waiting.state.values), waiting.interrupts[0].value]
    graph.update_state(graph.get_state(config).tasks[0].state, {"messages": ["Aside"]}, as_node="n0")
    seen.append(words(graph.invoke(Command(resume="Yes"), config, durability=durability)))
    earlier = list(graph.get_state_history(config))[1]
    seen.append(words(graph.invoke(None, earlier.config, durability=durability)))
    edit = [RemoveMessage(earlier.values["messages"][0].id), AIMessage("Edited", id=earlier.values["messages"][1].id)]
    seen.append(words(graph.invoke(None, graph.update_state(earlier.config, {"messages": edit}, as_node="n1"))))
    pages = [{}, {"limit": 2}, {"before": earlier.config}, {"filter": {"source": "loop"}, "limit": 1}]
    return seen + [[(words(at.values), at.next) for at in graph.get_state_history(config, **page)] for page in pages]


@pytest.mark.parametrize("durability", ["async", "exit"])
def test_a_graph_behaves_as_with_langgraphs_own_saver(source, durability):
    assert story(for_many(source), durability) == story(InMemorySaver(), durability)


def test_async_graphs_tasks_and_delta_channels_resume(source):
    class Log(TypedDict):
        log: Annotated[list, DeltaChannel(lambda log, writes: log + sum(writes, []), snapshot_frequency=3)]  # noqa: RUF017

    graph, ran = line(lambda state: {"log": [len(state["log"])]}, state=Log, checkpointer=for_many(source)), []

    @entrypoint(checkpointer=for_many(source))
    async def flow(number):
        return await task(note)(number) + interrupt("More?")

    async def note(number):
        ran.append(number)
        return number

    async def main():
        logs = [(await graph.ainvoke({"log": ["in"]}, ALICE))["log"] for _ in range(3)]
        assert (
            logs[-1] == ["in", 1, "in", 3, "in", 5] and len([at async for at in graph.aget_state_history(ALICE)]) == 9
        )
        other = {"configurable": {"thread_id": "t2", "user_id": "alice"}}
        await flow.ainvoke(2, other)
        assert (await flow.ainvoke(Command(resume=3), other), ran) == (5, [2])

    asyncio.run(main())


def test_a_failed_step_goes_on_without_repeating_its_neighbour(memory):
    ran = []

    def flaky(_):
        ran.append("flaky")
        return {"messages": [str(1 / (ran.count("flaky") - 1))]}

    builder = (
        StateGraph(MessagesState).add_node(flaky).add_node("sound", lambda state: ran.append("sound") or echo(state))
    )
    graph = builder.add_edge(START, "flaky").add_edge(START, "sound").compile(checkpointer=VaultSaver(memory))
    with pytest.raises(ZeroDivisionError):
        say(graph, "Hello")
    assert "ZeroDivisionError" in graph.get_state(ALICE).tasks[0].error
    assert words(graph.invoke(None, ALICE)) == ["Hello", "1.0", "Heard 1"] and ran.count("sound") == 1


def test_each_run_names_its_person(vault):
    graph = line(echo, checkpointer=(saver := for_many(vault)))
    say(graph, "Hers")
    hers = graph.get_state(ALICE).config["configurable"]
    assert say(graph, "His", {"configurable": {"thread_id": hers["thread_id"], "user_id": "bob"}}) == ["His", "Heard 1"]
    assert words(graph.get_state({"configurable": json.loads(json.dumps(hers))}).values) == ["Hers", "Heard 1"]
    for nobody in ({}, {"user_id": None}, {"user_id": ""}):
        with pytest.raises(errors.InvalidInput, match="user"):
            say(graph, "Whose?", {"configurable": {"thread_id": "t1"} | nobody})
    for call in (lambda: saver.delete_thread("t1"), lambda: list(saver.list(None))):
        with pytest.raises(errors.InvalidInput, match="names no user"):
            call()
    by_thread = VaultSaver(vault, "acme", user=lambda config: config["configurable"]["thread_id"].partition("/")[0])
    say(line(echo, checkpointer=by_thread), "Hers too", {"configurable": {"thread_id": "alice/t2"}})
    threads = [one.config["configurable"]["thread_id"] for one in VaultSaver(vault.memory("acme", "alice")).list(None)]
    assert threads == ["alice/t2"] * 3 + ["t1"] * 3


def test_a_saver_that_could_misplace_or_lose_writes_is_refused(vault, memory):
    never_called = AsyncClient("http://127.0.0.1:1", "token")
    for arguments in ([vault], [vault, "acme"], [memory, "acme"], [never_called], [never_called.memory("acme", "al")]):
        with pytest.raises(errors.InvalidInput):
            VaultSaver(*arguments)


def test_a_deleted_thread_is_gone_and_the_archive_stays(vault, memory):
    graph = line(echo, line(echo), checkpointer=(saver := VaultSaver(memory)))
    memory.add("t1", {"role": "user", "content": "Hello"})
    say(graph, "Zorvathine")
    saver.delete_thread("t1")
    assert exported(vault) == [] and len(memory.messages("t1")) == 1
    assert say(graph, "Anew") == ["Anew", "Heard 1", "Heard 2"]


@pytest.mark.parametrize("durability", ["sync", "async", "exit"])
@pytest.mark.parametrize("is_new", [True, False])
def test_a_run_does_not_bring_back_an_erased_person(vault, source, durability, is_new):
    def erase(state):
        if "Zorvathine" in words(state):
            vault.erase("acme", "alice")

    def note(state, runtime):
        runtime.store.put(("alice",), "note", {"said": words(state)})

    parts = {"checkpointer": for_many(source), "store": VaultStore(source, "acme", user=0)}
    graph, config = line(erase, line(note, echo), **parts), {"configurable": {"thread_id": uuid4(), "user_id": "alice"}}
    if not is_new:
        say(graph, "Hello", config)
    with pytest.raises(errors.Erased):
        say(graph, "Zorvathine", config, durability=durability)
    with pytest.raises(errors.UnknownPerson):
        vault.erase("acme", "alice")
    assert readable_in(vault.path.parent, "Zorvathine") == []
    assert say(graph, "Back again", config) == ["Back again", "Heard 1"]


@pytest.mark.parametrize("is_for_one", [False, True])
def test_nor_does_a_store_with_a_purpose_of_its_own(vault, source, is_for_one):
    def note(state, runtime):
        if "Zorvathine" in words(state):
            vault.erase("acme", "alice")
        runtime.store.put(("alice",), "note", {"said": words(state)})

    use_policy(vault, TWO_PURPOSES)
    saver = VaultSaver(source.memory("acme", "alice")) if is_for_one else for_many(source)
    graph = line(note, checkpointer=saver, store=VaultStore(source, "acme", user=0, purpose="sales"))
    say(graph, "Note this")
    with pytest.raises(errors.Erased):
        say(graph, "Zorvathine")
    assert vault.memory("acme", "alice", purpose="sales").entries() == []


def test_a_snapshot_from_before_an_erasure_writes_nothing(vault):
    graph = line(echo, checkpointer=for_many(vault))
    say(graph, "Zorvathine")
    before = graph.get_state(ALICE)
    vault.erase("acme", "alice")
    with pytest.raises(errors.Erased):
        graph.update_state(before.config, before.values)


def test_a_thread_deleted_during_a_run_stops_it_and_can_begin_anew(memory):
    def delete(state):
        if len(state["messages"]) == 3:
            saver.delete_thread("t1")

    graph = line(delete, echo, checkpointer=(saver := VaultSaver(memory)))
    say(graph, "Hello")
    with pytest.raises(errors.NotFound):
        say(graph, "Again", durability="sync")
    assert memory.state("t1") == [] and say(graph, "Anew") == ["Anew", "Heard 1"]


def test_a_run_refers_to_no_record_of_a_thread_that_was_deleted_and_begun_anew(memory):
    def stored(value):
        values = Values(memory, "t1", Kinds([]))
        values.save(lambda: {"it": {"is": values.named("c", value)}})
        return memory.state("t1", keys=["it"])[0].value["is"]

    running = Values(memory, "t1", Kinds([]))
    [old] = running.load([stored([HumanMessage("Hello", id="1")])])
    VaultSaver(memory).delete_thread("t1")
    running.load([stored("Another run's text. " * 5)])
    with pytest.raises(errors.NotFound):
        running.save(lambda: {"it": {"is": running.named("c", old)}})


def test_nothing_of_a_run_stays_in_the_process(vault):
    gc.collect()
    before = len(runs._by_control)
    during = line(line(lambda _: {"messages": [str(len(runs._by_control))]}), checkpointer=for_many(vault))
    assert say(during, "Hello")[-1] == str(before + 1)
    gc.collect()
    assert len(runs._by_control) == len(runs._by_writer) == before


class Colour(Enum):
    RED = "red"


class Point(NamedTuple):
    x: int
    y: Any


@dataclass(frozen=True, slots=True)
class Box:
    holds: Any


class Order(BaseModel):
    number: int
    box: Any = None

    @field_validator("number")
    @classmethod
    def doubled(cls, number):
        return 2 * number


CLASSES = [Colour, Point, Box, Order]
VALUES = [
    *(1, 1.0, True, None, -0.0, float("inf"), float("nan"), 2**80, "", "é\ud83d", "long " * 30, b"text", b"\xff\0"),
    *(bytearray(b"a"), Decimal("1.10"), UUID(int=7), Path("/a/b"), ip_address("::1"), frozenset({1}), {(1, 2)}, 1j),
    *(date(2026, 1, 2), time(3, 4), timedelta(-1, 2, 3), datetime(2026, 1, 2, tzinfo=UTC), deque([1], 3)),
    datetime(2026, 10, 25, 2, 30, fold=1, tzinfo=ZoneInfo("Europe/Vienna")),
    *({"$ref": 1}, {"$run": 1}, {"$tuple": []}, {"$ref": 1, "b": 2}, {1: "a", None: "b"}, OrderedDict(a=1)),
    *({f"k{n}": "long " * 30 for n in range(20)}, [0] * 300),
    AIMessage("", id="1", tool_calls=[{"name": "f", "args": {"$ref": 1}, "id": "c"}], mood="calm"),
    *(ToolMessage("x", tool_call_id="c", artifact=(1,), status="error"), AIMessageChunk("a"), Document("text")),
    *(Send("n", [HumanMessage("a")], timeout=3), Interrupt("why", "i"), Command(goto="n"), Overwrite([1])),
    *(Colour.RED, Order(number=2, box=Box(Point(1, [Colour.RED])))),
]


def test_each_kind_of_value_comes_back_as_it_was(source):
    saver = VaultSaver(source.memory("acme", "alice"), classes=CLASSES)
    channels = {"$ref": 1, "all": VALUES} | {f"c{place}": value for place, value in enumerate(VALUES)}
    assert repr(saver.get(put(saver, **channels))["channel_values"]) == repr(channels)


@pytest.mark.slow
def test_any_series_of_states_reads_back(memory):
    def around(inner):
        return (
            st.lists(inner, max_size=40)
            | st.dictionaries(st.sampled_from(["a", "$ref", "", 1]), inner)
            | st.tuples(inner)
        )

    @settings(max_examples=25)
    @given(st.lists(st.recursive(st.sampled_from(VALUES), around, max_leaves=40), min_size=2, max_size=4))
    def check(states):
        saver, configs = VaultSaver(memory, classes=CLASSES), [{"configurable": {"thread_id": str(uuid4())}}]
        for count in range(len(states)):
            configs.append(put(saver, configs[-1], last=states[count], all=states[:count] * 9))
        for count, config in enumerate(configs[1:]):
            assert repr(saver.get(config)["channel_values"]) == repr({"last": states[count], "all": states[:count] * 9})

    check()


CHANGES = [
    lambda said, at: setattr(said[at], "content", f"{said[at].content}!"),
    lambda said, at: said[at].additional_kwargs.setdefault("notes", []).append(at),
    lambda said, at: said[at].response_metadata["seen"].append(at),
    lambda said, at: setattr(said[at], "undeclared", len(said[at].content)),
    lambda said, at: said.__setitem__(at, HumanMessage(said[at].content, id=said[at].id)),
    lambda said, at: said.pop(at),
]


@pytest.mark.embedded
@pytest.mark.parametrize("is_loaded", [False, True])
def test_a_message_changed_in_place_is_stored_as_changed(memory, is_loaded):
    def retouch(state, config):
        config["configurable"]["change"](state["items"], config["configurable"]["at"])
        return state

    graph = line(retouch, state=Items, checkpointer=VaultSaver(memory))
    for change, at in product(CHANGES, (0, 7, 17)):
        config = {"configurable": {"thread_id": str(uuid4()), "change": change, "at": at}}
        said = [AIMessage(f"Number {n}", id=str(n), response_metadata={"seen": []}) for n in range(18)]
        before = deepcopy(said)
        if is_loaded:
            graph.update_state(config, {"items": said}, as_node="n0")
        after = graph.invoke({} if is_loaded else {"items": said}, config, durability="sync")["items"]
        assert after != before
        assert [step.values["items"] for step in graph.get_state_history(config, limit=2)] == [after, before]


def test_trimming_a_loaded_thread_stores_no_message_again(vault, memory):
    graph = line(lambda state: {"items": state["items"][1:]}, state=Items, checkpointer=VaultSaver(memory))
    graph.invoke({"items": [AIMessage(f"Number {number}.", id=str(number)) for number in range(40)]}, ALICE)
    assert len(graph.invoke({}, ALICE)["items"]) == len(graph.get_state(ALICE).values["items"]) == 38
    stored = str(exported(vault))
    assert [stored.count(f"Number {number}.") for number in range(40)] == [1] * 40


def test_what_cannot_be_stored_is_refused_and_spoils_nothing(memory):
    saver, endless = VaultSaver(memory), []
    endless.append(endless)
    for value in (object(), print, Box("Zorvathine"), defaultdict(list), ValueError("Zorvathine"), endless):
        with pytest.raises(errors.InvalidInput) as refusal:
            put(saver, c=[HumanMessage("Hello"), value])
        assert "Zorvathine" not in str(refusal.value)
    assert memory.state("t1") == []
    with pytest.raises(errors.InvalidInput, match="classes"):
        VaultSaver(memory, classes=[defaultdict])


@pytest.mark.parametrize("tag", ["$own.box", "$this.s", "$os.getcwd"])
def test_stored_text_names_no_code(memory, tag):
    saver = VaultSaver(memory)
    langchains_form = {"lc": 1, "type": "constructor", "id": ["this", "s"], "kwargs": {}}
    assert saver.get(put(saver, c=langchains_form))["channel_values"] == {"c": langchains_form}
    [record] = memory.state("t1", prefix="langgraph/value/")
    memory.save_state("t1", {record.key: {"c": {tag: {"holds": 1}}}})
    with pytest.raises(errors.InvalidInput, match="not among"):
        saver.get_tuple(ALICE)
    assert "this" not in sys.modules


class Items(TypedDict):
    items: list


class Added(TypedDict):
    items: Annotated[list, operator.add]


@pytest.mark.parametrize("shape", ["reducer", "whole list", "subgraph", "send"])
def test_each_element_is_stored_once_whatever_passes_the_list_on(vault, memory, shape):
    def add(state):
        new = [AIMessage(f"Number {len(state['items'])}.")]
        return {"items": new if shape == "reducer" else state["items"] + new}

    def route(state):
        return END if len(state["items"]) % 10 == 0 else Send("add", state) if shape == "send" else "add"

    builder = StateGraph(Added if shape == "reducer" else Items)
    builder.add_node("add", line(add, state=Items) if shape == "subgraph" else add).add_edge(START, "add")
    graph = builder.add_conditional_edges("add", route).compile(checkpointer=VaultSaver(memory))
    graph.invoke({"items": []}, ALICE)
    graph.update_state(ALICE, {})
    assert len(graph.invoke({}, ALICE)["items"]) == 20
    stored = str(exported(vault))
    assert [stored.count(f"Number {number}.") for number in range(20)] == [1] * 20


@pytest.mark.slow
@pytest.mark.embedded
def test_ten_times_the_steps_take_about_ten_times_the_space(memory):
    def size(steps):
        builder = StateGraph(MessagesState).add_node(echo).add_edge(START, "echo")
        builder.add_conditional_edges("echo", lambda state: END if len(state["messages"]) > steps else "echo")
        config = {"configurable": {"thread_id": steps}, "recursion_limit": 2000}
        say(builder.compile(checkpointer=VaultSaver(memory)), "Hello", config)
        return sum(len(record.key + json.dumps(record.value)) for record in memory.state(str(steps)))

    assert size(1000) < 11.5 * size(100)


def test_secrets_stay_unless_the_policy_drops_them(vault, memory):
    class Login(MessagesState):
        password: str

    card, graph = "My card is 4111 1111 1111 1111.", line(echo, state=Login, checkpointer=VaultSaver(memory))
    graph.invoke({"messages": [card], "password": "xK9#mQ2$vL7p"}, ALICE)
    assert (words(state := graph.get_state(ALICE).values)[0], state["password"]) == (card, "xK9#mQ2$vL7p")
    memory.forget(state="t1")
    use_policy(vault, purpose_policy('secrets = "drop"'))
    assert words(graph.invoke({"messages": [card], "password": "xK9#mQ2$vL7p"}, ALICE))[0] == card
    assert say(graph, "Again")[0] == "My card is [secret]." and graph.get_state(ALICE).values["password"] == "[secret]"
    assert "4111 1111" not in (stored := str(exported(vault))) and "xK9#" not in stored


def test_a_channel_named_like_a_secret_keeps_its_version(vault, memory):
    use_policy(vault, purpose_policy('secrets = "drop"'))
    saver, versions = VaultSaver(memory), {"pin": 4711, "branch:to:ask_password": 4712}
    checkpoint = empty_checkpoint() | {"channel_versions": versions, "versions_seen": {"ask_pin": versions}}
    assert saver.get(saver.put(ALICE, checkpoint, {}, {})) == checkpoint


def test_quarantine_holds_and_retention_reach_a_thread(vault, memory, travel):
    use_policy(vault, purpose_policy('special_categories = "quarantine"', 'retention.archive = { at_most = "9 days" }'))
    graph = line(echo, checkpointer=(saver := VaultSaver(memory)))
    say(graph, "I was diagnosed with diabetes. I live in Linz.")
    travel(days=6)
    assert "I live in Linz." in say(graph, "Again")[0] and "diabetes" not in str(exported(vault))
    travel(days=6)
    vault.confirm_time()
    vault.apply_retention("acme")
    assert say(graph, "Anew") == ["Anew", "Heard 1"]
    vault.holds.place("acme", "alice", reason="A lawsuit.")
    with pytest.raises(errors.OnHold):
        saver.delete_thread("t1")


def test_a_mention_is_redacted_and_the_thread_goes_on(vault, memory):
    graph = line(echo, checkpointer=VaultSaver(memory))
    say(graph, HumanMessage("Hu was fired. I live in Linz."))
    dana, omar = officers(vault)
    vault.memory("acme", "hu").remember("Has an account")
    case = in_review(dana, "hu", "erasure")
    dana.cases.search_mentions("acme", case, ["Hu"])
    [mention] = dana.cases.mentions("acme", case)
    dana.cases.review_mentions("acme", case, [mention.id], confirmed=True)
    omar.cases.approve("acme", case)
    assert say(graph, "Again") == ["[redacted] I live in Linz.", "Heard 1", "Again", "Heard 3"]
