"""Installing the change model, with a tiny random DeBERTa in the place of the pinned one."""

import json
import shutil

import numpy as np
import pytest
from language.models.model_support import RERANKER, WORDS, tiny_model
from moves import NEW, OLD
from support import said

from secure_memory.cli import main
from secure_memory.errors import ModelUnavailable, UnreadableFile
from secure_memory.language import models
from secure_memory.language.models import bert, shelf
from secure_memory.language.models.hub import CHANGE, DEFAULT

CONFIG = {"model_type": "deberta-v2", "hidden_size": 4, "num_attention_heads": 2, "num_hidden_layers": 1}
FILES = [name for name, _, _ in CHANGE.files]
LAYER = "encoder.layer.0"


@pytest.fixture
def publisher(home, tmp_path, monkeypatch):
    """Its folder has a graph of its own, as the real one has. With our head, every pair is a replacement."""
    folder, random = tiny_model(tmp_path / "publisher"), np.random.default_rng(0)
    (folder / "onnx").mkdir()
    (folder / "model.onnx").rename(folder / "onnx" / "model.onnx")
    (folder / "config.json").write_text(json.dumps(CONFIG | {"position_buckets": 256}))
    linear = [f"attention.self.{part}_proj" for part in ("query", "key", "value")]
    linear += ["attention.output.dense", "intermediate.dense", "output.dense"]
    norms = ["embeddings", "encoder", f"{LAYER}.attention.output", f"{LAYER}.output"]
    parts = {f"{LAYER}.{name}": (4, 4) for name in linear} | {f"{name}.LayerNorm": (4,) for name in norms}
    shapes = {"embeddings.word_embeddings.weight": (len(WORDS), 4), "encoder.rel_embeddings.weight": (512, 4)}
    for name, shape in parts.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": (4,)}
    header, data = {}, b""
    for name, shape in shapes.items():
        values = random.normal(size=shape).astype("<f4").tobytes()
        header[f"deberta.{name}"] = {"dtype": "F32", "shape": shape, "data_offsets": [len(data), len(data + values)]}
        data += values
    described = json.dumps(header).encode()
    (folder / "model.safetensors").write_bytes(len(described).to_bytes(8, "little") + described + data)
    adapter = {
        f"deberta.{LAYER}.output.dense.up": np.ones((4, 1)),
        f"deberta.{LAYER}.output.dense.down": np.ones((1, 4)),
    }
    head = {"head.weight": random.normal(size=(4, 8)) / 100, "head.bias": np.array([0, 9, 0, 0])}
    np.savez(tmp_path / "change.npz", **adapter, **head)
    monkeypatch.setattr(bert, "files", lambda _: tmp_path)
    pins = [(name, (folder / name).stat().st_size, shelf.sha256(folder / name)) for name in FILES]
    monkeypatch.setitem(vars(CHANGE), "files", pins)
    return folder


@pytest.fixture
def run(capfd, tmp_path, monkeypatch):
    def run(*words, exits=0):
        assert main([*map(str, words), "--json"]) == exits
        return json.loads(capfd.readouterr().out)

    for name in ("SECURE_MEMORY_VAULT", "SECURE_MEMORY_KEYRING"):
        monkeypatch.delenv(name, raising=False)
    return run


def roles():
    return [model.role for model in models.installed()]


def test_with_no_argument_both_defaults_are_installed(minilm_folder, publisher, hub, capfd):
    hub.files = {name: (publisher / name).read_bytes() for name in FILES}
    hub.files |= {f"{DEFAULT.name}/tokenizer.json": (minilm_folder / "tokenizer.json").read_bytes()}
    hub.files |= {"model_quantized.onnx": (minilm_folder / "model.onnx").read_bytes()}
    assert main(["model", "install"]) == 0
    assert roles() == ["embedder", "change"]
    printed = capfd.readouterr().out
    assert DEFAULT.name in printed and CHANGE.manifest.name in printed


def test_by_name_it_comes_alone_and_a_bad_download_leaves_it(publisher, hub):
    hub.files = {name: (publisher / name).read_bytes() for name in FILES}
    model = models.install(name="change")
    assert all(f"/resolve/{CHANGE.revision}/" in path for path in hub.asked)
    hub.files["model.safetensors"] = b"junk"
    with pytest.raises(ModelUnavailable, match="pinned checksum"):
        models.install(name="change")
    assert models.installed() == [model]


def test_the_publishers_folder_and_a_copy_of_the_installed_one_give_the_same_model(publisher, tmp_path, monkeypatch):
    model = models.install(publisher)
    chances, carried = models.change_model().chances("cat", "dog " * 500), model.folder
    assert chances == pytest.approx([1, 0, 0], abs=0.01)
    monkeypatch.setenv("SECURE_MEMORY_MODELS", str(tmp_path / "elsewhere"))
    assert [models.install(carried)] == models.installed() == [model]


@pytest.mark.parametrize("damage", ["missing", "cut", "flipped"])
@pytest.mark.parametrize("name", FILES)
def test_a_damaged_publishers_folder_is_refused_and_the_present_model_stays(publisher, name, damage):
    model, data = models.install(publisher), (path := publisher / name).read_bytes()
    path.unlink() if damage == "missing" else path.write_bytes(data[:-1] + b"?" * (damage == "flipped"))
    with pytest.raises(UnreadableFile, match=f"{name} is not that of"):
        models.install(publisher)
    assert (models.installed(), models.change_model().id) == ([model], model.id)


@pytest.mark.parametrize(
    ("name", "is_another", "cause"),
    [
        ("model.onnx", False, "not an ONNX graph"),
        ("model.onnx", True, "not a change"),
        ("tokenizer.json", False, "not that"),
    ],
)
def test_a_wrong_copy_is_refused_and_the_present_model_stays(publisher, tmp_path, name, is_another, cause):
    model = models.install(publisher)
    copy, other = shutil.copytree(model.folder, tmp_path / "copy"), tiny_model(tmp_path / "other", RERANKER)
    (copy / name).write_bytes((other / name).read_bytes() if is_another else b"junk")
    with pytest.raises(UnreadableFile, match=cause):
        models.install(copy)
    assert (models.installed(), models.change_model().id) == ([model], model.id)


@pytest.mark.parametrize("state", ["working", "missing", "broken", "lost", "unreadable"])
def test_flush_and_recall_work_whatever_the_state_of_the_model(publisher, home, memory, state):
    graph = models.install(publisher).folder / "model.onnx"
    {
        "working": lambda: None,
        "missing": lambda: models.remove(change=True),
        "broken": lambda: graph.write_text("junk"),
        "lost": graph.unlink,
        "unreadable": lambda: (home / "change.json").write_text("{"),
    }[state]()
    memory.add_many("s1", [said(OLD), said(f"{OLD} no more. {NEW}")])
    memory.flush()
    assert OLD in [hit.text for hit in memory.recall("Graz")]
    assert any(link.judge == "model" for link in memory.links()) == (state == "working")


def test_the_commands_and_the_doctor_know_it(publisher, run):
    def finding(name="Change model", exits=0):
        return next(one for one in run("doctor", exits=exits)["findings"] if one["name"] == name)

    assert (finding()["verdict"], finding("Embedding model")["verdict"]) == ("advice", "advice")
    assert "outdated only by" in finding()["detail"] and "model install change" in finding()["fix"]
    installed = run("model", "install", "--from", publisher)
    assert (run("model", "list")["models"], finding()["verdict"]) == ([installed | {"fault": None}], "ok")
    models.install(publisher).folder.joinpath("model.onnx").write_text("junk")
    assert "checksum" in run("model", "list", exits=1)["models"][0]["fault"]
    assert finding(exits=1)["verdict"] == "fault"
    assert run("model", "remove", "--change", "--reranker", exits=2)["code"] == "invalid_input"
    assert (run("model", "remove", "--change"), roles()) == ({"removed": "change"}, [])


@pytest.mark.models
@pytest.mark.embedded
def test_the_real_models_install_and_mark_an_implied_move(home, memory):
    models.install()
    memory.add("s1", said("I live in Graz."), id="old")
    memory.add("s2", said(implied := "We have settled into our new flat in Linz."))
    memory.flush()
    [change] = [hit.outdated_by for hit in memory.recall("Where do I live?") if hit.id == "old"]
    assert change and (change.text, change.judge) == (implied, "model")
