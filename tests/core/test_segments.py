"""The log's old events move to segment files, and everything that read them still does."""

import os
import shutil
from datetime import timedelta

import pytest
from support import edit_control, reopen, restored, said, site_of, texts, unzipped, verified_events

from secure_memory import errors, verify_receipt
from secure_memory._base import clock, crashpoints
from secure_memory._base.compression import zstd
from secure_memory._core.lifecycle import scheduled_backups
from secure_memory._core.proof import archiving


@pytest.fixture
def archive(vault, tmp_path):
    reopen(vault, log_archive=tmp_path / "archive").close()
    return tmp_path / "archive"


@pytest.fixture
def busy(vault, monkeypatch):
    """Somewhat more than three blocks of events, and segments of two."""
    monkeypatch.setattr(archiving, "SEGMENT_EVENTS", 128)
    vault.agent = vault.credentials.create("acme", "agent")
    people = [vault.acting_as(vault.agent.token).memory("acme", user) for user in ("alice", "bob", "carol")]
    for memory in people:
        memory.add("s1", said("hello"))
    vault.receipt, vault.early = vault.erase("acme", "carol"), vault.audit.checkpoint("acme")
    for number in range(200):
        people[number % 2].messages("s1")
    return vault


def segments(directory):
    return sorted(directory.glob("*/*.zst"))


def rows(vault, table):
    return edit_control(vault, f"SELECT count(*) FROM {table}")[0][0]


def answers(vault, size):
    audit, span = vault.audit, {"since": clock.now() - timedelta(days=1), "until": clock.now() + timedelta(days=1)}
    return (
        [audit.inclusion_proof("acme", event, size) for event in (0, 63, 64, 130, size - 1)],
        [audit.consistency_proof("acme", old, size) for old in (1, 37, 128, 200)],
        audit.events("acme", first=50, limit=150).events,
        vault.breach_scope("acme", vault.agent.id, **span),
    )


def lookups(vault, user):
    [found] = (value for name, value in unzipped(vault.export("acme", user)).items() if name.endswith("lookups.json"))
    return [one for one in found if one["action"] == "message.list"]


def test_proofs_exports_breach_scope_and_look_ups_reach_across_segments(busy, archive):
    events, read = verified_events(busy), lookups(busy, "alice")
    before = answers(busy, len(events))
    assert busy.audit.archive("acme") == 192 and busy.audit.archive("acme") == 0
    assert len(segments(archive)) == 2 and rows(busy, "events") < 30 and rows(busy, "event_links") < 30
    assert answers(busy, len(events)) == before and lookups(busy, "alice") == read and len(read) == 100
    assert verified_events(busy, since=busy.early)[: len(events)] == events
    assert verify_receipt(busy.receipts.get("acme", busy.receipt.id).to_json(), busy.audit.key("acme"))
    assert busy.audit.export("acme", archive.with_name("part"), first=77) > 200
    assert busy.audit.deep_check("acme").findings == []
    # Any tool for Zstandard reads them.
    lines = b"".join(zstd.decompress(path.read_bytes()) for path in segments(archive)).splitlines()
    assert lines[77:] == (archive.with_name("part") / "events.jsonl").read_bytes().splitlines()[: 192 - 77]


def test_an_erasure_drops_the_links_and_needs_no_segment(busy, archive):
    busy.audit.archive("acme")
    away = archive.rename(archive.with_name("away"))
    for user in ("alice", "bob"):
        busy.erase("acme", user)
    assert rows(busy, "event_links") == 0
    away.rename(archive)
    assert busy.audit.deep_check("acme").findings == []


@pytest.mark.parametrize("is_named", [True, False])
def test_a_backup_holds_the_segments(busy, request, tmp_path, is_named):
    if not is_named and "database" in site_of(busy):
        with pytest.raises(errors.InvalidInput, match="LOG_ARCHIVE"):
            busy.audit.archive("acme")
        return
    directory = request.getfixturevalue("archive") if is_named else busy.path / "log"
    busy.audit.archive("acme")
    busy.backups.create(tmp_path / "backup")
    events = verified_events(busy)
    busy.close()
    shutil.rmtree(directory)
    with restored(busy, "backup")[0] as again:
        assert verified_events(again, accept_restores=[2])[:200] == events[:200] and len(lookups(again, "bob")) == 100
        assert again.audit.deep_check("acme").findings == []


def test_a_damaged_segment_is_named_and_stops_no_agent(busy, archive):
    busy.audit.archive("acme")
    first = segments(archive)[0]
    first.write_bytes(zstd.compress(zstd.decompress(first.read_bytes()).replace(b'"ok"', b'"no"', 1)))
    assert "segment file" in busy.audit.deep_check("acme").findings[0].problem
    assert busy.audit.events("acme").unreadable == list(range(128))
    with pytest.raises(errors.ControlDamaged, match="Events 0 to 63"):
        busy.export("acme", "alice")
    assert texts(busy.memory("acme", "alice")) == ["hello"]


def test_nothing_moves_that_is_damaged_or_has_nowhere_to_go(busy, archive):
    size = len(verified_events(busy))
    archive.rename(archive.with_name("mounted"))
    archive.mkdir()
    with reopen(busy, log_archive=archive) as again, pytest.raises(errors.StorageFailed, match="Mount it"):
        again.audit.archive("acme")
    archive.with_name("mounted").replace(archive)
    edit_control(busy, "UPDATE events SET line = (SELECT line FROM events WHERE seq = 1) WHERE seq = 70")
    with pytest.raises(errors.ControlDamaged, match="from 64 to 127"):
        busy.audit.archive("acme")
    assert rows(busy, "events") == size and not segments(archive)


def test_write_once_storage_will_do_even_after_a_crash(busy, archive, monkeypatch):
    def refuse_in_the_archive(original):
        def refusing(path, *more, **options):
            assert not str(path).startswith(str(archive))
            return original(path, *more, **options)

        return refusing

    def crash(name):
        if name == "segment written":
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(crashpoints, "reach", crash)
        busy.audit.archive("acme")
    [torn] = segments(archive)
    torn.write_bytes(half := torn.read_bytes()[:1000])
    for name in ("unlink", "rename", "replace", "chmod", "truncate"):
        monkeypatch.setattr(os, name, refuse_in_the_archive(getattr(os, name)))
    assert busy.audit.archive("acme") == 192
    assert torn.read_bytes() == half and len(verified_events(busy)) > 200


def test_the_schedule_moves_whole_segments_once_they_are_old(busy, archive, travel):
    for days, moved in ((30, 0), (7, 128)):
        travel(days=days)
        busy.confirm_time()
        [run] = (run for run in busy.run_scheduled() if run.task == "archive")
        assert run.detail == f"Moved {moved} events to segment files."
    assert len(segments(archive)) == 1 and len(verified_events(busy)) > 200


def test_a_moved_archive_is_found_where_it_is_named(busy, archive):
    busy.audit.archive("acme")
    with reopen(busy, log_archive=archive.rename(archive.with_name("moved"))):
        assert len(verified_events(busy)) > 200


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 4] ^= 1
    path.write_bytes(content)


@pytest.mark.slow
@pytest.mark.parametrize(
    "harm", [os.unlink, lambda path: os.truncate(path, 1000), flip_a_bit], ids=["lost", "cut short", "damaged"]
)
def test_the_schedule_names_a_lost_segment(busy, archive, travel, harm):
    def faults_next_day():
        travel(days=1)
        busy.run_scheduled()
        return [problem.detail for problem in busy.status("acme").problems if problem.is_fault]

    busy.audit.archive("acme")
    path = segments(archive)[0]
    content = path.read_bytes()
    assert faults_next_day() == []
    harm(path)
    assert faults_next_day() == ["The last scheduled archive check has failed (control_damaged)."]
    path.write_bytes(content)
    assert faults_next_day() == []


@pytest.mark.slow
@pytest.mark.embedded
def test_pruning_keeps_the_last_backup_with_a_damaged_segment(busy, archive, travel, tmp_path, monkeypatch):
    monkeypatch.setattr(scheduled_backups, "_KEPT", 2)
    reopen(busy, backups=tmp_path / "backups").close()
    for day in range(6):
        if day == 1:
            busy.audit.archive("acme")
        if day == 2:
            flip_a_bit(segments(archive)[0])
        travel(days=1)
        busy.run_scheduled()
    _, whole, *newest = busy.backups.list()
    assert [len(one.lost_segments) for one in (whole, *newest)] == [0, 1, 1]
    busy.close()
    shutil.rmtree(archive)
    with restored(busy, whole.path)[0] as again:
        assert again.audit.deep_check("acme").findings == []


@pytest.mark.slow
def test_a_backup_takes_the_whole_one_of_two_copies(busy, archive, tmp_path):
    busy.audit.archive("acme")
    os.truncate(segments(shutil.copytree(archive, busy._control.directory / "log"))[0], 1000)
    busy.backups.create(tmp_path / "backup")
    busy.close()
    shutil.rmtree(archive)
    with restored(busy, "backup")[0] as again:
        assert again.audit.deep_check("acme").findings == []
