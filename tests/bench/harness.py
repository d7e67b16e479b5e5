"""What the benchmarks share: messages, timing, and the floor that they compare against."""

import json
import os
import platform
import random
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from itertools import accumulate
from pathlib import Path

import sqlcipher3

from secure_memory import Vault

DATA = Path(__file__).parents[3] / "shared" / "data"


def messages(count, seed=1):
    """Invented messages of about 25 words, whose frequencies fall off as in a real language."""
    chance = random.Random(seed)
    words = ["".join(chance.choices("aeioubcdfghklmnprstw", k=chance.randint(2, 9))) for _ in range(8000)]
    weights = list(accumulate(1 / rank for rank in range(1, len(words) + 1)))
    for number in range(count):
        text = " ".join(chance.choices(words, cum_weights=weights, k=chance.randint(8, 42)))
        yield {"role": ("user", "assistant")[number % 2], "content": text}


@contextmanager
def fresh_vault(**options):
    with (
        tempfile.TemporaryDirectory() as home,
        Vault.create(f"{home}/vault", keyring=f"{home}/keys", **options) as vault,
    ):
        vault.create_tenant("acme")
        yield vault


def seconds(call, *arguments, **options):
    start = time.perf_counter()
    call(*arguments, **options)
    return time.perf_counter() - start


def spread(durations):
    cuts = statistics.quantiles(durations, n=100)
    return f"p50 {cuts[49] * 1e3:.2f} ms, p95 {cuts[94] * 1e3:.2f} ms, mean {statistics.fmean(durations) * 1e3:.2f} ms"


def peak_megabytes():
    """Linux carries ru_maxrss over from the parent process, so its own figure is read where there is one."""
    if (status := Path("/proc/self/status")).exists():
        return int(status.read_text().partition("VmHWM:")[2].split()[0]) / 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


class BareStore:
    """The floor: SQLCipher with a raw key, FTS5 and one fsync a commit, and no audit."""

    def __init__(self, path):
        self.sql = sqlcipher3.connect(path)
        self.sql.executescript(
            f"""PRAGMA key = "x'{os.urandom(32).hex()}'"; PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL;
            CREATE TABLE messages (id INTEGER PRIMARY KEY, raw TEXT);
            CREATE VIRTUAL TABLE search USING fts5(text, content='', tokenize='porter');"""
        )

    def add(self, *batch):
        with self.sql:
            for message in batch:
                row = self.sql.execute("INSERT INTO messages (raw) VALUES (?)", (json.dumps(message),)).lastrowid
                self.sql.execute("INSERT INTO search (rowid, text) VALUES (?, ?)", (row, message["content"]))


def main(*benchmarks):
    """Run those named on the command line. Without names, run each in a process of its own, for honest memory."""
    by_name = {benchmark.__name__: benchmark for benchmark in benchmarks}
    for name in sys.argv[1:]:
        by_name[name]()
    if not sys.argv[1:]:
        print(f"{platform.platform()}, {os.cpu_count()} cores, Python {platform.python_version()}", flush=True)
        for name in by_name:
            subprocess.run([sys.executable, sys.argv[0], name], check=True)
