"""Requests that arrive in a ticketing system, in an office where nobody watches the console."""

import json
import threading
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import pytest
from server.http_support import call, running
from standardwebhooks import Webhook, WebhookVerificationError
from support import in_review, officers, readable_in, reopen, said, unzipped, use_policy, verified_events

from secure_memory import errors, verify_export
from secure_memory._base import clock
from secure_memory._core import policy
from secure_memory.privacy import webhooks

KINDS = ["access", "portability", "restriction", "objection", "erasure"]
HEADER = "reference,user,kind,received_at,note\n"


@contextmanager
def receiving(vault, *lines):
    """A receiver that the tenant's policy names. `status` says how it answers each message."""
    receiver = SimpleNamespace(got=[], status=lambda message: 204)

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["content-length"]))
            if (status := receiver.status(json.loads(body))) == 204:
                receiver.got.append((dict(self.headers), body))
            self.send_response(status)
            self.send_header("location", "/elsewhere")
            self.end_headers()

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        receiver.url = f"http://127.0.0.1:{server.server_port}/hook"
        receiver.types = lambda: [json.loads(body)["type"] for _, body in receiver.got]
        try:
            use_policy(vault, policy_for(receiver.url, *lines))
            yield receiver
        finally:
            server.shutdown()


def policy_for(url, *lines):
    hook = "\n".join(["[[webhooks]]", f'url = "{url}"', *lines])
    return f'outbound_hosts = ["127.0.0.1"]\n{policy.read_text("starter")}\n{hook}\n'


@pytest.mark.parametrize("typed", ["anna.berg@example.org", "Anna.Berg@example.org ", "\u200bÀnna.Berg@example.org"])
def test_an_id_that_matches_nobody_needs_a_confirmation_and_has_near_matches(vault, typed):
    for user in ("Anna.Berg@example.org", "Anna.Burg@example.org"):
        vault.memory("acme", user).add("s1", said("Hello."))
    steps = [
        lambda **given: vault.erase("acme", typed, **given),
        lambda **given: vault.cases.approve("acme", in_review(vault, typed, "erasure"), **given),
        lambda **given: vault.cases.approve("acme", in_review(vault, typed, "restriction"), **given),
        lambda **given: vault.holds.place("acme", typed, reason="A dispute.", **given),
    ]
    for step in steps:
        with pytest.raises(errors.UnknownPerson) as refusal:
            step()
        assert "berg" not in str(refusal.value).lower()
    assert (vault.holds.list("acme"), vault.holds.restrictions("acme"), vault.receipts.list("acme")) == ([], [], [])
    assert vault.cases.similar_ids("acme", typed) == ["Anna.Berg@example.org"]
    assert all(step(confirm_unknown=True) for step in steps)
    assert readable_in(vault.path.parent, "Berg@", "berg@") == []
    with pytest.raises(errors.Forbidden):
        vault.acting_as(vault.credentials.create("acme", "auditor").token).cases.similar_ids("acme", typed)


@pytest.mark.parametrize("preset", ["gdpr", "hipaa", "ccpa", "eu-bank"])
def test_a_retry_does_not_bring_an_erased_person_back(vault, preset):
    vault.policies.set("acme", preset)
    dana, omar = officers(vault)
    vault.memory("acme", "alice").add("s1", said("I live in Graz."), id="m1")
    assert omar.cases.approve("acme", in_review(dana, "alice", "erasure")).state == "completed"
    with pytest.raises(errors.Erased):
        vault.memory("acme", "alice").add("s1", said("I live in Graz."), id="m1")


def test_opening_with_a_reference_is_safe_to_repeat_and_the_reference_is_exported(vault, memory):
    first, again = (vault.cases.open("acme", "alice", "access", reference="RITM-canary") for _ in range(2))
    other = vault.cases.open("acme", "alice", "erasure", reference="RITM-canary")
    assert first == again and first.id != other.id and first.reference == "RITM-canary"
    assert {case.id for case in vault.cases.list("acme", reference="RITM-canary")} == {first.id, other.id}
    assert "RITM-canary" in str(unzipped(vault.export("acme", "alice"))["about.json"]["requests"])
    assert readable_in(vault.path.parent, "canary") == [] and "canary" not in str(verified_events(vault))


def test_lists_filter_and_their_pages_miss_nothing_while_cases_close(vault):
    now = clock.now()
    ids = [vault.cases.open("acme", "u", KINDS[n % 2], received_at=now - timedelta(days=9 - n)).id for n in range(7)]
    soon = vault.cases.list("acme", kind="access", due_before=vault.cases.get("acme", ids[4]).due_at - timedelta(1))
    assert [case.id for case in soon] == [ids[0], ids[2]]
    seen = []
    while page := vault.cases.list("acme", state="received", limit=3, after=seen[-1] if seen else None):
        seen += [vault.cases.withdraw("acme", case.id, note="By phone.").id for case in page]
    assert seen == ids
    with pytest.raises(errors.InvalidInput):
        vault.cases.list("acme", state="done")
    with pytest.raises(errors.NotFound):
        vault.cases.list("acme", after="unknown")


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (HEADER + 'T-1,Jörg,access,{day},"By post, twice"\nT-2,007,erasure,{day}T00:00+00:00,\n', "utf-8"),
        (
            'Requests\r\n\r\n"Reference";"User";Kind;Received at;Owner;Note\r\n'
            "T-1; Jörg ;Access;{day};x;By post, twice\r\n;;;;;\r\nT-2;007;ERASURE;{day} 00:00:00",
            "utf-8-sig",
        ),
        (HEADER.replace(",", "\t") + "T-1\tJörg\taccess\t{day}\tBy post, twice\nT-2\t007\terasure\t{day}\n", "utf-16"),
    ],
)
def test_a_table_opens_each_case_once(vault, tmp_path, text, encoding):
    vault.memory("acme", "Jörg").add("s1", said("Hello."))
    day, file = clock.now().date() - timedelta(days=3), tmp_path / "requests.csv"
    file.write_bytes(text.format(day=day).encode(encoding))
    planned = vault.cases.open_file("acme", file, dry_run=True)
    assert [(line.outcome, line.is_anything_held) for line in planned] == [("new", True), ("new", False)]
    assert vault.cases.list("acme") == []
    first, again = vault.cases.open_file("acme", file), vault.cases.open_file("acme", file)
    assert [(line.case, "already open") for line in first] == [(line.case, line.outcome) for line in again]
    cases = [vault.cases.get("acme", line.case) for line in first]
    assert [(c.reference, c.user, c.kind, c.received_at.date(), c.history[0].note) for c in cases] == [
        ("T-1", "Jörg", "access", day, "By post, twice"),
        ("T-2", "007", "erasure", day, None),
    ]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("T-2,canary,access,01/02/2026,", "received_at"),
        ("T-2,canary,access,2999-01-01,", "day of receipt"),
        ("T-2,canary,deletion,{day},", "kind"),
        ("T-2,1.23457E+11,access,{day},", "rounded"),
        (",canary,access,{day},", "reference"),
        ("T-2,canary,access,{day},By post, twice", "more cells"),
        ('T-2,"canary,access,{day},', "no CSV"),
    ],
)
def test_one_wrong_line_is_named_and_opens_nothing(vault, tmp_path, line, cause):
    (file := tmp_path / "requests.csv").write_text(
        f"{HEADER}T-1,a,access,{{day}},\n{line}\n".format(day=clock.now().date())
    )
    with pytest.raises((errors.InvalidInput, errors.UnreadableFile), match=f"(?i)line 3.*{cause}") as refusal:
        vault.cases.open_file("acme", file)
    assert "canary" not in str(refusal.value) and vault.cases.list("acme") == []


def test_webhooks_pass_the_schemes_own_check_and_name_nobody(vault):
    vault.memory("acme", "canary").add("s1", said("Hello."))
    with receiving(vault) as receiver:
        hold = vault.holds.place("acme", "canary", reason="A dispute.")
        case = in_review(vault, "canary", "erasure", reference="canary-1", note="canary")
        vault.cases.approve("acme", case)
        vault.holds.lift("acme", hold.id)
        [receipt] = vault.cases.resume("acme", case).receipts
        vault.keys.rotate("acme")
        assert vault.attention("acme").erasures_not_final == 1
        vault.keys.retire("acme", without_backup=True)
        for _ in range(2):
            assert vault.attention("acme").erasures_not_final == 0
            vault.run_scheduled()
    checker = Webhook(vault.webhook_secrets("acme")[receiver.url])
    messages = [checker.verify(body, headers) for headers, body in receiver.got]
    assert receiver.types() == ["case.opened", "case.waiting", "case.completed", "erasure.final"]
    assert messages[-1]["data"] == {"tenant": "acme", "receipt": receipt, "case": case}
    assert messages[-2]["data"]["receipts"] == [receipt] and "canary" not in str(receiver.got)
    use_policy(vault, policy_for(receiver.url, "secret_version = 2"))
    with pytest.raises(WebhookVerificationError):
        Webhook(vault.webhook_secrets("acme")[receiver.url]).verify(*receiver.got[0][::-1])
    with pytest.raises(errors.Forbidden):
        officers(vault)[0].webhook_secrets("acme")


def test_a_case_is_announced_once_when_nearly_due_and_once_when_overdue(vault, travel):
    vault.credentials.create("acme", "agent", lifetime=timedelta(days=40))
    with receiving(vault, 'events = ["case.due_soon", "case.overdue"]') as receiver:
        vault.cases.open("acme", "alice", "access")
        seen = []
        for days in (0, 27, 0.01, 6, 1):
            travel(days=days)
            vault.run_scheduled()
            counts = vault.attention("acme", fresh=False)
            seen.append((counts.cases_due_soon, counts.overdue_cases, counts.expiring_credentials))
    assert seen == [(0, 0, 0), (1, 0, 1), (1, 0, 1), (0, 1, 1), (0, 1, 1)]
    assert receiver.types() == ["case.due_soon", "case.overdue"]


@pytest.mark.parametrize("status", [500, 400, 307])
def test_a_refused_message_is_kept_over_a_restart_and_holds_up_no_other(vault, travel, status):
    with receiving(vault) as receiver:
        receiver.status = lambda message: status if message["data"]["kind"] == "access" else 204
        for kind in ("access", "erasure"):
            vault.cases.open("acme", "alice", kind)
        assert [run.outcome for run in vault.run_scheduled() if run.task == "webhooks"] == ["undelivered"]
        assert [run for run in vault.run_scheduled() if run.task == "webhooks"] == []
        travel(seconds=6)
        vault.run_scheduled()
        assert (len(receiver.got), vault.attention("acme").undelivered_webhooks) == (1, 1)
        vault.close()
        receiver.status = lambda message: 204
        travel(seconds=6)
        with reopen(vault) as again:
            again.run_scheduled()
            assert (len(receiver.got), again.attention("acme").undelivered_webhooks) == (2, 0)


def test_a_dead_or_silent_receiver_stops_nothing(vault, memory, monkeypatch, travel):
    monkeypatch.setattr(webhooks, "_DEADLINE_SECONDS", 0.05)
    memory.add("s1", said("Hello."))
    with receiving(vault) as receiver:
        released = threading.Event()
        receiver.status = lambda _: released.wait() and 500
        assert vault.cases.approve("acme", in_review(vault, "alice", "erasure")).state == "completed"
        silent = vault.run_scheduled()
        released.set()
    travel(minutes=2)
    for runs in (silent, vault.run_scheduled()):
        outcomes = {run.task: run.outcome for run in runs}
        assert (outcomes["webhooks"], outcomes["checkpoint"]) == ("undelivered", "ok")


def test_a_receiver_must_be_among_the_policys_hosts(vault):
    with pytest.raises(errors.InvalidPolicy, match="outbound_hosts"):
        use_policy(vault, policy_for("https://tickets.example/hook"))


def test_an_export_alone_shows_which_requests_were_late_and_who_answered(vault, tmp_path):
    dana, _ = officers(vault)
    vault.credentials.create("acme", "agent", label="canary")
    now = datetime.now(UTC)
    in_time, late, overdue, _, extended = (
        dana.cases.open("acme", "canary", "access", received_at=now - timedelta(days=days)).id
        for days in (1, 40, 40, 1, 20)
    )
    dana.cases.extend("acme", extended, reason="Complex.")
    for case in (in_time, late):
        dana.cases.refuse("acme", case, reason="Excessive.")
    auditor = vault.acting_as(vault.credentials.create("acme", "auditor").token)
    auditor.audit.export("acme", tmp_path / "log")
    found = verify_export(tmp_path / "log", auditor.audit.key("acme")).deadlines
    staff = {credential.id: credential.label for credential in auditor.credentials.list("acme")}
    assert (found.answered_in_time, found.open_in_time) == (1, 2)
    assert [(one.case, one.kind, staff.get(one.answered_by)) for one in found.late] == [
        (late, "access", "dana"),
        (overdue, "access", None),
    ]
    assert "canary" not in str(staff) + (tmp_path / "log/events.jsonl").read_text()


@pytest.mark.cluster
def test_an_http_client_takes_200_requests_from_intake_to_proof_across_a_restart(vault, tmp_path):
    for number in range(200):
        vault.memory("acme", f"user-{number}").add("s1", said("Hello."))
    token = vault.credentials.create("acme", "dpo").token

    def drive(url, number, steps):
        """Each step follows from the case's state, so the script can begin again anywhere."""
        asked = {"user": f"user-{number}", "kind": KINDS[number % 5], "reference": f"T-{number}"}
        for _ in range(steps):
            case = call(url, "cases/open", token, asked).json["result"]
            this = {"case_id": case["id"]}
            if case["state"] == "received":
                call(url, "cases/confirm_identity", token, this | {"method": "Signed in."})
            elif case["state"] == "in_review":
                call(url, "cases/approve", token, this | {"revision": case["revision"]})
            elif case["state"] == "awaiting_release":
                call(url, "cases/export", token, this)
                call(url, "cases/release", token, this | {"note": "Portal."})
            else:
                return

    with receiving(vault) as receiver:
        vault.close()
        with running(lambda: reopen(vault)) as url:
            for number in range(120):
                drive(url, number, steps=1 + number % 3)
        with running(lambda: reopen(vault)) as url:
            for number in range(200):
                drive(url, number, steps=4)
            cases = call(url, "cases/list", token, {}).json["result"]
        with reopen(vault) as again:
            while any(run.task == "webhooks" for run in again.run_scheduled()):
                pass
            again.audit.export("acme", tmp_path / "log")
            proven = verify_export(tmp_path / "log", again.audit.key("acme")).deadlines
    assert sorted((case["reference"], case["state"]) for case in cases) == sorted(
        (f"T-{n}", "completed") for n in range(200)
    )
    assert sorted(receiver.types()) == ["case.completed"] * 200 + ["case.opened"] * 200
    assert (proven.answered_in_time, proven.late, sum(len(case["receipts"]) for case in cases)) == (200, [], 40)
