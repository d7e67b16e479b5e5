import json

import numpy as np
import pytest
from language.models.model_support import EMBEDDER, WORDS, tiny_model

from secure_memory.errors import UnreadableFile
from secure_memory.language import models

POOLING, USAGE, SENTENCES = "1_Pooling/config.json", "config_sentence_transformers.json", "sentence_bert_config.json"
DENSE = {"modules.json": [{"type": f"sentence_transformers.models.{name}"} for name in ("Transformer", "Dense")]}
BERT = {"model_type": "bert", "hidden_size": 4, "num_attention_heads": 2, "num_hidden_layers": 2}


def published(folder, declared, graph=EMBEDDER, **manifest):
    tiny_model(folder, graph, **manifest)
    for name, content in declared.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(content))
    return folder


def words_in(text, is_query=False):
    """The tokens that the installed model pooled."""
    vector = models.embedder().embed([text], is_query=is_query)[0]
    counts = np.rint(vector / vector[vector > 0].min()).astype(int)
    return " ".join(np.repeat(WORDS, counts))


@pytest.mark.parametrize(
    ("declared", "pooled"),
    [
        ({POOLING: {"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}}, "[CLS]"),
        ({POOLING: {"pooling_mode_lasttoken": True}}, "[SEP]"),
        ({POOLING: {"pooling_mode_max_tokens": True}}, "[CLS] [SEP] cat"),
        ({POOLING: {"pooling_mode_mean_sqrt_len_tokens": True}}, "[CLS] [SEP] cat cat"),
        ({"modules.json": [{"type": "a.Pooling", "path": "p"}], "p/config.json": {"pooling_mode": "cls"}}, "[CLS]"),
        ({POOLING: {"pooling_mode": "cls"}, "manifest.json": {"pooling": "last"}}, "[SEP]"),
    ],
)
def test_the_folder_s_pooling_holds(home, tmp_path, declared, pooled):
    models.install(published(tmp_path / "tiny", declared))
    assert words_in("cat cat") == pooled


@pytest.mark.parametrize(
    ("usage", "query", "passage"),
    [
        ({"prompts": {"query": "query ", "document": "passage "}}, " query", " passage"),
        ({"prompts": {"query": "query ", "document": "", "clustering": "tax "}}, " query", ""),
        ({"prompts": {"any": "tax "}, "default_prompt_name": "any"}, " tax", " tax"),
    ],
)
def test_the_folder_s_prompts_hold(home, tmp_path, usage, query, passage):
    models.install(published(tmp_path / "tiny", {USAGE: usage}))
    assert (words_in("", is_query=True), words_in("")) == ("[CLS] [SEP]" + query, "[CLS] [SEP]" + passage)


@pytest.mark.parametrize(
    ("declared", "tokens"),
    [
        ({SENTENCES: {"max_seq_length": 10}, "tokenizer_config.json": {"model_max_length": 512}}, 10),
        ({"tokenizer_config.json": {"model_max_length": 512}}, 512),
        ({"tokenizer_config.json": {"model_max_length": 10**30}}, 256),
        ({"config.json": {"model_type": "roberta", "max_position_embeddings": 66}}, 64),
        ({SENTENCES: {"max_seq_length": 32768}}, 2048),
    ],
)
def test_the_folder_s_maximum_length_holds(home, tmp_path, declared, tokens):
    models.install(published(tmp_path / "tiny", declared))
    assert len(words_in("cat " * 3000).split()) == tokens


def test_the_folder_s_lower_case_holds(home, tmp_path):
    models.install(published(tmp_path / "tiny", {SENTENCES: {"do_lower_case": True}}))
    assert words_in("CAT") == "[CLS] [SEP] cat"


def test_an_onnx_folder_has_the_settings_of_its_repository(home, tmp_path):
    published(tmp_path / "tiny", {"modules.json": [], POOLING: {"pooling_mode": "cls"}})
    assert models.install(tiny_model(tmp_path / "tiny" / "onnx")).pooling == "cls"


@pytest.mark.parametrize(("model_type", "positions"), [("bert", [0, 1, 2]), ("xlm-roberta", [2, 3, 4])])
def test_a_graph_gets_its_positions_in_the_type_that_it_takes(home, tmp_path, model_type, positions):
    graph = "(int64[1, N] input_ids, int32[1, N] position_ids) => (float[1, N, D] out) {"
    graph += "out = Gather(table, position_ids) }"
    folder = tiny_model(tmp_path / "tiny", graph, table=np.eye(300))
    (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
    models.install(folder)
    assert np.flatnonzero(models.embedder().embed(["cat"])[0]).tolist() == positions


@pytest.mark.parametrize(
    ("declared", "cause"),
    [
        (DENSE, "a Dense module"),
        ({POOLING: {"pooling_mode_weightedmean_tokens": True}}, "weightedmean pooling"),
        ({POOLING: {"pooling_mode": ["cls", "mean"]}}, "cls and mean pooling"),
        ({POOLING: {"include_prompt": False}, USAGE: {"prompts": {"query": "query "}}}, "leaves out the prompt"),
        ({USAGE: {"similarity_fn_name": "dot"}}, "by dot"),
        ({USAGE: {"prompts": ["query"]}}, f"{USAGE}: prompts"),
        ({"modules.json": {}}, "modules.json"),
        ({SENTENCES: {"max_seq_length": 2}}, "max_tokens"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(home, tmp_path, declared, cause):
    with pytest.raises(UnreadableFile, match=cause):
        models.install(published(tmp_path / "tiny", declared))
    assert models.installed() == []


def test_an_unknown_input_is_refused_by_name(home, tmp_path):
    with pytest.raises(UnreadableFile, match="needs the input task_id"):
        models.install(tiny_model(tmp_path / "tiny", EMBEDDER.replace("input_ids) =>", "input_ids, int64 task_id) =>")))


def test_a_graph_that_holds_its_dense_module_is_taken(home, tmp_path):
    graph = "(int64[1, N] input_ids) => (float[1, N, D] hidden, float[1, D] sentence_embedding) {"
    graph += "hidden = Gather(table, input_ids) sentence_embedding = ReduceMax<axes = [1], keepdims = 0>(hidden) }"
    models.install(published(tmp_path / "tiny", DENSE, graph))
    assert words_in("cat cat") == "[CLS] [SEP] cat"


def tiny_bert(folder, **config):
    """A folder with the weights of a BERT model, and no graph."""
    shapes = {f"embeddings.{name}_embeddings.weight": (8, 4) for name in ("word", "position", "token_type")}
    parts = {"embeddings.LayerNorm": (4,)}
    for layer in ("encoder.layer.0", "encoder.layer.1"):
        parts |= {f"{layer}.attention.{name}": (4, 4) for name in ("self.query", "self.key", "self.value")}
        parts |= {f"{layer}.attention.output.dense": (4, 4), f"{layer}.attention.output.LayerNorm": (4,)}
        parts |= {f"{layer}.intermediate.dense": (6, 4), f"{layer}.output.dense": (4, 6)}
        parts |= {f"{layer}.output.LayerNorm": (4,)}
    for name, shape in parts.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    header, data = {}, b""
    for name, shape in shapes.items():
        values = np.sin((np.arange(np.prod(shape)) + len(data)) ** 2) / 2 + name.endswith("LayerNorm.weight")
        header[name] = {"dtype": "F32", "shape": shape, "data_offsets": [len(data), len(data) + 4 * len(values)]}
        data += values.astype("<f4").tobytes()
    published(folder, {"config.json": BERT | {"max_position_embeddings": 8} | config})
    (folder / "model.onnx").unlink()
    described = json.dumps(header).encode()
    (folder / "model.safetensors").write_bytes(len(described).to_bytes(8, "little") + described + data)
    return folder


def test_a_graph_built_from_weights_gives_the_vectors_that_torch_does(home, tmp_path):
    models.install(tiny_bert(tmp_path / "bert"))
    by_torch = [[-0.503, 0.25, -0.827, -0.039], [-0.477, 0.242, -0.845, -0.018]]
    assert models.embedder().embed(["cat dog tax", "query"]) == pytest.approx(np.array(by_torch), abs=0.01)


@pytest.mark.parametrize(
    ("config", "cut", "cause"),
    [
        ({"model_type": "mpnet"}, None, "model_type"),
        ({"hidden_act": "relu"}, None, "hidden_act"),
        ({"num_hidden_layers": 3}, None, "does not hold"),
        ({}, -4, "does not hold"),
        ({}, 0, "does not hold"),
    ],
)
def test_other_weights_are_refused(home, tmp_path, config, cut, cause):
    weights = tiny_bert(tmp_path / "bert", **config) / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:cut])
    with pytest.raises(UnreadableFile, match=cause):
        models.install(weights.parent)
