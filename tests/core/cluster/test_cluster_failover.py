"""Three nodes under load lose one of their number with its disk, and then the primary database."""

import random
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from http.client import HTTPException
from itertools import count

import pytest
from http_support import call
from servers import Node, eventually
from support import said, texts, verified_events

from secure_memory import verify_export

pytestmark = pytest.mark.cluster
PEOPLE = [f"person-{number}" for number in range(10)]


class Load:
    """Writers, an eraser, a reader of the erased and an auditor, each asking any node."""

    def __init__(self, vault, nodes):
        self._nodes, self.stop = nodes, threading.Event()
        self._tokens = {role: vault.credentials.create("acme", role).token for role in ("agent", "dpo", "auditor")}
        self.acknowledged, self.erased, self.checkpoints, self.answers_about_erased = [], [], [], []
        self.statuses = set()

    def ask(self, chance, role, route, **body):
        with suppress(OSError, HTTPException):
            answer = call(chance.choice(self._nodes).url, route, self._tokens[role], body)
            self.statuses.add(answer.status)
            if answer.status == 200:
                return answer.json
        self.stop.wait(0.02)
        return None

    def steps(self, seed):
        chance = random.Random(seed)
        for number in count():
            if self.stop.is_set():
                return
            yield chance, f"{seed}-{number}"

    def write(self, seed):
        for chance, text in self.steps(seed):
            user = chance.choice(PEOPLE)
            if self.ask(chance, "agent", "memory/add", user=user, session="s1", message=said(text)):
                self.acknowledged.append((user, text))

    def erase(self, seed):
        for chance, user in self.steps(seed):
            if self.ask(chance, "agent", "memory/add", user=user, session="s1", message=said("secret")):
                for _ in range(4):
                    self.ask(chance, "agent", "memory/recall", user=user, query="secret")
                if self.ask(chance, "dpo", "erase", user=user):
                    self.erased.append(user)

    def read_the_erased(self, seed):
        for chance, _ in self.steps(seed):
            user = chance.choice(self.erased[-3:] or ["nobody"])
            if answer := self.ask(chance, "agent", "memory/messages", user=user, session="s1"):
                self.answers_about_erased.append(answer["result"])

    def audit(self, seed):
        for chance, _ in self.steps(seed):
            if answer := self.ask(chance, "auditor", "audit/checkpoint"):
                self.checkpoints.append(answer["result"])
            self.stop.wait(0.1)

    def goes_on(self):
        """Wait until every kind of client has had more answers."""
        lists = {200: self.acknowledged, 3: self.erased, 2: self.checkpoints, 20: self.answers_about_erased}
        for wanted, answers in [(len(answers) + more, answers) for more, answers in lists.items()]:
            eventually(lambda: len(answers) >= wanted)  # noqa: B023


def test_no_acknowledged_write_is_lost_no_log_forks_and_nobody_erased_is_released(
    new_server, new_cluster, stack, tmp_path
):
    primary = new_server()
    standby = stack.enter_context(closing(primary.add_synchronous_standby()))
    vault = new_cluster(primary.url("control", standby), primary.url("keys", standby))
    nodes = [stack.enter_context(closing(Node(tmp_path / f"node{number}", vault.site))) for number in range(3)]
    load = Load(vault, [node.wait_until_listening() for node in nodes])
    clients = [load.write] * 8 + [load.erase, load.read_the_erased, load.audit]
    with ThreadPoolExecutor(len(clients)) as pool:
        running = [pool.submit(client, seed) for seed, client in enumerate(clients)]
        try:
            load.goes_on()
            nodes[0].kill()
            shutil.rmtree(nodes[0].directory)
            load.goes_on()
            nodes[0].start()
            nodes[0].wait_until_listening()
            load.goes_on()
            primary.kill()
            eventually(lambda: 503 in load.statuses)
            standby.promote()
            load.goes_on()
        finally:
            load.stop.set()
    for client in running:
        client.result()

    stored = {user: texts(vault.memory("acme", user)) for user in PEOPLE}
    assert [text for user, text in load.acknowledged if stored[user].count(text) != 1] == []
    assert load.statuses == {200, 503}
    assert not any(load.answers_about_erased)
    assert [user for user in load.erased if texts(vault.memory("acme", user))] == []
    # Each checkpoint that any node ever signed is a prefix of the one log that remains.
    vault.audit.export("acme", tmp_path / "log")
    for checkpoint in load.checkpoints:
        verify_export(tmp_path / "log", vault.audit.key("acme"), since=checkpoint)
    actions = [event["action"] for event in verified_events(vault)]
    assert actions.count("erase") >= len(load.erased) and "log.restore" not in actions
    assert vault.audit.deep_check("acme").findings == []
    for node in nodes:
        eventually(lambda node=node: call(node.url, "/v1/health", method="GET").status == 200)
    print(f"{len(load.acknowledged)} writes, {len(load.erased)} erasures, {len(load.checkpoints)} checkpoints")
