"""The status page, and what the other pages say of faults, operators and finality."""

import csv
import html
import io
import re
from datetime import timedelta

import pytest
from console_support import INTERNAL, Plain, words
from server.http_support import METRICS, running, scraped
from support import edit_control, in_review, officers, reopen, said

from secure_memory import errors
from secure_memory._base import clock
from secure_memory._core.keys.replicas import MARKER
from secure_memory.server.status_watch import StatusWatch

POINTER = "The vault has a fault"


@pytest.fixture
def mirrored(vault, tmp_path):
    with reopen(vault, keyring_mirror=tmp_path / "mirror", backups=tmp_path / "backups") as opened:
        yield opened


def erased(vault):
    first, second = officers(vault)
    [receipt] = second.cases.approve("acme", in_review(first, "bob", "erasure"), confirm_unknown=True).receipts
    return vault.receipts.get("acme", receipt)


def for_the_officer(page):
    return words(re.sub("<details.*?</details>", "", page.text, flags=re.DOTALL))


@pytest.mark.parametrize("role", ["dpo", "auditor"])
def test_without_the_settings_there_is_advice_and_no_promise(vault, plain, role):
    receipt, visitor = erased(vault), plain(role)
    page = visitor.get("/status")
    shown = for_the_officer(page)
    assert "Nothing is broken" in shown and shown.count("Advice") == 2 and not INTERNAL.search(shown)
    assert re.search("backup None .* keys None .* stores None found .* final Not by itself", shown)
    assert re.search("pass on to the operator .* Set SECURE_MEMORY_KEYRING_MIRROR", words(page))
    shown = html.unescape(words(visitor.get(f"/receipts/{receipt.id}")))
    assert POINTER not in shown and all(shown.count(line) == 1 for line in receipt.out_of_reach)
    assert f"keeps it from being final {receipt.out_of_reach[0]} What was kept" in shown


def test_the_page_gives_the_librarys_figures_with_faults_first(mirrored, plain, tmp_path, travel):
    receipt = erased(mirrored)
    mirrored.run_scheduled()
    travel(hours=5)
    officer, final_by = plain(), mirrored.status("acme").oldest_erasure_final_by
    wanted = f"No problem .* 5 hours old .* Up to date .* None found .* By {final_by.day} {final_by:%b %Y}"
    assert re.search(wanted, words(officer.get("/status")))
    assert "keeps it from being final" not in officer.get(f"/receipts/{receipt.id}").text

    (marker := tmp_path / "mirror" / MARKER).rename(tmp_path / "away")
    shown = for_the_officer(officer.get("/status"))
    assert re.search("Tell whoever .* Fault The mirror of the keys cannot be reached.* Not usable", shown)
    assert POINTER not in shown and all(POINTER in officer.get(path).text for path in ("/cases", "/none"))
    (tmp_path / "away").rename(marker)
    assert "No problem" in officer.get("/status").text and POINTER not in officer.get("/cases").text


def test_a_vault_that_is_behind_still_says_why(vault, memory, plain):
    memory.add("s1", said("Hello."))
    officer = plain()
    vault.audit.checkpoint("acme")
    edit_control(vault, "DELETE FROM events WHERE seq >= ?", vault.audit.events("acme").log_size - 1)
    with pytest.raises(errors.VaultBehind):
        vault.audit.checkpoint("acme")
    assert re.search("Problems Fault The vault has been put back.* Advice", words(officer.get("/status")))
    assert (page := officer.get("/cases")).status == 503 and POINTER in page.text


def test_while_the_storage_hangs_the_page_does_not_ask_it(plain, monkeypatch):
    officer = plain()
    monkeypatch.setattr(StatusWatch, "is_stalled", True)
    monkeypatch.delattr(StatusWatch, "look_at")
    assert "may be out of date" in officer.get("/status").text and POINTER in officer.get("/cases").text


def test_operators_are_named_in_the_log_and_have_a_scope_each(vault):
    for name, user in (("<b>Ann</b>;=1", "alice"), ("ben", "bob")):
        with reopen(vault, operator=name) as held:
            held.memory("acme", user).add("s1", said("Hello."))
    period = {name: clock.to_text(clock.now() + timedelta(days)) for name, days in (("since", -1), ("until", 1))}
    with running(lambda: vault) as url:
        officer, auditor = (Plain(url).sign_in(vault.credentials.create("acme", role)) for role in ("dpo", "auditor"))
        log = auditor.get(auditor.filter("/log", credential="local:<b>ann</b>;=1", action="message")).text
        assert "&lt;b&gt;Ann" in log and "1 shown" in log and "<b>" not in log
        everyone = words(officer.post("/breach", credential="local", **period))
        assert re.search(r"Who held the keyring .*&lt;b&gt;Ann\S+ \d+ ben \d+", everyone)
        one = officer.post("/breach", credential="local", operator="ben", **period).text
        assert "bob 0 1" in words(one) and "alice" not in one and 'name="operator" value="ben"' in one
        file = officer.post("/breach/people", credential="local", operator="<b>Ann</b>;=1", **period).text
        assert [row[:4] for row in csv.reader(io.StringIO(file))][1:] == [["alice", "0", "1", "local:<b>Ann</b>;'=1"]]
        assert (
            "No event names this operator" in officer.post("/breach", credential="local", operator="x", **period).text
        )
        assert officer.post("/breach", credential=officer.credential.id, operator="ben", **period).status == 422


@pytest.mark.browser
def test_an_officer_on_a_phone_is_led_to_a_fault(mirrored, arrive, tmp_path, picture):
    erased(mirrored)
    mirrored.run_scheduled()
    (tmp_path / "mirror").rename(tmp_path / "away")
    hana = arrive("h.weiss").sign_in()
    hana.follow("Status")
    picture(hana, "status")
    hana.page.set_viewport_size({"width": 375, "height": 667})
    hana.follow("Cases")
    hana.follow("See what it means")
    hana.page.get_by_text("What to pass on to the operator").click()
    hana.sees("Tell whoever operates the vault", "Mount it again.", "Not usable")
    hana.fits_the_window()


def test_refused_pages_and_steps_count_among_the_tenants_errors(vault):
    case = in_review(vault, "alice", "access")
    with running(lambda: vault, metrics=METRICS) as url:
        auditor = Plain(url).sign_in(vault.credentials.create("acme", "auditor"))
        assert auditor.get(f"/cases/{case}").status == auditor.post(f"/cases/{case}/approve", note="Fine").status == 403
        assert scraped(url)["errors_total", "forbidden", "acme"] == 2
