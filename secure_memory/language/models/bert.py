"""An ONNX graph from a BERT model's published weights, so that nobody needs torch or a stranger's conversion.

The same weights always give the same bytes, and so the same model id on every machine.
"""

import json
import mmap
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import NodeProto, TensorProto, helper, numpy_helper

from secure_memory.errors import UnreadableFile

_SUPPORTED = {"model_type": "bert", "hidden_act": "gelu", "position_embedding_type": "absolute", "is_decoder": False}
_FLOATS = {"F32": "<f4", "F16": "<f2"}
# The operators that onnxruntime adds to the standard.
_RUNTIME = "com.microsoft"


def graph(weights: Path, config: dict[str, Any]) -> bytes:
    """A graph for one text without padding. It gives a classifier's logits, or else a vector for each token."""
    for setting, supported in _SUPPORTED.items():
        if config.get(setting, supported) != supported:
            raise UnreadableFile(f"Export this model to ONNX first: the {setting} in config.json is not {supported}.")
    try:
        return Builder(tensors_in(weights), config).serialised()
    except (KeyError, ValueError, TypeError, AttributeError, ZeroDivisionError):
        raise UnreadableFile(f"{weights} does not hold the F32 or F16 weights that config.json describes.") from None


def tensors_in(path: Path) -> dict[str, NDArray[Any]]:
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


class Builder:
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
