"""Fuzz one parser with atheris, which is not part of CI.

    pip install atheris
    python tests/fuzz/fuzz.py checkpoint -max_total_time=20

Further arguments go to libFuzzer. Keys are fresh in each run, so keep a finding as a test, not as its file.
"""

import logging
import os
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["secure_memory"]):
    from fuzz_targets import TARGETS, Material


def fuzz(name, options, home):
    target, corpus = TARGETS[name](Material(home)), home / "corpus"
    corpus.mkdir()
    for number, seed in enumerate(target.seeds):
        (corpus / str(number)).write_bytes(seed)

    def run(data):
        with suppress(*target.errors):
            target.run(data)

    logging.disable()
    atheris.Setup([sys.argv[0], f"-artifact_prefix={tempfile.gettempdir()}/", *options, str(corpus)], run)
    atheris.Fuzz()


if __name__ == "__main__":
    if len(sys.argv) < 2 or sys.argv[1] not in TARGETS:
        sys.exit(f"Name one of: {', '.join(TARGETS)}.")
    with tempfile.TemporaryDirectory() as directory:
        # libFuzzer ends its process without unwinding, which would leave the directory behind.
        if child := os.fork():
            sys.exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
        fuzz(sys.argv[1], sys.argv[2:], Path(directory))
