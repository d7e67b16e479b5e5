"""Servers under load over HTTP, on loopback. Run: python tests/bench/load.py [NAME...]"""

import os
import random
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from itertools import count, cycle
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from harness import main, messages
from servers import Node, Postgres, eventually, new_hsm
from traffic import Outcome, descriptors, megabytes, paused, send

from secure_memory import Vault

CLIENTS, SECONDS = 32, 20
MESSAGES = list(messages(5000))
QUERIES = [" ".join(message["content"].split()[:4]) for message in MESSAGES]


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
def serving(directories, site, processes=1):
    with ExitStack() as stack:
        nodes = [stack.enter_context(closing(Node(path, site, server_processes=processes))) for path in directories]
        for node in nodes:
            eventually(lambda node=node: len(node.wait_until_listening().logged("server.ready")) == processes)
        yield nodes


def writing(token, user):
    for message in cycle(MESSAGES[user * 100 :] + MESSAGES):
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


def fill(home, users):
    with Vault.open(home / "vault", keyring=home / "keys") as vault, vault._background.standing_back():
        for user in users:
            vault.memory("acme", f"user-{user}").add_many("s1", MESSAGES[user % 4990 :][:10])


def many_people():
    """Two vaults and two servers, asked in turns. It takes about 15 minutes and 9 GB."""
    with ExitStack() as stack:
        sides = {}
        for people in (1000, 100_000):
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
                            [mixed(sides[people][2], people, next(seeds)) for _ in range(clients)],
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
        fill(home, range(1000))
        with serving([home / "vault"], site) as [node]:
            clients = [mixed(token, 1000, seed) for seed in range(CLIENTS)]
            for minute in range(1, 11):
                outcome = send([node], clients, 60)
                print(
                    f"minute {minute}: {outcome}, {megabytes(node):.0f} MB, {descriptors(node)} descriptors", flush=True
                )


if __name__ == "__main__":
    main(embedded, cluster, many_people, steady)
