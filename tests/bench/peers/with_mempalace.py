"""MemPalace with one drawer a message, and its default search."""

import sys
from importlib.metadata import version
from unittest.mock import patch

import numpy as np
from chromadb.utils.embedding_functions import ONNXMiniLM_L6_V2
from mempalace.miner import _build_drawer_metadata, add_drawer
from mempalace.palace import get_collection
from mempalace.searcher import search_memories
from minilm import MiniLM, spoken
from minilm import cached_embeddings as cached_embeddings

BATCH = 2000


class Store:
    about = f"MemPalace {version('mempalace')} on Chroma {version('chromadb')}"

    def __init__(self, home, job):
        model = MiniLM(job)

        def forward(_, documents, batch_size=None):
            return np.array([model.vector(text) for text in documents])

        # Chroma would download its own copy of MiniLM.
        self._model = patch.multiple(ONNXMiniLM_L6_V2, _download_model_if_not_exists=lambda _: None, _forward=forward)
        self._model.start()
        self._palace = str(home)
        self._drawers = get_collection(self._palace)

    def load(self, messages):
        """The drawers that `add_drawer` would write, in batches as its miner does."""
        for start in range(0, len(messages), BATCH):
            batch = messages[start : start + BATCH]
            self._drawers.upsert(
                ids=[message["id"] for message in batch],
                documents=[spoken(message) for message in batch],
                metadatas=[
                    _build_drawer_metadata("alice", "chat", message["id"], 0, "bench", spoken(message), None)
                    for message in batch
                ],
            )

    def add(self, message):
        add_drawer(self._drawers, "alice", "chat", spoken(message), message["id"], 0, "bench")

    def search(self, query, limit=10):
        found = search_memories(query, self._palace, n_results=limit)
        if found.get("error"):
            sys.exit(found["error"])
        return [hit["source_file"] for hit in found["results"]]

    def close(self):
        self._model.stop()
