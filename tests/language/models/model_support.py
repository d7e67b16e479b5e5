"""Models for tests: the real ones, and tiny ones whose answers can be worked out by hand.

From any test file: `from models.model_support import use_minilm`.
"""

import json
import os
import tempfile
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from onnx import numpy_helper, parser
from support import require

from secure_memory._base import files
from secure_memory.errors import ModelUnavailable
from secure_memory.language import models

WORDS = ["[UNK]", "[CLS]", "[SEP]", "cat", "dog", "tax", "query", "passage"]

# The vector of a token is its row of the table.
EMBEDDER = "(int64[1, N] input_ids) => (float[1, N, D] hidden) { hidden = Gather(table, input_ids) }"
# The score is the number of pairs of equal tokens, one in the query and one in the text.
RERANKER = """(int64[1, N] input_ids, int64[1, N] token_type_ids) => (float[1, 1] logits) {
    tokens = Gather(table, input_ids)
    is_text = Cast<to = 1>(token_type_ids)
    one = Constant<value_float = 1.0>()
    is_query = Sub(one, is_text)
    text = MatMul(is_text, tokens)
    query = MatMul(is_query, tokens)
    logits = Einsum<equation = "bij,bkj->bi">(query, text)
}"""


@cache
def _downloaded(name, role):
    home = Path(tempfile.gettempdir(), f"secure-memory-test-models-{os.getuid()}-{name}-{role}")
    home.mkdir(mode=0o700, exist_ok=True)
    with pytest.MonkeyPatch.context() as patch, files.Lock(home / "download.lock"):
        patch.setenv("SECURE_MEMORY_MODELS", str(home))
        try:
            if not any((model.folder / "model.onnx").exists() for model in models.installed()):
                models.install(name=name, reranker=role == "reranker")
        except ModelUnavailable as error:
            if "The model hub" not in str(error):
                raise
            return home, str(error)
    return home, None


def use_real(monkeypatch, name, role="embedder"):
    """Make a model from the hub the installed one, and return its directory. Tests share it, so change nothing."""
    home, failure = _downloaded(name, role)
    require(not failure, failure)
    monkeypatch.setenv("SECURE_MEMORY_MODELS", str(home))
    return home


def use_minilm(monkeypatch):
    return use_real(monkeypatch, "english")


def tiny_model(folder, graph=EMBEDDER, table=None, **manifest):
    """Write a folder for `install`, in which each of WORDS has an axis of its own."""
    folder.mkdir(parents=True, exist_ok=True)
    model = parser.parse_model(f'<ir_version: 8, opset_import: ["" : 17]> tiny {graph}')
    table = np.eye(len(WORDS)) if table is None else table
    model.graph.initializer.append(numpy_helper.from_array(table.astype(np.float32), "table"))
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    pieces = {"type": "WordPiece", "vocab": {word: number for number, word in enumerate(WORDS)}, "unk_token": "[UNK]"}
    tokenizer = {
        "version": "1.0",
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "post_processor": {"type": "BertProcessing", "sep": ["[SEP]", 2], "cls": ["[CLS]", 1]},
        "model": pieces | {"continuing_subword_prefix": "##", "max_input_chars_per_word": 100},
    }
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    if manifest:
        (folder / "manifest.json").write_text(json.dumps(manifest))
    return folder
