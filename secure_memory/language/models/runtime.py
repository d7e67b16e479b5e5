"""Running an ONNX model. The libraries of the `embeddings` extra are imported only when one is loaded."""

import hashlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from secure_memory.errors import ModelUnavailable
from secure_memory.language.models.shelf import GRAPH, TOKENIZER, Model

# Generous for any language, and a bound on what the tokenizer reads of a huge text.
_CHARACTERS_PER_TOKEN = 12
_FATAL_ONLY = 4
_INPUTS = ("input_ids", "attention_mask", "token_type_ids", "position_ids")
_INPUT_TYPES = {"tensor(int32)": np.int32, "tensor(float)": np.float32, "tensor(bool)": np.bool_}
_POOLINGS: dict[str, Callable[[NDArray[np.float32]], NDArray[np.float32]]] = {
    "mean": lambda rows: rows.mean(axis=0),
    "max": lambda rows: rows.max(axis=0),
    "cls": lambda rows: rows[0],
    "last": lambda rows: rows[-1],
}


def libraries() -> tuple[Any, Any]:
    # onnxruntime reports to its maker unless this is set before it starts.
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    try:
        import onnxruntime
        import tokenizers
    except ImportError:
        raise ModelUnavailable("Models need an extra: pip install 'secure-memory[embeddings]'.") from None
    # The host program may have imported it first.
    onnxruntime.disable_telemetry_events()
    return onnxruntime, tokenizers


def _checked(path: Path, sha256: str) -> bytes:
    data = path.read_bytes()
    if hashlib.sha256(data).hexdigest() != sha256:
        raise ModelUnavailable(f"{path} does not match its checksum.")
    return data


# A longer passage blurs what it says, whatever the model could read.
_LONGEST_PASSAGE = 800


class Network:
    """A graph and its tokenizer, loaded from the very bytes that were checked."""

    def __init__(self, model: Model, folder: Path) -> None:
        onnxruntime, tokenizers = libraries()
        self._model = model
        graph = _checked(folder / GRAPH, model.graph_sha256)
        vocabulary = _checked(folder / TOKENIZER, model.tokenizer_sha256)
        options = onnxruntime.SessionOptions()
        options.log_severity_level = _FATAL_ONLY
        # On the caller's thread alone: no pool spins while idle, takes the host's cores, or is lost in a fork.
        options.intra_op_num_threads = options.inter_op_num_threads = 1
        self._max_characters = model.max_tokens * _CHARACTERS_PER_TOKEN
        try:
            self._tokenizer = tokenizers.Tokenizer.from_str(vocabulary.decode())
            self._tokenizer.padding, self._tokenizer.truncation = None, tokenizers.Truncation(model.max_tokens)
            self._compiled = self._tokenizer.compile()
        except Exception:
            raise ModelUnavailable(f"{TOKENIZER} is not a tokenizer that tokenizers 1.0 or later can read.") from None
        try:
            self._session = onnxruntime.InferenceSession(
                graph, options, providers=["CPUExecutionProvider"], enable_fallback=False
            )
        except Exception:
            raise ModelUnavailable("The model is not an ONNX graph that holds its own weights.") from None
        self._inputs = {wanted.name: _INPUT_TYPES.get(wanted.type, np.int64) for wanted in self._session.get_inputs()}
        if unknown := [name for name in self._inputs if name not in _INPUTS]:
            raise ModelUnavailable(f"The graph needs the input {unknown[0]}, but can only get {', '.join(_INPUTS)}.")
        outputs = [offered.name for offered in self._session.get_outputs()]
        # Such a graph holds every step that follows the transformer too.
        self.is_complete = "sentence_embedding" in outputs
        self._output = "sentence_embedding" if self.is_complete else outputs[0]

    def forget_words(self) -> None:
        self._compiled = None

    def _run(self, *texts: str) -> NDArray[np.float32]:
        """The output for one text or one pair.

        On one thread a batch saves little, and in a batch a quantised model lets each text sway the others.
        """
        cut = [text[: self._max_characters].encode(errors="replace").decode() for text in texts]
        if (compiled := self._compiled) is None:
            compiled = self._compiled = self._tokenizer.compile()
        try:
            # "[SEP]" in a text is text, not a separator.
            tokens = compiled.encode(cut if len(cut) > 1 else cut[0], encode_special_tokens=True)
            positions = np.arange(len(tokens.ids)) + self._model.first_position
            known = dict(zip(_INPUTS, (tokens.ids, tokens.attention_mask, tokens.type_ids, positions), strict=True))
            feed: dict[str, Any] = {name: np.array([known[name]], kind) for name, kind in self._inputs.items()}
            output = np.asarray(self._session.run([self._output], feed)[0][0], np.float32)
        except Exception:
            # The libraries' own messages can quote tokens.
            raise ModelUnavailable("The model cannot run on its tokenizer's output, up to max_tokens long.") from None
        if not np.isfinite(output).all():
            raise ModelUnavailable("The model's output is not a number.")
        return output


class OnnxEmbedder(Network):
    def __init__(self, model: Model, folder: Path) -> None:
        super().__init__(model, folder)
        self.id = model.id
        self.floor, self.baseline = model.floor, model.baseline
        self.passage_chars = min(_LONGEST_PASSAGE, model.max_tokens * 7 // 2)
        self.dimensions = len(self._vector("a"))

    def embed(self, texts: list[str], *, is_query: bool = False) -> NDArray[np.float32]:
        prefix = self._model.query_prefix if is_query else self._model.passage_prefix
        vectors = [self._vector(prefix + text) for text in texts]
        return np.array(vectors, np.float32).reshape(len(texts), self.dimensions)

    def _vector(self, text: str) -> NDArray[np.float32]:
        output = self._run(text)
        if output.ndim == 2:
            output = _POOLINGS[self._model.pooling](output)
        if output.ndim != 1 or len(output) < 2:
            raise ModelUnavailable("The model gives no vectors. If it is a cross-encoder, install it as a reranker.")
        return output / (np.linalg.norm(output) or np.float32(1))


class OnnxChangeModel(Network):
    @property
    def id(self) -> str:
        return self._model.id

    def chances(self, earlier: str, later: str) -> NDArray[np.float32]:
        logits = self._run(earlier, later)
        # With no class for "nothing has changed", every pair would be linked.
        if logits.ndim != 1 or len(logits) <= 3:
            raise ModelUnavailable("The model gives no verdict on a pair of statements, so it is not a change model.")
        odds = np.exp(logits - logits.max())
        return np.asarray(odds[-3:] / odds.sum())


class OnnxReranker(Network):
    def scores(self, query: str, texts: list[str]) -> NDArray[np.float32]:
        query = self._model.query_prefix + query
        return np.array([self._score(query, self._model.passage_prefix + text) for text in texts], np.float32)

    def _score(self, query: str, text: str) -> float:
        logits = np.atleast_1d(self._run(query, text))
        if logits.shape not in ((1,), (2,)):
            raise ModelUnavailable("The model gives no score for a pair of texts, so it is not a reranker.")
        return float(logits[0] if len(logits) == 1 else logits[1] - logits[0])
