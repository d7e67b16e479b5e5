import json
import os
import re
import subprocess
import sys
from pathlib import Path

from make_reference import CLI, pages
from support import said

from secure_memory.cli import build, walk


def test_the_reference_pages_are_up_to_date():
    stale = [page.name for page, text in pages().items() if page.read_text(encoding="utf-8") != text]
    assert not stale, "run: python tests/cli/make_reference.py"


def test_every_command_and_parameter_has_help(cli):
    for path, command in walk(build()):
        assert command.help, path
        assert all(parameter.help for parameter in command.params), path
        assert "--json" in cli(path.removeprefix("secure-memory"), "--help").out


def test_the_example_runs_with_the_installed_command(cli):
    Path("chat.jsonl").write_text(json.dumps(said("Adyen is our payment provider.")))
    script = re.search(r"```sh\n(.*?)```", CLI, re.DOTALL)[1]
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    done = subprocess.run(["sh", "-ec", script], env=os.environ | {"PATH": path}, capture_output=True, check=True)
    assert b"Adyen is our" in done.stdout
    assert b"The receipt holds." in done.stdout
