"""The change model's graph: a DeBERTa's published weights, with our adapter added to them and our head on top."""

from importlib.resources import files
from pathlib import Path
from typing import Any

import numpy as np

from secure_memory.language.models import bert
from secure_memory.language.models.hub import CHANGE

_SPAN = CHANGE.manifest.max_tokens


def graph(weights: Path, config: dict[str, Any]) -> bytes:
    tensors = {name.removeprefix("deberta."): values for name, values in bert.tensors_in(weights).items()}
    with files(__package__).joinpath("change.npz").open("rb") as file:
        ours = {name.removeprefix("deberta."): values.astype("f4") for name, values in np.load(file).items()}
    for name in [name.removesuffix(".up") for name in ours if name.endswith(".up")]:
        tensors[f"{name}.weight"] = tensors[f"{name}.weight"] + ours[f"{name}.up"] @ ours[f"{name}.down"]
    return _Builder(tensors | ours, config).serialised()


class _Builder(bert.Builder):
    """Where BERT adds positions to the words, DeBERTa adds the tokens' distances to each layer's attention."""

    def _embeddings(self) -> str:
        count = self._op("Shape", "position_ids", start=1)
        self._reach = self._op("Sub", (_SPAN,), count), self._op("Add", (_SPAN,), count)
        distances = self._op("Sub", self._op("Transpose", "position_ids"), "position_ids")
        shape = self._op("Concat", (1, self._config["num_attention_heads"]), count, count, axis=0)
        self._distances = [
            self._op("Expand", self._op("Add", signed, count), shape)
            for signed in (distances, self._op("Neg", distances))
        ]
        table = self._floats("encoder.rel_embeddings.weight")[self._config["position_buckets"] - _SPAN :][: 2 * _SPAN]
        table = (table - table.mean(1, keepdims=True)) / table.std(1, keepdims=True)
        self._table = table * self._floats("encoder.LayerNorm.weight") + self._floats("encoder.LayerNorm.bias")
        return self._normalised(self._words(), "embeddings")

    def _attention(self, hidden: str, name: str) -> str:
        heads, size = self._config["num_attention_heads"], self._config["hidden_size"]
        query, key = (self._by_head(hidden, f"{name}.{part}_proj") for part in ("query", "key"))

        def by_distance(content: str, part: str, distances: str) -> str:
            table = self._table @ self._floats(f"{name}.{part}_proj.weight").T + self._floats(
                f"{name}.{part}_proj.bias"
            )
            near = self._op("Slice", table.reshape(-1, heads, size // heads).transpose(1, 2, 0), *self._reach, (2,))
            return self._op("GatherElements", self._op("MatMul", content, near), distances, axis=3)

        scores = self._op("MatMul", query, self._turned(key))
        scores = self._op("Add", scores, by_distance(query, "key", self._distances[0]))
        scores = self._op("Add", scores, self._turned(by_distance(key, "query", self._distances[1])))
        return self._mixed(scores, (3 * size // heads) ** -0.5, hidden, f"{name}.value_proj")

    def _turned(self, values: str) -> str:
        return self._op("Transpose", values, perm=(0, 1, 3, 2))

    def _head(self, hidden: str) -> str:
        first, mean = self._op("Gather", hidden, np.int64(0), axis=1), self._op("ReduceMean", hidden, (1,), keepdims=0)
        both = self._op("Concat", first, mean, axis=1)
        return self._op("Gemm", both, self._floats("head.weight"), self._floats("head.bias"), transB=1)
