"""Local models that turn text into vectors, rank it, and tell what has changed. Only `install` uses the network."""

import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Generic, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from secure_memory.errors import ModelUnavailable
from secure_memory.language.models import shelf
from secure_memory.language.models.installing import install, remove
from secure_memory.language.models.runtime import Network, OnnxChangeModel, OnnxEmbedder, OnnxReranker
from secure_memory.language.models.shelf import Model, Role, installed

__all__ = [
    "ChangeModel",
    "Embedder",
    "Model",
    "Reranker",
    "change_model",
    "embedder",
    "forget_words",
    "install",
    "installed",
    "remove",
    "reranker",
]

Loaded = TypeVar("Loaded", bound=Network)


class Embedder(Protocol):
    id: str
    """Changes whenever the vectors would."""
    dimensions: int
    floor: float
    """The cosine below which a match is noise."""
    baseline: float
    """The typical cosine between a query and an unrelated text."""
    passage_chars: int
    """How long a text it can take in whole."""

    def embed(self, texts: list[str], *, is_query: bool = False) -> NDArray[np.float32]:
        """A row of length 1 for the beginning of each text, which does not depend on the other texts."""


class Reranker(Protocol):
    def scores(self, query: str, texts: list[str]) -> NDArray[np.float32]:
        """How well each text answers the query: higher is better, on the model's own scale."""


class ChangeModel(Protocol):
    @property
    def id(self) -> str: ...

    def chances(self, earlier: str, later: str) -> NDArray[np.float32]:
        """How likely the later statement is to replace, end and correct the earlier."""


class _Current(Generic[Loaded]):
    """The model that is installed for one role, loaded again only when its record is replaced."""

    def __init__(self, role: Role, load: Callable[[Model, Path], Loaded]) -> None:
        self._role = role
        self._load = load
        self._known: tuple[object, Loaded | ModelUnavailable | None] = (None, None)
        self._renew_lock()
        os.register_at_fork(after_in_child=self._renew_lock)

    def _renew_lock(self) -> None:
        self._lock = threading.Lock()

    def get(self) -> Loaded | None:
        stamp, outcome = self._known
        if stamp != shelf.stamp(self._role):
            with self._lock:
                stamp, outcome = self._known = self._refreshed()
        if isinstance(outcome, ModelUnavailable):
            raise ModelUnavailable(str(outcome))
        return outcome

    def forget_words(self) -> None:
        if isinstance(loaded := self._known[1], Network):
            loaded.forget_words()

    def _refreshed(self) -> tuple[object, Loaded | ModelUnavailable | None]:
        while (stamp := shelf.stamp(self._role)) != self._known[0]:
            try:
                model = shelf.read(self._role)
                return stamp, self._load(model, model.folder) if model else None
            except ModelUnavailable as error:
                return stamp, error
            except OSError as error:
                # An install may have replaced the files just now. Other refusals can pass, so they are not remembered.
                if stamp == shelf.stamp(self._role):
                    raise shelf.unreadable(error) from None
        return self._known


_embedder = _Current("embedder", OnnxEmbedder)
_reranker = _Current("reranker", OnnxReranker)
_change_model = _Current("change", OnnxChangeModel)


def embedder() -> Embedder | None:
    """The installed embedding model, if any. Raises ModelUnavailable if it cannot be used."""
    return _embedder.get()


def reranker() -> Reranker | None:
    """The installed cross-encoder, if any. Raises ModelUnavailable if it cannot be used."""
    return _reranker.get()


def change_model() -> ChangeModel | None:
    """The installed model of change, if any. Raises ModelUnavailable if it cannot be used."""
    return _change_model.get()


def forget_words() -> None:
    """Drop the tokenizers' tables of recent words, which the library cannot switch off. For every erasure.

    This loads nothing and costs nothing now; the next text waits for its tokenizer to be compiled again.
    """
    _embedder.forget_words()
    _reranker.forget_words()
    _change_model.forget_words()
