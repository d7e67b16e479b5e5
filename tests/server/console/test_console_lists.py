"""Filters, searches and paging, none of which may put what was typed into an address. Everyone is invented."""

import html
import logging
import re
from dataclasses import replace
from datetime import UTC, datetime, timedelta, timezone

import pytest
from console_support import Plain, words
from support import edit_control, in_review, readable_in, said

from secure_memory._base import clock
from secure_memory._core.access import sessions
from secure_memory.crypto.sealing import NotAuthentic
from secure_memory.privacy.cases.desk import Cases
from secure_memory.server.console import memory as memory_page
from secure_memory.server.console import visit


def people(officer, address):
    """Those on each page of the list, to its end."""
    text = officer.get(address).text
    following = re.search('href="([^"]+)#list">Next', text)
    rest = people(officer, "/cases" + html.unescape(following[1])) if following else []
    return [re.findall('"Person"><bdi class="said">(.*?)<', text), *rest]


def test_cases_filter_by_state_kind_due_date_and_reference_in_pages(vault, plain, monkeypatch, caplog):
    monkeypatch.setattr(visit, "ROWS_A_PAGE", 2)
    caplog.set_level(logging.INFO, "secure_memory")
    officer, year, west = plain(), clock.now().year - 1, timezone(timedelta(hours=-8))
    for day, (user, kind) in enumerate([("ann", "access"), ("bo", "erasure"), ("cy", "access"), ("di", "access")], 1):
        received = datetime(year, 3, day, 20, tzinfo=west)
        last = vault.cases.open("acme", user, kind, received_at=received, reference=f"RITM-{user}")
    vault.cases.withdraw("acme", last.id, note="By phone.")

    def found(**filters):
        return people(officer, officer.filter("/cases/filter", **filters))

    assert found() == [["ann", "bo"], ["cy", "di"]]
    assert found(kind="access") == [["ann", "cy"], ["di"]]
    assert found(kind="access", state="received") == [["ann", "cy"]]
    assert found(due=f"{year}-04-02") == [["ann", "bo"]]
    assert found(reference="RITM-di ") == [["di"]]
    assert "compared exactly" in officer.get(officer.filter("/cases/filter", reference="ritm-di")).text
    assert "RITM" not in caplog.text


def test_a_case_that_arrives_while_the_list_is_made_is_shown(vault, plain, monkeypatch):
    officer, listed = plain(), Cases.list
    address = officer.filter("/cases/filter", kind="access")

    def list_and_open(*arguments, **filters):
        found = listed(*arguments, **filters)
        vault.cases.open("acme", "ann", "access", reference="RITM-1")
        return found

    monkeypatch.setattr(Cases, "list", list_and_open)
    assert people(officer, address) == [["ann"]]


def test_a_reference_finds_its_case_again_instead_of_opening_a_second(vault, plain):
    officer, asked = plain(), {"user": "ann", "kind": "access", "received": clock.now().date()}
    first = officer.post("/cases", reference="RITM-7", ids="a1", **asked).json
    assert officer.post("/cases", reference="RITM-7 ", ids="a2", **asked).json == first
    page = words(officer.get(first["location"].removeprefix("/console")))
    assert "has a case already" in page and "Reference RITM-7" in page and "Also known as a1 , a2" in page
    officer.post("/cases", ids="a\tb", **asked)
    assert "The case is open. The further ids were not taken in." in officer.get("/cases").text


@pytest.mark.parametrize("hour", [1, 23])
def test_tomorrow_is_no_day_of_receipt_at_any_hour(plain, travel, hour):
    travel(hours=(hour - clock.now().hour) % 24)
    officer, today = plain(), clock.now().astimezone(UTC).date()
    answers = [officer.post("/cases", user="ann", kind="access", received=today + timedelta(days)) for days in (0, 1)]
    assert [answer.status for answer in answers] == [200, 422]
    assert answers[1].json["message"].startswith("The day of receipt must lie in the past")


def test_a_search_covers_old_messages_and_every_id_and_leaves_no_trace(vault, plain, monkeypatch, caplog):
    monkeypatch.setattr(memory_page, "_NEWEST_MESSAGES", 1)
    caplog.set_level(logging.INFO, "secure_memory")
    vault.memory("acme", "ann").remember("Likes tea")
    for text in ("Zoë Quandtberg called.", "Zoë wrote.", "Goodbye."):
        vault.memory("acme", "a2").add("s1", said(text))
    vault.cases.cover("acme", case := in_review(vault, "ann", "access"), ["a2"])
    officer, page = plain(), f"/cases/{case}/memory"
    address = officer.filter(page, query=" quandt ZOE")
    assert re.fullmatch(rf"{page}\?view=\d+", address)
    shown = words(officer.get(address))
    assert "Messages (1)" in shown and "Zoë Quandtberg called." in shown and "Zoë wrote" not in shown
    assert "No match" in officer.get(officer.filter(page, query="coffee")).text
    assert officer.post(page, query="*").status == 422
    assert not re.search("(?i)quandt", caplog.text + str(edit_control(vault, "SELECT line FROM events")))
    assert readable_in(vault.path.parent, "quandt") == []


def test_filters_open_only_with_their_sessions_cookie_and_the_oldest_are_dropped(vault, plain, url, monkeypatch):
    monkeypatch.setattr(sessions, "MOST_VIEWS", 2)
    officer = plain()
    addresses = [officer.filter("/cases/filter", reference=f"RITM-{number}") for number in range(3)]
    assert [officer.get(address).status for address in addresses] == [404, 200, 200]
    assert "no longer kept" in Plain(url).sign_in(officer.credential).get(addresses[2]).text
    stored = vault.sessions.find(officer.headers["Cookie"].partition("=")[2])
    with pytest.raises(NotAuthentic):
        vault.sessions.view(replace(stored, cookie="another"), addresses[2].rpartition("=")[2])
