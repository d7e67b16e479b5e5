import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from language.models.model_support import RERANKER, WORDS, tiny_model, use_minilm, use_real

from secure_memory import Vault
from secure_memory.errors import ModelUnavailable
from secure_memory.language import models
from secure_memory.language.models import installing, shelf

TEXTS = ["We adopted a puppy last spring.", "The invoice is overdue.", "ok", "", "東京 " * 300]


@pytest.fixture
def minilm(monkeypatch):
    use_minilm(monkeypatch)
    return models.embedder()


def direction(*words):
    counts = np.array([words.count(word) for word in WORDS])
    return pytest.approx(counts / np.linalg.norm(counts))


def test_minilm_matches_by_meaning_and_puts_noise_under_its_floor(minilm):
    vectors = minilm.embed(TEXTS)
    related, unrelated = vectors[:2] @ minilm.embed(["When did you get your dog?"], is_query=True)[0]
    assert related > minilm.floor == 0.3 > unrelated
    assert (vectors.shape, vectors.dtype, minilm.dimensions) == ((5, 384), np.float32, 384)
    assert np.linalg.norm(vectors, axis=1) == pytest.approx(1, abs=1e-5)
    assert minilm.embed([]).shape == (0, 384)


def test_the_floor_is_measured_wherever_a_model_s_cosines_lie(minilm):
    def crowded(texts, is_query=False):
        """Each cosine c becomes 0.75 + c / 4."""
        return np.hstack([minilm.embed(texts) / 2, np.full((len(texts), 1), 0.75**0.5)])

    assert installing.calibrate(minilm.embed) == pytest.approx({"floor": 0.3, "baseline": 0.05}, abs=0.02)
    assert installing.calibrate(crowded) == pytest.approx({"floor": 0.825, "baseline": 0.76}, abs=0.01)
    assert installing.calibrate(lambda texts, is_query=False: np.full((len(texts), 4), 0.5)) == {}


def test_an_english_question_finds_a_german_message(monkeypatch, tmp_path):
    use_real(monkeypatch, "multilingual")
    model = models.embedder()
    assert model.id == "paraphrase-multilingual-MiniLM-L12-v2-4fc1c9d2a20d476e"
    assert (model.floor, model.baseline) == pytest.approx((0.285, 0.023), abs=0.01)
    texts = ["Die Rechnung ist überfällig.", "Wir haben einen Welpen adoptiert.", "Der Zug fällt morgen aus."]
    with Vault.create(tmp_path / "vault", keyring=tmp_path / "keys") as vault:
        vault.create_tenant("acme")
        memory = vault.memory("acme", "alice")
        for number, text in enumerate(texts):
            memory.add(f"s{number}", {"role": "user", "content": text})
        memory.flush()
        assert memory.recall("Which invoice is late?")[0].text == texts[0]
        assert memory.recall("Did we get a dog?")[0].text == texts[1]


def test_the_real_reranker_scores_as_it_does_in_torch(monkeypatch):
    use_real(monkeypatch, "english", "reranker")
    texts = ["Berlin has 3.5 million inhabitants.", "Berlin is well known for its museums.", "The invoice is overdue."]
    assert models.reranker().scores("How many people live in Berlin?", texts) == pytest.approx(
        [8.64, -4.32, -11.25], abs=0.4
    )


def test_a_vector_depends_on_neither_its_batch_nor_other_threads(minilm):
    with ThreadPoolExecutor(4) as pool:
        alone = list(pool.map(lambda text: minilm.embed([text])[0], TEXTS * 2))
    assert np.array_equal(np.tile(minilm.embed(TEXTS), (2, 1)), alone)


def test_only_the_beginning_of_a_huge_text_is_read(minilm):
    huge, long, late, blank = minilm.embed(["dog " * 5_000_000, "dog " * 300, " " * 100_000 + "dog", ""])
    assert np.array_equal(huge, long)
    assert np.array_equal(late, blank)


def test_half_characters_and_the_tokenizer_s_own_marks_are_text(minilm):
    half, replaced, mark, spelled = minilm.embed(["dog \ud83d\x00", "dog ?", "dog [SEP]", "dog [ sep ]"])
    assert np.array_equal(half, replaced)
    assert np.array_equal(mark, spelled)


def test_forgetting_words_lets_go_of_the_tokenizer_that_saw_them(minilm):
    before, used = minilm.embed(["Zbigniew"]), minilm._compiled
    models.forget_words()
    assert sys.getrefcount(used) == 2
    assert np.array_equal(minilm.embed(["Zbigniew"]), before)


def test_the_runtime_is_imported_late_and_stays_silent(monkeypatch, tmp_path):
    use_minilm(monkeypatch)
    script = """if True:
        import os, sys
        from secure_memory.language import models
        models.installed(), models.reranker(), models.forget_words()
        assert not {"onnx", "onnxruntime", "tokenizers"} & set(sys.modules)
        models.embedder().embed(["dog"])
        assert os.environ["ORT_DISABLE_TELEMETRY"] == "1"
    """
    variables = {"HOME": str(tmp_path), "SECURE_MEMORY_MODELS": os.environ["SECURE_MEMORY_MODELS"]}
    done = subprocess.run([sys.executable, "-c", script], env=variables, capture_output=True, cwd=tmp_path)
    assert (done.returncode, done.stdout, done.stderr) == (0, b"", b"")
    # Telemetry would leave a device id here.
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("manifest", "passage", "query"),
    [
        ({}, "[CLS] cat cat [SEP]", "[CLS] cat cat [SEP]"),
        ({"pooling": "cls"}, "[CLS]", "[CLS]"),
        ({"pooling": "last"}, "[SEP]", "[SEP]"),
        (
            {"passage_prefix": "passage ", "query_prefix": "query "},
            "[CLS] passage cat cat [SEP]",
            "[CLS] query cat cat [SEP]",
        ),
    ],
)
def test_the_manifest_sets_pooling_and_prefixes(home, tmp_path, manifest, passage, query):
    models.install(tiny_model(tmp_path / "tiny", **manifest))
    assert models.embedder().embed(["cat cat"])[0] == direction(*passage.split())
    assert models.embedder().embed(["cat cat"], is_query=True)[0] == direction(*query.split())


def test_a_reranker_scores_each_text_against_the_query(home, tmp_path):
    models.install(tiny_model(tmp_path / "tiny", RERANKER), reranker=True)
    scores = models.reranker().scores("cat dog", ["tax", "dog cat", "dog \ud800", "cat " * 100_000])
    # Every pair shares one [SEP], and the last is cut to 256 tokens.
    assert (scores.tolist(), scores.dtype) == ([1, 3, 2, 252], np.float32)
    assert models.reranker().scores("cat", []).shape == (0,)
    assert models.embedder() is None


def test_a_model_is_loaded_once_and_a_change_is_noticed(home, tmp_path):
    assert models.embedder() is None
    assert not home.exists()
    models.install(tiny_model(tmp_path / "first"))
    with ThreadPoolExecutor(8) as pool:
        [first] = set(pool.map(lambda _: models.embedder(), range(32)))
    models.install(tiny_model(tmp_path / "second", table=np.ones((len(WORDS), 3))))
    assert (first.dimensions, models.embedder().dimensions) == (len(WORDS), 3)
    assert first.id != models.embedder().id
    assert first.embed(["cat"])[0] == direction("[CLS]", "cat", "[SEP]")
    models.remove()
    assert models.embedder() is None
    assert [path.name for path in home.iterdir()] == [".lock"]


def test_the_id_changes_with_whatever_changes_the_vectors(home, tmp_path):
    manifests = [{}, {"pooling": "cls"}, {"query_prefix": "q"}, {"passage_prefix": "q"}, {"max_tokens": 9}]
    ids = [models.install(tiny_model(tmp_path / str(n), **manifest)).id for n, manifest in enumerate(manifests)]
    assert len(set(ids)) == len(ids)
    models.install(tiny_model(tmp_path / "floor", floor=0.8))
    assert (models.embedder().id, models.embedder().floor) == (ids[0], 0.8)


@pytest.mark.parametrize("name", ["*/model.onnx", "*/tokenizer.json", "embedder.json"])
def test_a_damaged_model_is_refused_until_it_is_installed_again(home, tmp_path, name):
    models.install(tiny_model(tmp_path / "tiny"))
    [path] = home.glob(name)
    path.write_bytes(path.read_bytes()[:-1])
    for _ in range(2):
        with pytest.raises(ModelUnavailable, match=r"checksum|damaged"):
            models.embedder()
    models.install(tmp_path / "tiny")
    assert models.embedder().dimensions == len(WORDS)


def test_a_file_that_cannot_be_read_is_tried_again(home, tmp_path):
    graph = models.install(tiny_model(tmp_path / "tiny")).folder / "model.onnx"
    graph.rename(tmp_path / "away")
    with pytest.raises(ModelUnavailable, match="cannot be read"):
        models.embedder()
    (tmp_path / "away").rename(graph)
    assert models.embedder()


def test_a_missing_extra_is_named(home, tmp_path, monkeypatch):
    models.install(tiny_model(tmp_path / "tiny"))
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    for call in (models.embedder, lambda: models.install(tmp_path / "tiny")):
        with pytest.raises(ModelUnavailable, match=r"secure-memory\[embeddings\]"):
            call()


def test_a_failure_while_running_quotes_nothing(home, tmp_path, capfd):
    models.install(tiny_model(tmp_path / "tiny", table=np.eye(len(WORDS) - 1)))
    with pytest.raises(ModelUnavailable, match="cannot run") as caught:
        models.embedder().embed([WORDS[-1]])
    assert caught.value.__suppress_context__
    assert capfd.readouterr() == ("", "")


def test_models_lie_in_the_user_s_cache_by_default(tmp_path, monkeypatch):
    monkeypatch.delenv("SECURE_MEMORY_MODELS", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert shelf.directory() == tmp_path / "secure-memory" / "models"
