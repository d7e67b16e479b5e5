"""Servers under load over HTTP, on loopback. Run: python tests/bench/load.py [NAME...]"""

import json
import os
import random
import resource
import socket
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from itertools import count, cycle
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from conversations import locomo
from harness import main
from servers import Node, Postgres, eventually, new_hsm, reserve_port
from traffic import Outcome, descriptors, megabytes, paused, send

from secure_memory import Vault
from secure_memory.client import Client

CLIENTS, SECONDS, ACTIVE = 32, 20, 1000
MESSAGES = [{name: line[name] for name in ("role", "name", "content")} for _, lines, _ in locomo() for line in lines]
QUERIES = [asked["question"] for _, _, questions in locomo() for asked in questions]
RELEASE = "d6ec8d7"
# It runs under either version.
FILL = """
import json, sys
from secure_memory import Vault
messages = json.load(sys.stdin)
with Vault.create(sys.argv[1] + "/vault", keyring=sys.argv[1] + "/keys") as vault:
    vault.create_tenant("acme")
    for user in range(int(sys.argv[2])):
        (memory := vault.memory("acme", f"user-{user}")).add_many("s1", messages[user:][:10])
        memory.flush()
    print(vault.credentials.create("acme", "agent").token)
"""


@contextmanager
def new_vault(*, is_cluster=False):
    """A directory and the arguments of a vault with the tenant acme, and an agent's token."""
    with ExitStack() as stack:
        home = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        os.environ["SECURE_MEMORY_MODELS"], site = str(home / "no-models"), {"keyring": home / "keys"}
        if is_cluster:
            primary = stack.enter_context(closing(Postgres()))
            stack.enter_context(closing(primary.add_synchronous_standby()))
            hsm = new_hsm(home, os.environ.__setitem__)
            site = {"keyring": primary.url("keys"), "database": primary.url("control"), "hsm": hsm}
        with Vault.create(home / "vault", **site) as vault:
            vault.create_tenant("acme")
            token = vault.credentials.create("acme", "agent").token
        yield home, site, token


@contextmanager
def serving(directories, site, processes=1, source=None):
    with ExitStack() as stack:
        nodes = [
            stack.enter_context(closing(Node(path, site, source, server_processes=processes))) for path in directories
        ]
        for node in nodes:
            eventually(lambda node=node: len(node.wait_until_listening().logged("server.ready")) == processes)
        yield nodes


def writing(token, user):
    for message in cycle(MESSAGES[user * 90 :] + MESSAGES):
        yield token, "acme/memory/add", {"user": f"user-{user}", "session": "s1", "message": message}


def mixed(token, people, seed):
    """Six writes to three recalls and a context, each for any of the people."""
    chance = random.Random(seed)
    while True:
        user, kind = {"user": f"user-{chance.randrange(people)}"}, chance.random()
        if kind < 0.6:
            yield token, "acme/memory/add", user | {"session": "s1", "message": chance.choice(MESSAGES)}
        elif kind < 0.9:
            yield token, "acme/memory/recall", user | {"query": chance.choice(QUERIES)}
        else:
            yield token, "acme/memory/context", user | {"session": "s1"}


def measure(title, is_cluster, node_count, processes):
    with new_vault(is_cluster=is_cluster) as (home, site, token):
        directories = [home / f"node{number}" for number in range(node_count)] if is_cluster else [home / "vault"]
        with serving(directories, site, processes) as nodes:
            writers = [writing(token, user) for user in range(CLIENTS)]
            acknowledged = send(nodes, writers, 3).statuses[200]
            outcome = send(nodes, writers, SECONDS)
            print(f"{title}, writes: {outcome}, {sum(map(megabytes, nodes)):.0f} MB", flush=True)
            with Vault.open(home / "vault", **site) as vault:
                stored = sum(len(vault.memory("acme", f"user-{user}").messages("s1")) for user in range(CLIENTS))
            assert stored == acknowledged + outcome.statuses[200]
            outcome = send(nodes, [mixed(token, CLIENTS, seed) for seed in range(CLIENTS)], SECONDS)
            print(f"{title}, mixed: {outcome}, {sum(map(megabytes, nodes)):.0f} MB", flush=True)


def embedded():
    for processes in (1, 2):
        measure(f"embedded, {processes} processes", False, 1, processes)


def cluster():
    for node_count in (1, 3):
        measure(f"cluster, {node_count} nodes", True, node_count, 1)


@contextmanager
def far_away(site, milliseconds):
    """The same cluster, with each round trip to either database delayed."""
    port, (holder, near) = site["database"].rpartition(":")[2].partition("/")[0], reserve_port()
    command = [sys.executable, Path(__file__).with_name("delay.py"), str(near), port, str(milliseconds)]
    with holder, subprocess.Popen(command, stdout=subprocess.PIPE) as proxy:
        try:
            assert proxy.stdout.readline()
            yield site | {name: site[name].replace(f":{port}/", f":{near}/") for name in ("database", "keyring")}
        finally:
            proxy.terminate()


def scaling():
    """One tenant and 8 clients for each node. With 10 ms a round trip, waiting and not the processor is the limit."""
    with new_vault(is_cluster=True) as (home, site, token), far_away(site, 10) as far:
        with serving([home / f"node{number}" for number in range(3)], far) as nodes:
            writers, totals = [writing(token, user) for user in range(24)], {1: Outcome(), 3: Outcome()}
            acknowledged = send(nodes, writers, 6).statuses[200]
            for _ in range(3):
                send(nodes[:1], writers[::3], 8, totals[1])
                send(nodes, writers, 8, totals[3])
        with Vault.open(home / "vault", **site) as vault:
            stored = sum(len(vault.memory("acme", f"user-{user}").messages("s1")) for user in range(24))
            assert stored == acknowledged + sum(outcome.statuses[200] for outcome in totals.values())
            assert vault.audit.deep_check("acme").passed
    print(f"writes on one node: {totals[1]}\non three: {totals[3]}\nratio: {totals[3].rate / totals[1].rate:.2f}")


def against_the_release():
    """Mixed calls in one process, in turns with the last release, whose background does nothing under load."""
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["SECURE_MEMORY_MODELS"], checkout = scratch, Path(__file__).parents[2]
        tar = subprocess.check_output(["git", "archive", RELEASE, "secure_memory", "policies"], cwd=checkout)
        subprocess.run(["tar", "x"], input=tar, cwd=scratch, check=True)
        for title, people, clients in (("open stores", CLIENTS, CLIENTS), ("each call opening one", 1000, 8)):
            with ExitStack() as stack:
                sides = []
                for source in (scratch, checkout):
                    home = Path(stack.enter_context(tempfile.TemporaryDirectory()))
                    command = [sys.executable, "-c", FILL, home, str(people)]
                    token = subprocess.check_output(command, input=json.dumps(MESSAGES), text=True, cwd=source).strip()
                    nodes = stack.enter_context(serving([home / "vault"], {"keyring": home / "keys"}, source=source))
                    sides.append((nodes, [mixed(token, people, seed) for seed in range(clients)], Outcome()))
                for turn in range(4):
                    for nodes, callers, total in sides:
                        with paused([node for others, *_ in sides if others is not nodes for node in others]):
                            send(nodes, callers, 6 if turn else 3, total if turn else None)
            then, now = (total for *_, total in sides)
            print(f"{title}, {RELEASE}: {then}\nnow: {now}\nratio: {now.rate / then.rate:.2f}", flush=True)


def lag(minutes=10):
    """At a quarter and at half of the top rate, which is that of a burst. A run ends once it is two minutes behind."""
    with new_vault() as (home, site, token), serving([home / "vault"], site, os.cpu_count()) as nodes:
        writers = [writing(token, user) for user in range(CLIENTS)]
        send(nodes, writers, 2)
        top = send(nodes, writers, SECONDS)
        print(f"top rate: {top}", flush=True)
        with Vault.open(home / "vault", **site) as vault:

            def waited():
                return vault.attention("acme", fresh=False).background_lag_seconds

            for share in (0.25, 0.5):
                eventually(lambda: not waited(), 600)
                for minute in range(1, minutes + 1):
                    outcome, lags = Outcome(), []
                    for _ in range(6):
                        send(nodes, writers, 10, outcome, rate=top.rate * share)
                        lags.append(waited())
                    print(f"minute {minute}: {outcome}, the lag is at most {max(lags)} s", flush=True)
                    if max(lags) > 120:
                        break


def neighbours():
    """One process. A second tenant makes a call every 20 ms, while the first does something heavy."""
    chance = random.Random(1)
    rows = [{"id": n, "userKey": f"{chance.getrandbits(64):x}", "note": "Zahlung für Mai"} for n in range(150_000)]
    minified = json.dumps(rows, separators=(",", ":"), ensure_ascii=False)[:10_000_000]
    resource.setrlimit(resource.RLIMIT_NOFILE, (4096, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    with new_vault() as (home, site, token):
        with Vault.open(home / "vault", **site) as vault:
            vault.create_tenant("other")
            others = vault.credentials.create("other", "agent").token
        with serving([home / "vault"], site) as nodes, ProcessPoolExecutor(1) as elsewhere:
            light = cycle([(others, "other/memory/add", {"user": "bob", "session": "s1", "message": MESSAGES[0]})])
            send(nodes, [light], 2)
            for title, job in {
                "nothing": (len, ""),
                "10 MB of minified JSON from a tool": (add_and_read, nodes[0].url, token, "tool", minified),
                "the same from a user": (add_and_read, nodes[0].url, token, "user", minified),
                "1,500 idle connections": (stay_idle, nodes[0].port, 1500),
            }.items():
                heavy, outcome = elsewhere.submit(*job), Outcome()
                while not outcome.durations or not heavy.done():
                    send(nodes, [light], 2, outcome, rate=50)
                heavy.result()
                print(f"beside {title}: {outcome}, at most {max(outcome.durations) * 1e3:.0f} ms", flush=True)


def add_and_read(url, token, role, text):
    with Client(url, token, timeout_seconds=120) as client:
        (memory := client.memory("acme", role)).add("s1", {"role": role, "content": text})
        memory.flush()
        assert memory.recall("Zahlung") and memory.context("s1").text


def stay_idle(port, count):
    with ExitStack() as stack:
        for _ in range(count):
            stack.enter_context(socket.create_connection(("127.0.0.1", port)))
        time.sleep(6)


def fill(home, users):
    """The background's work is done too, or a server would spend its time on that."""
    with Vault.open(home / "vault", keyring=home / "keys") as vault:
        for user in users:
            memory = vault.memory("acme", f"user-{user}")
            memory.add_many("s1", MESSAGES[user % 3000 :][: 10 if user < ACTIVE else 1])
            memory.flush()


def many_people():
    """Two vaults and two servers, asked in turns about as many people. It takes about 35 minutes and 15 GB."""
    with ExitStack() as stack:
        sides = {}
        for people in (ACTIVE, 100_000):
            home, site, token = stack.enter_context(new_vault())
            with ProcessPoolExecutor(2) as pool:
                list(pool.map(fill, [home] * 2, [range(start, people, 2) for start in (0, 1)]))
            sides[people] = home, site, token
        os.sync()
        servers = {
            people: stack.enter_context(serving([home / "vault"], site)) for people, (home, site, _) in sides.items()
        }
        for clients in (1, 8):
            totals, seeds = {people: Outcome() for people in sides}, count(clients * 1000)
            for _ in range(5):
                for people, nodes in servers.items():
                    # Only one server runs at a time, or the other's background work would count against it.
                    with paused([node for others in servers.values() if others is not nodes for node in others]):
                        send(
                            nodes,
                            [mixed(sides[people][2], ACTIVE, next(seeds)) for _ in range(clients)],
                            4,
                            totals[people],
                        )
            for people, outcome in totals.items():
                print(f"{people:,} people, {clients} clients: {outcome}, {megabytes(servers[people][0]):.0f} MB")
            few, many = totals.values()
            ratios = [many.percentile(which) / few.percentile(which) for which in (50, 99)]
            print(
                "ratio: {:.2f} at p50, {:.2f} at p99, {:.2f} on the mean".format(*ratios, few.rate / many.rate),
                flush=True,
            )


def steady():
    """Ten minutes of mixed calls on 1,000 people, who do not fit in the pool of open stores."""
    with new_vault() as (home, site, token):
        fill(home, range(ACTIVE))
        with serving([home / "vault"], site) as [node]:
            clients = [mixed(token, ACTIVE, seed) for seed in range(CLIENTS)]
            for minute in range(1, 11):
                outcome = send([node], clients, 60)
                print(
                    f"minute {minute}: {outcome}, {megabytes(node):.0f} MB, {descriptors(node)} descriptors", flush=True
                )


if __name__ == "__main__":
    main(embedded, cluster, scaling, against_the_release, lag, neighbours, many_people, steady)
