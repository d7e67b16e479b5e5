"""What the frameworks' adapters add to the vault calls that they wrap, and how a thread's checkpoints grow.

Run: python tests/bench/adapters.py. Each adapter call is timed together with the vault calls inside it.
"""

import asyncio
import json
import statistics
import sys
import time
from collections import defaultdict
from contextlib import contextmanager
from functools import wraps
from itertools import count
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from harness import fresh_vault, main, messages, seconds
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import END, START, MessagesState, StateGraph
from server.http_support import running

from secure_memory import Vault, client
from secure_memory.integrations.anthropic import VaultMemoryTool
from secure_memory.integrations.langgraph import VaultSaver, VaultStore
from secure_memory.integrations.openai_agents import VaultSession
from secure_memory.memory.memory import Memory

TURNS, ALL_TURNS = 25, 250
TEXTS = messages(10**6)


class Stopwatch:
    """For calls that are made one at a time."""

    def __init__(self):
        self.inside, self.times = 0.0, defaultdict(list)

    def wrap(self, owner, name):
        call = getattr(owner, name)

        @wraps(call)
        def timed(*arguments, **options):
            start = time.perf_counter()
            try:
                return call(*arguments, **options)
            finally:
                self.inside += time.perf_counter() - start

        setattr(owner, name, timed)

    @contextmanager
    def __call__(self, name):
        self.inside, start = 0.0, time.perf_counter()
        yield
        self.times[name].append((time.perf_counter() - start, self.inside))

    def report(self):
        for name, pairs in self.times.items():
            whole, inside = (statistics.median(side) * 1e3 for side in zip(*pairs, strict=True))
            ratio = statistics.median(whole / inside for whole, inside in pairs)
            total = sum(whole for whole, _ in pairs) / sum(inside for _, inside in pairs)
            print(f"  {name:28} {whole:6.2f} ms, {inside:6.2f} in the vault's calls: {ratio:.2f}; in sum {total:.2f}")


def answer(_):
    return {"messages": [next(TEXTS) | {"role": "assistant"}]}


def saver_calls(source, watch, turns):
    """A graph saves in other threads, beside its own work. So a turn's saves wait, and are timed one at a time."""
    waiting = []

    class Timed(VaultSaver):
        def get_tuple(self, config):
            with watch("VaultSaver.get_tuple"):
                return super().get_tuple(config)

        def put(self, *arguments):
            waiting.append((super().put, arguments))

        def put_writes(self, config, writes, task_id, task_path=""):
            waiting.append((super().put_writes, (config, writes, task_id, task_path)))

    saver = Timed(source, "acme", user="user")
    graph = StateGraph(MessagesState).add_node(answer).add_edge(START, "answer").compile(saver)
    for session in range(ALL_TURNS // turns):
        config = {"thread_id": f"t{session}", "user": "al"}
        for _ in range(turns):
            said = graph.invoke({"messages": [next(TEXTS)]}, config, durability="sync")["messages"]
            for save, arguments in waiting:
                with watch(f"VaultSaver.{save.__name__}"):
                    save(*arguments)
            waiting.clear()
        assert len(said) == 2 * turns


def store_calls(source, watch):
    store = VaultStore(source, "acme", user=0)
    for number in range(ALL_TURNS):
        text = next(TEXTS)["content"]
        with watch("VaultStore.put"):
            store.put(("bo",), str(number), {"text": text})
        with watch("VaultStore.get"):
            store.get(("bo",), str(number))
        with watch("VaultStore.search"):
            store.search(("bo",), query=text[:40])


async def session_calls(source, watch, turns):
    for number in range(ALL_TURNS // turns):
        session = VaultSession(source.memory("acme", "cy"), f"s{number}")
        for _ in range(turns):
            items = [next(TEXTS), next(TEXTS)]
            with watch("VaultSession.add_items"):
                await session.add_items(items)
            with watch("VaultSession.get_items"):
                await session.get_items()
        with watch("VaultSession.pop_item"):
            await session.pop_item()
        with watch("VaultSession.clear_session"):
            await session.clear_session()


def tool_calls(source, watch):
    tool = VaultMemoryTool(source.memory("acme", "di"))
    for number in range(100):
        path, text = f"/memories/{number}.md", "\n".join(next(TEXTS)["content"] for _ in range(5))
        commands = {
            "create": {"path": path, "file_text": f"#{text}"},
            "view": {"path": path},
            "str_replace": {"path": path, "old_str": "#", "new_str": "##"},
            "insert": {"path": path, "insert_line": 1, "insert_text": "More"},
            "rename": {"old_path": path, "new_path": f"{path}.old"},
            "delete": {"path": f"{path}.old"},
        }
        for name, fields in list(commands.items())[: 6 if number % 2 else 5]:
            with watch(f"VaultMemoryTool.{name}"):
                tool.call({"command": name} | fields)


def measure(title, source, watch, turns):
    print(f"{title}, medians, in sessions of up to {2 * turns} messages:")
    saver_calls(source, watch, turns)
    store_calls(source, watch)
    asyncio.run(session_calls(source, watch, turns))
    tool_calls(source, watch)
    watch.report()


def embedded(turns=TURNS):
    watch = Stopwatch()
    watch.wrap(Vault, "memory")
    for name in "add_many entries forget recall remember save_state state".split():
        watch.wrap(Memory, name)
    with fresh_vault() as vault:
        measure("Embedded", vault, watch, turns)


def embedded_long():
    embedded(10 * TURNS)


def served():
    watch = Stopwatch()
    watch.wrap(client, "_call")
    with (
        fresh_vault() as vault,
        running(lambda: vault) as url,
        client.Client(url, vault.credentials.create("acme", "agent").token) as remote,
    ):
        measure("Through the client", remote, watch, TURNS)


def thread(steps, saver):
    """The seconds that a graph takes to add one message a step, and then to load its state."""
    taken, config = count(1), {"thread_id": "t", "recursion_limit": 2 * steps}
    builder = StateGraph(MessagesState).add_node(answer).add_edge(START, "answer")
    graph = builder.add_conditional_edges("answer", lambda _: END if next(taken) == steps else "answer").compile(saver)
    return seconds(graph.invoke, {"messages": []}, config), saver and seconds(graph.get_state, {"configurable": config})


def growth():
    rows = []
    for steps in (100, 1000):
        with fresh_vault() as vault:
            memory, theirs = vault.memory("acme", "alice"), InMemorySaver()
            (run, load), (floor, _) = thread(steps, VaultSaver(memory)), thread(steps, theirs)
            memory.flush()
            stored = sum(len(record.key + json.dumps(record.value)) for record in memory.state("t"))
            on_disk = sum(path.stat().st_size for path in vault.path.glob("stores/*/*.db"))
            rows.append([stored, on_disk, run, load, sum(len(blob) for _, blob in theirs.blobs.values()), floor])
            rows[-1].append(thread(steps, None)[0])
    names = ["bytes of records", "bytes of the store's file", "seconds to run", "seconds to load"]
    names += ["InMemorySaver: bytes", "InMemorySaver: seconds", "no checkpointer: seconds"]
    print("A thread of 100 steps, one of 1,000, and their ratio:")
    for name, few, many in zip(names, *rows, strict=True):
        print(f"  {name:28} {round(few, 4):12,} {round(many, 4):14,} {many / few:6.1f}")


if __name__ == "__main__":
    main(embedded, embedded_long, served, growth)
