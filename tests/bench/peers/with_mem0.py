"""mem0 with no LLM (`infer=False`), its default local Qdrant, and its BM25."""

import hashlib
import logging
import sys
import uuid
from importlib.metadata import version
from pathlib import Path
from types import SimpleNamespace

from fastembed import SparseTextEmbedding
from mem0 import Memory
from mem0.utils.lemmatization import lemmatize_for_bm25
from minilm import MiniLM, spoken
from minilm import cached_embeddings as cached_embeddings

# It warns at every start that its optional spaCy is absent, which `about` says once.
logging.getLogger("mem0.utils.spacy_models").setLevel(logging.ERROR)


def _stop_words():
    """The folder with the one file that mem0's BM25 takes from the hub, settled once for an environment."""
    folder = Path(sys.prefix, "bm25")
    if not (folder / "origin").exists():
        from bm25s.stopwords import STOPWORDS_EN_PLUS
        from huggingface_hub import hf_hub_download

        folder.mkdir(exist_ok=True)
        try:
            hf_hub_download("Qdrant/bm25", "english.txt", local_dir=folder)
            origin = "its own stop words"
        except Exception as error:
            (folder / "english.txt").write_text("\n".join(STOPWORDS_EN_PLUS))
            origin = f"the stop words of bm25s, as the hub did not serve Qdrant/bm25 ({type(error).__name__})"
        (folder / "origin").write_text(origin)
    return folder


class Store:
    def __init__(self, home, job):
        home.mkdir(exist_ok=True)
        # It builds its OpenAI clients in any case. Neither is ever called.
        unused = {"provider": "openai", "config": {"api_key": "unused"}}
        qdrant = {"path": str(home / "qdrant"), "embedding_model_dims": 384, "on_disk": True}
        self._memory = Memory.from_config(
            {
                "llm": unused,
                "embedder": unused,
                "vector_store": {"provider": "qdrant", "config": qdrant},
                "history_db_path": str(home / "history.db"),
            }
        )
        model, folder = MiniLM(job), _stop_words()
        self._memory.llm = None
        self._memory.embedding_model = SimpleNamespace(embed=lambda text, *_, **__: model.vector(text).tolist())
        self._memory.vector_store._bm25_encoder = SparseTextEmbedding("Qdrant/bm25", specific_model_path=str(folder))
        self.about = f"mem0ai {version('mem0ai')} without its spaCy extra; BM25 with {(folder / 'origin').read_text()}"

    def load(self, messages):
        """The points that `add` would write, in one call and without its history."""
        texts, store = [spoken(message) for message in messages], self._memory.vector_store
        payloads = [
            {"user_id": "alice", "role": message["role"], "message_id": message["id"], "data": text}
            | {"created_at": message["at"], "updated_at": message["at"], "text_lemmatized": lemmatize_for_bm25(text)}
            | {"hash": hashlib.md5(text.encode()).hexdigest()}
            for message, text in zip(messages, texts, strict=True)
        ]
        vectors = [self._memory.embedding_model.embed(text) for text in texts]
        store.insert(vectors=vectors, ids=[str(uuid.uuid4()) for _ in texts], payloads=payloads)
        # mem0 goes on quietly without BM25, which would flatter us.
        if not store.keyword_search(query=" ".join(texts[:5]), top_k=1, filters={"user_id": "alice"}):
            sys.exit("mem0's BM25 is not working.")

    def add(self, message):
        said = {"role": message["role"], "content": spoken(message)}
        self._memory.add([said], user_id="alice", metadata={"message_id": message["id"]}, infer=False)

    def search(self, query, limit=10):
        found = self._memory.search(query, top_k=limit, filters={"user_id": "alice"})
        return [hit["metadata"]["message_id"] for hit in found["results"]]

    def close(self):
        self._memory.vector_store.client.close()
