"""Stored text stays text in every command's output."""

import io
import json
import re
import sys
from pathlib import Path

import pytest
from cli_support import ALICE
from support import in_review, said

from secure_memory.cli import output

CONTROLS = "\x1b]0;title\x07\x1b[2J\x9b0m\x08\r\x7f\x00\u202e\u2066\u2028"
TEXT = f"Refunds need two approvers {CONTROLS} in Köln."
ESCAPED = r"Refunds need two approvers \x1b]0;title\x07\x1b[2J\x9b0m\x08\r\x7f\x00\u202e\u2066\u2028 in Köln."
# Ids may hold no control characters, but can turn the writing direction.
ID = "turned\u202e"
RAW = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")
OWN_COLOURS = re.compile(r"\x1b\[[0-9;]*m")
ACME, SESSION = "--tenant acme", f"{ALICE} --session s1"
COMMANDS = [
    f"recall refunds {ALICE}",
    f"messages {SESSION}",
    f"sessions {ALICE}",
    f"entries {ALICE}",
    f"upkeep {ALICE}",
    f"anchors {SESSION}",
    f"context {SESSION}",
    f"preserve {SESSION}",
    f"recover summary.txt {SESSION}",
    "judge --before anchors.json --after summary.txt",
    f"case list {ACME}",
    *(f"case {step} {{case}} {ACME}" for step in ("show", "holdings", "mentions")),
    f"hold list {ACME}",
    f"restriction list {ACME}",
    f"breach {ACME} --credential {{credential}} --since 2020-01-01",
]


@pytest.fixture
def ids(cli, vault, memory):
    memory.add("s1", said(TEXT, "tool") | {"name": CONTROLS})
    memory.add("s1", said(TEXT))
    memory.add(ID, said(TEXT), id=ID)
    memory.remember(TEXT, key=ID, core=True)
    for amount in (500, 900):
        memory.remember(f"The limit for refunds at Adyen is {amount} euros {CONTROLS}")
    memory.pin("s1", TEXT)
    credential = vault.credentials.create("acme", "agent")
    other = vault.acting_as(credential.token).memory("acme", ID)
    other.add("s1", said(f"Alice said: {TEXT}"))
    other.messages("s1")
    case = in_review(vault, "alice", "access", note=TEXT)
    cli(f"case search {case} Alice {ACME}")
    vault.cases.approve("acme", in_review(vault, f"restricted {ID}", "restriction"), confirm_unknown=True)
    vault.holds.place("acme", ID, reason=TEXT)
    Path("summary.txt").write_text(f"Summary:\n\n{TEXT}", newline="")
    Path("anchors.json").write_text(json.dumps([TEXT]))
    return {"case": case, "credential": credential.id}


@pytest.mark.parametrize("is_terminal", [False, True])
def test_no_command_prints_a_stored_control_character(cli, ids, monkeypatch, is_terminal):
    monkeypatch.setattr(type(sys.stdout), "isatty", lambda _: is_terminal, raising=False)
    monkeypatch.setenv("COLUMNS", "1000")
    raw, silent = [], []
    for command in (command.format(**ids) for command in COMMANDS):
        shown, as_json = OWN_COLOURS.sub("", cli(command).out), cli(f"{command} --json").out
        raw += [command] * bool(RAW.search(shown + as_json))
        silent += [command] * (r"\u202e" not in shown)
    assert (raw, silent) == ([], [])


@pytest.mark.parametrize("command", ["context", "preserve", "recover summary.txt"])
def test_a_pipe_gets_escapes_and_json_the_exact_text(cli, ids, command):
    assert ESCAPED in cli(f"{command} {SESSION}").out
    assert json.dumps(TEXT)[1:-1] in cli(f"{command} {SESSION} --json").out


def test_a_plugin_gets_the_exact_text_and_no_raw_control_character(cli, ids, monkeypatch):
    request = json.dumps({"user": "alice", "session": "s1"}).encode()
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(request)))
    answer = cli(f"openclaw call context {ACME}")
    assert (RAW.findall(answer.out), TEXT in answer.json["result"]["text"]) == ([], True)


def test_events_for_a_siem_carry_no_raw_control_character(cli, vault):
    cli(f"audit export {ACME} --out log")
    events = Path("log/events.jsonl")
    events.write_text(json.dumps(json.loads(events.read_text().splitlines()[0]) | {"action": CONTROLS}) + "\n")
    shown = cli("audit ocsf log")
    assert (RAW.findall(shown.out), json.dumps(CONTROLS) in json.dumps(shown.json)) == ([], True)


def test_only_the_output_module_writes_to_stdout():
    """So a new command cannot print stored text in another way."""
    writing = re.compile(r"\bprint\(|\becho\(|sys\.stdout\.(buffer|write)")
    sources = Path(output.__file__).parent.glob("*.py")
    assert [path.name for path in sources if writing.search(path.read_text())] == ["output.py"]
