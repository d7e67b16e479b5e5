"""What has changed, in a terminal and in the person's copy."""

import pytest
from cli_support import ALICE
from moves import NEW, OLD, judge, move
from support import in_review, unzipped

HOW = "judged by the local model, 90% sure"


@pytest.mark.parametrize("command", ["recall Graz", "entries --history", "trace Graz --message-id old"])
def test_outdated_words_come_with_the_statement_in_force(cli, memory, command):
    link = move(memory)
    shown = f"outdated\n    {OLD}\n  in force since 2024-06-01  replaces  {HOW}  link {link.id}\n    {NEW}\n"
    assert shown in cli(f"{command} {ALICE}").out
    assert f'"link_id": "{link.id}"' in cli(f"{command} {ALICE} --json").out


def test_links_are_listed_reviewed_and_undone(cli, vault, memory):
    link = move(memory)
    shown = f"{link.id}  active  {HOW}\n    {OLD}\n  replaced by\n    {NEW}\n"
    assert shown in cli(f"links {ALICE}").out
    assert shown in cli(f"case holdings {in_review(vault, 'alice', 'access')} --tenant acme").out
    assert "is undone" in cli(f"unlink {link.id} {ALICE}").out
    assert cli(f"links {ALICE} --json").json["links"][0]["status"] == "undone"
    assert "outdated" not in cli(f"recall Graz {ALICE}").out
    assert "not_found" in cli(f"unlink unknown {ALICE}", exits=1).err


def test_upkeep_shows_a_doubtful_pair_and_no_control_reaches_the_terminal(cli, memory):
    hostile = "Lives in \x1b[2J[red]Linz\nlink"
    memory.remember("Lives in Graz")
    memory.remember(hostile)
    judge(memory, {("Lives in Graz", hostile): ("replaces", 0.5)})
    assert "The second may outdate the first" in cli(f"upkeep {ALICE}").out
    assert cli(f"links {ALICE}").out.endswith("\n    Lives in \\x1b[2J[red]Linz\n    link\n")


def copy_of(vault, *withheld):
    case = in_review(vault, "alice", "access")
    vault.cases.withhold("acme", case, withheld)
    vault.cases.approve("acme", case)
    return unzipped(vault.cases.export("acme", case))


def test_the_readable_page_says_what_outdates_what(vault, memory):
    link = move(memory, new="I now live in <b>Linz</b>.")
    page, new = copy_of(vault)["index.html"], "I now live in &lt;b&gt;Linz&lt;/b&gt;."
    assert f"<td>applied<td>{HOW}<td>Earlier: {OLD}\nReplaced by: {new}" in page
    assert f"{OLD}\nOutdated. In force since 2024-06-01: {new}" in page
    memory.unlink(link.id)
    page = copy_of(vault)["index.html"]
    assert "undone, not applied" in page and "Outdated." not in page


@pytest.mark.parametrize(("term", "kept"), [("Linz", OLD), ("Graz", NEW), ("Model", NEW), ("Replaces", NEW)])
def test_a_withheld_passage_does_not_come_back_through_a_link(vault, memory, term, kept):
    move(memory)
    copy = copy_of(vault, term)
    assert len(copy["assistant/links.json"]) == 1 and copy["assistant/entries.json"][0]["outdated_by"]
    assert term not in str(copy) and kept in copy["index.html"]


@pytest.mark.embedded
def test_a_shared_memory_is_looked_after_with_the_same_commands(cli, vault):
    team, there = vault.shared_memory("acme", "payments"), "--tenant acme --shared payments"
    team.add("s1", {"role": "user", "content": "Hello"})
    old, new = team.remember("The fee is 2 euros."), team.remember("The fee is now 3 euros.")
    cli(f"upkeep {there}")
    [link] = team.links()
    assert link.id in cli(f"links {there}").out
    cli(f"unlink {link.id} {there}")
    cli(f"confirm {old.id} {there} --core")
    cli(f"correct {new.id} {there}", "The fee abroad is 3 euros.")
    assert [entry.text for entry in team.entries()] == ["The fee is 2 euros.", "The fee abroad is 3 euros."]
    assert "recalled" in cli(f"trace fee {there} --entry-id {old.id}").out
    assert "s1" in cli(f"sessions {there}").out
    assert "either --user or --shared" in cli(f"links {there} --user alice", exits=2).err
