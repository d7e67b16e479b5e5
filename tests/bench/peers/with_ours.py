"""secure-memory through its public interface, with whatever model is installed."""

from datetime import datetime
from itertools import groupby

from minilm import remembering

from secure_memory import NewMessage, Vault, models
from secure_memory.models.runtime import OnnxEmbedder


def cached_embeddings(job):
    return remembering(job, OnnxEmbedder, "_vector")


def _new(line):
    raw = {name: line[name] for name in ("role", "name", "content")}
    return NewMessage(raw, id=line["id"], at=datetime.fromisoformat(line["at"]))


class Store:
    def __init__(self, home, job):
        is_new = not home.exists()
        self._vault = (Vault.create if is_new else Vault.open)(home / "vault", keyring=home / "keys")
        if is_new:
            self._vault.create_tenant("acme")
        self._memory = self._vault.memory("acme", "alice")
        self.about = f"model: {', '.join(model.id for model in models.installed()) or 'none'}"

    def load(self, messages):
        for session, lines in groupby(messages, key=lambda line: line["session"]):
            self._memory.add_many(session, map(_new, lines))
        self._memory.flush()
        # Recall goes on without a broken model, which must not be measured as recall with one.
        models.embedder()

    def add(self, line):
        message = _new(line)
        self._memory.add(line["session"], message.raw, id=message.id, at=message.at)

    def search(self, query, limit=10):
        return [hit.message_ids[0] for hit in self._memory.recall(query, limit=limit, layers=["archive"])]

    def close(self):
        self._vault.close()
