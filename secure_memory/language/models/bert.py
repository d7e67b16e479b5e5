"""ONNX graphs from BERT's or DeBERTa's published weights, so that nobody needs torch or a stranger's conversion.

The same weights always give the same bytes, and so the same model id on every machine.
"""

import json
import mmap
from importlib.resources import files
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import NodeProto, TensorProto, helper, numpy_helper

from secure_memory.errors import UnreadableFile
from secure_memory.language.models.hub import CHANGE

_SUPPORTED = {"model_type": "bert", "hidden_act": "gelu", "position_embedding_type": "absolute", "is_decoder": False}
_FLOATS = {"F32": "<f4", "F16": "<f2"}
# The operators that onnxruntime adds to the standard.
_RUNTIME = "com.microsoft"
_SPAN = CHANGE.manifest.max_tokens


def graph(weights: Path, config: dict[str, Any]) -> bytes:
    """A graph for one text without padding. It gives a classifier's logits, or else a vector for each token."""
    for setting, supported in _SUPPORTED.items():
        if config.get(setting, supported) != supported:
            raise UnreadableFile(f"Export this model to ONNX first: the {setting} in config.json is not {supported}.")
    try:
        return _Builder(_tensors_in(weights), config).serialised()
    except (KeyError, ValueError, TypeError, AttributeError, ZeroDivisionError):
        raise UnreadableFile(f"{weights} does not hold the F32 or F16 weights that config.json describes.") from None


def _tensors_in(path: Path) -> dict[str, NDArray[Any]]:
    with path.open("rb") as file:
        data = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    start = 8 + int.from_bytes(data[:8], "little")
    return {
        name.removeprefix("bert."): np.frombuffer(
            data[start:][slice(*entry["data_offsets"])], _FLOATS[entry["dtype"]]
        ).reshape(entry["shape"])
        for name, entry in json.loads(bytes(data[8:start])).items()
        if entry.get("dtype") in _FLOATS
    }


def _quantised(matrix: NDArray[Any], bits: int) -> tuple[NDArray[np.int8], NDArray[np.float32]]:
    """Each row as bytes and a scale, which takes a quarter of the memory."""
    scales = np.maximum(matrix.max(axis=1), -matrix.min(axis=1)).astype(np.float32).clip(1e-12)
    scales /= 2 ** (bits - 1) - 1
    scaled = matrix / scales[:, None]
    return np.rint(scaled, out=scaled).astype(np.int8), scales


class _Builder:
    def __init__(self, tensors: dict[str, NDArray[Any]], config: dict[str, Any]) -> None:
        self._tensors, self._config = tensors, config
        self._nodes: list[NodeProto] = []
        self._constants: list[TensorProto] = []

    def serialised(self) -> bytes:
        hidden = self._embeddings()
        for number in range(self._config["num_hidden_layers"]):
            hidden = self._layer(hidden, f"encoder.layer.{number}")
        hidden = self._head(hidden)
        inputs = [
            helper.make_tensor_value_info(name, TensorProto.INT64, [1, "tokens"])
            for name in ("input_ids", "token_type_ids", "position_ids")
        ]
        output = helper.make_tensor_value_info(hidden, TensorProto.FLOAT, None)
        whole = helper.make_graph(self._nodes, "bert", inputs, [output], self._constants)
        operators = [helper.make_opsetid("", 20), helper.make_opsetid(_RUNTIME, 1)]
        model = helper.make_model(whole, ir_version=9, opset_imports=operators)
        return bytes(model.SerializeToString(deterministic=True))

    def _head(self, hidden: str) -> str:
        if "classifier.weight" not in self._tensors:
            return hidden
        first = self._op("Gather", hidden, np.int64(0), axis=1)
        return self._linear(self._op("Tanh", self._linear(first, "pooler.dense")), "classifier")

    def _words(self) -> str:
        rows, scales = _quantised(self._tensors["embeddings.word_embeddings.weight"], bits=8)
        words = self._op("Cast", self._op("Gather", rows, "input_ids"), to=TensorProto.FLOAT)
        return self._op("Mul", words, self._op("Gather", scales[:, None], "input_ids"))

    def _embeddings(self) -> str:
        words = self._words()
        types = self._op("Gather", self._floats("embeddings.token_type_embeddings.weight"), "token_type_ids")
        places = self._op("Gather", self._floats("embeddings.position_embeddings.weight"), "position_ids")
        return self._normalised_sum(self._op("Add", words, types), places, "embeddings")

    def _layer(self, hidden: str, name: str) -> str:
        attended = self._linear(self._attention(hidden, f"{name}.attention.self"), f"{name}.attention.output.dense")
        hidden = self._normalised_sum(attended, hidden, f"{name}.attention.output")
        wide = self._op("Gelu", self._linear(hidden, f"{name}.intermediate.dense"))
        return self._normalised_sum(self._linear(wide, f"{name}.output.dense"), hidden, f"{name}.output")

    def _attention(self, hidden: str, name: str) -> str:
        # The order of the nodes is part of a model's id, and stores are embedded again under another.
        query, key = self._by_head(hidden, f"{name}.query"), self._by_head(hidden, f"{name}.key", (0, 2, 3, 1))
        width = self._config["hidden_size"] // self._config["num_attention_heads"]
        return self._mixed(self._op("MatMul", query, key), width**-0.5, hidden, f"{name}.value")

    def _by_head(self, hidden: str, name: str, order: tuple[int, ...] = (0, 2, 1, 3)) -> str:
        heads, size = self._config["num_attention_heads"], self._config["hidden_size"]
        split = self._op("Reshape", self._linear(hidden, name), (1, -1, heads, size // heads))
        return self._op("Transpose", split, perm=order)

    def _mixed(self, scores: str, scale: float, hidden: str, name: str) -> str:
        shares = self._op("Softmax", self._op("Mul", scores, np.float32(scale)))
        mixed = self._op("MatMul", shares, self._by_head(hidden, name))
        return self._op(
            "Reshape", self._op("Transpose", mixed, perm=(0, 2, 1, 3)), (1, -1, self._config["hidden_size"])
        )

    def _linear(self, values: str, name: str) -> str:
        # With 8 bits, sums overflow on x86 processors that lack VNNI, and the result is worse than with 7.
        rows, scales = _quantised(self._tensors[f"{name}.weight"], bits=7)
        product = self._op("DynamicQuantizeMatMul", values, rows.T, scales, domain=_RUNTIME)
        return self._op("Add", product, self._floats(f"{name}.bias"))

    def _normalised_sum(self, one: str, other: str, name: str) -> str:
        return self._normalised(self._op("Add", one, other), name)

    def _normalised(self, values: str, name: str) -> str:
        scale, bias = (self._floats(f"{name}.LayerNorm.{part}") for part in ("weight", "bias"))
        epsilon = float(self._config.get("layer_norm_eps", 1e-12))
        return self._op("LayerNormalization", values, scale, bias, epsilon=epsilon)

    def _floats(self, name: str) -> NDArray[np.float32]:
        return self._tensors[name].astype(np.float32)

    def _op(self, kind: str, *inputs: Any, **attributes: Any) -> str:
        """Add a node and return the name of its output. An input is such a name, or a constant."""
        names = [each if isinstance(each, str) else self._constant(each) for each in inputs]
        self._nodes.append(helper.make_node(kind, names, [output := f"node{len(self._nodes)}"], **attributes))
        return output

    def _constant(self, value: Any) -> str:
        self._constants.append(numpy_helper.from_array(np.asarray(value), name := f"constant{len(self._constants)}"))
        return name


def change_graph(weights: Path, config: dict[str, Any]) -> bytes:
    """The change model's graph: a DeBERTa's published weights, with our adapter added to them and our head on top."""
    tensors = {name.removeprefix("deberta."): values for name, values in _tensors_in(weights).items()}
    with files(__package__).joinpath("change.npz").open("rb") as file:
        ours = {name.removeprefix("deberta."): values.astype("f4") for name, values in np.load(file).items()}
    for name in [name.removesuffix(".up") for name in ours if name.endswith(".up")]:
        tensors[f"{name}.weight"] = tensors[f"{name}.weight"] + ours[f"{name}.up"] @ ours[f"{name}.down"]
    return _DebertaBuilder(tensors | ours, config).serialised()


class _DebertaBuilder(_Builder):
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
            weight, bias = (self._floats(f"{name}.{part}_proj.{kind}") for kind in ("weight", "bias"))
            table = self._table @ weight.T + bias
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
