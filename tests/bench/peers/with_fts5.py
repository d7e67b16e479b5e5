"""Plain SQLite FTS5: the porter stemmer, and BM25 over any word of the query."""

import re
import sqlite3
from contextlib import nullcontext

from minilm import spoken

cached_embeddings = nullcontext


class Store:
    about = f"SQLite {sqlite3.sqlite_version}"

    def __init__(self, home, job):
        self._sql = sqlite3.connect(home)
        self._sql.executescript(
            """PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL;
            CREATE VIRTUAL TABLE IF NOT EXISTS messages USING fts5(id UNINDEXED, text, tokenize='porter unicode61')"""
        )

    def load(self, messages):
        with self._sql:
            self._sql.executemany("INSERT INTO messages VALUES (?, ?)", ((m["id"], spoken(m)) for m in messages))

    def add(self, message):
        self.load([message])

    def search(self, query, limit=10):
        words = " OR ".join(f'"{word}"' for word in re.findall(r"\w+", query))
        best = "SELECT id FROM messages WHERE messages MATCH ? ORDER BY rank LIMIT ?"
        return [id for (id,) in self._sql.execute(best, [words, limit])]

    def close(self):
        self._sql.close()
